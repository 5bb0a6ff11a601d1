"""``cisi spatial``: contacts, niches and the comparison of conditions, as a folder of tables."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from cisi_helpers import io, spatial  # their contents load on first use
from cisi_helpers.cli.cell_types import keep_earlier
from cisi_helpers.cli.options import CellsArgument, Columns, SeedOption, column_options
from cisi_helpers.cli.reports import Report, reported
from cisi_helpers.cli.terminal import progress_bar, read_and_report, tell
from cisi_helpers.errors import InputError, listing
from cisi_helpers.io.atomic import result_folder

if TYPE_CHECKING:
    from anndata import AnnData
    from pandas import DataFrame

FORMAT_VERSION = 1
_CHANGES = ("abundance", "contacts", "odds", "drivers", "chi")
Graph = Literal["delaunay", "gabriel"]
Test = Literal["analytic", "binomial"]


def _read(cells: Path, samples: Path | None, columns: Columns) -> "AnnData":
    table = read_and_report(cells, columns)
    if "spatial" not in table.obsm:
        raise InputError(f"{cells} has no positions. Name their columns with --position X,Y.")
    if "cell_type" not in table.obs:
        raise InputError(
            f"{cells} has no cell types. Name their column with --cell-type, or add them with "
            "`cisi annotate`."
        )
    for role in io.apply_sample_sheet(table, samples) if samples else ():
        tell(f"  {role}: from {samples} ({table.obs[role].nunique():,} different)")
    return table


def _niche_tables(cells: "AnnData", n_niches: int, markers: bool, seed: int) -> dict:
    from cisi_helpers.spatial import obs_columns

    keep_earlier(cells, "niche")
    with progress_bar("Niches") as progress:
        composition = spatial.find_niches(cells, n_niches, random_state=seed, progress=progress)
    image, niche = obs_columns.images(cells), cells.obs["niche"].array
    cell, types = {"cell_id": cells.obs_names, "image": image}, obs_columns.cell_types(cells)
    cell |= dict(zip("xyz", obs_columns.positions(cells).T, strict=False))
    counts = obs_columns.tally(image, niche).rename_axis(index="image", columns="niche")
    shares = counts.div(counts.sum(axis=1), axis=0).unstack()
    tables = {
        "niches": cells.obs[[]].assign(**cell, cell_type=types, niche=niche),
        "niche_composition": composition.reset_index(allow_duplicates=True),
        "niche_abundance": counts.unstack().to_frame("cells").assign(share=shares).reset_index(),
    }
    if markers:
        with progress_bar("Markers by niche") as bar:
            tables["niche_effects"] = spatial.niche_effects(cells, random_state=seed, progress=bar)
    return tables


def _condition_tables(cells: "AnnData", reference: str, pairs: "DataFrame", niches: bool) -> dict:
    comparison = spatial.compare_conditions(cells, reference, table=pairs)
    tables = {f"conditions_{name}": getattr(comparison, name) for name in _CHANGES}
    if niches:
        tables["conditions_niches"] = spatial.compare_abundance(cells, "niche", reference)
    for condition, changes in comparison.abundance.groupby("condition", sort=False):
        tested = changes.dropna(subset="p_value")
        if len(tested):
            first = tested.iloc[0]  # a type's share is known in every subject
            outcome = (
                f"{first.n_condition} against {first.n_reference} subjects ({first.test}); the "
                f"share of {(tested.q_value < 0.05).sum()} of {len(tested)} cell types differs "
                "at q < 0.05"
            )
        elif "subject" in cells.obs:
            outcome = "no p-values, because there are too few subjects"
        else:
            outcome = (
                "no p-values, because the subjects are unknown. Give them with --samples or "
                "--subject; if each image is of another animal, --subject may name the image column"
            )
        tell(f"{condition!r} against the reference {reference!r}: {outcome}.")
    return tables


def _reference(cells: "AnnData", reference: str | None) -> str | None:
    """The condition to compare the others with, if there are any. Checked before the slow work."""
    from cisi_helpers.spatial.conditions import find_cohort

    if reference is None and ("condition" not in cells.obs or cells.obs["condition"].nunique() < 2):
        tell("There are no two conditions to compare. A sample sheet (--samples) can name them.")
        return None
    cohort = find_cohort(cells, reference, "condition")
    names = cohort.samples["subject"]
    if cohort.has_subjects and names.nunique() > cells.obs["subject"].nunique():
        tell(
            "Each condition numbers its subjects from the start, so they count as different ones. "
            "If a number means one individual in several conditions, give it a name that does not "
            "end in a number."
        )
    elif cohort.has_subjects and len(shared := names[names.duplicated()].unique()):
        tell(
            f"Subjects in several conditions are paired: {listing(shared)}. If they are different "
            "individuals, give them different names."
        )
    return cohort.reference


def _write_cells(cells: "AnnData", path: Path) -> None:
    """Under the names that the tables use: squidpy needs distinct images, and a type for all."""
    from cisi_helpers.spatial import obs_columns

    names = {"image": obs_columns.images(cells), "cell_type": obs_columns.cell_types(cells)}
    if "subject" in cells.obs and cells.obs["subject"].notna().all():
        names["subject"] = obs_columns.subjects(cells)
    cells.obs = cells.obs.assign(**names)
    io.write_cells(cells, path)


@reported
@column_options
def command(
    cells: CellsArgument,
    out: Annotated[Path, typer.Option(help="The folder for the tables and cells.h5ad.")],
    samples: Annotated[
        Path | None, typer.Option(help="A sample sheet with the columns image, subject, condition.")
    ] = None,
    reference: Annotated[
        str | None, typer.Option(help="The condition that the others are compared with.")
    ] = None,
    within: Annotated[
        str | None, typer.Option(help="A column of regions: judge chance inside each of them.")
    ] = None,
    graph: Annotated[Graph, typer.Option(help="The kind of contact graph.")] = "delaunay",
    prune: Annotated[bool, typer.Option(help="Drop edges over 3 times the usual.")] = True,
    max_length: Annotated[
        float | None, typer.Option(help="Drop edges over this length, in the positions' unit.")
    ] = None,
    test: Annotated[Test, typer.Option(help="binomial is the CODEX paper's.")] = "analytic",
    permutations: Annotated[
        int | None, typer.Option(min=1, help="Test by shuffling the labels this many times.")
    ] = None,
    niches: Annotated[
        int | None,
        typer.Option(
            min=0,
            max=1000,
            help="How many niches to find; 0 for none.",
            show_default="one per 1,000 cells, from 5 to 100",
        ),
    ] = None,
    niche_markers: Annotated[
        bool, typer.Option("--niche-markers", help="Also test what niche explains of each marker.")
    ] = False,
    seed: SeedOption = 0,
    *,
    columns: Columns,
    report: Report,
) -> None:
    """Find which cell types touch, their niches, and what changes between conditions."""
    from cisi_helpers.names import match_names
    from cisi_helpers.spatial.niches import default_niches

    if niche_markers and niches == 0:
        raise InputError("--niche-markers needs niches, and --niches is 0.")
    with result_folder(out, [cells, samples]) as folder:
        table = _read(cells, samples, columns)
        niches = default_niches(table.n_obs) if niches is None else niches
        within = within and str(match_names([within], table.obs.columns, "the cells' columns")[0])
        reference = _reference(table, reference)
        with progress_bar("Contact graph") as progress:
            spatial.contact_graph(
                table, method=graph, prune=prune, max_length=max_length, progress=progress
            )
        kept = table.uns["contact_graph"]
        tell(f"Kept {kept.edges.sum():,} contacts; pruned {kept.pruned.sum():,} long edges.")
        if not kept.edges.any():
            raise InputError("No two cells touch. Check the image column and --max-length.")
        with progress_bar("Interactions") as progress:
            pairs = spatial.interactions(
                table,
                within=within,
                test=test,
                n_permutations=permutations,
                random_state=seed,
                progress=progress,
            )
        if len(unjudged := pairs["image"][pairs["expected"].isna()].unique()):
            tell(f"These images have no {within}, and so no odds: {listing(unjudged)}.")
        mixed = pairs["relation"][pairs["type_a"] != pairs["type_b"]].value_counts()
        tell(
            f"Of {mixed.sum():,} mixed pairs in all images, {mixed['attraction']:,} attract and "
            f"{mixed['avoidance']:,} avoid each other beyond their own clumping (q < 0.05)."
        )
        tables = {"graph": kept.reset_index(), "interactions": pairs}
        if niches:
            tables |= _niche_tables(table, niches, niche_markers, seed)
        if reference is not None:
            tables |= _condition_tables(table, reference, pairs, niches > 0)
        for name, frame in tables.items():
            io.write_table(frame, folder / f"{name}.csv")
        _write_cells(table, folder / "cells.h5ad")
        settings = {
            "format_version": FORMAT_VERSION, "unit": table.uns.get("spatial_unit"),
            "graph": graph, "prune": prune, "max_length": max_length, "within": within,
            "test": "permutation" if permutations else test, "permutations": permutations,
            "niches": niches, "reference": reference, "seed": seed,
        }  # fmt: skip
        (folder / "spatial_settings.json").write_text(json.dumps(settings, indent=2) + "\n")
    tell(f"Wrote {len(tables)} tables to {out}, and the cells with their graph as cells.h5ad.")
    report("architecture", table, tables)
