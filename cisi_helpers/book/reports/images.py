"""The report of ``cisi cells``, and the comparison of a study's images with one another."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from anndata import AnnData

from cisi_helpers import plots
from cisi_helpers.book.reports.page import Page, counted
from cisi_helpers.plots import style
from cisi_helpers.spatial import obs_columns

if TYPE_CHECKING:
    from cisi_helpers.pipeline import Outcome

# An image stands out if it is this many times above or below the median, and 3.5 robust SDs too.
_FOLDS = {"cell density": 3.0, "cell size": 1.6, "brightness": 3.0}
_MOST_PICTURES, _MOST_CELLS = 6, 200_000


def standing_out(measures: pd.DataFrame) -> pd.Series:
    """What is unusual about each of the images (rows) that differ much from the others."""
    ratios = measures.filter(list(_FOLDS)) / measures.filter(list(_FOLDS)).median()
    logs = np.log(ratios.clip(lower=1e-6)).abs()
    limits = np.maximum(3.5 * 1.48 * logs.median(), np.log(pd.Series(_FOLDS)[logs.columns]))
    found = {
        image: " and ".join(
            f"{ratios.at[image, m]:.2g} times the usual {m}" for m in far.index[far]
        )
        for image, far in (logs > limits).iterrows()
        if far.any()
    }
    return pd.Series(found, dtype=object)[
        logs.loc[list(found)].max(axis=1).sort_values().index[::-1]
    ]


def marker_levels(cells: AnnData) -> pd.DataFrame:
    """Images x markers: the mean of the image's cells, over that of the median image."""
    images = obs_columns.images(cells)
    step = 1 + cells.n_obs // max(_MOST_CELLS, 500 * len(images.categories))
    values = pd.DataFrame(cells.X[::step], columns=cells.var_names).clip(lower=0)
    means = values.groupby(images[::step], observed=False).mean().set_axis(images.categories)
    return means / means.median().where(means.median() > 0)


def by_image(page: Page, measures: pd.DataFrame, odd: pd.Index, title: str, caption: str) -> None:
    """Draw each measure (column) of each image, with the ``odd`` ones in red."""
    height = 1.0 + 1.2 * measures.shape[1]
    figure, axes = plots.subplots(title, measures.shape[1], 1, height, sharex=True, squeeze=False)
    is_odd, x = measures.index.isin(odd), np.arange(len(measures))
    for ax, (name, values) in zip(axes.flat, measures.items(), strict=True):
        ax.axhline(values.median(), color=plots.LIGHT_GREY, zorder=0)
        ax.plot(x[~is_odd], values[~is_odd], "o", ms=5 if len(x) < 100 else 2.5, clip_on=False)
        ax.plot(x[is_odd], values[is_odd], "X", ms=9, color=plots.RED, clip_on=False)
        ax.set(ylabel=str(name).capitalize(), xlim=(-0.5, len(x) - 0.5))
        ax.set_ylim(0, 1.15 * values.max() if values.max() > 0 else 1)
    style.label_categories(ax.xaxis, [plots.shorten(name, 24) for name in measures.index])
    page.figure("images", figure, f"{caption} Grey lines are medians; red crosses need a look.")


def check_images(page: Page, outcome: "Outcome") -> tuple[pd.DataFrame, pd.Series]:
    """Flag images that failed. Returns the images' measures, and what is odd about which."""
    found, previews = outcome.cells, outcome.previews
    counts = found.uns["images"]["n_cells"]
    pixels = pd.Series({name: preview["shape"].prod() for name, preview in previews.items()})
    measures = pd.DataFrame({"cells": counts, "cell density": 1e6 * counts / pixels}, counts.index)
    measures["cell size"] = found.obs["area"].groupby(found.obs["image"], observed=True).median()
    measures["brightness"] = marker_levels(found).median(axis=1)
    odd = pd.concat(
        [pd.Series("no cells", counts.index[counts == 0]), standing_out(measures[counts > 0])]
    )
    page.flag(
        f"Image {name!r} failed, and the table lacks cells of it. {why}"
        for name, why in outcome.failed.items()
    )
    page.flag(f"Image {name!r} may have failed: it has {what}." for name, what in odd.items())
    return measures, odd


def outlines(page: Page, outcome: "Outcome", odd: pd.Index) -> None:
    """Draw the cells on the stains, for images that stand out and then for others."""
    previews = outcome.previews
    others = [name for name in previews if name not in odd]
    spread = others[:: max(1, len(others) // _MOST_PICTURES)]
    names = [*odd[: _MOST_PICTURES - 2], *spread][:_MOST_PICTURES]
    # One scale for all, so that a dim image looks dim.
    usual = np.maximum(np.median([preview["tops"] for preview in previews.values()], axis=0), 1e-12)
    pictures, masks, sizes = {}, {}, []
    for name in names:
        title, preview = f"{name} (stands out)" if name in odd else name, previews[name]
        nuclei, membranes = (preview["stains"] / 255 * preview["tops"] / usual).clip(0, 1)
        pictures[title] = np.dstack([0.8 * membranes, nuclei, 0.8 * membranes])
        masks[title] = preview["mask"]
        sizes.append(float(preview["pixel_size"]))
    title = "Outlines of the cells, on nuclei (green) and membranes (magenta)"
    figure = plots.image_panels(
        pictures, title, masks, sizes, max(2, style.columns_for(len(names)))
    )
    shown = f"The middle of {len(names)} of {len(previews):,} images, at one brightness."
    page.figure("outlines", figure, f"{shown} Each outline should hold one nucleus.")


def cells(page: Page, outcome: "Outcome") -> None:
    """Outlines, counts and sizes, and the images that stand out."""
    page.title, found = "Cells", outcome.cells
    measures, odd = check_images(page, outcome)
    counts = measures["cells"]
    page.findings += [
        f"Found {found.n_obs:,} cells in {counted(len(counts), 'image')}, at most "
        f"{counts.max():,} in one, and measured {counted(found.n_vars, 'marker')}. "
        f"A typical cell has {found.obs['area'].median():,.0f} pixels.",
        " ".join(outcome.notes),
    ]
    if len(counts) < 3:
        page.findings.append("It takes three images to tell whether one stands out.")
    outlines(page, outcome, odd.index)
    units = (
        "Density is in cells per million pixels, and size is the median in pixels. Brightness is "
        "that of the median marker, against the median image."
    )
    if len(counts) > 1:
        title = (
            f"{len(odd) or 'None'} of the {len(counts):,} images stand{'s' * (len(odd) < 2)} out"
        )
        by_image(page, measures, odd.index, title, units)
        levels = np.log2(marker_levels(found).clip(lower=1e-3)).rename_axis(columns=None)
        levels = levels[
            levels.index.isin([*odd.index[:20], *levels.index[:: 1 + len(levels) // 60]])
        ]
        label = "log2 of the mean over the median image's"
        figure = plots.heatmap(
            levels, "Markers by image", label=label, diverging=True, limits=(-4, 4)
        )
        page.figure("markers", figure, "A blue row is a dim image. Single squares may be biology.")
    table = measures.assign(unusual=odd).sort_values("unusual", kind="stable")
    page.table("Images", table.rename_axis("image").reset_index(), units)
