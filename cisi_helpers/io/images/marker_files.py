"""An image that is saved as a folder, with one TIFF for each marker."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cisi_helpers.errors import InputError, listing
from cisi_helpers.io.images.base import Box, Image
from cisi_helpers.io.images.channels import DNA, HISTONE, IRIDIUM, NUCLEAR_DYE, distinct_names
from cisi_helpers.io.images.tiff import TIFF_SUFFIX, tiff_images

_CD_MARKER = re.compile(r"(?<![a-z])cd\d+[a-z]*", re.IGNORECASE)
_GAP = re.compile(r"([_\- .])")
_ADVICE = (
    "Put the markers of each image into a folder of its own, named like DAPI.tif and CD3.tif. "
    "If each file is an image by itself, name its one channel with --channels."
)


@dataclass(frozen=True, kw_only=True)
class MarkerFiles(Image):
    """Each channel is an image of its own."""

    parts: tuple[Image, ...]

    def _read(self, channels: list[int], box: Box) -> np.ndarray:
        planes = [self.parts[channel].read([0], box[1:], box[0]) for channel in channels]
        return np.concatenate(planes, dtype=np.float32)  # the files' types may differ


def _stain_in(name: str) -> str | None:
    hits = (pattern.search(name) for pattern in (NUCLEAR_DYE, DNA, HISTONE, _CD_MARKER))
    return next((re.sub(r"[\W_]", "", hit[0]).casefold() for hit in hits if hit), None)


def _differences(names: Sequence[str]) -> list[str]:
    """The names without the words that all of them start or end with."""
    words = [_GAP.split(name) for name in names]
    for end, rest in ((slice(2), slice(2, None)), (slice(-2, None), slice(-2))):
        while all(len(each) > 2 and each[end] == words[0][end] for each in words):
            words = [each[rest] for each in words]
    return ["".join(each) for each in words]


def _single_channels(files: Sequence[Path], axes: str | None) -> list[Image] | None:
    """Each file's image, or None if the files are evidently whole images."""
    parts: list[Image] = []
    faults = []
    for file in files:
        try:
            part, *others = tiff_images(file, axes)
        except InputError as fault:
            faults.append(fault)
            continue
        if others or len(part.channels) > 1:
            return None
        parts.append(part)
    stated = {part.channels[0] for part in parts}
    if not parts or (len(parts) > 1 and len(stated) == 1 and any(stated)):
        return None
    if faults:
        raise faults[0]
    return parts


def marker_image(folder: Path, files: Sequence[Path], axes: str | None) -> MarkerFiles | None:
    """The image that a folder's files make up, or None if they are not named after markers."""
    files = [file for file in files if "mask" not in file.name.casefold()]
    stems = [TIFF_SUFFIX.sub("", file.name) for file in files]
    if len(set(map(_stain_in, stems))) < 2 or not all(TIFF_SUFFIX.search(f.name) for f in files):
        return None
    if not (parts := _single_channels(files, axes)):
        return None
    names = _differences(stems)
    markers = [hit[0].casefold() for hit in map(_CD_MARKER.search, names) if hit]
    endings = {_GAP.split(name)[-1].casefold() for name in names}
    if (
        len(set(markers)) < len(markers)
        or 2 * len(endings) <= len(names)
        or len({part.shape for part in parts}) > 1
    ):
        raise InputError(
            f"{folder} seems to hold the markers of several images: {listing(stems)}. {_ADVICE}"
        )
    return MarkerFiles(
        name=folder.name,
        files=tuple(files),
        shape=parts[0].shape,
        channels=distinct_names(names),
        pixel_size=parts[0].pixel_size,
        z_step=parts[0].z_step,
        raw_ion_counts=any(map(IRIDIUM.search, names)),
        band_rows=max(part.band_rows for part in parts),
        parts=tuple(parts),
    )
