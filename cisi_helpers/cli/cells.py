"""``cisi cells``: images to masks and a cell table."""

from pathlib import Path
from typing import Annotated

import typer

from cisi_helpers import pipeline  # its contents load on first use
from cisi_helpers.cli.image_options import ImageOptions, image_options, raise_failures
from cisi_helpers.cli.reports import Report, reported
from cisi_helpers.cli.terminal import progress_bar, tell
from cisi_helpers.errors import listing


@reported
@image_options
def command(
    images: Annotated[
        Path,
        typer.Argument(
            help="A TIFF or IMC file, a folder of them, folders with a TIFF per marker, a "
            "steinbock project or a CODEX experiment."
        ),
    ],
    out: Annotated[
        Path, typer.Option(help="The cell table: .h5ad, .csv or .parquet. Masks go beside it.")
    ],
    *,
    report: Report,
    reading: ImageOptions,
) -> None:
    """Correct, segment and measure images. Run it again to resume after an interruption."""
    settings, study = reading.settings(), reading.study(images)
    with progress_bar("Finding cells") as progress:
        outcome = pipeline.cells_from_images(
            study, out, settings, **reading.workers(), progress=progress
        )
    cells = outcome.cells
    for note in outcome.notes:
        tell(note)
    tell(f"Markers: {listing(cells.var_names, 60)}.")
    tell(
        f"Wrote {cells.n_obs:,} cells from {len(cells.uns['images']):,} image(s) to {out}, with "
        f"{cells.obsm['spatial'].shape[1]}D positions in {cells.uns['spatial_unit']}. "
        f"The masks are in {outcome.masks}."
    )
    report("cells", outcome)
    advice = "Put that right and run the command again: finished images are not redone."
    raise_failures(outcome.failed, "The table lacks these:", advice)
