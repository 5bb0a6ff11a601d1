"""``cisi outlines``: cells and their masks to GeoJSON, for QuPath."""

from pathlib import Path
from typing import Annotated

import typer

from cisi_helpers.cli.options import CellsArgument, Columns, column_options
from cisi_helpers.cli.terminal import progress_bar, read_and_report, tell
from cisi_helpers.io.atomic import result_folder


@column_options
def command(
    cells: CellsArgument,
    masks: Annotated[Path, typer.Option(help="The masks in which the cells were measured.")],
    out: Annotated[Path, typer.Option(help="The folder for a GeoJSON file per image.")],
    classes: Annotated[
        str | None, typer.Option(help="The column to colour by, such as niche. Default: the type.")
    ] = None,
    *,
    columns: Columns,
) -> None:
    """Write the cells' outlines, types and values as GeoJSON, which QuPath imports."""
    from cisi_helpers.io.outlines import mask_of_each_image, write_outlines
    from cisi_helpers.names import as_labels, match_names
    from cisi_helpers.plots import category_colours

    with result_folder(out, [cells, masks]) as folder:
        table, colours = read_and_report(cells, columns), {}
        if classes or "cell_type" in table.obs:
            classes = str(match_names([classes or "cell_type"], table.obs, "the cells' columns")[0])
            table.obs[classes] = as_labels(table.obs[classes])
            colours = category_colours(table.obs[classes].cat.categories)
        files = mask_of_each_image(table, masks)
        with progress_bar("Outlines") as progress:
            for done, (image, mask) in enumerate(files.items(), 1):
                path = folder / f"{Path(image).name}.geojson"
                write_outlines(table[table.obs["image"] == image], mask, path, classes, colours)
                progress(done, len(files))
    tell(f"Wrote {len(files):,} file(s) to {out}. In QuPath, drag each onto its open image.")
