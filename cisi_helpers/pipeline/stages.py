"""The stages that lead from one image to its mask and its cells."""

import shutil
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from cisi_helpers import imaging
from cisi_helpers.errors import InputError
from cisi_helpers.io.images import base
from cisi_helpers.io.images.base import Box, Image
from cisi_helpers.io.images.codex import CodexRegion
from cisi_helpers.io.images.masks import open_mask
from cisi_helpers.pipeline import labelling, measuring
from cisi_helpers.pipeline.mosaic import align_tiles
from cisi_helpers.pipeline.plan import ImageWork
from cisi_helpers.pipeline.preview import preview
from cisi_helpers.pipeline.tasks import Arrays, Workers, fingerprint, is_whole, load

CELLS, MASK, PREVIEW = "cells.npz", "mask.tiff", "preview.npz"
_FILTER_REACH = 4


class Stages:
    """One image's stages. Each leaves checkpoints under ``root``, and skips those it finds."""

    def __init__(self, work: ImageWork, workers: Workers, scratch: Path) -> None:
        self.work, self.workers, self.root = work, workers, scratch / work.fingerprint()
        self.notes: list[str] = []
        self.damage: list[str] = []  # parts of the image that were lost
        self._image: Image | None = None

    @property
    def folder(self) -> Path:
        """A tile can turn readable with no change to its files, as when a network drive returns."""
        return self.root / fingerprint(self.damage)

    def find_cells(self, diameter: float) -> Path:
        """Take the image through all stages, and return the folder with its mask and cells."""
        folder = self.folder / fingerprint(diameter)
        if not self.damage and all(is_whole(folder / name) for name in (CELLS, MASK, PREVIEW)):
            return folder
        work, image = self.work, self.prepare()
        folder = self.folder / fingerprint(diameter)
        if given := work.mask_file:
            mask = self._unpacked(open_mask(given), "labels")
            self.workers.run(folder / MASK, labelling.adopt_mask, image, work.side, mask, given)
        else:
            self.segment(image, diameter, folder)
        extras = {"diameter": diameter, "notes": self.notes}
        self.measure(work, image, folder / MASK, folder, extras)
        mask = open_mask(folder / MASK)
        self.workers.run(folder / PREVIEW, preview, work, image, mask, folder / CELLS)
        self.free_scratch()
        return folder

    def free_scratch(self) -> None:
        """Delete the tiles and unpacked pixels of a sound image, whose results are complete."""
        if not self.damage:
            self._image = None
            shutil.rmtree(self.root / "unpacked", ignore_errors=True)
            for checkpoint in self.folder.rglob("tile_*"):
                checkpoint.unlink()

    def prepare(self) -> Image:
        """Stitch or unpack the image, choose its plane, and have it corrected as it is read."""
        if self._image:
            return self._image
        work, image, self.notes = self.work, self.work.source, []
        if isinstance(image, CodexRegion):
            image, self.damage = align_tiles(image, work, self.workers, self.root, self.notes)
        image = self._unpacked(image, "pixels")
        if (name := work.hot_pixels) != "none":
            despeckle = imaging.erase_hot_pixels if name == "paper" else imaging.clip_hot_pixels
            image = replace(image, reader=partial(_filtered, image, despeckle, _FILTER_REACH))
        if image.shape[0] > 1 and not work.in_3d:
            guide = [0] if work.mask_file else work.stains()[0]
            plane = int(self._find("plane", labelling.choose_plane, image, guide)["plane"])
            self.notes.append(f"Plane {plane + 1} is the sharpest, and the only one used.")
            reader = partial(_one_plane, image, plane)
            image = replace(image, shape=(1, *image.shape[1:]), reader=reader)
        if (psf := work.point_spread()) is not None:
            deblur = partial(imaging.deconvolve, psf=psf, n_iterations=work.settings.n_iterations)
            image = replace(image, reader=partial(_filtered, image, deblur, 2 * max(psf.shape[1:])))
        self._image = image
        return image

    def pixels(self) -> Image:
        """The prepared image, with the blanks taken off each pixel as they are off each cell."""
        image = self.prepare()
        if isinstance(image, CodexRegion) and self.work.settings.subtract_blanks:
            return replace(image, reader=partial(measuring.read_less_blanks, image))
        return image

    def cell_size(self) -> float:
        """The diameter of this image's cells, or NaN without nuclei."""
        size = self._find("size", labelling.cell_size, self.prepare(), self.work.stains()[0])
        return float(size["diameter"])

    def segment(self, image: Image, diameter: float, folder: Path) -> None:
        """Label each tile with its surroundings, and join the tiles into one mask."""
        self.work.check_diameter(diameter)
        stains, reach = self.work.stains(), int(np.ceil(diameter / min(image.pixel_size or (1,))))
        options = {"cell_diameter": diameter, "voxel_size": image.voxel_size}
        if max(image.shape[1:]) > self.work.side:
            options |= self._find(folder.name, labelling.common_scale, image, stains[0], diameter)
        tiles = self.each_tile(
            folder / "labels", image, labelling.segment_tile, stains, reach, options
        )
        self.workers.run(folder / MASK, labelling.join_tiles, image, self.work.side, tiles)

    def measure(
        self, work: ImageWork, image: Image, mask: Path, folder: Path, extras: Arrays
    ) -> None:
        """Add up each cell's pixels tile by tile, and take the means."""
        options = (open_mask(mask), work.measured(), work.settings.compensate, bool(work.mask_file))
        sums = self.each_tile(folder / "sums", image, measuring.measure_tile, *options).values()
        if self.work.fingerprint() != self.root.name:
            raise InputError("Its files changed while they were being read. Run the command again.")
        scale = image.voxel_size or (1.0,) * (3 if work.in_3d else 2)
        self.workers.run(folder / CELLS, measuring.gather_cells, work, scale, list(sums), extras)

    def _find(self, name: str, function: Callable, *arguments: object) -> Arrays:
        """The result of a small step."""
        return load(self.workers.run(self.folder / f"{name}.npz", function, *arguments))

    def each_tile(
        self,
        folder: Path,
        image: Image,
        step: Callable,
        *arguments: object,
        side: int = 0,
        suffix: str = ".npz",
    ) -> dict:
        """Do ``step(image, window, *arguments)`` on every tile, and return their checkpoints."""
        tiles = base.tile_grid(image.shape, side or self.work.side)
        paths = {tile: folder / f"tile_{tile[0]}_{tile[1]}{suffix}" for tile in tiles}
        self.workers.run_all({paths[t]: partial(step, image, tiles[t], *arguments) for t in tiles})
        return paths

    def _unpacked(self, image: Image, name: str) -> Image:
        """Decode an image once, if reading any tile of it would decode far more."""
        is_one_block = image.interleaved and image.band_rows >= image.shape[1]
        is_large = max(image.band_rows, image.shape[2]) > 2 * self.work.side
        if not (image.band_rows and (is_one_block or is_large)):
            return image
        folder, channels = self.root / "unpacked", range(len(image.channels))
        groups = [channels] if image.interleaved else [range(c, c + 1) for c in channels]
        copies = {folder / f"{name}_{g[0]}.npy": partial(base.unpack, image, g) for g in groups}
        readers = [partial(base.read_npy, path) for path in self.workers.run_all(copies)]
        reader = readers[0] if image.interleaved else partial(base.read_each, readers)
        return replace(image, reader=reader)


def _filtered(image: Image, correct: Callable, reach: int, channels: list, box: Box) -> np.ndarray:
    """Read through a correction that looks ``reach`` pixels around."""
    outer, inner = base.widen(box[1:], reach, image.shape)
    stacks = image.read(channels, outer, box[0])
    return np.array([correct(stack)[:, *inner] for stack in stacks], np.float32)


def _one_plane(image: Image, plane: int, channels: list[int], box: Box) -> np.ndarray:
    return image.read(channels, box[1:], slice(plane, plane + 1))
