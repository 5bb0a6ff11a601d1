"""Write an image and its smaller copies as one OME-TIFF, which viewers open at any zoom."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from math import prod
from pathlib import Path

import numpy as np
from tifffile import TiffWriter

from cisi_helpers.io.images.base import Box, Image, tile_grid

TILE = 512  # the side of the file's tiles; the smallest level fits in one


def halved(image: Image) -> Image:
    """The means of 2 x 2 pixels. As in other pyramids, an odd last row or column is dropped."""
    depth, height, width = image.shape
    return replace(image, shape=(depth, height // 2, width // 2), reader=partial(_read_half, image))


def _read_half(image: Image, channels: list[int], box: Box) -> np.ndarray:
    rows, columns = (slice(2 * part.start, 2 * part.stop) for part in box[1:])
    stacks = (image.read([channel], (rows, columns), box[0])[0] for channel in channels)
    pairs = (stack[:, ::2] + stack[:, 1::2] for stack in stacks)
    return np.array([(pair[..., ::2] + pair[..., 1::2]) / 4 for pair in pairs])


def write_pyramid(levels: Sequence[Image], path: Path) -> None:
    """Write 32-bit floats, one tile at a time. The first level gives the names and the scale."""
    image, n_channels = levels[0], len(levels[0].channels)
    axes = "ZYX" if image.shape[0] > 1 else "YX"
    scale = {f"PhysicalSize{axes[k]}": size for k, size in enumerate(image.voxel_size or ())}
    metadata = {"axes": f"C{axes}", "Name": image.name, "Channel": {"Name": image.channels}} | scale
    with TiffWriter(path, bigtiff=n_channels * prod(image.shape) > 1 << 29, ome=True) as tiff:
        for level in levels:
            windows = tile_grid(level.shape, TILE).values()
            places = product(range(n_channels), range(level.shape[0]), windows)
            tiff.write(
                (level.read([c], window, slice(z, z + 1))[0, 0] for c, z, window in places),
                shape=(n_channels, *level.shape[-len(axes) :]),
                dtype=np.float32,
                photometric="minisblack",
                tile=tuple(min(TILE, -(-size // 16) * 16) for size in level.shape[1:]),
                compression="zlib",
                compressionargs={"level": 1},
                maxworkers=2,
                buffersize=32 * TILE**2,  # or hundreds of tiles would be gathered in memory first
                subifds=len(levels) - 1 if level is image else None,
                subfiletype=0 if level is image else 1,
                metadata=metadata if level is image else None,
            )
