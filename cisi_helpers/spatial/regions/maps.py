"""The network's input: an image, or one painted from cells, in a few levels per marker."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from anndata import AnnData
from PIL import Image
from scipy import ndimage

from cisi_helpers.checks import dense_table, require_numbers
from cisi_helpers.errors import InputError
from cisi_helpers.names import match_names, require_distinct
from cisi_helpers.spatial import obs_columns
from cisi_helpers.spatial.graph import quick_tree, typical_reach

PAPER_QUANTILES = (0.25, 0.5, 0.75)
_MOST_VALUES = 2**32  # pixels times channels in one map
_NEIGHBOURS = 6
_PIXEL, _REACH = 0.75, 1.25  # of a painted map, in cell spacings


@dataclass(frozen=True, eq=False)
class TissueMap:
    """One image as the network sees it.

    Attributes
    ----------
    values : ndarray of shape (Y, X, channels)
        The level of each marker in each pixel.
    tissue : ndarray of shape (Y, X)
        False where there is only glass.
    channels : tuple of str
        The names of the markers or cell types.
    quantiles : tuple of float or None
        Where the markers were cut into levels, if they were.
    pixel_size : float
        The side of a pixel, in ``unit``.
    unit : str
        The unit of positions.
    origin : tuple of float
        The (x, y) position of the outer corner of the first pixel.
    image : str
        The name of the image.
    subject : str or None
        The name of its animal.
    diseased : bool or None
        The only label that training uses. None if it is unknown.
    """

    values: np.ndarray
    tissue: np.ndarray
    channels: tuple[str, ...]
    quantiles: tuple[float, ...] | None
    pixel_size: float
    unit: str
    origin: tuple[float, float]
    image: str
    subject: str | None
    diseased: bool | None

    def pixels_of(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rows and columns that hold these (x, y) positions."""
        columns, rows = np.floor((positions[:, :2] - self.origin) / self.pixel_size).astype(int).T
        height, width = self.tissue.shape
        # The last pixel of a stack may have been rounded away.
        if ((rows < 0) | (rows > height) | (columns < 0) | (columns > width)).any():
            raise InputError(
                f"Some cells lie outside the map of {self.image!r}. Give their positions in "
                f"{self.unit}, from the corner of the image."
            )
        return rows.clip(max=height - 1), columns.clip(max=width - 1)

    def halves(self) -> tuple["TissueMap", "TissueMap"]:
        """The same map twice, with only the left or only the right half of its tissue."""
        share = self.tissue.sum(axis=0).cumsum() / self.tissue.sum()
        left, right = (self.tissue & side for side in (share <= 0.5, share > 0.5))
        return replace(self, tissue=left), replace(self, tissue=right)


def _levels(values: np.ndarray, reference: np.ndarray, quantiles: tuple | None) -> np.ndarray:
    """Count the quantiles of ``reference`` that each value exceeds."""
    if quantiles is None:
        return values.astype(np.float32)
    if not 0 < len(quantiles) < 256 or not all(0 < quantile < 1 for quantile in quantiles):
        raise InputError(f"Give 1 to 255 quantiles between 0 and 1, not {quantiles}.")
    cuts = np.quantile(reference, sorted(quantiles), method="lower")
    return np.searchsorted(cuts, values).astype(np.uint8)


def _shape(extent: np.ndarray, pixel_size: float, n_channels: int, image: str) -> tuple[int, int]:
    if not pixel_size > 0:
        raise InputError(f"The size of a pixel must be positive, not {pixel_size}.")
    width, height = (int(steps) for steps in extent / pixel_size + 1e-6)
    if not 0 < width * height * n_channels <= _MOST_VALUES:
        raise InputError(
            f"The map of {image!r} would have {height:,} × {width:,} pixels in {n_channels} "
            f"channels, and must hold 1 to {_MOST_VALUES:,} values. Check the size of a pixel, "
            "and look for cells far from the rest."
        )
    return height, width


def _find_tissue(planes: list[np.ndarray]) -> np.ndarray:
    """Glass is where all markers together are below a tenth of their level in bright tissue."""
    total = np.zeros_like(planes[0])
    for plane in planes:
        low, high = np.quantile(plane, (0.01, 0.99))
        total += (plane.clip(low, high) - low) / ((high - low) or 1)
    total = ndimage.uniform_filter(total, max(min(total.shape) // 50, 5))
    return total > 0.1 * np.quantile(total, 0.95)


def map_from_stack(
    stack: np.ndarray,
    channel_names: Sequence[str],
    pixel_size: float,
    *,
    image: str,
    subject: str | None = None,
    diseased: bool | None = None,
    resolution: float = 4.0,
    quantiles: Sequence[float] | None = PAPER_QUANTILES,
    tissue: np.ndarray | None = None,
) -> TissueMap:
    """Project an image stack along z, resample it, and reduce each marker to a few levels.

    Parameters
    ----------
    stack : ndarray of shape (C, Y, X) or (C, Z, Y, X)
        Deconvolved images. They are read one channel at a time, so a memory map will do.
    channel_names : sequence of str
        The marker in each channel.
    pixel_size : float
        The side of the stack's pixels, in µm.
    image, subject, diseased
        The image's name, its animal, and whether that is diseased.
    resolution : float
        The side of the map's pixels, in µm. The default suits the small network. Give
        ``pixel_size`` to keep every pixel, as the paper does.
    quantiles : sequence of float or None
        Where each marker is cut into levels, within this image. None keeps the intensities, and
        with them any difference in staining between images.
    tissue : ndarray of shape (Y, X), optional
        Non-zero where there is tissue. By default, areas dark in all channels are left out.

    Examples
    --------
    >>> import numpy as np
    >>> from cisi_helpers.spatial import map_from_stack
    >>> stack = np.random.default_rng(0).random((2, 3, 80, 120))
    >>> tissue_map = map_from_stack(stack, ["CD4", "CD8"], 0.5, image="spleen 1")
    >>> tissue_map.values.shape, np.unique(tissue_map.values).tolist()
    ((10, 15, 2), [0, 1, 2, 3])
    """
    if stack.ndim not in (3, 4) or len(stack) != len(channel_names):
        raise InputError(
            f"The stack of {image!r} has shape {stack.shape}. It must be (C, Y, X) or "
            f"(C, Z, Y, X), with a channel for each of the {len(channel_names)} names."
        )
    if tissue is not None and tissue.shape != stack.shape[-2:]:
        raise InputError(f"The tissue mask is {tissue.shape}, but {image!r} is {stack.shape[-2:]}.")
    require_distinct(channel_names, "the channel names")
    pixels = np.array(stack.shape[:-3:-1])
    height, width = _shape(pixels * pixel_size, resolution, len(stack), image)
    right, bottom = np.minimum(np.array([width, height]) * resolution / pixel_size, pixels)

    def resample(plane: np.ndarray) -> np.ndarray:
        picture, box = Image.fromarray(plane.astype(np.float32)), (0, 0, right, bottom)
        return np.asarray(picture.resize((width, height), Image.Resampling.BOX, box))

    planes = []
    for name, channel in zip(channel_names, stack, strict=True):
        planes.append(resample(channel.max(axis=0) if channel.ndim == 3 else channel))
        if not np.isfinite(planes[-1]).all():
            raise InputError(f"Channel {name!r} of {image!r} has missing or infinite values.")
    tissue = _find_tissue(planes) if tissue is None else resample(tissue != 0) >= 0.5
    if not tissue.any():
        raise InputError(f"There is no tissue in {image!r}: the image or its mask is blank.")
    names, cuts = tuple(map(str, channel_names)), None if quantiles is None else tuple(quantiles)
    values = np.stack([_levels(plane, plane[tissue], cuts) for plane in planes], axis=-1)
    return TissueMap(
        values, tissue, names, cuts, resolution, "µm", (0.0, 0.0), image, subject, diseased
    )


def cell_spacing(cells: AnnData) -> float:
    """The side of the square that a typical cell has to itself, seen from above."""
    points, spacings = obs_columns.positions(cells)[:, :2], []
    for _, rows in obs_columns.groups(obs_columns.images(cells)):
        if len(rows) > _NEIGHBOURS:
            spacings.append(typical_reach(points[rows], _NEIGHBOURS) * np.sqrt(np.pi / _NEIGHBOURS))
    if not any(spacings):
        raise InputError(f"No image has more than {_NEIGHBOURS} cells at different positions.")
    return float(np.median(spacings))


def maps_from_cells(
    cells: AnnData,
    healthy: str | None = None,
    *,
    paint: Literal["markers", "cell_type"] = "markers",
    pixel_size: float | None = None,
    quantiles: Sequence[float] | None = PAPER_QUANTILES,
) -> list[TissueMap]:
    """Paint a map of each image, giving each pixel the values of the nearest cell.

    Parameters
    ----------
    cells
        With ``obsm["spatial"]``. Depth is ignored.
    healthy
        The healthy value of ``obs["condition"]``; all others count as diseased. Without it, the
        maps can be scored but not trained on.
    paint
        A channel for each marker, or one for each cell type.
    pixel_size
        The side of a pixel, in the unit of the positions. By default a cell covers about two
        pixels. For new cells, give the ``pixel_size_`` of the trained model.
    quantiles
        As in :func:`map_from_stack`.

    Examples
    --------
    >>> from cisi_helpers.spatial import maps_from_cells
    >>> from cisi_helpers.datasets import simulate_lesions
    >>> maps = maps_from_cells(simulate_lesions(1, n_cells=500), healthy="healthy")
    >>> [(each.image, each.diseased) for each in maps]
    [('simulated healthy 1', False), ('simulated diseased 1', True)]
    """
    if paint not in ("markers", "cell_type"):
        raise InputError(f'paint must be "markers" or "cell_type", not {paint!r}.')
    types = obs_columns.cell_types(cells) if paint == "cell_type" else None
    channels = tuple(map(str, cells.var_names if types is None else types.categories))
    if not channels:
        raise InputError('The cells have no markers. Use paint="cell_type".')
    if types is None:
        require_distinct(channels, "the markers")
    cuts = None if quantiles is None or types is not None else tuple(quantiles)
    spacing, points = cell_spacing(cells), obs_columns.positions(cells)[:, :2]
    pixel_size = _PIXEL * spacing if pixel_size is None else pixel_size
    images, subjects, diseased = obs_columns.images(cells), {}, {}
    if "subject" in cells.obs:
        subject = obs_columns.subjects(cells)
        subjects = obs_columns.one_each(images, subject, "image", "subject").to_dict()
    if healthy is not None:
        conditions = obs_columns.complete_column(cells, "condition")
        (name,) = match_names([healthy], conditions.categories, "the conditions")
        diseased = obs_columns.one_each(images, conditions, "image", "condition").ne(name).to_dict()
    maps, unit = [], cells.uns.get("spatial_unit", "units")
    for image, rows in obs_columns.groups(images):
        corner = points[rows].min(axis=0) - pixel_size / 2
        extent = np.ptp(points[rows], axis=0) + 1.5 * pixel_size
        shape = _shape(extent, pixel_size, len(channels), image)
        centres = corner + (np.moveaxis(np.indices(shape)[::-1], 0, -1) + 0.5) * pixel_size
        tree = quick_tree(points[rows])
        nearest = tree.query(centres, distance_upper_bound=max(_REACH * spacing, pixel_size))[1]
        if types is None:
            require_numbers(markers := dense_table(cells[rows]), f"the markers of {image!r}")
            per_cell = np.column_stack([_levels(each, each, cuts) for each in markers.to_numpy().T])
        else:
            per_cell = np.eye(len(channels), dtype=np.uint8)[types.codes[rows]]
        # A pixel with no cell in reach has the index one past the last cell.
        values = np.pad(per_cell, ((0, 1), (0, 0)))[nearest]
        geometry = (pixel_size, unit, tuple(corner))
        names = (image, subjects.get(image), diseased.get(image))
        maps.append(TissueMap(values, nearest < len(rows), channels, cuts, *geometry, *names))
    return maps
