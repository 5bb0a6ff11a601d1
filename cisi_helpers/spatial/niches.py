"""i-niches: kinds of neighbourhood, the compartments that hold them, and their markers."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse, special

from cisi_helpers.errors import InputError
from cisi_helpers.names import match_names
from cisi_helpers.parallel import Progress, chunks, in_threads
from cisi_helpers.spatial import obs_columns
from cisi_helpers.spatial.graph import image_graphs
from cisi_helpers.spatial.null_model import benjamini_hochberg

MOST_CLUSTERS = 1000
_FITTED_RINGS, _FITTED_SURROUNDINGS = 100_000, 20_000
_VALUES_AT_ONCE = 4_000_000
_WALK = 12  # steps of the random walk that defines a compartment; it strays about three cells
_STRIP_WIDTH = 3  # cells


def _compositions(
    graphs: list[tuple], types: pd.Categorical, steps: int, wanted: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The ``wanted`` rows that have neighbours, and the types' shares ``steps`` away."""
    n_types = len(types.categories)
    for _, rows, adjacency in graphs:
        degree = np.diff(adjacency.indptr)
        divisor = np.maximum(degree, 1)[:, None]
        mix = obs_columns.indicator(types.codes[rows], n_types).T
        if steps > 1:
            mix = mix.toarray()
            for _ in range(steps - 1):
                mix = adjacency @ mix / divisor
        chosen = np.flatnonzero(wanted[rows] & (degree > 0))
        for part in (chosen[run] for run in chunks(len(chosen), _VALUES_AT_ONCE // n_types)):
            sums = adjacency[part] @ mix
            yield rows[part], (sums if steps > 1 else sums.toarray()) / divisor[part]


def _cluster(
    cells: AnnData,
    n_clusters: int,
    steps: int,
    n_fitted: int,
    random_state: int | None,
    progress: Progress = None,
) -> tuple[np.ndarray, pd.DataFrame]:
    """Each cell's cluster (-1 without neighbours), and the clusters' mean compositions.

    Clusters are ordered by their main type, commonest first, and then by its share.
    """
    from sklearn.cluster import KMeans

    if not 1 <= n_clusters <= MOST_CLUSTERS:
        raise InputError(f"Ask for 1 to {MOST_CLUSTERS:,} clusters, not {n_clusters}.")
    types, graphs = obs_columns.cell_types(cells), list(image_graphs(cells))
    names, rng = types.categories, np.random.default_rng(random_state)
    is_fitted = rng.random(cells.n_obs) * cells.n_obs < n_fitted
    parts = [mix for _, mix in _compositions(graphs, types, steps, is_fitted)]
    if not parts:
        raise InputError("No cell has a neighbour. Check the positions and the image column.")
    # Most rings occur many times, so each is fitted once, with its count as weight.
    sample = np.concatenate(parts)
    fingerprints = (sample * rng.random(len(names))).sum(axis=1)
    _, first, counts = np.unique(fingerprints, return_index=True, return_counts=True)
    # Rings of six cells make a lattice full of ties. Let the seed break them, and not rounding.
    rings = sample[first] + rng.normal(0, 1e-6, (len(first), len(names)))
    n_clusters = min(n_clusters, len(rings))
    kmeans = KMeans(n_clusters, max_iter=100, random_state=random_state)
    kmeans.fit(rings, sample_weight=counts)

    cluster, sums = np.full(cells.n_obs, -1), np.zeros((n_clusters, len(names)))
    everyone = np.ones(cells.n_obs, bool)
    for done, graph in enumerate(graphs, start=1):
        for rows, mix in _compositions([graph], types, steps, everyone):
            cluster[rows] = kmeans.predict(mix)
            sums += obs_columns.indicator(cluster[rows], n_clusters) @ mix
        if progress:
            progress(done, len(graphs))
    sizes = np.bincount(cluster + 1, minlength=n_clusters + 1)[1:]
    means = sums / np.maximum(sizes, 1)[:, None]
    main = means.argmax(axis=1)
    order = np.lexsort((-means.max(axis=1), main, -sums.sum(axis=0)[main]))
    order = order[sizes[order] > 0]
    return pd.Index(order).get_indexer(cluster), pd.DataFrame(means[order], columns=names)


def default_niches(n_cells: int) -> int:
    """A niche for each thousand cells, but at least 5 and at most the paper's 100."""
    return min(max(n_cells // 1000, 5), 100)


def find_niches(
    cells: AnnData,
    n_niches: int | None = None,
    *,
    random_state: int | None = 0,
    progress: Progress = None,
) -> pd.DataFrame:
    """Cluster cells by the types in their ring of neighbours, leaving out the cell itself.

    Writes ``obs["niche"]``: "1", "2" and so on, and missing for a cell without neighbours. All
    images are clustered together, so a niche means the same in each. The centres are fitted on
    about 100,000 cells.

    Parameters
    ----------
    cells
        With ``obs["cell_type"]``. :func:`contact_graph` is run first if there is no graph.
    n_niches
        More niches are purer and smaller. By default there is one for each thousand cells, from 5
        to 100. Fewer are found if there are fewer different rings.
    random_state
        Seed of k-means.
    progress
        Called with the images done and their number.

    Returns
    -------
    DataFrame
        Niches x cell types: each type's mean share of the ring. Niches that have the same main
        type are numbered together.

    Examples
    --------
    >>> from cisi_helpers.datasets import simulate_spleen
    >>> from cisi_helpers.spatial import find_niches
    >>> cells = simulate_spleen(n_cells=5000, markers=False)
    >>> find_niches(cells, 10).loc["1"].idxmax()
    'B cells'
    """
    n_niches = default_niches(cells.n_obs) if n_niches is None else n_niches
    niche, composition = _cluster(cells, n_niches, 1, _FITTED_RINGS, random_state, progress)
    names = pd.Index([str(number + 1) for number in composition.index])
    cells.obs["niche"] = pd.Categorical.from_codes(niche, names)
    return composition.set_axis(names).rename_axis("niche")


def infer_compartments(
    cells: AnnData, n_compartments: int = 4, *, random_state: int | None = 0
) -> pd.Series:
    """Divide tissue that has no annotation into zones, by the cell types a few cells around.

    The zones are drawn from the same labels that ``interactions(within=...)`` tests, so they
    absorb a little true attraction and bias same-type odds downwards. Prefer annotated ones.

    Parameters
    ----------
    cells
        With ``obs["cell_type"]``.
    n_compartments
        More give finer zones.
    random_state
        Seed of k-means.

    Returns
    -------
    Series
        Each cell's zone. Its name gives the shares of the one or two types that most set it apart
        from the other zones, as in "zone 2: 31% erythroblasts, 19% macrophages".
    """
    zone, mix = _cluster(cells, n_compartments, _WALK, _FITTED_SURROUNDINGS, random_state)
    names = []
    # A type counts by its share times its enrichment, since one type can be the commonest anywhere.
    for number, weight in (mix**2 / mix.mean()).iterrows():
        top = weight.nlargest(2)
        shares = mix.loc[number, top.index[top >= top.iloc[0] / 10]]
        parts = (f"{share:.0%} {name}" for name, share in shares.items())
        names.append(f"zone {number + 1}: {', '.join(parts)}")
    return pd.Series(pd.Categorical.from_codes(zone, names), cells.obs_names, name="compartment")


def niche_compartments(
    cells: AnnData, compartment: str = "compartment", *, min_cells: int = 20
) -> pd.DataFrame:
    """The share of each niche's cells in each compartment, as niches x compartments.

    Only cells with a compartment count. A niche with fewer than ``min_cells`` of them is left out.
    """
    niche, home = obs_columns.column(cells, "niche"), obs_columns.column(cells, compartment)
    counts = obs_columns.tally(niche, home)
    counts = counts[counts.sum(axis=1) >= max(min_cells, 1)]
    return counts.div(counts.sum(axis=1), axis=0).rename_axis("niche")


def trace_compartments(cells: AnnData, homes: pd.DataFrame, *, purity: float = 0.9) -> pd.DataFrame:
    """Follow compartments into disease, through the niches that belong to only one of them.

    Parameters
    ----------
    cells
        With ``obs["niche"]``. They need no compartments.
    homes
        :func:`niche_compartments` of the healthy cells.
    purity
        A niche is a tracer if more than this share of its healthy cells lie in one compartment.

    Returns
    -------
    DataFrame
        Each tracer's share of each subject's cells, with rows labelled by compartment and niche.
    """
    home = homes[homes.max(axis=1) > purity].idxmax(axis=1).sort_values(kind="stable")
    counts = obs_columns.tally(obs_columns.column(cells, "niche"), obs_columns.samples(cells))
    shares = (counts / counts.sum()).reindex(home.index, fill_value=0)
    names = ["compartment", "niche"]
    return shares.set_axis(pd.MultiIndex.from_arrays([home.to_numpy(), home.index], names=names))


def _values(cells: AnnData, rows: np.ndarray) -> np.ndarray:
    if not cells.n_vars:
        raise InputError("The cells have no markers.")
    values = cells.X[rows]
    return np.asarray(values.toarray() if sparse.issparse(values) else values, dtype=float)


def markers_by_niche(cells: AnnData, cell_type: str, *, min_cells: int = 20) -> pd.DataFrame:
    """The mean markers of one cell type in each niche, as niches x markers.

    Missing values are skipped, and a mean of fewer than ``min_cells`` cells is missing. Staining
    differs between slides, so give the cells of one subject where you can.
    """
    types, niche = obs_columns.cell_types(cells), obs_columns.column(cells, "niche")
    rows = np.flatnonzero(types == match_names([cell_type], types.categories, "the cell types")[0])
    values = pd.DataFrame(_values(cells, rows), columns=cells.var_names)
    by_niche = values.groupby(niche[rows], observed=False)
    means = by_niche.mean().where(by_niche.count() >= min_cells)
    return means.set_axis(niche.categories).rename_axis("niche")


def _explained(
    residuals: np.ndarray, types: np.ndarray, niche: np.ndarray
) -> tuple[np.ndarray, int]:
    """The sum of squares that niche takes from the residuals of a fit on type, and its rank."""
    n_niches = niche.max() + 1
    overlap = obs_columns.sums(np.ones(len(niche)), (niche, types), (n_niches, types.max() + 1))
    gram = np.diag(overlap.sum(axis=1)) - overlap / overlap.sum(axis=0) @ overlap.T
    strength, directions = np.linalg.eigh(gram)
    is_free = strength > 1e-6
    sums = directions[:, is_free].T @ (obs_columns.indicator(niche, n_niches) @ residuals)
    return 1 / strength[is_free] @ sums**2, int(is_free.sum())


def _strip_order(points: np.ndarray) -> np.ndarray:
    """Order cells strip by strip. Rolling that order slides a map across and down in one piece."""
    width, height = np.ptp(points[:, :2], axis=0)
    across = np.sqrt(len(points) * width / height) if height else len(points)
    n_strips = int(np.clip(across / _STRIP_WIDTH, 1, len(points)))
    rank = np.argsort(np.argsort(points[:, 0], kind="stable"))
    return np.lexsort((points[:, 1], rank * n_strips // len(points)))


def _subject_effects(
    values: np.ndarray, types: np.ndarray, niche: np.ndarray, image: np.ndarray, shifts: np.ndarray
) -> dict[str, np.ndarray]:
    """The statistics of one subject, whose cells are in strip order, image after image."""
    types, niche = (np.unique(codes, return_inverse=True)[1] for codes in (types, niche))
    sizes = np.bincount(types)[:, None]
    by_type = obs_columns.indicator(types, len(sizes))
    residuals = values - (by_type @ values / sizes)[types]
    squares = by_type @ residuals**2
    squares[squares <= 1e-20 * (by_type @ values**2)] = 0  # constant but for rounding
    total = np.where(squares.any(axis=0), squares.sum(axis=0), np.nan)
    # The test gives all types one spread, or a niche full of a noisy type would pass as an effect.
    spread = np.where(squares > 0, np.sqrt(squares / sizes), np.inf)
    both = np.hstack([residuals, residuals / spread[types]])
    maps = np.split(niche, np.flatnonzero(np.diff(image)) + 1)

    def fit(shift: float) -> tuple[np.ndarray, int]:
        moved = [np.roll(part, int(shift * len(part))) for part in maps]
        return _explained(both, types, np.concatenate(moved))

    fits = in_threads(fit, [0.0, *shifts])
    explained, evenly = np.hsplit(np.array([sums for sums, _ in fits]), 2)
    p = np.where(np.isnan(total), np.nan, (evenly >= evenly[0] * (1 - 1e-9)).mean(axis=0))
    rank = fits[0][1]
    freedom = len(values) - len(sizes) - rank
    with np.errstate(divide="ignore", invalid="ignore"):
        f_value = explained[0] / rank / ((total - explained[0]) / freedom)
    return {
        "partial_r2": explained[0] / total,
        "null_r2": explained[1:].mean(axis=0) / total,
        "p_value": p,
        "q_value": benjamini_hochberg(p),
        "f_value": f_value,
        "p_uncalibrated": special.fdtrc(rank, freedom, f_value),
    }


def niche_effects(
    cells: AnnData, *, n_shifts: int = 99, random_state: int | None = 0, progress: Progress = None
) -> pd.DataFrame:
    """Measure what niche explains of each marker beyond cell type, in each subject.

    Neighbouring cells resemble each other, so almost any division of a tissue into patches
    explains something. The null here is spatial: each image's niche map slides as a block onto
    other cells of that image, and wraps round at the border.

    Parameters
    ----------
    cells
        With markers, ``obs["cell_type"]`` and ``obs["niche"]``. A marker that has missing values
        in a subject is left out for that subject.
    n_shifts
        How many moved copies form the null. No p-value is below 1 / (n_shifts + 1).
    random_state
        Seed of the shifts.
    progress
        Called with the subjects done and their number.

    Returns
    -------
    DataFrame
        A row for each ``subject`` and ``marker``. ``partial_r2`` is the share of the variance
        within cell types that niche explains, ``null_r2`` its mean under the null, and ``p_value``
        and ``q_value`` the test against that null. ``f_value`` and ``p_uncalibrated`` are the
        paper's F-test, which counts neighbours as independent and so overstates the evidence.
    """
    if n_shifts < 1:
        raise InputError(f"The null needs at least 1 shift, not {n_shifts}.")
    types, niche = obs_columns.cell_types(cells).codes, obs_columns.column(cells, "niche").codes
    points, image = obs_columns.positions(cells), obs_columns.images(cells)
    in_strips = [rows[_strip_order(points[rows])] for _, rows in obs_columns.groups(image)]
    order = np.concatenate([rows[niche[rows] >= 0] for rows in in_strips])
    rng, subjects, tables = np.random.default_rng(random_state), obs_columns.samples(cells), []
    for done, (subject, places) in enumerate(obs_columns.groups(subjects[order]), start=1):
        rows = order[places]
        values = _values(cells, rows)
        measured = np.isfinite(values).all(axis=0)
        if len(rows) > 1 and measured.any():
            shifts = rng.random(n_shifts)
            values = np.ascontiguousarray(values[:, measured])
            effects = _subject_effects(values, types[rows], niche[rows], image.codes[rows], shifts)
            names = {"subject": subject, "marker": cells.var_names[measured]}
            tables.append(pd.DataFrame(names | effects))
        if progress:
            progress(done, len(subjects.categories))
    if not tables:
        raise InputError("No subject has two cells with a niche and a marker without gaps.")
    return pd.concat(tables, ignore_index=True)
