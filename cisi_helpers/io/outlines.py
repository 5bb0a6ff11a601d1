"""Cells' outlines, classes and values as GeoJSON, in the form that QuPath imports."""

import json
from collections.abc import Iterator, Mapping
from itertools import pairwise
from math import isfinite
from pathlib import Path

import contourpy
import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import ndimage

from cisi_helpers.errors import InputError, listing
from cisi_helpers.io.images.base import Image
from cisi_helpers.io.images.masks import index_masks, mask_files, open_mask
from cisi_helpers.io.images.tiff import TIFF_SUFFIX
from cisi_helpers.io.tables.layouts import called

_BAND = 1024  # rows of a mask that are read at once
_LABEL_COLUMNS = ("label", "object", "object number", "cell id")


def mask_of_each_image(cells: AnnData, masks: Path) -> dict[str, Path]:
    """The mask of each name in ``obs["image"]``, from a folder of masks or from a single one."""
    if not masks.exists():
        raise InputError(f"There is no file or folder {masks}.")
    if "image" not in cells.obs or cells.obs["image"].isna().any():
        raise InputError("Each cell needs the name of its image. Name the column with `image=`.")
    images = list(cells.obs["image"].unique())
    if masks.is_file() and len(images) == 1:
        return {images[0]: masks}
    index = index_masks(mask_files(masks))
    found = {name: index.get(TIFF_SUFFIX.sub("", name).casefold(), []) for name in images}
    if unclear := [name for name, files in found.items() if len(files) != 1]:
        raise InputError(f"{masks} needs exactly one mask named like each of {listing(unclear)}.")
    return {name: files[0] for name, files in found.items()}


def _corners(ring: np.ndarray) -> list:
    """A closed ring without the points along its straight sides, which are half of all."""
    turns = np.ones(len(ring), bool)
    turns[1:-1] = (ring[:-2] + ring[2:] != 2 * ring[1:-1]).any(axis=1)
    return ring[turns].tolist()


def _polygons(inside: np.ndarray, top: int, left: int) -> list:
    """The parts of a cell, each as an outer ring and its holes. Pixel (0, 0) spans 0 to 1."""
    framed = np.zeros(np.add(inside.shape, 2))
    framed[1:-1, 1:-1] = inside
    parts = contourpy.contour_generator(z=framed, fill_type="OuterOffset").filled(0.5, 2)
    origin = np.array([left - 0.5, top - 0.5])
    return [
        [_corners(points[start:stop] + origin) for start, stop in pairwise(starts)]
        for points, starts in zip(*parts, strict=True)
    ]


def _sections(mask: Image, z: int, labels: pd.Index) -> Iterator[tuple[int, np.ndarray, int, int]]:
    """Each cell in a plane of the mask: its place in ``labels``, its pixels, their top and left."""

    def read(top: int, bottom: int) -> np.ndarray:
        return mask.read([0], np.s_[top:bottom, :], slice(z, z + 1))[0, 0]

    boxes = []
    for start in range(0, mask.shape[1], _BAND):
        band = read(start, start + _BAND)
        places = labels.get_indexer(band.ravel()).reshape(band.shape)
        for place, box in enumerate(ndimage.find_objects(places + 1)):
            if box:
                rows, columns = box
                boxes += [(place, start + rows.start, columns.start)]
                boxes += [(place, start + rows.stop, columns.stop)]
    corners = pd.DataFrame(boxes, columns=["place", "y", "x"]).groupby("place").agg(["min", "max"])
    for _, near in corners.groupby(corners["y", "min"] // _BAND):
        band = read(start := near["y", "min"].min(), near["y", "max"].max())
        for place, top, bottom, left, right in near.itertuples():
            yield place, band[top - start : bottom - start, left:right] == labels[place], top, left


def _properties(cells: AnnData, classes: str | None, colours: Mapping[str, str]) -> Iterator[dict]:
    names = cells.obs[classes] if classes else [None] * cells.n_obs
    markers = list(cells.var_names)
    for cell, name, values in zip(cells.obs_names, names, cells.X, strict=True):
        pairs = zip(markers, values.tolist(), strict=True)
        measured = {marker: float(f"{value:.6g}") for marker, value in pairs if isfinite(value)}
        properties = {"objectType": "cell", "name": cell, "measurements": measured}
        if isinstance(name, str):
            colour = list(bytes.fromhex(colours[name].removeprefix("#")))
            properties["classification"] = {"name": name, "color": colour}
        yield properties


def write_outlines(
    cells: AnnData, mask: Path, path: Path, classes: str | None, colours: Mapping[str, str]
) -> None:
    """Write one image's cells as GeoJSON, in pixels of their mask.

    ``classes`` is a column of text in ``obs``, and ``colours`` gives each of its values as
    "#rrggbb". A cell of a 3D mask is written once for each plane that it reaches.
    """
    if not (named := [name for each in _LABEL_COLUMNS for name in called(each, cells.obs)]):
        raise InputError("The cells need a column 'label', with each cell's number in its mask.")
    labels = pd.Index(pd.to_numeric(cells.obs[named[0]], errors="coerce"))
    if not (labels.is_unique and (labels > 0).all()):
        raise InputError(f"The column {named[0]!r} must number the cells of {mask}, each once.")
    image, areas = open_mask(mask), np.zeros(cells.n_obs, int)
    properties = [json.dumps(each) for each in _properties(cells, classes, colours)]
    with path.open("w", encoding="utf-8") as file:
        file.write('{"type": "FeatureCollection", "features": [')
        comma = ""
        for z in range(image.shape[0]):
            for place, inside, top, left in _sections(image, z, labels):
                areas[place] += np.count_nonzero(inside)
                parts = _polygons(inside, top, left)
                kind, points = ("MultiPolygon", parts) if parts[1:] else ("Polygon", parts[0])
                plane = {"plane": {"c": -1, "z": z, "t": 0}} if z else {}
                shape = json.dumps({"type": kind, "coordinates": points, **plane})
                feature = f'"geometry": {shape}, "properties": {properties[place]}'
                file.write(f'{comma}\n{{"type": "Feature", {feature}}}')
                comma = ","
        file.write("\n]}\n")
    # Any mask has cells 1, 2 and 3, so only their sizes can show that it is the wrong one.
    in_pixels = "area" in cells.obs and cells.obs["area"].dtype.kind in "iu"
    if (differ := areas != cells.obs["area"].to_numpy() if in_pixels else areas == 0).any():
        raise InputError(
            f"{mask} is not the mask that the cells were measured in: {differ.sum():,} of "
            f"{cells.n_obs:,} are missing from it or have another area. Check `masks=`."
        )
