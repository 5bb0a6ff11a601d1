"""The look that every figure shares: size, colours, grids of panels, legends and labels."""

import math
import textwrap
from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import cycle
from typing import Any, cast

import matplotlib.pyplot as plt
from matplotlib import patheffects, rcsetup, ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.category import StrCategoryFormatter
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.typing import ColorType
from mpl_toolkits.axes_grid1.anchored_artists import AnchoredSizeBar

PAGE_WIDTH = 8.0  # inches
_TITLE_CHARACTERS = 74
_POINTS_PER_LETTER = 0.62  # of the font size
# Okabe and Ito's colour-blind-safe set.
BLUE, ORANGE, GREEN, RED, PURPLE, SKY, YELLOW = PALETTE = (
    "#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#F0E442",
)  # fmt: skip
GREY, LIGHT_GREY = "#666666", "#CCCCCC"
OURS, PAPER = BLUE, ORANGE
SEQUENTIAL, DIVERGING = "viridis", "RdBu_r"

_STYLE: dict[Any, Any] = {
    "figure.figsize": (PAGE_WIDTH, 3.4),
    "figure.constrained_layout.use": True,
    "font.size": 10,
    "axes.titlesize": 10,
    "axes.titley": 1.0,  # or searching for each title's place doubles the time of a grid
    "figure.titlesize": 12,
    "figure.titleweight": "bold",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.prop_cycle": rcsetup.cycler(color=PALETTE),
    "legend.frameon": False,
    "legend.fontsize": 9,
    "image.cmap": SEQUENTIAL,
    "text.parse_math": False,  # a marker named like TeX stays text
}

# Beyond seven colours no set is safe for all readers, so the rest differ in lightness too.
_CATEGORY_COLOURS = (
    *PALETTE,
    "#332288", "#882255", "#117733", "#999933", "#44AA99", "#AA4499", "#663300", "#EE8866",
    "#BBCC33", "#99DDFF", "#FFAABB", "#225555", "#DDCC77", "#9988DD", "#CC3311", "#77DD99",
    "#000000", "#AA8866", "#EE3377", "#445588", "#88AA00", "#FFDDAA", "#778899",
)  # fmt: skip
# Cell types of the book's own data, which keep their colour in every chapter.
_KNOWN_COLOURS: dict[str, str] = {
    "B": BLUE, "Th": ORANGE, "Tc": GREEN, "Macro1": RED, "Macro2": PURPLE, "Endo": SKY,
    "Neut": YELLOW, "Treg": "#332288", "Fibro": "#882255", "NK": "#117733", "Plasma": "#999933",
    "migDC": "#44AA99", "pDC": "#AA4499", "unlabelled": LIGHT_GREY,
    "B cells": SKY, "CD4(+) T cells": ORANGE, "CD8(+) T cells": "#B22200", "erythroblasts": GREEN,
    "F4/80(+) mphs": "#882255", "marginal zone mphs": "#000000", "FDCs": "#332288",
    "B220(+) DN T cells": YELLOW, "ERTR7(+) stroma": PURPLE, "granulocytes": "#BBCC33",
    "CD4(+)CD8(-)cDC": BLUE, "CD4(-)CD8(+)cDC": "#9988DD", "CD4(-)CD8(-) cDC": "#445588",
    "CD106(+)CD16/32(+)CD31(-)Ly6C(-) stroma": "#663300", "NK cells": "#EE3377",
    "CD106(+)CD16/32(+)CD31(+) stroma": "#AA8866", "CD106(+)CD16/32(-)Ly6C(+)CD31(+)": "#225555",
    "CD106(-)CD16/32(+)Ly6C(+)CD31(-)": "#77DD99", "plasma cells": "#AA4499", "noid": "#778899",
    "CD106(-)CD16/32(-)Ly6C(+)CD31(+) stroma": "#999933", "CD11c(+) B cells": "#44AA99",
    "CD3(+) other markers (-)": "#EE8866", "CD31(hi) vascular": "#FFAABB", "capsule": "#DDCC77",
    "CD4(+)MHCII(+)": "#117733", "megakaryocytes": "#FFDDAA",
    "PALS": ORANGE, "B-zone": SKY, "marginal zone": "#332288", "red pulp": PURPLE,
}  # fmt: skip


def use_style() -> None:
    """Make the book's look Matplotlib's default."""
    plt.rcParams.update(_STYLE)


def subplots(
    title: str, rows: int = 1, columns: int = 1, height: float = 3.4, **options: Any
) -> tuple[Figure, Any]:
    """As ``plt.subplots``, for a page-wide figure in the book's look whose title is its message.

    ``height`` is in inches, and ``options`` go to ``plt.subplots``.
    """
    use_style()
    figure, axes = plt.subplots(rows, columns, figsize=(PAGE_WIDTH, height), **options)
    figure.suptitle(textwrap.fill(title, _TITLE_CHARACTERS))  # wrap=True would parse TeX
    return figure, axes


def grid(
    title: str,
    names: Sequence[Hashable],
    columns: int | None = None,
    row_height: float = 2.6,
    **options: Any,
) -> tuple[Figure, list[Axes]]:
    """As :func:`subplots`, with a titled panel for each name, in a flat list."""
    columns = columns or columns_for(len(names))
    rows = math.ceil(len(names) / columns)
    figure, axes = subplots(title, rows, columns, 0.4 + rows * row_height, squeeze=False, **options)
    titles = [shorten(name, 104 // columns) for name in names]
    letters = max(len(line) for text in titles for line in text.split("\n"))
    size = min(10, 0.95 * 72 * PAGE_WIDTH / (columns * max(letters, 1) * _POINTS_PER_LETTER))
    for panel, text in zip(axes.flat, titles, strict=False):
        panel.set_title(text, fontsize=size)
    for spare in axes.flat[len(names) :]:
        spare.remove()
    return figure, list(axes.flat[: len(names)])


def footnote(text: str) -> None:
    """Say in the current figure's corner what it rests on. It takes the place of a colour key."""
    plt.gcf().supxlabel(text, x=0.995, ha="right", fontsize=8, color=GREY)


def columns_for(n_panels: int) -> int:
    """Up to three panels in a row, and four as a square."""
    return 2 if n_panels == 4 else min(n_panels, 3)


def category_colours(names: Iterable[str]) -> dict[str, str]:
    """Give each cell type (or other category) a colour that does not depend on their order."""
    ordered = sorted(set(names), key=str)
    known = {name: _KNOWN_COLOURS[name] for name in ordered if name in _KNOWN_COLOURS}
    free = [colour for colour in _CATEGORY_COLOURS if colour not in known.values()]
    spare = cycle(free or _CATEGORY_COLOURS)
    return {name: known.get(name) or next(spare) for name in ordered}


def ink_on(background: ColorType) -> str:
    """Black or white, whichever can be read on this colour."""
    red, green, blue = to_rgb(background)
    return "black" if 0.3 * red + 0.59 * green + 0.11 * blue > 0.5 else "white"


def shorten(name: Hashable, most: int = 40) -> str:
    """A name as text of at most ``most`` letters to a line, keeping both ends of each."""
    text = ", ".join(map(str, name)) if isinstance(name, tuple) else str(name)
    lines = text.split("\n")
    return "\n".join(x if len(x) <= most else f"{x[: most - 9]}…{x[-8:]}" for x in lines)


def colour_key(figure: Figure, colours: Mapping[str, str]) -> None:
    """Name each colour beneath the figure, which grows by the height of that legend."""
    if not colours:
        return
    size = 8
    patches = [Patch(color=colour) for colour in colours.values()]
    labels = [shorten(name, 44) for name in colours]
    letters = max(map(len, labels)) + 8
    fitting = max(1, int(72 * PAGE_WIDTH / (size * _POINTS_PER_LETTER * letters)))
    rows = math.ceil(len(labels) / fitting)
    figure.set_figheight(figure.get_figheight() + size / 45 * rows)
    place: Any = "outside lower center"
    figure.legend(patches, labels, loc=place, ncols=math.ceil(len(labels) / rows), fontsize=size)


def label_categories(axis: Axis, names: Iterable[Hashable]) -> None:
    """Name the positions 0, 1, ... of an axis, turned, shrunk or thinned out to fit."""
    is_level = axis is axis.axes.xaxis
    box, (width, height) = axis.axes.get_position(), cast(Figure, axis.figure).get_size_inches()
    labels = [shorten(name, 56 if not is_level and box.width > 0.6 else 40) for name in names]
    inches = 0.95 * (box.width * width if is_level else box.height * height)
    room = 72 * inches / max(len(labels), 1)
    if len(labels) > 12 and labels == [str(number + 1) for number in range(len(labels))]:
        step = next((step for step in (1, 2, 5, 10, 20, 50) if step * room > 30), 100)
        axis.set_ticks(range(step - 1, len(labels), step), labels[step - 1 :: step], fontsize=9)
        return
    step = math.ceil(5.5 / room)
    look: dict[str, Any] = {"fontsize": min(9.0, max(6.5, 0.9 * room))}
    letters = max((len(line) for label in labels for line in label.splitlines()), default=0)
    if is_level and letters * 9 * _POINTS_PER_LETTER > room:
        slanted = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
        look |= slanted if room > 17 else {"rotation": 90}
    axis.set_ticks(range(0, len(labels), step), labels[::step], **look)


def fit_labels(figure: Figure) -> None:
    """Make a finished figure legible, whatever drew it.

    Names of categories are fitted to their room, and the figure grows for long ones. Logarithmic
    axes get plain numbers, because the style turns TeX off.
    """
    charts = [ax for ax in figure.axes if ax.axison]
    axes = [axis for ax in charts for axis in (ax.xaxis, ax.yaxis)]
    # Panels may share an axis, so read all names before setting any.
    names = {
        axis: formatter.format_ticks(axis.get_ticklocs())
        for axis in axes
        if isinstance(formatter := axis.get_major_formatter(), StrCategoryFormatter)
    }
    for axis in axes:
        if axis in names:
            label_categories(axis, names[axis])
        elif isinstance(axis.get_major_formatter(), ticker.LogFormatter):
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter(ticker.NullFormatter())
            low, high = sorted(axis.get_view_interval())
            if axis.get_scale() == "log" and high < 200 * low:  # too few powers of ten to read
                axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
    turned = [text for ax in charts for text in ax.get_xticklabels() if text.get_rotation()]
    inches = max((len(text.get_text()) for text in turned), default=0) * 9 * _POINTS_PER_LETTER / 72
    figure.set_figheight(figure.get_figheight() + max(0, inches - 1))
    for legend in filter(None, (ax.get_legend() for ax in figure.axes)):
        for text in legend.get_texts():
            text.set_text(shorten(text.get_text(), 44))


def scale_bar(ax: Axes, unit: str, units_per_step: float = 1.0, colour: str = "black") -> None:
    """Replace a tissue plot's axes by a bar of a round length. Call it after drawing.

    ``units_per_step`` converts the plot's coordinates to ``unit``, such as µm per pixel.
    """
    left, right = ax.get_xlim()
    most = abs(right - left) * units_per_step / 4
    power = 10 ** math.floor(math.log10(most))
    length = max(step * power for step in (1, 2, 5) if step * power <= most)
    bar = AnchoredSizeBar(
        ax.transData,
        length / units_per_step,
        f"{length:g} {unit}",
        "lower right",
        color=colour,
        frameon=False,
        label_top=True,
        size_vertical=abs(right - left) / 120,
    )
    halo = [patheffects.withStroke(linewidth=2.5, foreground="w" if colour == "black" else "k")]
    for part in (*bar.size_bar.get_children(), *bar.txt_label.get_children()):
        part.set_path_effects(halo)
    ax.add_artist(bar)
    ax.set_aspect("equal")
    ax.set_axis_off()
