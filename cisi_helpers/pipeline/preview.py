"""A small picture of each image's stains and outlines, for the report."""

from contextlib import suppress
from pathlib import Path

import numpy as np

from cisi_helpers.errors import InputError
from cisi_helpers.io.images.base import Image
from cisi_helpers.pipeline.plan import ImageWork
from cisi_helpers.pipeline.tasks import Arrays, load

_CELLS_ACROSS, _MOST_PIXELS = 18, 200


def preview(work: ImageWork, image: Image, mask: Image, cells: Path) -> Arrays:
    """Cut out the surroundings of the most central cell, as the segmentation saw them.

    Returns ``stains`` (nuclei and membranes, Y, X) in 255ths of their ``tops``, the ``mask``, its
    ``pixel_size`` (in µm, or else in the image's pixels), and the whole image's ``shape``.
    """
    found, centre, side = load(cells, "spatial", "area"), np.array(image.shape) // 2, _MOST_PIXELS
    if len(found["area"]):
        places = found["spatial"][:, ::-1] / (image.voxel_size or 1)
        central = np.abs(places - np.median(places, axis=0)).sum(axis=1).argmin()
        centre[-places.shape[1] :] = places[central]
        width = np.median(found["area"]) ** (1 / places.shape[1])
        side = min(int(_CELLS_ACROSS * width), work.side)  # in no more memory than a tile
    top, left = np.clip(centre[1:] - side // 2, 0, np.maximum(np.array(image.shape[1:]) - side, 0))
    box = (slice(top, top + side), slice(left, left + side)), slice(centre[0], centre[0] + 1)
    step, roles = -(-side // _MOST_PIXELS), ([0], list[int]())
    with suppress(InputError):  # masks from elsewhere need no nuclear stain
        roles = work.stains()
    labels = mask.read([0], *box)[0, 0, ::step, ::step]
    stains = np.zeros((2, *labels.shape), np.float32)
    for stain, channels in zip(stains, roles, strict=True):
        stain += image.read(channels, *box)[:, 0, ::step, ::step].sum(axis=0) if channels else 0
    tops = np.percentile(stains := np.nan_to_num(stains), 99.5, axis=(1, 2), keepdims=True)
    return {
        "stains": (255 * (stains / np.maximum(tops, 1e-12)).clip(0, 1)).astype(np.uint8),
        "tops": tops,
        "mask": labels.astype(np.uint16),  # enough to tell neighbours apart, in half the memory
        "pixel_size": np.array(step * (image.pixel_size[1] if image.pixel_size else 1)),
        "shape": np.array(image.shape),
    }
