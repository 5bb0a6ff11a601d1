"""Pictures of tissue: microscope images, values painted on a mask, and maps of cells."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from numpy.typing import ArrayLike
from scipy import ndimage

from cisi_helpers.errors import InputError, listing
from cisi_helpers.plots import style
from cisi_helpers.spatial import obs_columns
from cisi_helpers.spatial.graph import typical_reach

MOST_PANELS = 9
_MOST_IMAGES, _MOST_SMALL_MAPS = 12, 60
_MOST_IN_LEGEND = 12
_PIXELS_ACROSS_PAGE = 900
_BACKGROUND = "#E6E6E6"
_DOT_COLOURS = ("#C4007A", "black", style.GREEN, style.YELLOW)
_GREY_LEVELS = 32  # more cannot be told apart on a page, and noise makes them costly to store


def _stretch(image: np.ndarray) -> np.ndarray:
    low, high = np.percentile(image, [0.5, 99.7])
    scaled = np.clip((image - low) / ((high - low) or 1), 0, 1)
    return np.round(scaled * (_GREY_LEVELS - 1)) / (_GREY_LEVELS - 1)


def overlay(green: np.ndarray, magenta: np.ndarray) -> np.ndarray:
    """Two (Y, X) images as one RGB picture, each stretched to its range. Overlap is white."""
    return np.dstack([_stretch(magenta), _stretch(green), _stretch(magenta)])


def _grid(
    names: list[str], shape: tuple[int, ...], title: str, columns: int | None
) -> tuple[Figure, list[Axes]]:
    columns = columns or min(len(names), 4)
    panel_height = min(0.97 * style.PAGE_WIDTH / columns * shape[0] / shape[1], 5)
    figure, axes = style.grid(title, names, columns, panel_height + 0.27)
    for ax in axes:
        ax.set_axis_off()
    return figure, axes


def _draw_outlines(ax: Axes, mask: np.ndarray, colour: str, width: float) -> None:
    """Draw along the sides of pixels, so that the lines stay thin at any magnification."""
    beside = np.argwhere(mask[:, 1:] != mask[:, :-1])[:, None, ::-1]
    below = np.argwhere(mask[1:] != mask[:-1])[:, None, ::-1]
    upright, level = np.array([[[1, -1], [1, 1]], [[-1, 1], [1, 1]]]) / 2
    sides = np.concatenate([beside + upright, below + level])
    # One line with gaps is drawn many times faster than a line for each side.
    x, y = np.pad(sides, [(0, 0), (0, 1), (0, 0)], constant_values=np.nan).reshape(-1, 2).T
    ax.add_artist(Line2D(x, y, color=colour, linewidth=width, rasterized=True))


def image_panels(
    images: Mapping[str, np.ndarray],
    title: str,
    outlines: Mapping[str, np.ndarray] | None = None,
    pixel_size: float | Sequence[float] | None = None,
    columns: int | None = None,
    unit: str = "µm",
) -> Figure:
    """Show named images side by side.

    Parameters
    ----------
    images : mapping of str to ndarray
        (Y, X) images, each shown in grey over its own range, or pictures from :func:`overlay`.
    title : str
    outlines : mapping of str to ndarray, optional
        Masks whose cells are outlined on the image of the same name.
    pixel_size : float or sequence of float, optional
        For the scale bar: of all images, or of each.
    columns : int, optional
    unit : str
        That of ``pixel_size``.
    """
    shapes = [image.shape for image in images.values()]
    figure, axes = _grid(list(images), shapes[0], title, columns)
    for ax, (name, image) in zip(axes, images.items(), strict=True):
        shown = image if image.ndim == 3 else _stretch(image)
        ax.imshow(shown, cmap="gray", vmin=0, vmax=1, interpolation="nearest")
        if outlines and name in outlines:
            _draw_outlines(ax, outlines[name], style.YELLOW, 0.6)
    sizes = np.broadcast_to(pixel_size or 0, len(axes))
    is_alike = len({shape[:2] for shape in shapes}) == len(set(sizes)) == 1
    for ax, size in list(zip(axes, sizes, strict=True))[-1 if is_alike else 0 :]:
        style.scale_bar(ax, unit if size else "px", size or 1, "white")
    return figure


def painted_cells(
    mask: np.ndarray,
    values: Mapping[str, pd.Series],
    title: str,
    label: str = "",
    pixel_size: float | None = None,
    columns: int | None = None,
) -> Figure:
    """Fill each cell of a mask with its value, in one panel per series, on one colour scale.

    Parameters
    ----------
    mask : ndarray, (Y, X)
    values : mapping of str to Series
        Indexed by the mask's labels, as numbers or as text. Cells without a value stay white.
    title : str
    label : str
        What the colour bar measures.
    pixel_size : float, optional
        In µm, for the scale bar.
    columns : int, optional
    """
    figure, axes = _grid(list(values), (round(0.88 * len(mask)), mask.shape[1]), title, columns)
    top = np.nanpercentile(np.concatenate(list(values.values())), 99) or 1
    colours = colormaps[style.SEQUENTIAL].with_extremes(bad="white")
    for ax, series in zip(axes, values.values(), strict=True):
        by_pixel = series.set_axis(series.index.astype(int)).reindex(mask.ravel())
        painted = by_pixel.to_numpy(float).reshape(mask.shape)
        drawn = ax.imshow(painted, cmap=colours, vmin=0, vmax=top, interpolation="nearest")
        _draw_outlines(ax, mask, "white", 0.3)
    figure.colorbar(drawn, ax=axes, label=label, shrink=0.8)
    style.scale_bar(axes[-1], "µm" if pixel_size else "px", pixel_size or 1)
    return figure


def _mosaic(points: np.ndarray, pixels: int) -> tuple[np.ma.MaskedArray, tuple[float, ...]]:
    """The nearest cell to each pixel, masked away from the tissue, and the picture's extent.

    Painting pixels is far quicker than drawing a dot for each cell.
    """
    reach = 1.3 * (typical_reach(points, 3) or 1.0)
    corner = points.min(axis=0) - reach
    step = (np.ptp(points, axis=0).max() + 2 * reach) / pixels
    column, row = ((points - corner) / step).astype(int).T
    margin = math.ceil(reach / step)
    nearest = np.full((row.max() + margin, column.max() + margin), -1)
    nearest[row, column] = np.arange(len(points))
    distance, source = ndimage.distance_transform_edt(nearest < 0, return_indices=True)
    right, bottom = corner + step * np.array(nearest.shape[::-1])
    masked = np.ma.masked_array(nearest[tuple(source)], distance * step > reach)
    return masked, (corner[0], right, bottom, corner[1])


def _category_colours(values: pd.Categorical, only: Sequence[str] | None) -> dict[str, str]:
    """Colours for the categories that a legend can hold. The others stay in the background."""
    counts = pd.Series(values).value_counts(sort=False).sort_values(ascending=False, kind="stable")
    if only is None:
        only = counts.index[counts > 0][:_MOST_IN_LEGEND]
    if len(values.categories) > 30:  # too many to keep one colour each from map to map
        return style.category_colours(only)
    colours = style.category_colours([*values.categories, *only])
    return {name: colours[name] for name in only}


def example_images(cells: AnnData, most: int = _MOST_IMAGES) -> list[str]:
    """All images or, of more than ``most``, some from each condition and subject in turn."""
    images = obs_columns.images(cells)
    if len(images.categories) <= most:
        return list(images.categories)
    first = np.unique(images.codes, return_index=True)[1]
    known = cells.obs.iloc[first].reindex(columns=["condition", "subject"]).astype(str).fillna("")
    known = known.set_axis(images.categories).sample(frac=1, random_state=0)
    known = known.iloc[known.groupby(["condition", "subject"]).cumcount().argsort(kind="stable")]
    chosen = known.iloc[known.groupby("condition").cumcount().argsort(kind="stable")[:most]]
    return list(chosen.sort_index().sort_values("condition", kind="stable").index)


def tissue_map(
    cells: AnnData,
    colour: str | ArrayLike,
    title: str,
    *,
    images: Sequence[str] | None = None,
    only: Sequence[str] | None = None,
    dots: Sequence[str] = (),
    label: str = "",
    limits: tuple[float, float] | None = None,
    columns: int | None = None,
) -> Figure:
    """Paint the cells of each image, seen from above, with a scale bar.

    Parameters
    ----------
    cells
        With ``obsm["spatial"]``.
    colour
        A column of ``obs``, or a value for each cell. Floating-point values get a colour scale
        named ``label``, between ``limits``; anything else is a category.
    images
        The images to draw; by default all, or twelve :func:`example_images`.
    only
        The categories to paint, by default the twelve commonest. The others are grey.
    dots
        Rare categories, whose cells are drawn as large dots on top.
    columns
        Panels in a row.
    """
    rows_of = dict(obs_columns.groups(obs_columns.images(cells)))
    is_sample = images is None and len(rows_of) > _MOST_IMAGES
    shows_condition = images is None and len(rows_of) > 4 and "condition" in cells.obs
    titles = images = example_images(cells) if images is None else list(images)
    if is_sample:
        title += f" ({len(images)} of {len(rows_of):,} images)"
    if shows_condition:
        titles = [f"{name}\n{cells.obs['condition'].iloc[rows_of[name][0]]}" for name in images]
    if unknown := set(images) - set(rows_of):
        raise InputError(f"There is no image {listing(unknown)}. Choose from {listing(rows_of)}.")
    values = cells.obs[colour] if isinstance(colour, str) else pd.Series(colour)
    shown = np.concatenate([rows_of[name] for name in images])
    points = obs_columns.positions(cells)[:, :2]
    columns = columns or (4 if len(images) > MOST_PANELS else style.columns_for(len(images)))
    across = max(columns, 1.6)  # a lone panel would be too large at the page's width
    figure, axes = style.grid(title, titles, columns, style.PAGE_WIDTH / across + 0.15)
    if is_scale := pd.api.types.is_float_dtype(values):
        paint = values.to_numpy(float)
        low, high = limits or np.nanquantile(paint[shown], [0.01, 0.99])
    else:
        categories = pd.Categorical(values).rename_categories(str)
        colours = _category_colours(categories[shown], only)
        dot_colours = dict(zip(dots, _DOT_COLOURS, strict=False))
        colours = {name: colours[name] for name in colours if name not in dots}
        by_code = [colours.get(name, _BACKGROUND) for name in categories.categories]
        paint = (to_rgba_array([*by_code, _BACKGROUND]) * 255).astype(np.uint8)[categories.codes]
        has_others = not categories[shown].isin([*colours, *dots]).all()
        others = {"other": _BACKGROUND} if has_others else {}
        style.colour_key(figure, colours | dot_colours | others)
    for ax, name in zip(axes, images, strict=True):
        rows = rows_of[name]
        nearest, extent = _mosaic(points[rows], int(_PIXELS_ACROSS_PAGE / across))
        picture = paint[rows][nearest.data]
        picture[nearest.mask] = np.nan if is_scale else 0
        scale = {"vmin": low, "vmax": high} if is_scale else {}
        drawn = ax.imshow(picture, extent=extent, interpolation="nearest", **scale)  # type: ignore[arg-type]
        if not is_scale:
            for rare, dot_colour in dot_colours.items():
                x, y = points[rows[categories[rows] == rare]].T
                ax.scatter(x, y, s=7, c=dot_colour, lw=0)
        style.scale_bar(ax, cells.uns.get("spatial_unit", "units"))
    if is_scale:
        figure.colorbar(drawn, ax=axes, label=label, shrink=0.7, pad=0.02)
    return figure


def category_maps(cells: AnnData, column: str, title: str) -> Figure:
    """A small map for each category of ``obs[column]``, of the image that has most of its cells.

    Of more than 60 categories, the commonest are drawn.
    """
    images, kinds = obs_columns.images(cells), obs_columns.column(cells, column)
    counts = obs_columns.tally(images, kinds)
    homes = counts.idxmax()[counts.sum().rank(ascending=False, method="first") <= _MOST_SMALL_MAPS]
    if len(homes) < counts.shape[1]:
        title += f" (the {len(homes)} largest)"
    columns = min(max(len(homes), 3), 4 if len(homes) <= 16 else 6)
    figure, axes = style.grid(title, list(homes.index), columns, style.PAGE_WIDTH / columns + 0.2)
    rows_of, points = dict(obs_columns.groups(images)), obs_columns.positions(cells)[:, :2]
    mosaics = {home: _mosaic(points[rows_of[home]], 1000 // columns) for home in set(homes)}
    inks = (to_rgba_array([_BACKGROUND, style.BLUE, "white"]) * 255).astype(np.uint8)
    for ax, (kind, home) in zip(axes, homes.items(), strict=True):
        rows, (nearest, (left, _, bottom, top)) = rows_of[home], mosaics[home]
        is_kind = np.asarray(kinds[rows] == kind)
        picture = np.where(nearest.mask, 2, is_kind[nearest.data])
        if is_kind.mean() < 0.02:  # cells share pixels, and a rare kind must not be painted over
            x, y = ((points[rows[is_kind]] - (left, top)) * len(picture) / (bottom - top)).T
            picture[y.astype(int), x.astype(int)] = 1
        ax.imshow(inks[picture], interpolation="none")
        names = [style.shorten(name, 130 // columns) for name in (kind, home)]
        ax.set_title("\n".join(names[: min(2, len(counts))]), fontsize=7.5)
        ax.set_axis_off()
    return figure


def marker_maps(cells: AnnData, values: pd.DataFrame, title: str) -> Figure:
    """Paint the cells of one image with each column of ``values``, on a scale from 0 to 1."""
    columns = min(values.shape[1], 4 if values.shape[1] <= 16 else 6)
    points = obs_columns.positions(cells)[:, :2]
    nearest, extent = _mosaic(points, _PIXELS_ACROSS_PAGE // max(columns, 2))
    figure, axes = _grid(list(values), nearest.shape, title, columns)
    for ax, (_, column) in zip(axes, values.items(), strict=True):
        picture = np.where(nearest.mask, np.nan, column.to_numpy()[nearest.data])
        ax.imshow(picture, extent=extent, vmin=0, vmax=1, interpolation="none")  # type: ignore[arg-type]
    style.scale_bar(axes[-1], cells.uns.get("spatial_unit", "units"))
    return figure
