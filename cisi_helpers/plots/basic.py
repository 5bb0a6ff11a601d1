"""The general kinds of figure, each drawn from a DataFrame.

Every function takes one table, or a mapping from panel titles to tables for a grid of panels. To
mix kinds in one figure, make the axes with ``style.subplots`` and pass ``ax``; ``title`` is then
the panel's title. Axis labels default to the names of the table's index and columns.
"""

import math
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, Unpack

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from cisi_helpers.plots import style
from cisi_helpers.plots.layout import (
    Placement,
    Tables,
    add_legend,
    label_categories,
    panels,
    set_log,
    shorten,
)

Colours = Mapping[Hashable, str] | None
References = Mapping[str, float] | None
_Options = dict[str, Any]


def _colours(names: Iterable[Hashable], chosen: Colours) -> list[str]:
    names = list(names)
    if len(names) <= len(style.PALETTE):
        default = list(style.PALETTE)
    else:
        by_name = style.category_colours(map(str, names))
        default = [by_name[str(name)] for name in names]
    return [(chosen or {}).get(name, colour) for name, colour in zip(names, default, strict=False)]


def _draw_references(ax: Axes, references: References, vertical: bool = False) -> None:
    draw = ax.axvline if vertical else ax.axhline
    for i, (name, value) in enumerate((references or {}).items()):
        dashes = ("--", ":", "-.")[i % 3]
        draw(value, color="black", linestyle=dashes, linewidth=1, label=name)


def _finite(values: ArrayLike) -> np.ndarray:
    numbers = np.asarray(values, float)
    return numbers[np.isfinite(numbers)]


def _axis_label(axis: pd.Index) -> str:
    return ", ".join(str(n) for n in axis.names if n is not None)


def _label_by_category(
    ax: Axes, names: pd.Index, horizontal: bool, label: str, limits: tuple[float, float] | None
) -> None:
    """Name the categories along one axis, from the top or the left, and the values on the other."""
    along, across = ("y", "x") if horizontal else ("x", "y")
    label_categories(ax, along, names)
    ends = (len(names) - 0.4, -0.6) if horizontal else (-0.6, len(names) - 0.4)
    ax.set(**{f"{along}lim": ends, f"{along}label": _axis_label(names)})
    ax.set(**{f"{across}lim": limits, f"{across}label": label})


def heatmap(
    table: Tables,
    title: str,
    *,
    label: str = "",
    diverging: bool = False,
    limits: tuple[float, float] | None = None,
    decimals: int | None = None,
    **placement: Unpack[Placement],
) -> Figure:
    """Colour each value on one scale named ``label``. Missing values are grey.

    ``diverging`` centres the scale on zero; ``decimals`` writes the values in, where they fit.
    """
    figure, drawn = panels(
        table, title, lambda frame: max(2.6, 1.7 + 0.17 * len(frame)), **placement
    )
    values = np.concatenate([_finite(frame) for _, frame in drawn])
    low, high = limits or (values.min(initial=0), values.max(initial=0))
    if diverging:
        high = max(abs(low), abs(high)) or 1
        low = -high
    for panel, frame in drawn:
        cells = frame.to_numpy(float)
        colours = style.DIVERGING if diverging else style.SEQUENTIAL
        image = panel.imshow(cells, cmap=colours, vmin=low, vmax=high, aspect="auto")
        panel.set_facecolor(style.LIGHT_GREY)
        label_categories(panel, "x", frame.columns)
        label_categories(panel, "y", frame.index)
        panel.set(xlabel=_axis_label(frame.columns), ylabel=_axis_label(frame.index))
        panel.tick_params(length=0)
        panel.spines[:].set_visible(False)
        inches = 0.7 * style.PAGE_WIDTH * panel.get_position().width / frame.shape[1]
        if decimals is not None and inches > 0.05 * (decimals + 2):
            for row, column in np.argwhere(np.isfinite(cells)):
                value = cells[row, column]
                look: _Options = {
                    "color": style.ink_on(tuple(image.to_rgba(value))),
                    "fontsize": 7.5,
                }
                panel.text(column, row, f"{value:z.{decimals}f}", ha="center", va="center", **look)
    figure.colorbar(image, ax=[panel for panel, _ in drawn], label=label, shrink=0.85, pad=0.02)
    return figure


def bars(
    table: Tables,
    title: str,
    *,
    label: str = "",
    stacked: bool = False,
    horizontal: bool = False,
    limits: tuple[float, float] | None = None,
    references: References = None,
    colours: Colours = None,
    **placement: Unpack[Placement],
) -> Figure:
    """Draw a group of bars for each row, a colour for each column, on an axis named ``label``.

    ``references`` names lines to draw across.
    """

    def natural_height(frame: pd.DataFrame) -> float:
        per_row = 0.18 if stacked else 0.1 + 0.08 * frame.shape[1]
        return max(2.6, 1.4 + per_row * len(frame)) if horizontal else 3.6

    figure, drawn = panels(table, title, natural_height, **placement)
    for panel, frame in drawn:
        width = 0.8 if stacked else 0.8 / frame.shape[1]
        base = np.zeros(len(frame))
        for i, colour in enumerate(_colours(frame.columns, colours)):
            lengths = frame.iloc[:, i].to_numpy(float)
            places = np.arange(len(frame)) + (0 if stacked else width * (i + 0.5) - 0.4)
            look: _Options = {"color": colour, "label": shorten(frame.columns[i])}
            (panel.barh if horizontal else panel.bar)(places, lengths, width, base, **look)
            base = base + stacked * np.nan_to_num(lengths)
        _draw_references(panel, references, vertical=horizontal)
        _label_by_category(panel, frame.index, horizontal, label, limits)
    add_legend(drawn, placement, references)
    return figure


def lines(
    table: Tables,
    title: str,
    *,
    label: str = "",
    log: str = "",
    limits: tuple[float, float] | None = None,
    references: References = None,
    colours: Colours = None,
    **placement: Unpack[Placement],
) -> Figure:
    """Draw each column against the index. ``log`` is "x", "y" or "xy" for logarithmic axes."""
    figure, drawn = panels(table, title, **placement)
    for panel, frame in drawn:
        numeric = pd.api.types.is_numeric_dtype(frame.index)
        x = frame.index.to_numpy() if numeric else np.arange(len(frame))
        for i, colour in enumerate(_colours(frame.columns, colours)):
            marker = "osD^vP"[i % 6] if len(frame) <= 25 else ""
            look: _Options = {"color": colour, "marker": marker, "markersize": 4}
            panel.plot(x, frame.iloc[:, i].to_numpy(float), label=shorten(frame.columns[i]), **look)
        if not numeric:
            label_categories(panel, "x", frame.index)
        elif pd.api.types.is_integer_dtype(frame.index):
            panel.locator_params(axis="x", integer=True)
        _draw_references(panel, references)
        set_log(panel, log)
        panel.set(xlabel=_axis_label(frame.index), ylabel=label, ylim=limits)
    add_legend(drawn, placement, references)
    return figure


def scatter(
    table: Tables,
    title: str,
    *,
    x: str | None = None,
    y: str | None = None,
    hue: str | None = None,
    diagonal: bool = False,
    log: str = "",
    colours: Colours = None,
    **placement: Unpack[Placement],
) -> Figure:
    """Draw column ``y`` against ``x`` (by default the second against the first).

    ``hue`` names a column of categories.
    """
    figure, drawn = panels(table, title, **placement)
    for panel, frame in drawn:
        across, up = x or frame.columns[0], y or frame.columns[1]
        groups = dict(iter(frame.groupby(hue, sort=False, observed=True))) if hue else {"": frame}
        size = float(np.clip(300 / math.sqrt(len(frame) + 1), 2, 36))
        look: _Options = {"s": size, "alpha": 0.9 if len(frame) < 300 else 0.45, "linewidths": 0}
        for (name, group), colour in zip(groups.items(), _colours(groups, colours), strict=True):
            panel.scatter(group[across], group[up], color=colour, label=shorten(name), **look)
        set_log(panel, log)
        if diagonal:
            ends = sorted((*panel.get_xlim(), *panel.get_ylim()))[::3]
            panel.plot(ends, ends, color=style.GREY, linewidth=0.8, linestyle="--", zorder=0)
        panel.set(xlabel=shorten(across, 60), ylabel=shorten(up, 60))
    add_legend(drawn, placement)
    return figure


def histogram(
    table: Tables,
    title: str,
    *,
    label: str = "",
    count_label: str = "Count",
    bins: int = 40,
    references: References = None,
    colours: Colours = None,
    **placement: Unpack[Placement],
) -> Figure:
    """Overlay the histograms of the columns, over an axis named ``label``."""
    import seaborn  # slow to import, and few chapters draw a histogram

    figure, drawn = panels(table, title, **placement)
    for panel, frame in drawn:
        edges = np.histogram_bin_edges(_finite(frame), bins).tolist()
        look: _Options = {"alpha": 0.55 if frame.shape[1] > 1 else 1.0, "linewidth": 0}
        for (name, values), colour in zip(frame.items(), _colours(frame, colours), strict=True):
            seaborn.histplot(
                x=_finite(values), bins=edges, color=colour, label=shorten(name), ax=panel, **look
            )
        _draw_references(panel, references, vertical=True)
        panel.set(xlabel=label, ylabel=count_label)
    add_legend(drawn, placement, references)
    return figure


def distributions(
    table: Tables,
    title: str,
    *,
    label: str = "",
    horizontal: bool = False,
    limits: tuple[float, float] | None = None,
    references: References = None,
    colours: Colours = None,
    **placement: Unpack[Placement],
) -> Figure:
    """Draw a box for each column, with up to 200 of its values as points."""

    def natural_height(frame: pd.DataFrame) -> float:
        return max(2.6, 1.3 + 0.24 * frame.shape[1]) if horizontal else 3.6

    figure, drawn = panels(table, title, natural_height, **placement)
    for panel, frame in drawn:
        for place, (name, values) in enumerate(frame.items()):
            sample = _finite(values)
            shown = sample[:: math.ceil(len(sample) / 200) or 1]
            # Multiples of the golden ratio spread the points evenly, with no seed.
            spread = place + 0.5 * (np.arange(len(shown)) * 0.618034 % 1 - 0.5)
            x, y = (shown, spread) if horizontal else (spread, shown)
            colour = (colours or {}).get(name, style.BLUE)
            look: _Options = {"s": 20, "alpha": 0.9} if len(shown) < 30 else {"s": 6, "alpha": 0.4}
            panel.scatter(x, y, color=colour, linewidths=0, **look)
            panel.boxplot(
                sample,
                positions=[place],
                widths=0.65,
                orientation="horizontal" if horizontal else "vertical",
                showfliers=False,
                showcaps=False,
                manage_ticks=False,
                medianprops={"color": "black", "linewidth": 1.5},
            )
        _draw_references(panel, references, vertical=horizontal)
        _label_by_category(panel, frame.columns, horizontal, label, limits)
    add_legend(drawn, placement, references)
    return figure
