"""Segment tile by tile, and join the two halves of each cell that lies on a seam."""

from itertools import product
from pathlib import Path

import numpy as np
from scipy import ndimage, sparse
from scipy.sparse.csgraph import connected_components

from cisi_helpers import imaging
from cisi_helpers.errors import InputError
from cisi_helpers.imaging.segmentation.cells import estimate_min_brightness
from cisi_helpers.imaging.segmentation.stains import estimate_plane_spacing
from cisi_helpers.imaging.validation import as_mask
from cisi_helpers.io.images.base import Image, Window, require_finite, tile_grid, widen
from cisi_helpers.io.images.masks import write_mask
from cisi_helpers.pipeline.plan import tile_side
from cisi_helpers.pipeline.tasks import Arrays, load

_CONTEXT = 4  # cell diameters around a tile that are segmented with it
_BLOCKS_ALIGN = 24  # large cells are segmented on blocks of pixels, which tiles should share
_MOST_SAMPLED = 48
_DOUBTFUL_PIXELS = 6
_SEAMS = (((1, 0), "bottom", "top"), ((0, 1), "right", "left"))  # towards the next tile


def _stain(image: Image, channels: list[int], window: Window) -> np.ndarray:
    """The sum of some channels as (Y, X), or as (Z, Y, X) for a stack."""
    pixels = image.read(channels, window)
    require_finite(pixels, (image.channels[channel] for channel in channels))
    total = pixels.sum(axis=0, dtype=np.float32)
    # Beside a black gap in a mosaic, plain background would pass for a row of nuclei.
    if image.coverage and (unseen := ~image.coverage(window)).any() and not unseen.all():
        nearest = ndimage.distance_transform_edt(unseen, return_indices=True)[1]
        gaps = np.array(np.nonzero(unseen))
        mirrored = np.clip(2 * nearest[:, *gaps] - gaps, 0, np.array(unseen.shape)[:, None] - 1)
        total[:, *gaps] = total[:, *nearest[:, *mirrored]]
    return total[0] if len(total) == 1 else total


def _sample(image: Image, channels: list[int]) -> np.ndarray:
    """The window with the most fine structure, whatever tile size was chosen."""
    windows = list(tile_grid(image.shape, tile_side(image.shape[0])).values())

    def richness(stain: np.ndarray) -> float:
        roots = np.sqrt(abs(np.array(stain[..., ::4, ::4], ndmin=3)))
        return abs(np.diff(roots.mean(axis=0))).sum()

    # Not every nth window, which could fall into a few columns of the grid.
    places = sorted(np.random.default_rng(0).permutation(len(windows))[:_MOST_SAMPLED])
    return max((_stain(image, channels, windows[p]) for p in places), key=richness)


def choose_plane(image: Image, channels: list[int]) -> Arrays:
    """The sharpest plane of a stack."""
    return {"plane": imaging.best_focal_plane(_sample(image, channels))}


def cell_size(image: Image, channels: list[int]) -> Arrays:
    """The diameter of an image's cells, or NaN without nuclei."""
    nuclei, voxel_size = _sample(image, channels), image.voxel_size
    diameter = imaging.estimate_cell_diameter(nuclei, voxel_size)
    if diameter < _DOUBTFUL_PIXELS * (voxel_size or (1,))[-1]:
        imaging.segment(nuclei, voxel_size=voxel_size)  # refuses the grain of an empty field
    return {"diameter": diameter}


def common_scale(image: Image, channels: list[int], diameter: float) -> Arrays:
    """The options of ``segment`` that a tile of bare background could not tell for itself."""
    nuclei, voxel_size = _sample(image, channels), image.voxel_size
    if voxel_size is None:
        spacing = [estimate_plane_spacing(nuclei, diameter)] if nuclei.ndim == 3 else []
        voxel_size = (*spacing, 1.0, 1.0)
    least = estimate_min_brightness(nuclei, voxel_size, diameter)
    return {"voxel_size": voxel_size, "min_brightness": least}


def segment_tile(image: Image, core: Window, stains: tuple, reach: int, options: Arrays) -> Arrays:
    """Label a tile with its surroundings. Keep the tile, and ``reach`` pixels around each side."""
    outer, inner = widen(core, _CONTEXT * reach, image.shape, start_step=_BLOCKS_ALIGN)
    pictures = (_stain(image, channels, outer) for channels in stains if channels)
    labels = imaging.segment(*pictures, **options)
    area = np.bincount(labels.ravel())
    labels = labels.reshape(-1, *labels.shape[-2:]).astype(np.min_scalar_type(len(area)))
    if image.coverage and not (seen := image.coverage(outer)).all():
        labels *= seen
        in_sight = np.bincount(labels.ravel(), minlength=len(area))
        area = in_sight * (3 * in_sight > area)  # the others are mirror images
        labels *= area[labels] > 0
    kept = labels[:, *inner]
    arrays = {"area": area, "kept_area": np.bincount(kept.ravel(), minlength=len(area))}
    rows, columns = inner
    for side, edge in (("top", rows.start), ("bottom", rows.stop)):
        arrays[side] = labels[:, max(edge - reach, 0) : edge + reach, columns]
    for side, edge in (("left", columns.start), ("right", columns.stop)):
        arrays[side] = labels[:, rows, max(edge - reach, 0) : edge + reach]
    return arrays | {f"plane_{z}": plane for z, plane in enumerate(kept)}


def same_cells(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The (2, n) pairs of labels that two segmentations of one band give to the same cell."""
    a, b = a.ravel(), b.ravel()
    both = (a > 0) & (b > 0)
    codes, shared = np.unique(a[both].astype(np.int64) << 32 | b[both], return_counts=True)
    pairs = np.array([codes >> 32, codes & 0xFFFFFFFF])
    # Each label has one partner at most, so that no chain of disagreements can fuse many cells.
    best = np.argsort(-shared, kind="stable")
    for_a, for_b = (best[np.unique(side[best], return_index=True)[1]] for side in pairs)
    mutual = np.intersect1d(for_a, for_b)
    smaller = np.minimum(np.bincount(a)[pairs[0]], np.bincount(b)[pairs[1]])
    return pairs[:, mutual[2 * shared[mutual] > smaller[mutual]]]


def join_tiles(image: Image, side: int, tiles: dict[tuple[int, ...], Path], path: Path) -> None:
    """Write the mask of the whole image, in which each tile's own labels become final ones."""
    areas = [load(saved, "area", "kept_area") for saved in tiles.values()]
    starts = np.cumsum([0, *(len(one["area"]) for one in areas)])
    first = dict(zip(tiles, starts, strict=False))
    links = [np.zeros((2, 0), int)]
    for here, (step, mine, theirs) in product(tiles, _SEAMS):
        if (other := (here[0] + step[0], here[1] + step[1])) in tiles:
            pairs = same_cells(load(tiles[here], mine)[mine], load(tiles[other], theirs)[theirs])
            links.append(pairs + np.array([[first[here]], [first[other]]]))
    ends = np.hstack(links)
    graph = sparse.coo_array((np.ones(ends.shape[1]), tuple(ends)), (starts[-1], starts[-1]))
    n_cells, cell = connected_components(graph, directed=False)
    area, kept = (np.concatenate([one[name] for one in areas]) for name in ("area", "kept_area"))
    kept[starts[:-1]] = 0  # each tile's background
    # A scrap that the next tile gave to another cell is no cell.
    whole = np.zeros(n_cells, area.dtype)
    np.maximum.at(whole, cell[kept > 0], area[kept > 0])
    is_cell = (whole > 0) & (2 * np.bincount(cell, kept, n_cells) >= whole)
    final = (np.cumsum(is_cell) * is_cell).astype(np.uint32)[cell]

    def labels_at(z: int, window: Window) -> np.ndarray:
        tile, plane = (window[0].start // side, window[1].start // side), f"plane_{z}"
        return final[first[tile] :].take(load(tiles[tile], plane)[plane])

    write_mask(path, image, side, labels_at)


def adopt_mask(image: Image, side: int, mask: Image, source: Path, path: Path) -> None:
    """Check another tool's mask, and write it as we write ours, with the same labels."""
    if mask.shape != image.shape:
        hint = " Pass `best_plane=True` for a flat mask." * (mask.shape[1:] == image.shape[1:])
        raise InputError(f"It is {image.shape} in (Z, Y, X), but {source} is {mask.shape}.{hint}")

    def labels_at(z: int, window: Window) -> np.ndarray:
        labels = as_mask(mask.read([0], window, slice(z, z + 1))[0, 0])
        if labels.max() >= 1 << 32:
            raise InputError(f"{source} holds the label {labels.max()}, which exceeds 32 bits.")
        return labels * image.coverage(window) if image.coverage else labels

    write_mask(path, image, side, labels_at)
