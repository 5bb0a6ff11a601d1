"""The user's settings, and the work that they mean for each image that can share the table."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from math import isqrt
from pathlib import Path
from typing import Any

import numpy as np

from cisi_helpers import imaging
from cisi_helpers.errors import InputError, listing
from cisi_helpers.io.atomic import PathLike
from cisi_helpers.io.images.base import BLANK, DNA, EMPTY, NUCLEAR_DYE, Image, tile_grid
from cisi_helpers.io.images.codex import CodexRegion
from cisi_helpers.io.images.finding import Study, find_images
from cisi_helpers.io.images.masks import choose_mask, index_masks, mask_files
from cisi_helpers.io.images.tiff import read_whole
from cisi_helpers.names import TOTAL_HISTONE, as_list, match_names, name_key
from cisi_helpers.pipeline.tasks import fingerprint

SAME_SCALE = 1.02  # pixel sizes within this factor count as one
_HOT_PIXEL_FILTERS = ("auto", "steinbock", "paper", "none")
_MOST_PLANES, _MOST_PIXELS = 2_000, 10**12
_LEAST_PLANES = 4
_CELL_PIXELS = (3, 300)
_TILE_VOXELS = 1 << 22
_MEMBRANE = re.compile(r"membrane|na.?k.?atpase|^wga|icsk", re.I)
_LEUKOCYTE_MEMBRANE = re.compile(r"(^|[\W_])cd45($|[\W_])(?!r)", re.I)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Choices for :func:`cells_from_images`.

    Parameters
    ----------
    nuclei, membrane : sequence of str, optional
        Channels to segment on, by name or by number from 1. Several are added up. By default
        they are recognised by name. An empty ``membrane`` uses none.
    cell_diameter : float, optional
        In µm, or in pixels where the scale is unknown. By default one size is estimated for the
        whole study.
    masks : path, optional
        A folder of masks from another tool, or the mask of a single image.
    segment : bool
        Segment even if a steinbock project has masks.
    compensate : bool
        Remove the signal that touching cells give each other.
    hot_pixels : {"auto", "steinbock", "paper", "none"}
        "auto" is steinbock's filter for raw ion counts, and none for anything else.
    best_plane : bool
        Use only the sharpest plane of a stack. Stacks of two or three planes always do.
    psf : path or sequence of float, optional
        Deconvolve with this image of a point, or with a Gaussian of these standard deviations:
        (xy,) or (z, xy), in the unit of ``cell_diameter``.
    n_iterations : int
        Of the deconvolution.
    align_on : int, optional
        CODEX: the channel of each cycle, from 1, that shows the same stain in all. 0 turns drift
        correction off.
    flat_field : "auto", "none" or path
        CODEX: estimate the illumination, leave it, or take it from a TIFF with one plane, or
        with one for each channel of a cycle.
    subtract_blanks : bool
        CODEX: subtract the channels named blank.
    tile_size : int, optional
        Pixels along the side of the tiles that are worked on. Smaller ones need less memory.
    """

    nuclei: Sequence[str] | None = None
    membrane: Sequence[str] | None = None
    cell_diameter: float | None = None
    masks: PathLike | None = None
    segment: bool = False
    compensate: bool = False
    hot_pixels: str = "auto"
    best_plane: bool = False
    psf: PathLike | Sequence[float] | None = None
    n_iterations: int = 10
    align_on: int | None = None
    flat_field: PathLike = "auto"
    subtract_blanks: bool = True
    tile_size: int | None = None

    def check(self) -> None:
        """Refuse choices that cannot work on any image."""
        if self.hot_pixels not in _HOT_PIXEL_FILTERS:
            raise InputError(f"`hot_pixels=` must be one of {listing(_HOT_PIXEL_FILTERS)}.")
        if self.masks is not None and self.segment:
            raise InputError("Pass `masks=` or `segment=True`, not both.")
        if self.cell_diameter is not None and not 0 < self.cell_diameter < float("inf"):
            raise InputError(f"`cell_diameter=` must be positive, not {self.cell_diameter}.")
        if self.tile_size is not None and not 32 <= self.tile_size <= 8192:
            raise InputError(f"`tile_size=` must be from 32 to 8192 pixels, not {self.tile_size}.")
        if not 1 <= self.n_iterations <= 1000:
            raise InputError(f"`n_iterations=` must be from 1 to 1000, not {self.n_iterations}.")
        for path in (self.masks, *self.files().values()):
            if path is not None and not Path(path).exists():
                raise InputError(f"There is no file or folder {path}.")

    def files(self) -> dict[str, Path]:
        """The files, other than masks, that these choices name, by option."""
        flat_field = None if self.flat_field in ("auto", "none") else self.flat_field
        named = {"psf": self.psf, "flat_field": flat_field}
        return {option: Path(p) for option, p in named.items() if isinstance(p, str | Path)}


def pick_channels(
    image: Image, chosen: Sequence | None, stated: Sequence = (), guess: Sequence[int] = ()
) -> list[int]:
    """The channels that are chosen by name or number, or else stated, or else guessed."""
    stated = [name for name in stated if name not in image.composites]
    names = stated if chosen is None else as_list(chosen)
    places = []
    for name in map(str, names):
        is_name = name_key(name) in map(name_key, image.channels)
        if not is_name and name.isdecimal() and 1 <= int(name) <= len(image.channels):
            name = image.channels[int(name) - 1]
        places.append(image.channels.index(match_names([name], image.channels, "the channels")[0]))
    return list(guess) if chosen is None and not stated else places


def channel_roles(image: Image) -> tuple[list[int], list[int], list[int]]:
    """The markers, the blanks, and in a run of cycles the later copies of the nuclear stain."""
    skipped = image.skipped if isinstance(image, CodexRegion) else ()
    used = {c: name for c, name in enumerate(image.channels) if c not in skipped}
    if image.cyclic:
        used = {c: name for c, name in used.items() if not EMPTY.match(name)}
    blanks = [c for c, name in used.items() if BLANK.match(name) or EMPTY.match(name)]
    dyes = {
        c: c % image.per_cycle if isinstance(image, CodexRegion) else dye[0].casefold()
        for c, name in used.items()
        if image.cyclic and (dye := NUCLEAR_DYE.search(name))
    }
    repeats = [c for c, dye in dyes.items() if dye == dyes[min(dyes)]][1:]
    return [c for c in used if c not in blanks + repeats], blanks, repeats


def square_pixel(image: Image) -> float | None:
    """The side of an image's pixels in µm, if it is known. A decoder needs them square."""
    if (size := image.pixel_size) and max(size) > SAME_SCALE * min(size):
        raise InputError(
            f"The pixels of {image.name!r} are {size[1]:g} by {size[0]:g} µm, and must be square."
        )
    return size[1] if size else None


def tile_side(depth: int, chosen: int | None = None) -> int:
    """The side of a tile: a multiple of 16, as the tiles of a TIFF must be."""
    side = chosen or min(1024, max(192, isqrt(_TILE_VOXELS // depth)))
    return -(-side // 16) * 16


@dataclass(frozen=True)
class ImageWork:
    """One image, with all that decides its result but the study's cell size."""

    source: Image
    settings: Settings
    mask_file: Path | None

    @property
    def in_3d(self) -> bool:
        """Whether the whole stack is used, and not just its sharpest plane."""
        return self.source.shape[0] >= _LEAST_PLANES and not self.settings.best_plane

    @property
    def side(self) -> int:
        return tile_side(self.source.shape[0] if self.in_3d else 1, self.settings.tile_size)

    @property
    def hot_pixels(self) -> str:
        """The filter that applies to this image."""
        auto = "steinbock" if self.source.raw_ion_counts else "none"
        return self.settings.hot_pixels.replace("auto", auto)

    def fingerprint(self) -> str:
        """The name of its checkpoints, which changes with any of its files."""
        return fingerprint(self, [*self.source.files, *self.inputs()])

    def _called(self, pattern: re.Pattern[str]) -> list[int]:
        names, mixed = self.source.channels, self.source.composites
        return [c for c, name in enumerate(names) if pattern.search(name) and name not in mixed]

    def nuclei(self) -> list[int]:
        """The nuclear channels that the user names, the files recommend, or we recognise."""
        image, called = self.source, self._called
        # Counts of two iridium isotopes add up. A dye that is imaged in every cycle is needed once.
        dna = called(DNA)[: 2 if image.raw_ion_counts else 1]
        only = [0] if len(image.channels) == 1 else []
        guess = called(NUCLEAR_DYE)[:1] or dna or called(TOTAL_HISTONE)[:1] or only
        return pick_channels(image, self.settings.nuclei, image.nuclei, guess)

    def stains(self) -> tuple[list[int], list[int]]:
        """The nuclei and the membranes to segment on."""
        image, nuclei = self.source, self.nuclei()
        guess = self._called(_MEMBRANE) or self._called(_LEUKOCYTE_MEMBRANE)[:1]
        membrane = pick_channels(image, self.settings.membrane, image.membrane, guess)
        if mixed := {image.channels[c] for c in nuclei + membrane} & set(image.composites):
            raise InputError(
                f"Cells are not segmented on composites, such as {listing(sorted(mixed))}. Name "
                "uncompressed channels as `nuclei=` and `membrane=`, or pass `masks=`."
            )
        if not nuclei:
            raise InputError(
                f"No channel is named like a nuclear stain: {listing(image.channels, 60)}. "
                "Pass its name or number as `nuclei=`, or pass `masks=`."
            )
        return nuclei, membrane

    def measured(self) -> list[int]:
        return sorted(channel for role in channel_roles(self.source) for channel in role)

    def point_spread(self) -> np.ndarray | None:
        """The (Z, Y, X) blur to undo, if any."""
        given, image, n_axes = self.settings.psf, self.source, 3 if self.in_3d else 2
        if given is None:
            return None
        if isinstance(given, str | Path):
            psf = read_whole(Path(given))
            if psf.ndim not in (2, 3):
                raise InputError(f"{given} must be (Y, X) or (Z, Y, X), not {psf.shape}.")
            return np.array(psf[len(psf) // 2] if psf.ndim > n_axes else psf, ndmin=3)
        if len(given) not in (1, 2):
            raise InputError("`psf=` takes a file, one width (xy) or two (z,xy).")
        widths = np.array([*given, given[-1]])[-n_axes:]
        if image.pixel_size:
            widths = widths / np.array([image.z_step, *image.pixel_size][-len(widths) :])
        return np.array(imaging.gaussian_psf(widths.tolist()), ndmin=3)

    def __post_init__(self) -> None:
        """Refuse at once what would fail later."""
        source, (depth, height, width) = self.source, self.source.shape
        if depth > _MOST_PLANES or height * width > _MOST_PIXELS:
            limits = f"{_MOST_PLANES:,} planes of {_MOST_PIXELS:.0e} pixels"
            raise InputError(f"It is {source.shape} in (Z, Y, X). The limits are {limits}.")
        if self.in_3d and bool(source.pixel_size) != bool(source.z_step):
            missing = "`z_step=`" if source.pixel_size else "`pixel_size=`"
            raise InputError(f"Only part of its voxel size is known. Pass {missing} in µm.")
        if self.settings.hot_pixels == "paper" and isinstance(source, CodexRegion):
            raise InputError("`hot_pixels=paper` erases all above 500, so it is for IMC only.")
        self.point_spread()
        if self.mask_file is None:
            self.stains()
            if self.settings.cell_diameter:
                self.check_diameter(self.settings.cell_diameter)

    def check_diameter(self, diameter: float) -> None:
        """Refuse a cell size that cannot be right at this image's scale."""
        pixels = diameter / min(self.source.pixel_size or (1,))
        if not _CELL_PIXELS[0] <= pixels <= _CELL_PIXELS[1]:
            raise InputError(
                f"Cells would be {pixels:.3g} pixels wide, and the limits are {_CELL_PIXELS}. "
                "Check `cell_diameter=` and `pixel_size=`, which are in µm."
            )

    def n_tasks(self, later_passes: int = 0) -> int:
        """About how many tasks it takes, for the progress bar."""
        shape, surveys = self.source.shape[1:], 0
        if isinstance(self.source, CodexRegion):
            shape = tuple((np.max(self.source.nominal, axis=0) + shape).astype(int))
            surveys = 3 * len(self.source.tiles)
        n_passes = (1 if self.mask_file else 2) + later_passes
        return surveys + len(tile_grid(shape, self.side)) * n_passes

    def inputs(self) -> list[Path]:
        """The files besides the image that are read."""
        return [*filter(None, [self.mask_file]), *self.settings.files().values()]


def open_study(images: PathLike | Study, settings: Settings, n_threads: int | None) -> Study:
    """Check the choices, and give a study of its own in which a run can note its faults."""
    settings.check()
    if n_threads is not None and n_threads < 1:
        raise InputError(f"`n_threads=` must be 1 or more, not {n_threads}.")
    found = images if isinstance(images, Study) else find_images(images)
    return replace(found, failed=dict(found.failed), notes=list(found.notes))


def select_images(study: Study, settings: Settings) -> list[ImageWork]:
    """The work for each usable image. The others are noted in ``study.failed``."""
    # Workers have other working directories.
    paths: dict[str, Any] = {option: path.absolute() for option, path in settings.files().items()}
    settings = replace(settings, **paths)
    source, works = None if settings.masks is None else Path(settings.masks).absolute(), []
    if not (source or settings.segment):
        folders = list(filter(mask_files, study.mask_folders))
        if len(folders) > 1:
            raise InputError(
                f"The project has several sets of masks: {listing(f.name for f in folders)}. "
                "Pass one folder as `masks=`, or pass `segment=True`."
            )
        asks_to_segment = settings.nuclei or settings.membrane or settings.cell_diameter
        source = folders[0] if folders and not asks_to_segment else None
    if source and source.is_file() and len(study.images) + len(study.failed) > 1:
        raise InputError(f"There are several images, so `masks=` must be a folder, not {source}.")
    own = {file for image in study.images for file in image.files}
    index = index_masks([f for f in mask_files(source) if f not in own]) if source else {}
    for image in study.images:
        with study.attempt(image.name):
            mask = choose_mask(image, index, source) if source and source.is_dir() else source
            works.append(ImageWork(image, settings, mask))
    if not works:
        raise no_image_left(study.failed, study.notes)
    if source:
        study.notes.append(f"Cells are taken from the masks in {source}.")
    else:
        nuclei, membrane = ([works[0].source.channels[c] for c in s] for s in works[0].stains())
        study.notes.append(f"Nuclei: {listing(nuclei)}. Membranes: {listing(membrane) or 'none'}.")
    return _alike(study, works)


def explain(by_image: Iterable[tuple[str, str]], most: int = 100) -> list[str]:
    """One line for each different message, after the images that it is about."""
    names = defaultdict(list)
    for name, message in by_image:
        names[message].append(name)
    return [f"{listing(group, most)}: {message}" for message, group in names.items()]


def no_image_left(failed: dict[str, str], notes: Sequence[str] = ()) -> InputError:
    """The error for a study of which nothing can be used."""
    return InputError("\n".join(["No image could be used.", *explain(failed.items()), *notes]))


def _alike(study: Study, works: list[ImageWork]) -> list[ImageWork]:
    """Keep the images that can share a table: those of the commonest kind."""

    def kind(work: ImageWork) -> tuple[frozenset[str], bool, bool]:
        channels = frozenset(map(name_key, work.source.channels))
        return channels, work.in_3d, work.source.pixel_size is None

    counts = Counter(map(kind, works))
    model = max(works, key=lambda work: (counts[kind(work)], len(work.source.channels)))
    usual, other = kind(model), model.source.name
    for work in (work for work in works if kind(work) != usual):
        channels, in_3d, _ = kind(work)
        names = (*work.source.channels, *model.source.channels)
        if odd := [name for name in names if name_key(name) in channels ^ usual[0]]:
            reason = f"has {listing(odd)}. Run each panel on its own."
        elif in_3d != usual[1]:
            reason = "is a stack. Pass `best_plane=True`."
        else:
            reason = "states its scale. Pass `pixel_size=`."
        study.failed[work.source.name] = f"Only one of it and {other!r} {reason}"
    return [work for work in works if kind(work) == usual]
