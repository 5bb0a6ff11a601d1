"""The reports of ``cisi cluster``, ``cisi annotate`` and ``cisi spatial``."""

from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd
from anndata import AnnData

from cisi_helpers import phenotyping, plots, spatial
from cisi_helpers.book.reports.page import Page, counted, has_positions
from cisi_helpers.errors import listing
from cisi_helpers.names import UNLABELLED
from cisi_helpers.spatial import obs_columns
from cisi_helpers.spatial.obs_columns import tally

_PROFILED_CELLS, _MOST_KINDS, _MOST_TYPES, _MOST_CHANGES = 50_000, 100, 40, 12
_MOST_UNLABELLED = 0.3
_COMPARED = {
    "abundance": ("Cell types", "% of the cells"),
    "contacts": ("Contacts", "% of the contacts"),
    "odds": ("Odds of contact", "Contacts over those expected (1 is chance)"),
    "niches": ("Niches", "% of the cells"),
}
Tables = Mapping[str, pd.DataFrame]


def _kinds(page: Page, cells: AnnData, column: str, values: pd.DataFrame) -> None:
    """Sizes, marker profiles and maps of clusters or cell types."""
    kinds, noun = obs_columns.column(cells, column), column.replace("_", " ")
    counts = tally(obs_columns.images(cells), kinds)
    sizes, homes, shares = counts.sum(), counts.idxmax(), counts.max() / counts.sum()
    page.findings.append(
        f"{cells.n_obs:,} cells fall into {counted(len(sizes), noun)} of {sizes.min():,} to "
        f"{sizes.max():,} cells. The largest is {sizes.idxmax()!r}."
    )
    is_local = (shares > 0.9) & (homes.map(counts.sum(axis=1)) < 0.4 * cells.n_obs) & (sizes >= 50)
    page.flag(
        f"{shares[name]:.0%} of {noun} {name!r} lies in image {homes[name]!r}. Check that it is "
        "biology, and no artefact of staining."
        for name in sizes.index[is_local]
    )
    table = pd.DataFrame({noun: sizes.index, "cells": sizes, "%": 100 * sizes / cells.n_obs})
    if values.shape[1]:
        # A sample, in which the smallest kinds are sure to be.
        rows = np.random.default_rng(0).random(len(kinds)) * len(kinds) < _PROFILED_CELLS
        rows |= pd.Series(kinds.codes).groupby(kinds.codes).cumcount().to_numpy() < 50
        profiles = phenotyping.cluster_profiles(values[rows], kinds[rows]).reindex(sizes.index)
        for name, signed in {"high markers": profiles, "low markers": -profiles}.items():
            table[name] = [", ".join(r[r > 0.5].nlargest(6).index) for _, r in signed.iterrows()]
        shown = profiles[sizes.rank(ascending=False, method="first") <= _MOST_KINDS]
        shown.index = [f"{plots.shorten(name)} ({sizes[name]:,})" for name in shown.index]
        title, label = f"Markers of each {noun}", "SDs above the median of all cells"
        figure = plots.heatmap(shown, title, label=label, diverging=True, limits=(-3, 3))
        page.figure("profiles", figure, f"Medians of {rows.sum():,} cells. Sizes are in brackets.")
        if column == "cluster" and len(unseen := values.columns[profiles.max() <= 0.5]):
            page.findings.append(
                f"No cluster is high in {listing(unseen, 12)}. If their cells matter, give dim "
                "markers more weight with `max_dominance=1`, and leave nuclear stains out with "
                "`ignore=`."
            )
    if len(counts) > 1:
        table["top image"] = homes + shares.map(" ({:.0%})".format)
    page.table(f"Each {noun}", table)
    if has_positions(cells):
        page.figure("map", plots.tissue_map(cells, column, f"The commonest {noun}s on the tissue"))
        figure = plots.category_maps(cells, column, f"Where each {noun} lies")
        page.figure("maps", figure, f"Each {noun} is shown in the image that has most of it.")


def cluster(page: Page, cells: AnnData, values: pd.DataFrame) -> None:
    """Enough to name every cluster. ``values`` are the markers that were clustered."""
    page.title = "Clusters"
    if blank := (cells.obs["cluster"] == "-1").sum():
        page.concerns.append(f"Cluster -1 holds {counted(blank, 'cell')} without any signal.")
    if cells.obs["cluster"].nunique() == 1:
        page.concerns.append("All cells are in one cluster. A smaller `k=` gives more.")
    _kinds(page, cells, "cluster", values)
    k = cells.uns["xshift"]["k"]
    page.findings.append(f"X-shift used K = {k}. Name the clusters in the sheet beside this page.")


def annotate(page: Page, cells: AnnData) -> None:
    """Each type's markers, size and place."""
    page.title, counts = "Cell types", cells.obs["cell_type"].value_counts()
    share = counts.get(UNLABELLED, 0) / cells.n_obs
    if share > _MOST_UNLABELLED:
        page.concerns.append(f"{share:.0%} of the cells are unlabelled. A type may be missing.")
    if len(empty := counts.index[counts == 0].difference([UNLABELLED])):
        page.concerns.append(f"No cell has these types: {listing(empty)}.")
    _kinds(page, cells, "cell_type", cells.to_df())


def _compare(
    page: Page, name: str, values: pd.DataFrame, tests: pd.DataFrame, samples: pd.DataFrame
) -> None:
    """Draw samples x features, for the features whose ``tests`` come nearest to a change."""
    features = tests.filter(["cell_type", "type_a", "type_b", "niche"]).astype(str).to_numpy()
    tests = tests.assign(feature=list(map(" – ".join, features)), size=-tests["change"].abs())
    order = tests.dropna(subset="change").sort_values(["p_value", "size"])["feature"].unique()
    order = order[: _MOST_TYPES if name == "abundance" else _MOST_CHANGES]
    (what, label), found = _COMPARED[name], tests[tests["q_value"] < 0.05]
    n_tested = tests.dropna(subset="q_value")["feature"].nunique()
    title = f"{found['feature'].nunique()} of {n_tested:,} differ at q < 0.05"
    title = f"{what}: {title if n_tested else 'the largest changes, untested'}"
    if len(found) and name != "abundance":  # whose findings are told for each condition
        page.findings.append(f"{title}. The clearest is {order[0]!r}.")
    conditions = [tests["reference"].iloc[0], *tests["condition"].unique()]
    groups = {each: values.loc[samples["condition"] == each, order].T for each in conditions}
    notes = {(row.condition, row.feature): f"q = {row.q_value:.2g}" for row in found.itertuples()}
    ringed = samples.index[samples["doubtful"]]
    if len(order):
        figure = plots.dot_rows(
            groups, title, label, notes, ringed, linear_below=0.01 if name == "contacts" else 0.1
        )
        caption = (
            f"One point per {samples.index.name}. The {len(order)} clearest changes, in order."
        )
        rings = " Rings mark those that may be mislabelled." if len(ringed) else ""
        page.figure(f"conditions_{name}", figure, caption + rings)


def _niche_names(composition: pd.DataFrame) -> pd.Series:
    """Each niche's number with its main type, and with the next if that is a fifth of it."""
    names = {}
    for niche, shares in composition.set_index(composition.columns[0]).iterrows():
        main = shares.nlargest(2)
        names[str(niche)] = f"{niche}: " + " & ".join(main.index[main >= min(0.2, main.max())])
    return pd.Series(names)


def _slips(samples: pd.DataFrame) -> Iterator[str]:
    """What a slip in one row of a sample sheet does to the design, whatever the tissue is like."""
    conditions = samples.groupby("subject")["condition"].agg(list)
    if (is_twice := conditions.map(len) > 1).mean() < 0.25:
        for subject, names in conditions[is_twice].items():
            yield (
                f"Subject {subject!r} has images under {listing(names)}, unlike most. One may be "
                "mislabelled. The tests count it in each."
            )
    if (sizes := samples["condition"].value_counts()).max() >= 3 and len(sizes) > 2:
        for name in sizes.index[sizes == 1]:
            yield f"The condition {name!r} has only one subject. Check its spelling."


def _conditions(page: Page, cells: AnnData, tables: Tables) -> None:
    from cisi_helpers.spatial.conditions import find_cohort
    from cisi_helpers.spatial.label_check import doubtful_labels

    abundance, pairs = tables["conditions_abundance"], tables["interactions"]
    cohort = find_cohort(cells, abundance["reference"].iloc[0], "condition")
    unit, sample = "subject" if cohort.has_subjects else "image", cohort.sample_of_cell
    counts = {"abundance": tally(sample, obs_columns.cell_types(cells))}
    doubts = doubtful_labels(counts["abundance"], cohort.samples["condition"])
    samples = cohort.samples.assign(doubtful=cohort.samples.index.isin(doubts.index))
    page.flag(
        f"{unit.capitalize()} {samples['subject'][row.Index]!r} may be mislabelled. It is given as "
        f"{row.given!r} but looks like {row.likely!r}: {row.share:.1%} of its cells are "
        f"{row.cell_type!r}, against {row.share_given:.1%} in the other {row.given!r} and "
        f"{row.share_likely:.1%} in {row.likely!r}. The tests below use the given label."
        for row in doubts.itertuples()
    )
    page.flag(_slips(samples) if cohort.has_subjects else [])
    for condition, tests in abundance.groupby("condition", sort=False):
        sides = f"{condition!r} ({counted(tests['n_condition'].max(), unit)}) against "
        sides += f"{cohort.reference!r} ({tests['n_reference'].max()})"
        if tests["q_value"].count():
            changes = "; ".join(
                f"{row.cell_type!r}, from {100 * row.mean_reference:.3g}% to "
                f"{100 * row.mean_condition:.3g}% (q = {row.q_value:.2g})"
                for row in tests.nsmallest(2, "p_value").itertuples()
            )
            found = f"{(tests['q_value'] < 0.05).sum()} of {len(tests)} types' shares differ"
            page.findings.append(f"{sides}: {found} at q < 0.05. The clearest: {changes}.")
        else:
            why = "there are too few" if cohort.has_subjects else "`samples=` does not name the"
            page.concerns.append(f"{sides} is not tested, as {why} subjects.")

    home = tally(obs_columns.images(cells), sample).idxmax(axis=1).to_numpy()
    pairs = pairs.assign(judged=pairs["contacts"].where(pairs["expected"] > 0))
    by_pair = pairs.groupby([home[pairs["image"].cat.codes], "type_a", "type_b"], observed=True)
    sums = by_pair[["contacts", "judged", "expected"]].sum().unstack(["type_a", "type_b"])
    counts["contacts"] = sums["contacts"]
    if "conditions_niches" in tables:
        names, tests = _niche_names(tables["niche_composition"]), tables["conditions_niches"]
        counts["niches"] = tally(sample, obs_columns.column(cells, "niche")).rename(columns=names)
        tests = tests.assign(niche=tests["niche"].astype(str).map(names))
        tables = {**tables, "conditions_niches": tests}
    measures = {name: 100 * n.div(n.sum(axis=1), axis=0) for name, n in counts.items()}
    for name, values in (measures | {"odds": sums["judged"] / sums["expected"]}).items():
        if values.columns.nlevels > 1:
            values = values.set_axis(values.columns.map(" – ".join), axis=1)
        _compare(page, name, values, tables[f"conditions_{name}"], samples.rename_axis(unit))


def architecture(page: Page, cells: AnnData, tables: Tables) -> None:
    """Comparisons, odds of contact and niches, from the tables of ``cisi spatial`` by name."""
    page.title, pairs, graph = "Tissue architecture", tables["interactions"], tables["graph"]
    types = obs_columns.cell_types(cells)
    page.findings.append(
        f"{cells.n_obs:,} cells of {counted(len(types.categories), 'type')} make "
        f"{graph['edges'].sum():,} contacts in {counted(len(graph), 'image')}."
    )
    if "conditions_abundance" in tables:
        _conditions(page, cells, tables)
    is_named = (pairs[["type_a", "type_b"]] != UNLABELLED).all(axis=1)
    mixed = pairs[is_named & (pairs["type_a"] != pairs["type_b"])]
    for relation in ("attraction", "avoidance"):
        found = mixed[mixed["relation"] == relation]
        by_pair = found.groupby(["type_a", "type_b"], observed=True)["spatial_q_value"]
        best = by_pair.size()[by_pair.min().sort_values().index].nlargest(2)
        names = "; ".join(f"{a!r} and {b!r} ({counted(n, 'image')})" for (a, b), n in best.items())
        page.findings.append(f"The most consistent {relation}: {names or 'none at q < 0.05'}.")

    common = pd.Series(types).value_counts().index[:_MOST_TYPES].astype(str)
    odds = spatial.pair_matrix(pairs).loc[common, common]
    order, height = spatial.contact_groups(odds).index, 2.4 + 0.2 * len(odds)
    look: dict = {"label": "Log odds of contact", "diverging": True, "limits": (-2, 2)}
    figure = plots.heatmap(odds.loc[order, order], "Which cell types touch", **look, height=height)
    caption = f"The mean of all images, for the {len(odds)} commonest types. Red is above chance."
    page.figure("odds", figure, caption)
    page.figure("types", plots.tissue_map(cells, types, "The commonest cell types"))
    if "niche_composition" in tables:
        table, niche = tables["niche_composition"], cells.obs["niche"]
        rings = table.iloc[:, 1:].set_axis(table.iloc[:, 0])
        main = rings.idxmax(axis=1).astype(str)
        if len(rings) <= 12:
            paint, title = niche.map(_niche_names(table)), "Niches, and their main cell types"
        else:
            paint = pd.Categorical(niche.map(main), types.categories)
            title = f"{len(rings)} niches, in the colour of their main cell type"
        page.figure("niche_maps", plots.tissue_map(cells, paint, title))
        title, label = "What each niche is made of", "Share of the neighbours"
        page.figure("niches", plots.heatmap(rings[order].T, title, label=label))
