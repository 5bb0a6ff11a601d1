"""The commands on cell types: ``cisi cluster`` and ``cisi annotate``."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from cisi_helpers import io, phenotyping  # their contents load on first use
from cisi_helpers.cli.options import (
    CellsArgument,
    Columns,
    SeedOption,
    column_options,
    split_names,
    under,
)
from cisi_helpers.cli.reports import Report, reported
from cisi_helpers.cli.terminal import progress_bar, read_and_report, tell
from cisi_helpers.errors import InputError, listing
from cisi_helpers.io.atomic import companion, result_file

if TYPE_CHECKING:
    import pandas as pd
    from anndata import AnnData

_GATES, _LABELLED, _NAMES = "From gates", "From labelled cells", "From named clusters"
_PAPER_GATES = "Using the gates of the CISI-IMC paper, which are meant for a titrated IMC panel."


def keep_earlier(cells: "AnnData", name: str) -> None:
    """Copy a column of ``obs`` that is about to be replaced, if there is one, to a new name."""
    kept = name
    while kept in cells.obs:
        kept = f"previous_{kept}"
    if kept != name:
        cells.obs[kept] = cells.obs[name]
        tell(f"The earlier column '{name}' is kept as '{kept}'.")


def _put_column(cells: "AnnData", name: str, values: "pd.Series") -> None:
    keep_earlier(cells, name)
    cells.obs[name] = values.array


@reported
@column_options
def cluster(
    cells: CellsArgument,
    out: Annotated[Path, typer.Option(help="The cells with their cluster: h5ad, CSV or Parquet.")],
    k: Annotated[
        int | None, typer.Option(help="Neighbours per density; more gives fewer clusters.")
    ] = None,
    ignore: Annotated[
        str,
        typer.Option(help="Markers to keep in the table but not cluster on, such as DNA1,DNA2."),
    ] = "",
    metric: Annotated[str, typer.Option(help="angular or euclidean.")] = "angular",
    cofactor: Annotated[
        float | None, typer.Option(min=1e-9, help="Cluster on arcsinh(value / cofactor).")
    ] = None,
    max_dominance: Annotated[
        float, typer.Option(help="Scale markers down to this multiple of the median marker.")
    ] = 5.0,
    merge_slices: Annotated[
        bool, typer.Option(help="Merge clusters that are only slices of one population.")
    ] = True,
    seed: SeedOption = 0,
    *,
    columns: Columns,
    report: Report,
) -> None:
    """Cluster cells with X-shift, and write a sheet in which to name the clusters."""
    import numpy as np
    import pandas as pd

    from cisi_helpers.names import match_names

    io.check_output(out, [cells])
    sheet = companion(out, "_names.csv")
    # The inner block ends first, so names typed into the sheet meanwhile save both old files.
    with result_file(out, [cells]) as draft, result_file(sheet, [cells]) as sheet_draft:
        table = read_and_report(cells, columns)
        ignored = match_names(split_names(ignore), table.var_names, "the cells' markers")
        expression = table.to_df().drop(columns=ignored)
        values = expression if cofactor is None else np.arcsinh(expression / cofactor)
        model = phenotyping.XShift(
            k, metric, max_dominance, random_state=seed, merge_slices=merge_slices
        )
        with progress_bar("Clustering") as progress:
            clusters = pd.Series(model.fit_predict(values, progress=progress), dtype="category")

        _put_column(table, "cluster", clusters.cat.rename_categories(str))
        table.uns["xshift"] = {"k": model.k_, "sweep": model.sweep_.reset_index()}
        io.write_cells(table, draft)
        io.write_table(phenotyping.cluster_sheet(expression, clusters), sheet_draft)

    noun = "cluster" if model.n_clusters_ == 1 else "clusters"
    tell(f"Found {model.n_clusters_} {noun} at K = {model.k_}.")
    if blank := np.count_nonzero(model.labels_ < 0):
        tell(f"Cells without any signal are in cluster -1: {blank:,}.")
    tell(f"Wrote {out}. Type names into {sheet}, and give it to `cisi annotate --names`.")
    report("cluster", table, values)


def _from_examples(table: "AnnData", examples: "AnnData", **options: Any) -> "pd.DataFrame":
    from cisi_helpers.phenotyping.annotation import shared_markers

    if "cell_type" not in examples.obs:
        raise InputError(
            f"Name the labels' column with --labels. The columns are {listing(examples.obs, 30)}."
        )
    cells = table.to_df()
    known = cells if examples is table else examples.to_df()
    if unused := set(known.columns) - set(shared_markers(cells, known)):
        tell(f"Only the labelled cells have {listing(sorted(unused))}, so these are not used.")
    return phenotyping.types_from_examples(cells, known, examples.obs["cell_type"], **options)


def _without_unfamiliar(found: "pd.DataFrame", flags: "pd.Series") -> "pd.DataFrame":
    """Cells that 'cisi decode' could not place must not pass for a known type."""
    unfamiliar = flags.astype(str).str.lower().isin(["true", "1"]).to_numpy()
    types = found["cell_type"].astype("category")
    categories = types.cat.categories.union([phenotyping.UNLABELLED], sort=False)
    tell(f"{unfamiliar.sum():,} cells are marked unfamiliar, and stay unlabelled.")
    found = found.assign(cell_type=types.cat.set_categories(categories))
    found.loc[unfamiliar] = None
    return found.fillna({"cell_type": phenotyping.UNLABELLED})


@reported
@column_options
def annotate(
    cells: CellsArgument,
    out: Annotated[Path, typer.Option(help="The cells with their type: h5ad, CSV or Parquet.")],
    gates: Annotated[
        Path | None,
        under(_GATES, "A table of cell_type, marker, above, below. By default, the paper's."),
    ] = None,
    raw_thresholds: Annotated[
        bool, under(_GATES, "Thresholds are in the table's unit, not scaled from 0 to 1.")
    ] = False,
    forest: Annotated[
        bool, under(_GATES, "Let a forest decide the cells that narrowly miss a gate.")
    ] = True,
    labelled: Annotated[
        Path | None, under(_LABELLED, "Cells of known type. Give CELLS again to fill its gaps.")
    ] = None,
    labels: Annotated[
        str | None, under(_LABELLED, "Their column of types, if it is not found by name.")
    ] = None,
    rescale: Annotated[
        bool, under(_LABELLED, "Match each marker's brightness between the two tables.")
    ] = False,
    names: Annotated[
        Path | None, under(_NAMES, "A table of cluster and cell_type, as 'cisi cluster' writes.")
    ] = None,
    clusters: Annotated[str, under(_NAMES, "The cells' column of clusters.")] = "cluster",
    min_probability: Annotated[
        float, typer.Option(min=0, max=1, help="The forest's votes that a type must exceed.")
    ] = 0.5,
    seed: SeedOption = 0,
    *,
    columns: Columns,
    report: Report,
) -> None:
    """Give cells a type, from gates, from labelled cells, or from a table of cluster names."""
    from cisi_helpers.names import match_names
    from cisi_helpers.phenotyping.gates import checked_gates

    if sum(source is not None for source in (gates, labelled, names)) > 1:
        raise InputError("Give only one of --gates, --labelled and --names.")
    if labelled is None and (labels or rescale):
        raise InputError("--labels and --rescale go with --labelled.")
    inputs = [cells, gates, labelled, names]
    io.check_output(out, inputs)
    label_column = {"cell_type": [labels]} if labels else {}
    fills_gaps = labelled is not None and labelled.resolve() == cells.resolve()
    voting: dict = {"min_probability": min_probability, "random_state": seed}

    with result_file(out, inputs) as draft:
        own_gates = None if gates is None else checked_gates(io.read_table(gates))
        # A gated marker that no cell carries is constant, and must still be read as a marker.
        gated = (phenotyping.paper_gates() if own_gates is None else own_gates)["marker"]
        expected = gated if labelled is None and names is None else ()
        table = read_and_report(cells, columns | label_column if fills_gaps else columns, expected)
        if names is not None:
            [column] = match_names([clusters], table.obs, "the cells' columns (see --clusters)")
            sheet = io.read_table(names, text=True)
            found = phenotyping.name_clusters(table.obs[column], sheet).to_frame()
        elif labelled is not None:
            examples = table if fills_gaps else read_and_report(labelled, label_column)
            found = _from_examples(table, examples, rescale=rescale, **voting)
        else:
            if own_gates is None:
                if not phenotyping.gates_fit(phenotyping.paper_gates(), table.var_names):
                    raise InputError(
                        f"The paper's gates need {listing(gated.unique(), 20)}. For other markers "
                        "give your own --gates, --labelled cells, or the --names of clusters."
                    )
                tell(_PAPER_GATES)
            options = {"raw_thresholds": raw_thresholds, "forest": forest}
            found = phenotyping.types_from_gates(table.to_df(), own_gates, **options, **voting)

        if "unfamiliar" in table.obs:
            found = _without_unfamiliar(found, table.obs["unfamiliar"])
        _put_column(table, "cell_type", found["cell_type"])
        if "probability" in found:
            _put_column(table, "type_probability", found["probability"])
        io.write_cells(table, draft)

    for name, count in found["cell_type"].value_counts().items():
        tell(f"{count:>10,}  {count / table.n_obs:6.1%}  {name}")
    tell(f"Wrote {out}.")
    report("annotate", table)
