"""Measure cells and put them in a table. Sums add up, so a cell may span any number of tiles."""

from pathlib import Path

import numpy as np
import pandas as pd
from anndata import AnnData

from cisi_helpers import imaging
from cisi_helpers.errors import InputError, listing
from cisi_helpers.imaging.spillover import border_shares, borders
from cisi_helpers.io.images.base import Box, Image, Window, extent, widen
from cisi_helpers.io.images.codex import CodexRegion
from cisi_helpers.names import match_names
from cisi_helpers.pipeline.plan import ImageWork, channel_roles
from cisi_helpers.pipeline.tasks import Arrays, load

_CONTACT_MARGIN = 2  # cells touch across one pixel of background
_READ_VOXELS = 1 << 23  # how much of an image one worker holds at a time
_APART = 3  # cell diameters between two blobs that cannot be one cell
_SCRAP = 0.25  # of a typical cell's area


def measure_tile(
    image: Image, core: Window, mask: Image, channels: list[int], compensate: bool, is_given: bool
) -> Arrays:
    """Within one tile, each cell's area, its sums of x, y, z and each channel, and its borders."""
    outer, inner = widen(core, _CONTACT_MARGIN * compensate, mask.shape)
    around = mask.read([0], outer)[0]
    labels = np.ascontiguousarray(around[:, *inner])
    if not labels.any():
        return {"label": np.zeros(0, np.int64)}
    means: dict[int, np.ndarray] = {}
    step = max(1, _READ_VOXELS // labels.size)
    for start in range(0, len(channels), step):
        group = channels[start : start + step]
        names = [image.channels[channel] for channel in group]
        cells = imaging.quantify(image.read(group, core), labels, channel_names=names)
        means |= dict(zip(group, np.transpose(cells.X), strict=True))
    places = cells.obsm["spatial"] + (core[1].start, core[0].start, 0)
    values = [means.get(c, np.zeros(len(cells))) for c in range(len(image.channels))]
    sums = np.column_stack([np.ones(len(cells)), places, *values]) * cells.obs[["area"]].to_numpy()
    arrays = {"label": cells.obs["label"].to_numpy(), "sums": sums}
    if is_given:
        arrays["blobs"] = _blobs(labels, core, mask.shape)
    if compensate:
        counted, z = np.zeros(around.shape, bool), 0 if len(around) == 1 else slice(None)
        counted[:, *inner] = labels > 0
        arrays["pairs"], arrays["areas"] = borders(around[z], image.voxel_size, counted[z])
    return arrays


def _blobs(labels: np.ndarray, core: Window, shape: tuple[int, ...]) -> np.ndarray:
    """A row per connected part of a label: the label, its area, x, y, and if a seam cuts it."""
    from skimage.measure import label

    parts = label(labels[0] if len(labels) == 1 else labels).reshape(labels.shape)
    blobs, (rows, columns) = imaging.quantify(labels[None], parts), core
    edges = (parts[:, 0], parts[:, -1], parts[..., 0], parts[..., -1])
    is_seam = (rows.start > 0, rows.stop < shape[1], columns.start > 0, columns.stop < shape[2])
    on_seams = [edge * seam for edge, seam in zip(edges, is_seam, strict=True)]
    is_cut = np.isin(blobs.obs["label"], np.concatenate(on_seams, axis=None))
    places = blobs.obsm["spatial"][:, :2] + (columns.start, rows.start)
    return np.column_stack([np.rint(blobs.X), blobs.obs["area"], places, is_cut])


def _refuse_shared_labels(tiles: list[Path], n_axes: int, source: Path) -> None:
    """A mask saved with too few bits, or numbered anew in each tile, repeats its labels."""
    rows = np.concatenate([load(tile, "blobs")["blobs"] for tile in tiles])
    blobs = pd.DataFrame(rows, columns=["label", "area", "x", "y", "is_cut"])
    blobs = blobs.sort_values("area", ascending=False)
    if blobs["label"].nunique() == 1 and (blobs["is_cut"] == 0).sum() > 1:
        raise InputError(f"{source} gives all cells the same value. Each needs a label of its own.")
    largest = blobs.groupby("label").transform("first")
    typical = blobs.drop_duplicates("label")["area"].median()
    diameter = np.maximum(largest["area"], typical) ** (1 / n_axes)
    is_other_cell = (
        (np.hypot(blobs["x"] - largest["x"], blobs["y"] - largest["y"]) > _APART * diameter)
        & (blobs["area"] >= _SCRAP * typical)
        & (blobs["is_cut"] * largest["is_cut"] == 0)  # two cut blobs may meet in another tile
    )
    if is_other_cell.any():
        n_labels, shared = blobs["label"].nunique(), blobs["label"][is_other_cell].astype(int)
        raise InputError(
            f"In {source}, {n_labels + len(shared):,} separate cells share {n_labels:,} labels. "
            f"Cells that lie far apart have the label {listing(sorted(set(shared)), 4)}. Give each "
            "its own, and save the mask with 32 bits: 8 hold only 255 labels, and 16 only 65,535."
        )


def gather_cells(
    work: ImageWork, voxel_size: tuple[float, ...], tiles: list[Path], extras: Arrays
) -> Arrays:
    """Add up the tiles of an image, and correct the means. ``extras`` are stored with them."""
    seen = {saved: load(saved, "label")["label"] for saved in tiles}
    labels = np.unique(np.concatenate(list(seen.values())))
    tiles = [saved for saved in tiles if len(seen[saved])]
    if work.mask_file and tiles:
        _refuse_shared_labels(tiles, len(voxel_size), work.mask_file)
    totals = np.zeros((len(labels), 4 + len(work.source.channels)))
    for saved in tiles:
        totals[np.searchsorted(labels, seen[saved])] += load(saved, "sums")["sums"]
    area, places, means = np.hsplit(totals, [1, 4])
    means /= area
    if isinstance(work.source, CodexRegion) and work.settings.subtract_blanks:
        _subtract_blanks(means, work.source)
    cells = extras | {
        "label": labels,
        "area": area[:, 0].astype(np.int64),
        "spatial": places[:, : len(voxel_size)] / area * voxel_size[::-1],
        "means": means.astype(np.float32),
    }
    if not tiles:
        cells["notes"] = [*extras["notes"], "No cell was found."]
    elif work.settings.compensate:
        parts = [load(saved, "pairs", "areas") for saved in tiles]
        pairs, areas = (np.hstack([part[name] for part in parts]) for name in ("pairs", "areas"))
        means = imaging.compensate_spillover(means, border_shares(labels, pairs, areas))
    return cells | ({"compensated": means.astype(np.float32)} if work.settings.compensate else {})


def _subtract_blanks(means: np.ndarray, region: CodexRegion) -> None:
    """Per cell, which equals per pixel except that no pixel's noise is clipped."""
    (markers, all_blanks, _), exposure = channel_roles(region), region.exposures
    for marker in markers:
        blanks = [b for b in all_blanks if (b - marker) % region.per_cycle == 0 and exposure[b]]
        blanks = [b for b in blanks if exposure[b] == exposure[marker]] or blanks
        if not (blanks and exposure[marker]):
            continue
        before = max((b for b in blanks if b < marker), default=blanks[0])
        after = min((b for b in blanks if b > marker), default=blanks[-1])
        scaled = (means[:, b] * exposure[marker] / exposure[b] for b in (before, after))
        elapsed = (marker - before) / (after - before) if after != before else 0
        means[:, marker] = imaging.subtract_blank(means[:, marker], *scaled, elapsed=elapsed)  # type: ignore[misc]


def read_less_blanks(region: CodexRegion, channels: list[int], box: Box) -> np.ndarray:
    """Read a stitched region with the blanks subtracted from each pixel."""
    needed = sorted({*channels, *channel_roles(region)[1]})
    pixels = np.zeros((len(region.channels), *extent(box)), np.float32)
    pixels[needed] = region.read(needed, box[1:], box[0])
    _subtract_blanks(pixels.reshape(len(pixels), -1).T, region)
    return pixels[channels]


def cell_table(finished: list[tuple[Image, Path]], compensated: bool) -> AnnData:
    """Stack the images' cells, with channels matched by name to the first image's."""
    first = finished[0][0]
    names, (markers, blanks, repeats) = pd.Index(first.channels, dtype=object), channel_roles(first)
    facts = [load(saved, "label", "area", "spatial", "diameter") for _, saved in finished]
    counts = [len(one["label"]) for one in facts]
    starts = np.cumsum([0, *counts])

    def values(kind: str, channels: list[int]) -> np.ndarray:
        stacked = np.empty((starts[-1], len(channels)), np.float32)
        for number, (image, saved) in enumerate(finished):
            spelt = match_names(names[channels], image.channels, image.name)
            columns = [image.channels.index(str(name)) for name in spelt]
            stacked[starts[number] : starts[number + 1]] = load(saved, kind)[kind][:, columns]
        return stacked

    image_names = [image.name for image, _ in finished]
    obs = pd.DataFrame({key: np.hstack([one[key] for one in facts]) for key in ("label", "area")})
    obs.insert(0, "image", pd.Categorical(image_names, image_names).repeat(counts))
    ids = [f"{image}_{label}" for image, label in zip(obs["image"], obs["label"], strict=True)]
    cells = AnnData(
        values("compensated" if compensated else "means", markers),
        obs=obs.set_axis(pd.Index(ids, dtype=object)),
        var=pd.DataFrame(index=names[markers]),
        obsm={"spatial": np.concatenate([one["spatial"] for one in facts])},
        uns={"spatial_unit": "µm" if first.pixel_size else "px"},
    )
    if compensated:
        cells.layers["uncompensated"] = values("means", markers)
    for slot, channels in (("blanks", blanks), ("nuclear_repeats", repeats)):
        if channels and first.cyclic:
            cells.obsm[slot] = values("means", channels)
        elif channels:  # few enough for columns of their own, which a CSV keeps too
            cells.obs[list(names[channels])] = values("means", channels)
    diameters = [float(one["diameter"]) for one in facts]
    cells.uns["images"] = pd.DataFrame({"n_cells": counts, "cell_diameter": diameters}, image_names)
    return cells
