"""False alarms and power of the spatial tests.

**Conditions.** Square fields are cut at random from the healthy spleen BALBc-2 and dealt to the
subjects of two conditions, so every difference is a false alarm. The test was developed on
BALBc-1, but its limit on extra variance was set on the cell types of all three healthy spleens,
with fields of 500 against 200 µm, and its rule for vanished types was revised after a look at
this table. Each design is repeated 150 times, and the figures are for cell types, niches, contacts
and odds, in that order. For power, a seventh of the types, niches or pairs keep half or a
thousandth of their counts in one condition, or its fields come from MRL-4. Release 0.2.0 took a
t-test of each subject's log share or log odds, here always as independent groups.

**Contacts.** Simulated images of 5,000 cells hold twelve types that are each patchy and independent
of one another, in 30 repeats. In smooth patches, each type's odds follow a random field of its own.
In clumps, each type is scattered around 20 centres of its own. The other column is the test against
shuffled labels, which is the paper's null and was the only one in release 0.2.0. The rows for 2 to
12 types pool 10 images of each kind. Their strong attraction is shared patches, or a partner for
90% of a type in either kind. The test was developed on such simulations, with other seeds.

**Niches.** The measured markers of BALBc-1 and MRL-4, less their type's mean, are turned or
mirrored in the seven ways that a square allows, and tested against the niches, which stay in place.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import ndimage
from scipy.spatial import KDTree

from benchmarks.measuring import Row
from cisi_helpers.datasets import four_spleens
from cisi_helpers.spatial import (
    benjamini_hochberg,
    find_niches,
    interactions,
    niche_effects,
    obs_columns,
)
from cisi_helpers.spatial.conditions import Cohort, compare_samples
from cisi_helpers.spatial.contacts import count_contacts
from cisi_helpers.spatial.null_model import t_test_p

HEADINGS = ("Study", "Ours", "Release 0.2.0")
MEASURES = ("cell_type", "niche", "contacts", "odds")


def as_cells(points: np.ndarray, **columns: object) -> AnnData:
    obs = pd.DataFrame(columns, index=np.arange(len(points)).astype(str))
    return AnnData(obs=obs, obsm={"spatial": points})


def cut_fields(spleens: list[AnnData], sides: list[float], rng: np.random.Generator) -> AnnData:
    """One image for each spleen and side (µm), cut at a random place."""
    points, types = [], []
    for spleen, side in zip(spleens, sides, strict=True):
        x, y = (places := np.asarray(spleen.obsm["spatial"])).T
        inside = np.zeros(0, bool)
        while inside.sum() < 100:  # nobody images bare glass
            left, top = rng.random(2) * (np.array([x.max(), y.max()]) - side)
            inside = (x >= left) & (x < left + side) & (y >= top) & (y < top + side)
        points.append(places[inside])
        types.append(spleen.obs["cell_type"].array[inside])
    image = np.repeat(np.arange(len(sides)), list(map(len, points)))
    cell_type = pd.api.types.union_categoricals(types)
    return as_cells(np.vstack(points), image=pd.Categorical(image), cell_type=cell_type)


def count_fields(fields: AnnData) -> dict[str, np.ndarray]:
    """What the comparisons count in each field, whole and in windows of 200 µm."""
    find_niches(fields, 100)
    image = obs_columns.images(fields)
    counts = {
        name: obs_columns.tally(image, obs_columns.column(fields, name)).to_numpy()
        for name in ("cell_type", "niche")
    }
    for suffix, window in {"": None, " in windows": np.array([200.0, 200.0])}.items():
        table = count_contacts(fields, window=window)
        for name in ("contacts", "expected"):
            counts[name + suffix] = table[name].to_numpy().reshape(len(image.categories), -1)
    return counts


def released_p(counts: np.ndarray, expected: np.ndarray | None, n: int) -> np.ndarray:
    """The test of release 0.2.0, for the first ``n`` subjects against the others."""
    totals = counts.sum(axis=1, keepdims=True)
    if expected is None:
        shares = counts / totals + 0.5 / np.median(totals)
        values, noise = np.where(counts.any(axis=0), np.log(shares), np.nan), 1 / (shares * totals)
    else:
        values = np.log((counts + 0.5) / np.where(expected >= 1, expected, np.nan))
        noise = 1 / (counts + 0.5)
    known, groups = np.isfinite(values), (slice(n), slice(n, None))
    size = np.array([known[g].sum(axis=0) for g in groups])
    mean = np.array([np.nansum(values[g], axis=0) for g in groups]) / size
    floor = np.array([(noise * known)[g].sum(axis=0) for g in groups]) / size
    squares = np.array([np.nansum((values[g] - mean[i]) ** 2, 0) for i, g in enumerate(groups)])
    change, freedom = mean[1] - mean[0], size.sum(axis=0) - 2
    pooled = np.maximum(squares.sum(axis=0) / freedom, floor) / size
    own = np.maximum(squares / (size - 1), floor) / size
    welch = own.sum(axis=0) ** 2 / (own**2 / (size - 1)).sum(axis=0)
    return np.fmax(t_test_p(change, pooled.sum(0), freedom), t_test_p(change, own.sum(0), welch))


@dataclass(frozen=True)
class Arm:
    """One condition: its subjects, the fields of each, and the fields to draw from."""

    n_subjects: int
    n_fields: int
    pool: np.ndarray
    paired: bool = False  # whether its subjects have the names of the other condition's


def run_studies(
    fields: dict[str, np.ndarray], measure: str, arms: tuple[Arm, Arm], kept: float, repeats: int
) -> np.ndarray:
    """P-values, shaped (ours and released, repeats, features). Only of those that fall, if any."""
    rng, n = np.random.default_rng(0), arms[0].n_subjects
    condition = np.repeat(["a", "b"], [arm.n_subjects for arm in arms])
    samples = pd.DataFrame({"subject": range(len(condition)), "condition": condition})
    if arms[1].paired:
        samples["subject"] %= n
    cohort, results = Cohort(samples, pd.Categorical([]), "a", True), []
    for _ in range(repeats):
        drawn = [rng.choice(arm.pool, (arm.n_subjects, arm.n_fields)) for arm in arms]

        def total(name: str, drawn: list[np.ndarray] = drawn) -> np.ndarray:
            return np.vstack([fields[name][rows].sum(axis=1) for rows in drawn])

        counts = total("contacts" if measure == "odds" else measure)
        judged = np.ones(counts.shape[1], bool)
        if kept < 1:
            judged = rng.permutation(len(judged)) < len(judged) // 7
            counts[n:, judged] = rng.binomial(counts[n:, judged].astype(int), kept)
        ours = theirs = counts, total("expected") if measure == "odds" else None
        if measure == "odds" and len({fields["side"][a.pool[0]] for a in arms}) > 1:
            ours = total("contacts in windows"), total("expected in windows")
        table = compare_samples(cohort, pd.DataFrame(index=range(len(judged))), *ours)
        with np.errstate(divide="ignore", invalid="ignore"):
            results.append([table["p_value"].to_numpy()[judged], released_p(*theirs, n)[judged]])
    return np.swapaxes(results, 0, 1)


def conditions(healthy: AnnData, sick: AnnData, repeats: int = 150) -> Iterator[Row]:
    kinds = np.repeat([0, 1, 2], [600, 200, 120])
    sides = np.array([200, 500, 200])[kinds]
    cut = cut_fields([sick if k == 2 else healthy for k in kinds], sides, np.random.default_rng(0))
    fields = count_fields(cut) | {"side": sides}
    small, large, lupus = (np.flatnonzero(kinds == kind) for kind in range(3))

    def study(a: Arm, b: Arm, kept: float = 1) -> list[np.ndarray]:
        return [run_studies(fields, name, (a, b), kept, repeats) for name in MEASURES]

    def row(what: str, shares: list[np.ndarray]) -> Row:
        return Row(what, *("; ".join(f"{x:.1%}" for x in side) for side in np.transpose(shares)))

    for design, arms in {
        "20 against 20, one field of 200 µm each": (Arm(20, 1, small), Arm(20, 1, small)),
        "5 against 5, 4 fields each": (Arm(5, 4, small), Arm(5, 4, small)),
        "20 against 20, 4 fields against 1": (Arm(20, 4, small), Arm(20, 1, small)),
        "20 against 20, 16 fields against 1": (Arm(20, 16, small), Arm(20, 1, small)),
        "20 against 20, fields of 500 against 200 µm": (Arm(20, 1, large), Arm(20, 1, small)),
        "5 against 15, fields of 500 against 200 µm": (Arm(5, 1, large), Arm(15, 1, small)),
        "Twenty pairs, 500 against 200 µm": (Arm(20, 1, large), Arm(20, 1, small, True)),
        "8 against 1, 4 fields against 1": (Arm(8, 4, small), Arm(1, 1, small)),
    }.items():
        results = study(*arms)
        alarms = [(p < 0.05).sum(axis=(1, 2)) / np.isfinite(p).sum(axis=(1, 2)) for p in results]
        yield row(f"False alarms at p < 0.05: {design}", alarms)
        if design.startswith("20") and ("500" in design or " 4 fields" in design):
            q = [np.apply_along_axis(benjamini_hochberg, 2, p) for p in results]
            yield row("The same: studies with any q < 0.05", [(x < 0.05).any(2).mean(1) for x in q])
    for design, arguments in {
        "20 against 20, one field each, halved": (Arm(20, 1, small), Arm(20, 1, small), 0.5),
        "5 against 5, 4 fields each, halved": (Arm(5, 4, small), Arm(5, 4, small), 0.5),
        "3 against 3, fields of 500 µm, halved": (Arm(3, 1, large), Arm(3, 1, large), 0.5),
        "3 against 3, 500 µm, a thousandth": (Arm(3, 1, large), Arm(3, 1, large), 0.001),
        "5 against 5, 4 fields each, MRL-4": (Arm(5, 4, small), Arm(5, 4, lupus)),
    }.items():
        yield row(
            f"Found at p < 0.05: {design}", [(p < 0.05).mean((1, 2)) for p in study(*arguments)]
        )


def smooth_patches(
    rng: np.random.Generator,
    width: float = 3,
    strength: float = 1,
    shared: float = 0,
    n_types: int = 12,
) -> AnnData:
    """Types in patches of ``width`` cells. The fields of 0 and 1 correlate by ``shared``."""
    points, noise = rng.random((5000, 2)) * 70, rng.normal(size=(n_types, 70, 70))
    maps = ndimage.gaussian_filter(noise, (0, width, width), mode="wrap")
    maps /= maps.std(axis=(1, 2), keepdims=True)
    maps[1] = shared * maps[0] + np.sqrt(1 - shared**2) * maps[1]
    log_odds = strength * maps[:, *points.astype(int).T]
    return as_cells(points, cell_type=(log_odds + rng.gumbel(size=log_odds.shape)).argmax(axis=0))


def clumps(rng: np.random.Generator, n_types: int = 12) -> AnnData:
    """Types that are each scattered around their own centres: a Thomas process."""
    types, centres = rng.integers(n_types, size=5000), rng.random((n_types, 20, 2)) * 70
    points = centres[types, rng.integers(20, size=5000)] + rng.normal(0, 3, (5000, 2))
    return as_cells(points % 70, cell_type=types)


def with_escorts(cells: AnnData, rng: np.random.Generator, share: float = 0.3) -> AnnData:
    """Give type 1 to the nearest neighbour of a share of the cells of type 0."""
    types, points = cells.obs["cell_type"].to_numpy().copy(), cells.obsm["spatial"]
    escorted = (types == 0) & (rng.random(len(types)) < share)
    types[KDTree(points).query(points[escorted], k=[2])[1]] = 1
    return as_cells(points, cell_type=types)


def mixed_pairs(images: list[AnnData]) -> pd.DataFrame:
    table = pd.concat(map(interactions, images))
    return table[table["type_a"] != table["type_b"]]


def contacts(repeats: int = 30) -> Iterator[Row]:
    rng = np.random.default_rng(1)
    for name, simulate in {
        "smooth patches, 3 cells wide": lambda: smooth_patches(rng),
        "smooth patches, 8 cells wide": lambda: smooth_patches(rng, 8),
        "nearly pure patches": lambda: smooth_patches(rng, strength=3),
        "clumps": lambda: clumps(rng),
    }.items():
        found = mixed_pairs([simulate() for _ in range(repeats)]).filter(like="_value") < 0.05
        ours, theirs = (
            f"{found[prefix + 'q_value'].mean():.1%}; {found[prefix + 'p_value'].mean():.1%}"
            for prefix in ("spatial_", "")
        )
        yield Row(f"Mixed pairs at q < 0.05, and at p < 0.05: {name}", ours, theirs)
    for name, simulate in {
        "two types share their patches (r = 0.9)": lambda: smooth_patches(rng, shared=0.9),
        "30% of a type have a partner, in patches": lambda: with_escorts(smooth_patches(rng), rng),
        "the same in clumps": lambda: with_escorts(clumps(rng), rng),
    }.items():
        planted = mixed_pairs([simulate() for _ in range(repeats)])
        planted = planted.query("type_a == '0' and type_b == '1'")
        ours = (planted["relation"] == "attraction").mean()
        theirs = ((planted["q_value"] < 0.05) & (planted["log_odds"] > 0)).mean()
        yield Row(f"Planted attraction found at q < 0.05: {name}", f"{ours:.0%}", f"{theirs:.0%}")


def few_types(repeats: int = 10) -> Iterator[Row]:
    rng, counts = np.random.default_rng(2), (2, 3, 4, 6, 12)
    rates = defaultdict(list)
    for n in counts:
        patches = partial(smooth_patches, rng, n_types=n)
        plain = [cells for _ in range(repeats) for cells in (patches(), clumps(rng, n))]
        shared = [patches(shared=0.9) for _ in range(repeats)]
        escorted = [with_escorts(cells, rng, 0.9) for cells in plain]
        none, planted = mixed_pairs(plain), mixed_pairs(shared + escorted)
        is_planted = (planted["type_a"] == "0") & (planted["type_b"] == "1")
        for name, pairs in {"without": none, "beside": planted[~is_planted]}.items():
            alarms = pairs[["spatial_q_value", "q_value"]] < 0.05
            rates[f"False alarms at q < 0.05 {name} a strong attraction"].append(alarms.mean())
        pairs = planted[is_planted]
        found = pairs["relation"] == "attraction", (pairs["q_value"] < 0.05) & (pairs.log_odds > 0)
        rates["That attraction found"].append(np.mean(found, axis=1))
    for name, values in rates.items():
        sides = (
            "; ".join(f"{x:.0%}".replace("nan%", "–") for x in v) for v in np.transpose(values)
        )
        yield Row(f"{name}: 2, 3, 4, 6 and 12 types", *sides)


def niches(spleens: list[AnnData]) -> Iterator[Row]:
    tables = []
    for spleen in spleens:
        find_niches(spleen, 100)
        markers, points = spleen.to_df(), np.array(spleen.obsm["spatial"])
        markers -= markers.groupby(spleen.obs["cell_type"], observed=True).transform("mean")
        square = points / points.max(axis=0) - 0.5
        turns = [square[:, ::way] * [x, y] for way in (1, -1) for x in (1, -1) for y in (1, -1)]
        moved = np.hstack([markers.to_numpy()[KDTree(to).query(square)[1]] for to in turns[1:]])
        tables.append(niche_effects(AnnData(moved, spleen.obs, obsm={"spatial": points})))
    found = (pd.concat(tables)[["p_value", "p_uncalibrated"]] <= 0.05).mean()
    ours = f"{found['p_value']:.1%} (the paper's F-test: {found['p_uncalibrated']:.0%})"
    yield Row("Moved markers that niche explains at p ≤ 0.05", ours, "The same test")


def measure() -> Iterator[Row]:
    cells = four_spleens()
    spleens = {
        name: cells[rows].copy()
        for name, rows in cells.obs.groupby("image", observed=True).indices.items()
    }
    yield from conditions(spleens["BALBc-2"], spleens["MRL-4"])
    yield from contacts()
    yield from few_types()
    yield from niches([spleens["BALBc-1"], spleens["MRL-4"]])
