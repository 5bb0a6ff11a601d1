"""The look that every figure shares."""

import math
import textwrap
from collections.abc import Iterable
from itertools import cycle
from typing import Any, Literal

import matplotlib as mpl
from matplotlib import patheffects, rcsetup, ticker
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.typing import ColorType
from mpl_toolkits.axes_grid1.anchored_artists import AnchoredSizeBar

PAGE_WIDTH = 8.0  # inches
_TITLE_CHARACTERS = 74
# Okabe and Ito's colour-blind-safe set.
BLUE, ORANGE, GREEN, RED, PURPLE, SKY, YELLOW = PALETTE = (
    "#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#F0E442",
)  # fmt: skip
GREY, LIGHT_GREY = "#666666", "#CCCCCC"
OURS, PAPER = BLUE, ORANGE
SEQUENTIAL, DIVERGING = "viridis", "RdBu_r"

_STYLE: dict[Any, Any] = {
    "font.size": 10,
    "axes.titlesize": 10,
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
    **dict(
        zip(
            (
                "B", "Th", "Tc", "Macro1", "Macro2", "Endo", "Neut",
                "Treg", "Fibro", "NK", "Plasma", "migDC", "pDC",
            ),
            _CATEGORY_COLOURS,
            strict=False,
        )
    ),
    "unlabelled": LIGHT_GREY,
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


def subplots(
    title: str, rows: int = 1, columns: int = 1, height: float = 3.4, **options: Any
) -> tuple[Figure, Any]:
    """Start a page-wide figure whose title is its message. This sets Matplotlib's style.

    ``options`` go to :meth:`matplotlib.figure.Figure.subplots`.
    """
    mpl.rcParams.update(_STYLE)
    figure = Figure(figsize=(PAGE_WIDTH, height), layout="constrained")
    figure.suptitle(textwrap.fill(title, _TITLE_CHARACTERS))  # wrap=True would parse TeX
    return figure, figure.subplots(rows, columns, **options)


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


def log_axis(ax: Axes, which: Literal["x", "y"]) -> None:
    """Make an axis logarithmic, with plain numbers because the style turns TeX off."""
    ax.set(**{f"{which}scale": "log"})
    axis = ax.xaxis if which == "x" else ax.yaxis
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter(ticker.NullFormatter())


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
