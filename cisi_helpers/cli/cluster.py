"""``cisi cluster``: X-shift clusters, and a sheet in which to name them."""

from pathlib import Path
from typing import Annotated

import typer

from cisi_helpers.cli.cell_table import put_column, read_and_report
from cisi_helpers.cli.options import CellsArgument, Columns, SeedOption, column_options, split_names
from cisi_helpers.cli.terminal import progress_bar, tell
from cisi_helpers.errors import InputError


def _sheet_beside(out: Path, cells: Path) -> Path:
    """Where the sheet goes. One in which someone has typed names is never replaced."""
    from cisi_helpers.io.atomic import companion, refuse_overwrite
    from cisi_helpers.io.tables import read_table
    from cisi_helpers.phenotyping.cluster_names import names_by_cluster

    sheet = companion(out, "_names.csv")
    refuse_overwrite(sheet, [cells])
    if sheet.exists():
        try:
            is_blank = names_by_cluster(read_table(sheet, text=True)).isna().all()
        except InputError:
            is_blank = False
        if not is_blank:
            raise InputError(f"{sheet} has been edited. Move it, or choose another --out.")
    return sheet


@column_options
def command(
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
    seed: SeedOption = 0,
    *,
    columns: Columns,
) -> None:
    """Cluster cells with X-shift, and write a sheet in which to name the clusters."""
    import numpy as np
    import pandas as pd

    from cisi_helpers.io.cells import check_output, write_cells
    from cisi_helpers.io.tables import write_table
    from cisi_helpers.names import match_names
    from cisi_helpers.phenotyping import XShift, cluster_sheet

    check_output(out, [cells])
    sheet = _sheet_beside(out, cells)
    table = read_and_report(cells, columns)
    ignored = match_names(split_names(ignore), table.var_names, "the cells' markers")
    expression = table.to_df().drop(columns=ignored)
    values = expression if cofactor is None else np.arcsinh(expression / cofactor)
    with progress_bar("Clustering") as progress:
        model = XShift(k, metric, max_dominance, random_state=seed).fit(values, progress=progress)

    clusters = pd.Series(model.labels_, dtype="category")
    put_column(table, "cluster", clusters.cat.rename_categories(str))
    table.uns["xshift"] = {"k": model.k_, "sweep": model.sweep_.reset_index()}
    names = cluster_sheet(expression, clusters)
    write_cells(table, out, [cells])
    write_table(names, sheet, inputs=[cells])
    tell(f"Found {model.n_clusters_} clusters at K = {model.k_}.")
    if blank := np.count_nonzero(model.labels_ < 0):
        tell(f"{blank:,} cells have no signal, and are in cluster -1.")
    tell(f"Wrote {out}. Type names into {sheet}, and give it to `cisi annotate --names`.")
