"""Grids of panels, category labels and legends that stay legible at page width."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, Literal, TypeAlias, TypedDict, cast

import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.legend import Legend
from matplotlib.patches import Patch
from matplotlib.ticker import LogLocator

from cisi_helpers.plots import style

Tables: TypeAlias = pd.DataFrame | pd.Series | Mapping[Any, pd.DataFrame | pd.Series]
Panels = list[tuple[Axes, pd.DataFrame]]
_POINTS_PER_LETTER = 0.62  # of the font size


class Placement(TypedDict, total=False):
    """Where tables are drawn: into ``ax``, or a new figure of ``columns`` panels and ``height``."""

    ax: Axes | None
    columns: int | None
    height: float | None


def shorten(name: Hashable, most: int = 40) -> str:
    """A name as text of at most ``most`` letters, keeping both of its ends."""
    text = ", ".join(map(str, name)) if isinstance(name, tuple) else str(name)
    return text if len(text) <= most else f"{text[: most - 9]}…{text[-8:]}"


def titled_grid(
    title: str, names: Sequence[Hashable], columns: int, row_height: float, margin: float = 0.4
) -> tuple[Figure, list[Axes]]:
    """A new figure with a titled panel for each name. Heights are in inches."""
    rows = math.ceil(len(names) / columns)
    figure, grid = style.subplots(title, rows, columns, margin + rows * row_height, squeeze=False)
    for panel, name in zip(grid.flat, names, strict=False):
        panel.set_title(shorten(name, 104 // columns))
    for spare in grid.flat[len(names) :]:
        spare.remove()
    return figure, list(grid.flat[: len(names)])


def columns_for(n_panels: int) -> int:
    """Up to three panels in a row, and four as a square."""
    return 2 if n_panels == 4 else min(n_panels, 3)


def panels(
    tables: Tables,
    title: str,
    natural_height: Callable[[pd.DataFrame], float] = lambda frame: 3.4,
    ax: Axes | None = None,
    columns: int | None = None,
    height: float | None = None,
) -> tuple[Figure, Panels]:
    """Pair each table with its axes: ``ax`` if given, or else a panel of a new figure."""
    titled = tables if isinstance(tables, Mapping) else {"": tables}
    frames = [pd.DataFrame(table) for table in titled.values()]
    if ax is not None:
        ax.set_title(title)
        return cast(Figure, ax.figure), [(ax, frames[0])]
    natural = max(map(natural_height, frames))
    heights = (0, height) if height else (0.75 * natural, 0.25 * natural)
    figure, axes = titled_grid(title, list(titled), columns or columns_for(len(frames)), *heights)
    return figure, list(zip(axes, frames, strict=True))


def label_categories(ax: Axes, which: str, names: Iterable[Hashable]) -> None:
    """Name the positions 0, 1, ... of axis "x" or "y", turned, shrunk or thinned out to fit."""
    box, (width, height) = ax.get_position(), cast(Figure, ax.figure).get_size_inches()
    labels = [shorten(name, 56 if which == "y" and box.width > 0.6 else 40) for name in names]
    inches = 0.95 * (box.width * width if which == "x" else box.height * height)
    room = 72 * inches / max(len(labels), 1)
    axis = ax.xaxis if which == "x" else ax.yaxis
    if len(labels) > 12 and labels == [str(number + 1) for number in range(len(labels))]:
        step = next((step for step in (1, 2, 5, 10, 20, 50) if step * room > 30), 100)
        axis.set_ticks(range(step - 1, len(labels), step), labels[step - 1 :: step], fontsize=9)
        return
    step = math.ceil(5.5 / room)
    look: dict[str, Any] = {"fontsize": min(9.0, max(6.5, 0.9 * room))}
    if which == "x" and max(map(len, labels), default=0) * 9 * _POINTS_PER_LETTER > room:
        slanted = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
        look |= slanted if room > 17 else {"rotation": 90}
    axis.set_ticks(range(0, len(labels), step), labels[::step], **look)


def set_log(ax: Axes, log: str) -> None:
    """Make the axes named in ``log`` logarithmic. Call it after drawing."""
    for which, axis in (("x", ax.xaxis), ("y", ax.yaxis)):
        if which in log:
            style.log_axis(ax, cast(Literal["x", "y"], which))
            low, high = sorted(axis.get_view_interval())
            if high < 200 * low:  # too few powers of ten to read the scale from
                axis.set_major_locator(LogLocator(subs=(1, 2, 5)))


def legend_beneath(
    figure: Figure, entries: Sequence[tuple[str, Artist]], size: float = 9
) -> Legend:
    """Add a legend in as many columns as fit, and make the figure taller by its height."""
    labels, handles = zip(*entries, strict=True)
    letters = max(map(len, labels)) + 8
    fitting = max(1, int(72 * style.PAGE_WIDTH / (size * _POINTS_PER_LETTER * letters)))
    rows = math.ceil(len(labels) / fitting)
    figure.set_figheight(figure.get_figheight() + size / 45 * rows)
    place: Any = "outside lower center"
    return figure.legend(
        handles, labels, loc=place, ncols=math.ceil(len(labels) / rows), fontsize=size
    )


def colour_key(figure: Figure, colours: Mapping[str, str]) -> None:
    """Name each colour beneath the figure."""
    if colours:
        entries = [(shorten(name, 44), Patch(color=colour)) for name, colour in colours.items()]
        legend_beneath(figure, entries, size=8)


def add_legend(
    drawn: Panels, placement: Placement, references: Iterable[str] | None = None
) -> None:
    """Put one legend beneath the figure, or inside a given ``ax``. A lone series needs none."""
    entries: dict[str, Any] = {}
    for panel, _ in drawn:
        handles, labels = panel.get_legend_handles_labels()
        named = dict(zip(labels, handles, strict=True))
        lines = {name: named.pop(name) for name in references or ()}
        entries |= (named if len(named) > 1 else {}) | lines
    if not entries:
        return
    if ax := placement.get("ax"):
        legend = ax.legend(entries.values(), entries.keys(), fontsize=8)
    else:
        legend = legend_beneath(cast(Figure, drawn[0][0].figure), list(entries.items()))
    for handle in legend.legend_handles:
        if hasattr(handle, "set_sizes"):
            handle.set(sizes=[30], alpha=1)  # type: ignore[union-attr]
