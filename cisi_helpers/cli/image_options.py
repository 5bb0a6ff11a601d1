"""The options of the commands that read images: ``cisi cells``, ``design`` and ``decode``."""

import functools
import gc
import logging
import re
from collections.abc import Callable
from dataclasses import dataclass, fields
from inspect import Parameter, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cisi_helpers.cli.options import Columns, replace_parameter, split_names, under
from cisi_helpers.errors import InputError

if TYPE_CHECKING:
    from cisi_helpers.io import Study
    from cisi_helpers.pipeline import Settings

_FILES, _CELLS = "Images: what the files do not say", "Images: cells"
_PIXELS, _CODEX, _WORK = "Images: corrections", "Images: CODEX cycle folders", "Images: running"
_CHANNELS = "A file of channel names, or the names with commas between."
_TABLE = re.compile(r"\.(txt|csv|tsv|xlsx?|ods)$", re.IGNORECASE)


@dataclass
class ImageOptions:
    """How to read, correct and segment images. Each field is an option."""

    nuclei: Annotated[
        str | None, under(_CELLS, "Nuclear channels, by name or number, with commas between.")
    ] = None
    membrane: Annotated[str | None, under(_CELLS, "Membrane channels, or 'none'.")] = None
    cell_diameter: Annotated[
        float | None, under(_CELLS, "In µm (pixels without a scale). By default one per study.")
    ] = None
    masks: Annotated[Path | None, under(_CELLS, "Another tool's masks: a folder or file.")] = None
    segment: Annotated[
        bool, under(_CELLS, "Segment even if a steinbock project has masks.", "--segment")
    ] = False
    compensate: Annotated[
        bool, under(_CELLS, "Remove spillover between cells, after decoding.", "--compensate")
    ] = False
    channel_names: str | None = None  # its flags depend on the command
    pixel_size: Annotated[float | None, under(_FILES, "Width of a pixel in µm.")] = None
    z_step: Annotated[float | None, under(_FILES, "Distance between planes in µm.")] = None
    axes: Annotated[str | None, under(_FILES, "Order of a TIFF's axes, such as CZYX.")] = None
    hot_pixels: Annotated[
        str, under(_PIXELS, "steinbock, paper, none, or auto: steinbock for raw ion counts.")
    ] = "auto"
    best_plane: Annotated[
        bool, under(_PIXELS, "Use only the sharpest plane of each stack.", "--best-plane")
    ] = False
    deconvolve: Annotated[
        str | None,
        under(_PIXELS, "A TIFF of the point spread function, or its SD in µm: XY or Z,XY."),
    ] = None
    iterations: Annotated[int, under(_PIXELS, "Iterations of the deconvolution.")] = 10
    grid: Annotated[str | None, under(_CODEX, "Tiles as COLUMNSxROWS, such as 7x9.")] = None
    overlap: Annotated[float | None, under(_CODEX, "Overlap of the tiles, such as 0.3.")] = None
    tile_order: Annotated[str | None, under(_CODEX, "snake or rows.")] = None
    align_on: Annotated[
        int | None, under(_CODEX, "Channel with the same stain in every cycle, or 0 for none.")
    ] = None
    flat_field: Annotated[str, under(_CODEX, "auto, none, or a TIFF of the flat field.")] = "auto"
    subtract_blanks: Annotated[bool, under(_CODEX, "Subtract the blank cycles.")] = True
    tile_size: Annotated[int | None, under(_WORK, "Side of a tile of work, in pixels.")] = None
    threads: Annotated[int | None, under(_WORK, "Tiles at once (one per core, up to 8).")] = None
    scheduler: Annotated[
        str | None, under(_WORK, "Address of a Dask scheduler, such as tcp://127.0.0.1:8786.")
    ] = None

    def study(self, images: Path) -> "Study":
        """Find the images, and ready this process for work on them."""
        from cisi_helpers.io import find_images

        gc.set_threshold(700)  # Python's own again: only a collection frees a TIFF's strip table
        # Dask logs a traceback for each lost connection, which our error says in one line.
        logging.getLogger("distributed.client").disabled = True
        names = self.channel_names
        return find_images(
            images,
            channels=names if _TABLE.search(names or "") else channel_list(names),
            axes=self.axes,
            pixel_size=self.pixel_size,
            z_step=self.z_step,
            grid=None if self.grid is None else _grid(self.grid),
            overlap=self.overlap,
            tile_order=self.tile_order,
        )

    def settings(self) -> "Settings":
        from cisi_helpers.pipeline import Settings

        field = self.flat_field
        return Settings(
            nuclei=channel_list(self.nuclei),
            membrane=channel_list(self.membrane),
            cell_diameter=self.cell_diameter,
            masks=self.masks,
            segment=self.segment,
            compensate=self.compensate,
            hot_pixels=self.hot_pixels.lower(),
            best_plane=self.best_plane,
            psf=None if self.deconvolve is None else _psf(self.deconvolve),
            n_iterations=self.iterations,
            align_on=self.align_on,
            flat_field=field.lower() if field.lower() in ("auto", "none") else field,
            subtract_blanks=self.subtract_blanks,
            tile_size=self.tile_size,
        )

    def workers(self) -> dict[str, Any]:
        return {"n_threads": self.threads, "scheduler": self.scheduler}

    def table_columns(self, table: Path, columns: Columns, **others: object) -> Columns:
        """The choices for a cell table, which takes no other option of images than their scale."""
        given = {f.name: getattr(self, f.name) != f.default for f in fields(self)}
        del given["pixel_size"]
        advice = f" For its images, name {table / 'img'}." * (table / "img").is_dir()
        refuse_options(given | others, f"{table} is a cell table", advice)
        return columns | ({} if self.pixel_size is None else {"pixel_size": self.pixel_size})


def refuse_options(options: dict[str, object], reason: str, advice: str = "") -> None:
    """Refuse those that were given, and would have no effect on this kind of input."""
    if given := [f"`{name}=`" for name, value in options.items() if value not in (None, False)]:
        raise InputError(f"{reason}, so leave out {', '.join(given)}.{advice}")


def image_options(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the fields of :class:`ImageOptions`. It receives them together as ``reading``.

    ``--channels`` is also ``--channel-names``, and only that if the command has its own.
    """
    own = signature(command).parameters
    flags = ["--channels"] * ("channels" not in own) + ["--channel-names"]
    kinds = {field.name: (field.type, field.default) for field in fields(ImageOptions)}
    kinds["channel_names"] = Annotated[str | None, under(_FILES, _CHANNELS, *flags)], None
    added = [
        Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=kind)
        for name, (kind, default) in kinds.items()
    ]

    @functools.wraps(command)
    def with_images(**arguments: Any) -> None:
        reading = ImageOptions(*(arguments.pop(option.name) for option in added))
        command(**arguments, reading=reading)

    return replace_parameter(with_images, "reading", added)


def raise_failures(failed: dict[str, str], lead: str, advice: str) -> None:
    """End a command whose result lacks some images."""
    from cisi_helpers.pipeline.plan import explain

    if failed:
        raise InputError("\n".join([lead, *explain(failed.items()), advice]))


def channel_list(text: str | None) -> list[str] | None:
    """The channels in an option. 'none' is an empty list, and no option is None."""
    return None if text is None else [] if text.lower() == "none" else split_names(text)


def _psf(text: str) -> Path | tuple[float, ...]:
    try:
        return tuple(map(float, split_names(text)))
    except ValueError:
        return Path(text)


def _grid(text: str) -> tuple[int, int]:
    if not (sizes := re.fullmatch(r"\s*(\d+)\s*[x×]\s*(\d+)\s*", text, re.IGNORECASE)):
        raise InputError(f"--grid must be COLUMNSxROWS, such as 7x9, not {text!r}.")
    return int(sizes[1]), int(sizes[2])
