"""From composite images to images of proteins, and the cells measured on them.

A first pass finds the cells and measures their composites, to which the panel is adapted. A second
pass decodes the pixels, tile by tile.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import joblib
import numpy as np
from anndata import AnnData

from cisi_helpers.errors import InputError, listing
from cisi_helpers.io import write_cells, write_table
from cisi_helpers.io.atomic import PathLike, check_result, result_folder
from cisi_helpers.io.images import base, pyramid
from cisi_helpers.io.images.base import Box, Image, Window
from cisi_helpers.io.images.codex import CodexRegion
from cisi_helpers.io.images.finding import Study
from cisi_helpers.names import match_names
from cisi_helpers.parallel import Progress
from cisi_helpers.pipeline import measuring, plan
from cisi_helpers.pipeline.plan import ImageWork, Settings
from cisi_helpers.pipeline.run import Outcome, segmented
from cisi_helpers.pipeline.stages import CELLS, MASK, Stages
from cisi_helpers.pipeline.tasks import is_whole, load
from cisi_helpers.sensing.design.metals import metal_key

if TYPE_CHECKING:
    from cisi_helpers.sensing import ImageDecoder, Panel

_PROTEINS, _MASKS = "proteins.ome.tif", "cells_masks"
_METAL_WORD = re.compile(r"(?<![^\W_])([A-Z][a-z]\d{3}|\d{3}[A-Z][a-z]|Y89|89Y)(Di)?(?![^\W_])")
_SPARE_BITS = 13  # of a float's 23: the rest hold 3 digits, and the file is half as large
_RUN = "this run"
_AROUND_A_CELL = 64  # pixels


@dataclass
class Decoded(Outcome):
    """What :func:`decode_images` made: an :class:`Outcome` whose cells hold the proteins.

    Attributes
    ----------
    images : dict
        The OME-TIFF of each image, by the image's name.
    composites : AnnData
        The cells as they were measured before decoding.
    panel : Panel
        The one that decoded them, which by default is adapted and has its ``conjugates``.
    """

    images: dict[str, Path]
    composites: AnnData
    panel: "Panel"


def decode_images(
    images: PathLike | Study,
    panel: "Panel",
    out: PathLike,
    settings: Settings | None = None,
    *,
    context: Sequence[str] | None = None,
    adapt: bool = True,
    raw: bool = False,
    n_threads: int | None = None,
    scheduler: str | None = None,
    progress: Progress = None,
) -> Decoded:
    """Decode the composite images of one staining run, and measure their cells.

    Like :func:`cells_from_images`, it works in tiles, resumes, and leaves out a damaged image.

    Parameters
    ----------
    images, settings, n_threads, scheduler, progress
        As for :func:`cells_from_images`. Cells are never segmented on a composite channel.
    panel : Panel
        One that was designed from images. Its channels are found by name or by metal.
    out : str or Path
        The folder to write: ``NAME.ome.tif`` for each image, ``cells.h5ad``, ``cells_masks`` and,
        after adapting, ``conjugates.csv``.
    context : sequence of str, optional
        The channels that the decoder looks at besides the composites, by name or by number from
        1, where they are not named as in the training images.
    adapt : bool
        Fit the panel to this run. The images are checked against the panel in either case.
    raw : bool
        As for :meth:`Panel.adapt`.

    Returns
    -------
    Decoded
        Its cells also have ``obs["panel_fit"]``, ``uns["panel_fit"]`` and ``var["decoded"]``, and
        after adapting ``obs["unfamiliar"]`` and ``uns["conjugates"]``.
    """
    if (decoder := panel.image_decoder) is None:
        raise InputError(
            "This panel decodes only cells, as it was not designed from images. Measure the cells "
            "with `cisi cells` and decode that table, or give training images to `cisi design`, "
            "with the same barcodes (`barcodes=A.csv`)."
        )
    out, settings = Path(out).expanduser().resolve(), settings or Settings()
    if settings.hot_pixels == "auto":
        settings = replace(settings, hot_pixels=panel.hot_pixels)
    study = plan.open_study(images, settings, n_threads)
    channels = _admit(study, panel, decoder, context)
    works = plan.select_images(study, replace(settings, compensate=False))
    inputs = [*study.inputs, *(path for work in works for path in work.inputs())]
    check_result(out, inputs, folder=True)

    with segmented(study, works, out, n_threads, scheduler, progress, later_passes=2) as run:
        composites, first = run.cells, next(iter(run.images))
        names = {channels[first][channel]: channel for channel in panel.barcodes.index}
        composites.var = composites.var.rename(index=names)
        source = run.images[composites.obs["image"].iloc[0]][0].work.source
        linear = _is_untransformed(source, np.asarray(composites.obsm["spatial"])[0])
        adapted, verdicts = panel.adapt_and_check(composites, raw, linear=linear)
        chosen = adapted if adapt else panel
        # The cell decoder lays out the table, and tells which cells are unfamiliar.
        layout = chosen.decode(composites)
        proteins = layout.var["decoded"].iloc[: panel.barcodes.shape[1]].to_dict()
        others = list(composites.var_names.drop(panel.barcodes.index))
        passed = dict(zip(layout.var_names[len(proteins) :], others, strict=True))
        assert chosen.image_decoder is not None
        job = _Job(chosen.image_decoder, proteins, passed, settings.compensate)
        done = run.each_image(partial(job.decode, channels, joblib.hash(job)))

        tables = [(image, folder / CELLS) for image, folder in done.values()]
        cells = _annotated(measuring.cell_table(tables, settings.compensate), layout)
        cells.obs["panel_fit"] = cells.obs["image"].astype(str).map(verdicts["verdict"])
        cells.uns["panel_fit"] = verdicts.assign(run=_RUN)
        cells.uns["left_out"] = "\n".join(plan.explain(study.failed.items()))
        previews = run.previews()
        with result_folder(out, inputs) as draft:
            if adapt and adapted.conjugates is not None:
                cells.uns["conjugates"] = adapted.conjugates.assign(run=_RUN)
                write_table(cells.uns["conjugates"], draft / "conjugates.csv")
            write_cells(cells, draft / "cells.h5ad")
            run.copy_masks(draft / _MASKS)
            for name, (_, folder) in done.items():
                (folder / _PROTEINS).replace(draft / f"{name}.ome.tif")
    files, masks = {name: out / f"{name}.ome.tif" for name in done}, out / _MASKS
    return Decoded(cells, masks, study.failed, study.notes, previews, files, composites, chosen)


def _is_untransformed(image: Image, cell: np.ndarray) -> bool:
    """An instrument's own file, or whole numbers around a cell, cannot be an arcsinh or a root."""
    if image.metals or isinstance(image, CodexRegion):
        return True
    x, y = (cell[:2] / (image.pixel_size or (1, 1))[::-1]).astype(int).tolist()
    window, _ = base.widen((slice(y, y), slice(x, x)), _AROUND_A_CELL, image.shape)
    pixels = image.read([image.channels.index(name) for name in image.composites] or None, window)
    return bool(pixels.any() and (pixels % 1 == 0).all())


def _annotated(cells: AnnData, layout: AnnData) -> AnnData:
    """The cells of the decoded images, with all that the first pass knew about them."""
    rows = layout.obs["image"].isin(cells.uns["images"].index).to_numpy()
    cells.obs = layout.obs[rows].assign(image=cells.obs["image"].array)
    cells.obsm = {name: values[rows] for name, values in layout.obsm.items()}
    cells.var["decoded"] = layout.var["decoded"]
    return cells


def _admit(
    study: Study, panel: "Panel", decoder: "ImageDecoder", context: Sequence[str] | None
) -> dict[str, dict[str, str]]:
    """Keep the images that the panel can decode. Return what each calls the decoder's channels."""
    if context is not None and len(context) != len(decoder.context):
        raise InputError(
            f"The panel's context is {listing(decoder.context) or 'empty'}, so `context=` must "
            f"name {len(decoder.context)} channel(s), in that order."
        )
    channels, found, study.images = {}, study.images, []
    for image in found:
        with study.attempt(image.name):
            names = _find_channels(image, panel, decoder, context)
            if (size := plan.square_pixel(image)) is None and decoder.pixel_size:
                raise InputError(
                    f"It states no scale, and the panel was trained on pixels of "
                    f"{decoder.pixel_size:g} µm. Pass `pixel_size=` in µm."
                )
            decoder.tiling(size)  # refuses a scale that is too far from its own
            mixed = (names[c] for c in panel.barcodes.index if c not in panel.uncompressed)
            study.images.append(replace(image, composites=tuple(mixed)))
            channels[image.name] = names
    if decoder.pixel_size is None:
        study.notes.append("The training images stated no scale. These are taken to have the same.")
    return channels


def _aliases(name: str) -> list[str]:
    """``CD3_Er170`` also goes by ``CD3`` and by ``Er170``."""
    metal = _METAL_WORD.search(name)
    return [name.replace(metal[0], "").strip("_-. ()"), metal[0]] if metal else []


def _find_channels(
    image: Image, panel: "Panel", decoder: "ImageDecoder", context: Sequence[str] | None
) -> dict[str, str]:
    """The image's name for each of the panel's channels, and for each of its context."""
    metals = image.metals or image.channels
    keys = {
        name: {metal_key(alias) for alias in (name, metal, *_aliases(name))}
        for name, metal in zip(image.channels, metals, strict=True)
    }
    wanted = {channel: panel.names_of(channel) for channel in panel.barcodes.index}
    wanted |= {name: [name, *filter(None, _aliases(name))] for name in map(str, decoder.context)}
    for name, place in zip(decoder.context, plan.pick_channels(image, context), strict=False):
        wanted[name] = [image.channels[place]]
    found, missing = dict[str, str](), []
    for channel, names in wanted.items():
        hits = ([c for c in keys if metal_key(name) in keys[c]] for name in names)
        hit = next(filter(None, hits), [])
        hit = [c for c in hit if metal_key(c) in map(metal_key, names)] or hit
        if len(hit) > 1:
            raise InputError(f"Channel {channel!r} could be {listing(hit)}. Keep one.")
        if hit and hit[0] in found.values():
            raise InputError(f"{hit[0]!r} would stand for two of the panel's channels. Rename it.")
        found |= dict.fromkeys([channel] * len(hit), *hit)
        missing += [] if hit else [" or ".join(names)]
    if missing:
        only_context = found.keys() >= set(panel.barcodes.index)
        advice = " Name the same stain as `context=`." * only_context
        raise InputError(
            f"The panel's channels are missing: {listing(missing)}. "
            f"Found there: {listing(image.channels, 60)}.{advice}"
        )
    return found


@dataclass(frozen=True)
class _Job:
    """The second pass, which is the same for all images."""

    decoder: "ImageDecoder"
    proteins: dict[str, bool]  # whether each is decoded, and not simply its own channel
    passed: dict[str, str]  # the result's name for each other marker, and the composites'
    compensate: bool

    def decode(
        self, channels: dict[str, dict[str, str]], key: str, stages: Stages, found: Path
    ) -> tuple[Image, Path]:
        """Describe an image's proteins, and make the folder with their OME-TIFF and cells."""
        work, folder = stages.work, found / key
        source, names = work.source, (*self.proteins, *self.passed)
        image = Image(name=source.name, files=(), shape=source.shape, channels=names)
        image = replace(image, pixel_size=source.pixel_size, z_step=source.z_step)
        if is_whole(folder / _PROTEINS) and is_whole(folder / CELLS):
            return image, folder
        pixels = stages.pixels()
        reader = partial(self.read, pixels, channels[source.name])
        image = replace(image, shape=pixels.shape, reader=reader)
        if max(image.shape[1:]) > (side := work.side) >= pyramid.TILE:
            side -= 2 * self.decoder.tiling()[0]  # or the margin would cost a row of network tiles
        levels = [_stored(stages, image, folder / "level_0", side)]
        while max(shape := levels[-1].shape[1:]) > pyramid.TILE and min(shape) > 1:
            smaller = pyramid.halved(levels[-1])
            levels.append(_stored(stages, smaller, folder / f"level_{len(levels)}", side))
        measured = ImageWork(levels[0], Settings(nuclei=["1"], compensate=self.compensate), None)
        extras = load(found / CELLS, "diameter", "notes")
        stages.measure(measured, levels[0], found / MASK, folder, extras)
        stages.workers.run(folder / _PROTEINS, pyramid.write_pyramid, levels)
        stages.free_scratch()
        return image, folder

    def read(self, image: Image, names: dict[str, str], wanted: list[int], box: Box) -> np.ndarray:
        """Decode a window with enough around it to leave no seam, plane by plane."""
        margin, step = self.decoder.tiling()
        outer, inner = base.widen(box[1:], margin, image.shape, step)
        stacks = image.read([image.channels.index(name) for name in names.values()], outer, box[0])
        base.require_finite(stacks, names.values())
        pixels = np.empty((len(self.proteins) + len(self.passed), *base.extent(box)), np.float32)
        for z in range(stacks.shape[1]):
            proteins = self.decoder.predict(dict(zip(names, stacks[:, z], strict=True)))
            for place, (protein, is_decoded) in enumerate(self.proteins.items()):
                plane = proteins[protein][inner]
                pixels[place, z] = _rounded(plane) if is_decoded else plane
        if others := match_names(self.passed.values(), image.channels, "the channels"):
            places = [image.channels.index(str(name)) for name in others]
            pixels[len(self.proteins) :] = image.read(places, box[1:], box[0])
        return pixels if wanted == list(range(len(pixels))) else pixels[wanted]


def _rounded(plane: np.ndarray) -> np.ndarray:
    bits = plane.astype(np.float32).view(np.uint32) + (1 << _SPARE_BITS - 1)
    return (bits >> _SPARE_BITS << _SPARE_BITS).view(np.float32)


def _stored(stages: Stages, image: Image, folder: Path, side: int) -> Image:
    """Compute an image once, as a checkpoint per tile, and read it from those."""
    stages.each_tile(folder, image, _store_tile, side=side, suffix=".npy")
    return replace(image, reader=partial(_read_tiles, folder, side))


def _store_tile(image: Image, window: Window, path: Path) -> None:
    np.save(path, image.read(None, window))


def _read_tiles(folder: Path, side: int, channels: list[int], box: Box) -> np.ndarray:
    def parts(axis: slice) -> list[tuple[int, slice]]:
        tiles = range(axis.start // side, -(-axis.stop // side))
        return [(n, slice(max(axis.start - n * side, 0), axis.stop - n * side)) for n in tiles]

    def tile(i: int, rows: slice, j: int, columns: slice) -> np.ndarray:
        return base.read_npy(folder / f"tile_{i}_{j}.npy", channels, (box[0], rows, columns))

    return np.block([[tile(*row, *column) for column in parts(box[2])] for row in parts(box[1])])
