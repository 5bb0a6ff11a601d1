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

# An image stands out if it is this many times above or below the median, and 3 robust SDs too.
_FOLDS = pd.Series({"cell density": 3.0, "cell size": 1.6, "nuclear stain": 4.0, "brightness": 3.0})
_MOST_PICTURES, _MOST_ROWS, _MOST_CELLS = 6, 40, 200_000
BRIGHTNESS = "Brightness is that of positive cells, against the median image."


def standing_out(measures: pd.DataFrame) -> pd.Series:
    """What is unusual about the images (rows) that differ much from the rest, the worst first."""
    ratios = (measures / measures.median().replace(0, np.nan)).reindex(columns=_FOLDS.index)
    logs = np.log(ratios.clip(lower=1e-6)).abs()
    excess = logs / np.fmax(3 * 1.48 * logs.median(), np.log(_FOLDS))
    worst = excess.max(axis=1).sort_values(ascending=False)
    found = {}
    for image in worst.index[worst > 1]:
        far = ratios.loc[image, excess.loc[image] > 1]
        found[image] = " and ".join(f"{x:.2g} times the usual {name}" for name, x in far.items())
    return pd.Series(found, dtype=object)


def marker_levels(cells: AnnData) -> pd.DataFrame:
    """Images x markers: how bright the positive cells are, against the median image.

    Weighting each cell by its signal makes this depend little on how many cells are positive.
    """
    images = obs_columns.images(cells)
    step = 1 + cells.n_obs // max(_MOST_CELLS, 500 * len(images.categories))
    values = pd.DataFrame(cells.X[::step], None, list(cells.var_names), float).clip(lower=0)
    squares, sums = (x.groupby(images[::step], observed=False).sum() for x in (values**2, values))
    means = (squares / sums).fillna(0).set_axis(images.categories)
    return means / means.median().replace(0, np.nan)


def by_image(page: Page, table: pd.DataFrame, odd: pd.Series, caption: str) -> None:
    """Draw and list the measures (columns) of each image, marking the ``odd`` ones."""
    measures, x = table.select_dtypes("number"), np.arange(len(table))
    is_odd = table.index.isin(odd.index)
    whole = {"clip_on": False, "in_layout": False}  # or an empty line would distort the layout
    title, rows = f"Images that stand out: {is_odd.sum():,} of {len(x):,}", measures.shape[1]
    figure, axes = plots.subplots(title, rows, 1, 1.6 + 1.05 * rows, sharex=True, squeeze=False)
    for ax, (name, values) in zip(axes.flat, measures.items(), strict=True):
        ax.axhline(values.median(), color=plots.LIGHT_GREY, zorder=0)
        ax.plot(x[~is_odd], values[~is_odd], "o", ms=5 if len(x) < 100 else 2.5, **whole)
        ax.plot(x[is_odd], values[is_odd], "X", ms=9, color=plots.RED, **whole)
        ax.set(ylabel=str(name).capitalize(), xlim=(-0.5, len(x) - 0.5))
        ax.set_ylim(0, 1.15 * values.max() if values.max() > 0 else 1)
    style.label_categories(ax.xaxis, [plots.shorten(name, 20) for name in table.index])
    page.figure("images", figure, f"{caption} Grey lines are medians; red crosses need a look.")
    ranked = table.assign(unusual=odd).iloc[np.argsort(~is_odd, kind="stable")]
    page.table("Each image", ranked.rename_axis("image").reset_index(), caption)


def measure_images(page: Page, outcome: "Outcome") -> tuple[pd.DataFrame, pd.Series]:
    """Flag the images that were left out. Returns the others' measures, and those without cells."""
    page.flag(
        f"Image {name!r} failed, and cells are missing. {why}"
        for name, why in outcome.failed.items()
    )
    counts, obs = outcome.cells.uns["images"]["n_cells"], outcome.cells.obs
    facts = {
        name: (one["shape"].prod(), one["tops"].flat[0]) for name, one in outcome.previews.items()
    }
    pixels, nuclei = (
        pd.Series(column, list(facts)) for column in zip(*facts.values(), strict=True)
    )
    sizes = obs["area"].groupby(obs["image"], observed=True).median()
    measures = {"cells": counts, "cell density": 1e6 * counts / pixels, "cell size": sizes}
    table = pd.DataFrame(measures | {"nuclear stain": nuclei}, counts.index)
    return table, pd.Series("no cells", counts.index[counts == 0], dtype=object)


def flag_images(page: Page, table: pd.DataFrame, known: pd.Series) -> pd.Series:
    """Flag the images with a ``known`` fault, then those that stand out. Returns all of them."""
    odd = pd.concat([known, standing_out(table.select_dtypes("number"))])
    odd = odd[~odd.index.duplicated()]
    page.flag(f"Image {name!r} may have failed: it has {what}." for name, what in odd.items())
    return odd


def outlines(page: Page, outcome: "Outcome", odd: pd.Index) -> None:
    """Draw the cells on the stains, for images that stand out and then for others."""
    previews = outcome.previews
    others = [name for name in previews if name not in odd]
    spread = others[:: max(1, len(others) // _MOST_PICTURES)]
    names = [*odd[: _MOST_PICTURES - 2], *spread][:_MOST_PICTURES]
    # No image is stretched beyond the usual one, so that a dim image looks dim.
    usual = np.maximum(np.median([one["tops"] for one in previews.values()], axis=0), 1e-12)
    pictures, masks, sizes = {}, {}, [float(previews[name]["pixel_size"]) for name in names]
    for name in names:
        title, one = f"⚠ {name}" if name in odd else name, previews[name]
        nuclei, membranes = one["stains"] / 255 * one["tops"] / np.maximum(usual, one["tops"])
        pictures[title] = 0.85 * np.dstack([membranes, nuclei, membranes])
        masks[title] = one["mask"]
    title = "Outlines of the cells, on nuclei (green)"
    title += " and membranes (magenta)" if any(p[..., 0].any() for p in pictures.values()) else ""
    columns, unit = max(2, style.columns_for(len(names))), outcome.cells.uns["spatial_unit"]
    figure = plots.image_panels(pictures, title, masks, sizes, columns, unit)
    shown = f"The middle of {len(names)} of {counted(len(previews), 'image')}."
    page.figure("outlines", figure, f"{shown} Each outline should hold one nucleus.")


def cells(page: Page, outcome: "Outcome") -> None:
    """Outlines, counts and sizes, and the images that stand out."""
    page.title, found, levels = "Cells", outcome.cells, marker_levels(outcome.cells)
    table, empty = measure_images(page, outcome)
    table["brightness"] = levels.median(axis=1)
    odd = flag_images(page, table, empty)
    page.findings += [
        f"Found {counted(found.n_obs, 'cell')} in {counted(len(table), 'image')}, and measured "
        f"{counted(found.n_vars, 'marker')}. A typical image has {table['cells'].median():,.0f} "
        f"cells, and a typical cell {found.obs['area'].median():,.0f} pixels.",
        " ".join(outcome.notes),
    ]
    if len(table) < 3:
        page.findings.append("It takes three images to tell which one stands out.")
    outlines(page, outcome, odd.index)
    if len(table) > 1:
        units = "Density is in cells per million pixels, and size is the median in pixels."
        by_image(page, table, odd, f"{units} {BRIGHTNESS}")
        shown = {*odd.index[:_MOST_ROWS], *levels.index[:: 1 + len(levels) // _MOST_ROWS]}
        logs = np.log2(levels[levels.index.isin(shown)].clip(lower=1e-3))
        look: dict = {"label": "log2 of the ratio", "diverging": True, "limits": (-4, 4)}
        caption = (
            "Positive cells, against the median image. A blue row is a dim image, and a grey "
            "column is a marker that most images lack."
        )
        figure = plots.heatmap(logs, f"Markers in {len(logs)} of {len(table):,} images", **look)
        page.figure("markers", figure, caption)
