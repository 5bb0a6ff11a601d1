"""What changes between conditions: the numbers of cells, their contacts, or their attraction.

Each subject counts once, however many cells and images it gave.
"""

import re
from dataclasses import dataclass

import numpy as np
import pandas as pd
from anndata import AnnData

from cisi_helpers.errors import InputError, listing
from cisi_helpers.names import match_names
from cisi_helpers.spatial import obs_columns
from cisi_helpers.spatial.contacts import SAME_SIZE, count_contacts
from cisi_helpers.spatial.null_model import benjamini_hochberg, t_test_p

_MOST_EXTRA_VARIANCE = 4  # the least that held false alarms under 7.5% in three healthy spleens
_NEXT_TO_NONE = 0.1  # of what nine in ten subjects of the other group have
# Whole words that mark the reference, from the surest to the least sure.
_REFERENCE_WORDS = (
    "controls?|ctrl|ctl|healthy|normal|wt|wild ?type|balb ?c|hc|nd",
    "untreated|vehicle|sham|mock|placebo|na[iï]ve|baseline|benign|pbs|dmso|saline",
    "non ?[a-z]+|no|not|none|without|free|neg|negative|adjacent|pre|before"
    "|un(?!known|clear|classified)[a-z]+ed",
)
_FEWEST_EXPECTED = 1.0  # below this, a sample's odds say more about the pseudocount than the tissue


@dataclass(frozen=True)
class Cohort:
    """The samples of a study. A sample is all the cells of one subject in one condition."""

    samples: pd.DataFrame  # subject and condition
    sample_of_cell: pd.Categorical
    reference: str
    has_subjects: bool

    @property
    def is_reference(self) -> np.ndarray:
        """Which samples belong to the reference condition."""
        return np.asarray(self.samples["condition"] == self.reference)


def _reference_rank(name: str) -> tuple[int, ...]:
    """The lower, the more a name sounds like a reference: "WT" comes before "WT + drug"."""
    words = " ".join(re.findall(r"[^\W\d_]+", name.casefold()))
    found = [len(re.findall(rf"\b(?:{pattern})\b", words)) for pattern in _REFERENCE_WORDS]
    if not any(found) or re.search(rf"\b(non|not|un) ?({_REFERENCE_WORDS[0]})", words):
        return (len(found),)
    return int(np.flatnonzero(found)[0]), -sum(found), len(name)


def _reference_among(names: list[str], reference: str | None, by: str) -> str:
    if reference is None:
        return min(names, key=_reference_rank)
    if reference in names:
        return reference
    return str(match_names([reference], names, f"the column {by!r}")[0])


def images_by_condition(
    cells: AnnData, reference: str | None = None, by: str = "condition"
) -> dict[str, list[str]]:
    """The images of each condition, the reference first. Without conditions there is one group."""
    images = obs_columns.images(cells)
    if by not in cells.obs or cells.obs[by].isna().all():
        return {"all images": list(images.categories)}
    counts = obs_columns.tally(images, obs_columns.column(cells, by))
    first = _reference_among(list(counts), reference, by)
    return {name: list(counts.index[counts[name] > 0]) for name in [first, *counts]}


def find_cohort(cells: AnnData, reference: str | None, by: str) -> Cohort:
    """Group the cells into samples. Without subjects, images take their place and go untested."""
    condition, subject = obs_columns.complete_column(cells, by), obs_columns.subjects(cells, by)
    if len(condition.categories) < 2:
        raise InputError(f"Every cell's {by} is {condition[0]!r}. A comparison needs two.")
    width = len(subject.categories)
    codes, keys = pd.factorize(condition.codes.astype(np.int64) * width + subject.codes, sort=True)
    subjects, conditions = subject.categories[keys % width], condition.categories[keys // width]
    samples = pd.DataFrame({"subject": subjects, "condition": conditions})
    sample_of_cell = pd.Categorical.from_codes(codes, samples.index)
    reference = _reference_among(list(condition.categories), reference, by)
    return Cohort(samples, sample_of_cell, reference, "subject" in cells.obs)


class _Group:
    """The mean of one condition for each feature, and how far its logarithm can be trusted.

    The mean is of plain shares. A mean of log shares would fall wherever patchy tissue is sampled
    less, and so find a difference between a biopsy and a resection of the same tissue.
    """

    def __init__(
        self, shares: np.ndarray, baselines: np.ndarray, totals: np.ndarray, offset: np.ndarray
    ) -> None:
        is_known = baselines > 0
        share, baseline = shares.sum(axis=0), baselines.sum(axis=0)
        self.n, self.mean = is_known.sum(axis=0), share / baseline
        self.log_mean = np.log(self.mean + offset)
        # The jackknife: each subject's pull on the log mean, found by leaving it out.
        without = np.log(np.maximum(share - shares, 0) / (baseline - baselines) + offset)
        centre = np.where(is_known, without, 0).sum(axis=0) / self.n
        self.pulls = np.where(is_known & (self.n > 1), (self.n - 1) * (centre - without), 0)
        self.variance = (self.pulls**2).sum(axis=0) / (self.n - 1)
        # A subject's variance from counting alone, below which the spread is never taken to be.
        self.sparseness = np.mean(1 / totals[totals > 0]) if totals.any() else np.nan
        self.noise = self.sparseness * self.n / (baseline * (self.mean + offset))

    def extra_variance(self, other: "_Group") -> np.ndarray:
        """The least multiple of the other's variance that this group is taken to have.

        Less tissue varies more, even where its subjects all missed the rare patches.
        """
        ratio = self.sparseness / other.sparseness
        return np.where(self.n > 1, min(ratio - 1, _MOST_EXTRA_VARIANCE), ratio)


def _independent_p(gap: np.ndarray, a: _Group, b: _Group) -> np.ndarray:
    """The larger p-value of Student's test, which errs when spreads differ, and Welch's.

    With one subject on a side, Student's test is Crawford and Howell's single-case test.
    """
    least_a = np.fmax(a.noise, a.extra_variance(b) * b.variance)
    least_b = np.fmax(b.noise, b.extra_variance(a) * a.variance)
    freedom = a.n + b.n - 2
    pooled = ((a.pulls**2).sum(axis=0) + (b.pulls**2).sum(axis=0)) / freedom
    variance = np.maximum(pooled, least_a) / a.n + np.maximum(pooled, least_b) / b.n
    student = t_test_p(gap, variance, freedom)
    part_a, part_b = np.maximum(a.variance, least_a) / a.n, np.maximum(b.variance, least_b) / b.n
    freedom = (part_a + part_b) ** 2 / (part_a**2 / (a.n - 1) + part_b**2 / (b.n - 1))
    return np.fmax(student, t_test_p(gap, part_a + part_b, freedom))


def _paired_p(
    gap: np.ndarray, a: _Group, b: _Group, in_a: pd.Series, in_b: pd.Series
) -> np.ndarray:
    """The paired t-test, in which a subject that lacks one condition still counts in the other."""
    pull_a, pull_b = (
        pd.DataFrame(group.pulls / np.sqrt(group.n * (group.n - 1)), subjects)
        for group, subjects in ((a, in_a), (b, in_b))
    )
    variance = (pull_b.sub(pull_a, fill_value=0) ** 2).sum().to_numpy()
    # Split it between the sides, and raise the part of the one with less tissue as in two groups.
    part_a = np.clip((variance + a.variance / a.n - b.variance / b.n) / 2, 0, variance)
    part_b = variance - part_a
    variance = np.fmax(part_a, a.extra_variance(b) * part_b * b.n / a.n)
    variance += np.fmax(part_b, b.extra_variance(a) * part_a * a.n / b.n)
    variance = np.maximum(variance, a.noise / a.n + b.noise / b.n)
    return t_test_p(gap, variance, np.minimum(a.n, b.n) - 1)


def _contrast(
    in_a: pd.Series, in_b: pd.Series, shares: np.ndarray, baselines: np.ndarray, totals: np.ndarray
) -> dict:
    """Compare two groups, each given as its subjects' names, indexed by their samples' rows."""
    rows = [in_a.index, in_b.index]
    # Half a count of the smaller group, and the same for both, keeps the log of a zero finite.
    half_count = 0.5 / np.minimum(*(totals[group] @ baselines[group] for group in rows))
    means = np.array([shares[group].sum(axis=0) / baselines[group].sum(axis=0) for group in rows])
    change = np.where(means.sum(axis=0) > 0, np.diff(np.log(means + half_count), axis=0)[0], np.nan)
    offset = half_count
    if min(map(len, rows)) > 1:
        # Near zero a log swings with every stray cell, which would hide that a type has vanished.
        # So lift it clear of zero, if nearly all subjects of the other group have plenty.
        values = np.where(baselines > 0, shares / baselines, 0)
        least = np.maximum(*(np.quantile(values[group], 0.1, 0, method="lower") for group in rows))
        offset = np.maximum(half_count, _NEXT_TO_NONE * least - means.min(axis=0))
    a, b = (_Group(shares[group], baselines[group], totals[group], offset) for group in rows)
    gap = np.where(np.isnan(change), np.nan, b.log_mean - a.log_mean)
    n_both = in_a.isin(in_b).sum()
    if n_both and min(len(in_a), len(in_b)) > 1:
        test = np.array("paired" if n_both == len(in_a) == len(in_b) else "partly paired")
        p = _paired_p(gap, a, b, in_a, in_b)
    else:
        test = np.where(np.minimum(a.n, b.n) == 1, "single case", "two groups")
        p = _independent_p(gap, a, b)
    return {
        "n_reference": a.n, "n_condition": b.n, "change": change,
        "test": np.broadcast_to(test, p.shape), "p_value": p, "q_value": benjamini_hochberg(p),
        "mean_reference": a.mean, "mean_condition": b.mean,
    }  # fmt: skip


def compare_samples(
    cohort: Cohort, features: pd.DataFrame, counts: np.ndarray, expected: np.ndarray | None = None
) -> pd.DataFrame:
    """Test each condition against the reference, for each row of ``features``.

    ``counts`` is samples x features, and each sample's are taken as shares of their sum. A group's
    mean is its mean share or, with ``expected`` counts, that over its mean expected share.
    """
    subjects, conditions = cohort.samples["subject"], cohort.samples["condition"]
    totals = counts.sum(axis=1)
    divisor = np.maximum(totals, 1)[:, None]
    shares = counts / divisor
    if expected is None:
        baselines = np.broadcast_to(totals[:, None] > 0, counts.shape).astype(float)
    else:
        baselines, shares = expected / divisor, shares * (expected > 0)
    in_a, tables = subjects[cohort.is_reference], []
    for condition, in_b in subjects[~cohort.is_reference].groupby(conditions, sort=False):
        with np.errstate(divide="ignore", invalid="ignore"):
            contrast = _contrast(in_a, in_b, shares, baselines, totals)
        names = {"condition": condition, "reference": cohort.reference}
        tables.append(pd.DataFrame({**names, **features, **contrast}))
    table = pd.concat(tables, ignore_index=True)
    if not cohort.has_subjects:
        table[["p_value", "q_value"]] = np.nan
    return table.assign(test=table["test"].where(table["p_value"].notna(), "none"))


@dataclass(frozen=True)
class Comparison:
    """Each condition against the reference.

    The first three tables have the columns ``condition``, ``reference``, the cell type or pair,
    ``n_reference`` and ``n_condition`` (subjects), ``change``, ``test``, ``p_value``, ``q_value``
    (Benjamini-Hochberg within the table and condition), ``mean_reference`` and ``mean_condition``.
    ``change`` is the natural log of the ratio of the two means, with half a count added to each.

    Attributes
    ----------
    reference
        The condition that the others are compared with.
    abundance
        Changes in each type's share of the cells.
    contacts
        Changes in each pair's share of the contacts.
    odds
        Changes in each pair's odds: its contacts over those expected, so that 1 is chance.
    drivers
        Each pair's ``change`` in contacts, as the sum of ``from_abundance`` (in the expected
        contacts) and ``from_attraction`` (in the odds), and the larger of them as ``driver``.
    chi
        The paper's chi statistic of each subject outside the reference, for ``contacts`` and
        ``odds``: the root of the summed squared z-scores, over ``n_pairs`` pairs. It describes
        and does not test, and is missing with fewer than two reference subjects.
    """

    reference: str
    abundance: pd.DataFrame
    contacts: pd.DataFrame
    odds: pd.DataFrame
    drivers: pd.DataFrame
    chi: pd.DataFrame


def compare_abundance(
    cells: AnnData, of: str = "cell_type", reference: str | None = None, *, by: str = "condition"
) -> pd.DataFrame:
    """Test changes in the share of each category of ``obs[of]``, such as "niche", across subjects.

    The other parameters and the result are as in :func:`compare_conditions`.
    """
    return _abundance(cells, of, find_cohort(cells, reference, by))


def _abundance(cells: AnnData, of: str, cohort: Cohort) -> pd.DataFrame:
    kinds = obs_columns.cell_types(cells) if of == "cell_type" else obs_columns.column(cells, of)
    counts = obs_columns.tally(cohort.sample_of_cell, kinds).to_numpy()
    return compare_samples(cohort, pd.DataFrame({of: kinds.categories}), counts)


def _common_window(cells: AnnData, condition: pd.Series) -> np.ndarray | None:
    """The (width, height) of the smaller images, if the conditions' images differ in size."""
    corners = pd.DataFrame(obs_columns.positions(cells)[:, :2])
    by_image = corners.groupby(obs_columns.images(cells), observed=True)
    extents = (by_image.max() - by_image.min()).groupby(condition.to_numpy())
    if (extents.mean().max() <= SAME_SIZE * extents.mean().min()).all():
        return None
    return np.asarray(extents.median().min())


def _by_sample(table: pd.DataFrame, sample: pd.Series) -> pd.DataFrame:
    """Sum each pair's contacts, expected contacts, and contacts that have an expectation."""
    table = table.assign(
        sample=sample.reindex(table["image"]).to_numpy(),
        judged=table["contacts"].where(table["expected"].notna(), 0),
    )
    sums = table.groupby(["type_a", "type_b", "sample"], observed=True)
    return sums[["contacts", "judged", "expected"]].sum().unstack(fill_value=0)


def _chi(cohort: Cohort, measures: dict[str, np.ndarray]) -> pd.DataFrame:
    is_case, z = ~cohort.is_reference, {}
    for name, values in measures.items():
        controls, cases = pd.DataFrame(values[~is_case]), pd.DataFrame(values[is_case])
        spread = controls.std(skipna=False)
        z[name] = (cases - controls.mean()) / spread.where(spread > 1e-12)
    usable = (z["contacts"] + z["odds"]).notna()  # the same pairs, so that they can be compared
    chi = {name: np.sqrt((z[name][usable] ** 2).sum(axis=1, min_count=1)) for name in z}
    return cohort.samples[is_case].reset_index(drop=True).assign(**chi, n_pairs=usable.sum(axis=1))


def compare_conditions(
    cells: AnnData,
    reference: str | None = None,
    *,
    by: str = "condition",
    table: pd.DataFrame | None = None,
) -> Comparison:
    """Compare each condition with a reference, across subjects and never across cells.

    A subject's images are pooled into one value, and the groups' means are compared by the t-test
    that suits the design; the manual lists them. Without ``obs["subject"]`` nobody can tell which
    images are independent, so changes are given without p-values.

    Parameters
    ----------
    cells
        With ``obs["cell_type"]``, ``obs["subject"]`` and the column ``by``.
    reference
        By default the condition with a name such as "control" or "non-diabetic", or else the first.
    by
        The column of conditions.
    table
        :func:`interactions` of these cells, if you have it, or want odds ``within`` regions.

    Examples
    --------
    >>> from cisi_helpers.datasets import simulate_cohort
    >>> from cisi_helpers.spatial import compare_conditions
    >>> cells = simulate_cohort(["control"] * 3 + ["late"] * 3, n_cells=3000, markers=False)
    >>> changes = compare_conditions(cells).abundance.set_index("cell_type")
    >>> bool(changes.loc["marginal zone mphs", "change"] < 0)
    True
    """
    cohort, images = find_cohort(cells, reference, by), obs_columns.images(cells)
    sample = obs_columns.one_each(images, cohort.sample_of_cell, "image", "condition").astype(int)
    table = count_contacts(cells) if table is None else table
    if absent := set(sample.index) - set(table["image"].unique()):
        raise InputError(f"The table of interactions lacks the images {listing(sorted(absent))}.")
    wide = alike = _by_sample(table, sample)
    if (window := _common_window(cells, cohort.samples["condition"][sample])) is not None:
        in_windows = count_contacts(cells, table.attrs.get("within"), window)
        alike = _by_sample(in_windows, sample).reindex(wide.index, fill_value=0)
    pairs, counts = wide.index.to_frame(index=False), wide["contacts"].to_numpy().T
    judged, expected = (alike[name].to_numpy().T for name in ("judged", "expected"))
    contacts = compare_samples(cohort, pairs, counts)
    odds = compare_samples(cohort, pairs, judged, expected)
    log_odds = np.log((judged + 0.5) / np.where(expected >= _FEWEST_EXPECTED, expected, np.nan))
    shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    abundance = _abundance(cells, "cell_type", cohort)
    chi = _chi(cohort, {"contacts": shares, "odds": log_odds})
    drivers = contacts[["condition", "reference", "type_a", "type_b", "change"]].assign(
        from_abundance=contacts["change"] - odds["change"], from_attraction=odds["change"]
    )
    by_numbers = drivers["from_abundance"].abs() >= drivers["from_attraction"].abs()
    drivers["driver"] = np.where(by_numbers, "abundance", "attraction")
    drivers = drivers.dropna(ignore_index=True)
    return Comparison(cohort.reference, abundance, contacts, odds, drivers, chi)
