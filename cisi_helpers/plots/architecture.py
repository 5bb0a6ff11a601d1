"""Figures of who touches whom, and of the stages of disease."""

from collections.abc import Mapping

import networkx as nx
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import LogLocator

from cisi_helpers.plots import basic, style
from cisi_helpers.plots.layout import colour_key, shorten, titled_grid


def odds_heatmap(odds: pd.DataFrame, groups: pd.Series, title: str) -> Figure:
    """Draw a matrix of log odds in the order of ``groups``, with a box around each group."""
    ordered = odds.loc[groups.index, groups.index]
    limit = min(2.0, float(np.nanmax(np.abs(ordered.to_numpy()), initial=0.1)))
    label = f"Log odds of contact (scale ends at ±{limit:.1f})"
    height = float(np.clip(3.4 + 0.16 * len(groups), 4.5, 8))
    figure = basic.heatmap(
        ordered, title, label=label, diverging=True, limits=(-limit, limit), height=height
    )
    ax, start = figure.axes[0], -0.5
    for name, size in groups.groupby(groups, sort=False).size().items():
        ax.add_patch(Rectangle((start, start), size, size, fill=False, lw=1.8, clip_on=False))
        ax.text(start + size / 2, -0.7, shorten(name), ha="center", va="bottom", fontsize=9)
        start += size
    return figure


def contact_circles(contacts: Mapping[str, pd.DataFrame], title: str) -> Figure:
    """Draw the same cell types round a circle for each matrix of contact counts.

    A line's width is the pair's share of all contacts, and a dot's area the type's share.
    Pairs with under a thousandth of the contacts are left out.
    """
    names = list(next(iter(contacts.values())).index)
    # Dealt round the circle, so that the heavy lines between the first types do not pile up.
    names = [names[i] for i in np.argsort(np.arange(len(names)) * 0.618034 % 1)]
    colours = style.category_colours(names)
    places = nx.circular_layout(range(len(names)))
    figure, axes = titled_grid(title, list(contacts), len(contacts), 4.2)
    for ax, matrix in zip(axes, contacts.values(), strict=True):
        counts = matrix.loc[names, names].fillna(0).to_numpy()
        shares = counts / max(np.triu(counts).sum(), 1)
        graph = nx.from_numpy_array(np.triu(shares, 1) * (shares >= 0.001), nx.Graph)
        widths = [min(14, 0.2 + 110 * share) for *_, share in graph.edges(data="weight")]
        nx.draw_networkx_edges(
            graph, places, ax=ax, width=widths, edge_color=style.GREY, alpha=0.55
        )
        sizes = 20 + 500 * (shares.sum(axis=1) + shares.diagonal())
        fill = [colours[name] for name in names]
        nx.draw_networkx_nodes(graph, places, ax=ax, node_size=sizes, node_color=fill)
        outside = {node: 1.17 * place for node, place in places.items()}
        numbers = {node: node + 1 for node in graph}
        nx.draw_networkx_labels(graph, outside, numbers, font_size=8, ax=ax)
        ax.set(xlim=(-1.3, 1.3), ylim=(-1.3, 1.3), aspect="equal")
        ax.set_axis_off()
    colour_key(figure, {f"{n}  {name}": colours[name] for n, name in enumerate(names, start=1)})
    return figure


def staging_plot(
    evidence: pd.DataFrame, title: str, zone_lost_below: float, dn_high_above: float
) -> Figure:
    """Place each spleen of :func:`~cisi_helpers.spatial.stage_spleens` among the four stages."""
    figure, ax = style.subplots(title, height=4.2)
    least = 0.02  # a spleen without any such cell must still show on a log scale
    x, y = (evidence[name].clip(lower=least) for name in ("zone_ratio", "dn_ratio"))
    for i, (name, stage) in enumerate(evidence["stage"].items()):
        colour = style.category_colours(["control", "early", "intermediate", "late"])[stage]
        look = {"color": colour, "marker": "osD^v<>PX*"[i % 10], "s": 55, "linewidths": 0}
        ax.scatter(x.iloc[i], y.iloc[i], label=f"{shorten(name, 26)}: {stage}", **look)
    ax.axvline(zone_lost_below, color=style.GREY, linestyle="--", linewidth=1)
    ax.axhline(dn_high_above, color=style.GREY, linestyle="--", linewidth=1)
    corners = {
        (0, 0): "intermediate",
        (0, 1): "late",
        (1, 0): "early, if MRL/lpr",
        (1, 1): "intermediate",
    }
    for (right, top), stage in corners.items():
        align = {"ha": ("left", "right")[right], "va": ("bottom", "top")[top]}
        place = 0.02 + 0.96 * right, 0.02 + 0.96 * top
        ax.text(*place, stage, transform=ax.transAxes, color=style.GREY, style="italic", **align)
    style.log_axis(ax, "x")
    style.log_axis(ax, "y")
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_locator(LogLocator(subs=(1, 3)))
    ax.set(
        xlabel="Marginal zone macrophages (multiple of the controls' share)",
        ylabel="DN T cells (multiple of the controls' share)",
        xlim=(min(x.min(), zone_lost_below / 2) / 2, max(x.max(), 1) * 2),
        ylim=(min(y.min(), 1) / 2, max(y.max(), dn_high_above * 2) * 2.5),
    )
    if len(evidence) <= 16:
        ax.legend(loc="center left", bbox_to_anchor=(1, 0.5), fontsize=8)
    return figure
