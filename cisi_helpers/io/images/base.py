"""What all image formats have in common: channels, and the windows in which they are read."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import numpy as np

from cisi_helpers.errors import InputError, listing, reading
from cisi_helpers.names import name_key

IRIDIUM = re.compile(r"Ir\W?19[13]|19[13]\W?Ir", re.IGNORECASE)
DNA = re.compile(rf"{IRIDIUM.pattern}|iridium|(^|[\W_])dna[\W_]?\d*($|[(_])", re.I)
NUCLEAR_DYE = re.compile(r"dapi|hoechst|hochst|draq|syto|dsdna|^nucle(i|us|ar)(?![a-z])", re.I)
BLANK = re.compile(r"blank(?![a-z]{2})", re.I)
EMPTY = re.compile(r"empty(?![a-z]{2})", re.I)

Window = tuple[slice, slice]
Box = tuple[slice, slice, slice]


@dataclass(frozen=True, kw_only=True)
class Image:
    """An image whose pixels stay on disk until :meth:`read` asks for some. Lengths are in µm."""

    name: str
    files: tuple[Path, ...]
    shape: tuple[int, int, int]  # (Z, Y, X), with Z = 1 for a flat image
    channels: tuple[str, ...]
    pixel_size: tuple[float, float] | None = None  # (y, x)
    z_step: float | None = None
    raw_ion_counts: bool = False
    metals: tuple[str, ...] = ()  # of the channels of a raw IMC file
    cyclic: bool = False  # stained in cycles, so that there are blanks and repeats of the nuclei
    nuclei: tuple[str, ...] = ()  # the stains that the files recommend for segmentation
    membrane: tuple[str, ...] = ()
    composites: tuple[str, ...] = ()  # channels of several proteins, which are never segmented on
    reader: Callable[[list[int], Box], np.ndarray] | None = None  # gives (C, Z, Y, X) pixels
    band_rows: int = 0  # above 0, the format is decoded in bands of this height and the full width
    interleaved: bool = False  # all channels are decoded to get one
    coverage: Callable[[Window], np.ndarray] | None = None  # where a mosaic has every channel

    @property
    def voxel_size(self) -> tuple[float, ...] | None:
        """The scale along (y, x), or (z, y, x) for a stack."""
        if self.pixel_size is None or self.shape[0] == 1:
            return self.pixel_size
        return None if self.z_step is None else (self.z_step, *self.pixel_size)

    def read(
        self,
        channels: Sequence[int] | None = None,
        window: Window = (slice(None), slice(None)),
        planes: slice = slice(None),
    ) -> np.ndarray:
        """Read (channels, Z, Y, X). Slices end at the image's edge, as they do for an array."""
        if self.reader is None:
            raise InputError(f"{self.name} is raw tiles, which cells_from_images stitches.")
        parts = zip((planes, *window), self.shape, strict=True)
        z, y, x = (slice(*part.indices(size)[:2]) for part, size in parts)
        chosen = range(len(self.channels)) if channels is None else channels
        return self.reader(list(chosen), (z, y, x))


def require_finite(pixels: np.ndarray, names: Iterable[str]) -> None:
    """Refuse (channels, ...) pixels of which any is missing or infinite."""
    pairs = zip(names, pixels, strict=True)
    if culprits := [name for name, channel in pairs if not np.isfinite(channel).all()]:
        raise InputError(f"There are missing or infinite pixels in {listing(culprits)}.")


def read_npy(path: Path, channels: list[int], box: Box) -> np.ndarray:
    """Read from an ``.npy`` file of shape (Y, X), (Z, Y, X) or (C, Z, Y, X)."""
    with reading(path, "a NumPy array"):
        stored = np.load(path, mmap_mode="r")
    return np.asarray(stored[(None,) * (4 - stored.ndim)][channels, *box])


def read_each(readers: Sequence, channels: list[int], box: Box) -> np.ndarray:
    """Read an image whose channels each have a reader of their own."""
    return np.concatenate([readers[channel]([0], box) for channel in channels])


def unpack(image: Image, channels: Sequence[int], path: Path) -> None:
    """Copy channels that are stored in bands into an ``.npy`` file, decoding each band once."""
    depth, height, width = image.shape
    rows = image.band_rows * -(-(128 // len(channels) + 1) // image.band_rows)
    for z, top in np.ndindex(depth, -(-height // rows)):
        band = slice(top * rows, (top + 1) * rows)
        strips = image.read(channels, (band, slice(None)), slice(z, z + 1))
        if z == top == 0:
            shape = (len(channels), *image.shape)
            offset = np.lib.format.open_memmap(path, "w+", strips.dtype, shape).offset
        with path.open("r+b") as file:  # through a memory map, a full disk would be a crash
            for place, strip in enumerate(strips):
                first_row = (place * depth + z) * height + band.start
                file.seek(offset + first_row * width * strips.itemsize)
                file.write(strip.tobytes())


def extent(box: Sequence[slice]) -> tuple[int, ...]:
    """The shape of what the slices cut out."""
    return tuple(part.stop - part.start for part in box)


def tile_grid(shape: tuple[int, ...], side: int) -> dict[tuple[int, ...], Window]:
    """Windows that cover an image once, by (row, column)."""
    rows, columns = (
        [slice(start, min(start + side, size)) for start in range(0, size, side)]
        for size in shape[-2:]
    )
    return {(i, j): (rows[i], columns[j]) for i, j in np.ndindex(len(rows), len(columns))}


def widen(
    window: Window, margin: int, shape: tuple[int, ...], start_step: int = 1
) -> tuple[Window, Window]:
    """The window with a margin, as far as the image goes, and the window's place in that."""
    outer, inner = [], []
    for part, size in zip(window, shape[-2:], strict=True):
        start = max(part.start - margin, 0) // start_step * start_step
        outer.append(slice(start, min(part.stop + margin, size)))
        inner.append(slice(part.start - start, part.stop - start))
    return (outer[0], outer[1]), (inner[0], inner[1])


def distinct_names(names: Iterable[str]) -> tuple[str, ...]:
    """Number the nameless, and add ``_2``, ``_3`` and so on to a name that comes again."""
    names = [name or f"channel_{number}" for number, name in enumerate(names, 1)]
    taken, seen = set(map(name_key, names)), set()
    for place, name in enumerate(names):
        if name_key(name) in seen:
            numbered = (f"{name}_{number}" for number in count(2))
            names[place] = next(other for other in numbered if name_key(other) not in taken)
            taken.add(name_key(names[place]))
        seen.add(name_key(name))
    return tuple(names)


def find_file(folder: Path, names: Sequence[str]) -> Path | None:
    """The first of the lower-case names that the folder holds, in any letter case."""
    present = {path.name.lower(): path for path in sorted(folder.iterdir())}
    return next((present[name] for name in names if name in present), None)
