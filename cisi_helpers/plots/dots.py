"""Rows of dots, for values of which each one should be seen, such as those of subjects."""

from collections.abc import Collection, Mapping

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from cisi_helpers.plots import style


def dot_rows(
    groups: Mapping[str, pd.DataFrame],
    title: str,
    label: str,
    notes: Mapping[tuple[str, str], str] | None = None,
    ringed: Collection = (),
    linear_below: float | None = None,
) -> Figure:
    """Draw each value as a dot in the row of its name, with a colour for each group.

    Parameters
    ----------
    groups : mapping of str to DataFrame
        Such as cell types x subjects for each condition. All have the same rows.
    title : str
    label : str
        What the values measure.
    notes : mapping of (group, row) to str, optional
        Written in the right margin.
    ringed : column names
        Their dots get a ring.
    linear_below : float, optional
        Use a logarithmic scale, which turns linear below this value so that zeros show.
    """
    names = next(iter(groups.values())).index
    colours = dict(zip(groups, style.PALETTE * len(groups), strict=False))
    lines = len(groups) if any(table.shape[1] > 1 for table in groups.values()) else 1
    figure, ax = style.subplots(title, height=1.2 + len(names) * min(0.6, 0.08 + 0.1 * lines))
    margin = ax.get_yaxis_transform()
    for place, (group, table) in enumerate(groups.items()):
        y = np.arange(len(names)) + 0.85 * ((place % lines + 0.5) / lines - 0.5)
        # Equal values, such as zeros, must not hide one another.
        spread = 0.6 / lines * ((np.arange(table.shape[1]) + 0.5) / table.shape[1] - 0.5)
        ax.plot(table.to_numpy(float).ravel(), np.add.outer(y, spread).ravel(), "o", ms=5, mew=0)
        ax.lines[-1].set(color=colours[group], alpha=0.85, clip_on=False, in_layout=False)
        for column in table.columns.intersection(list(ringed)):
            levels = y + spread[table.columns.get_loc(column)]
            ax.scatter(table[column], levels, s=60, fc="none", ec="black", lw=0.7, clip_on=False)
        for level, name in zip(y, names, strict=True):
            if note := (notes or {}).get((group, name)):
                ax.text(1.01, level, note, c=colours[group], size=7, va="center", transform=margin)
    ax.hlines(np.arange(1, len(names)) - 0.5, 0, 1, style.LIGHT_GREY, lw=0.5, transform=margin)
    if linear_below:
        ax.set_xscale("symlog", linthresh=linear_below, linscale=0.5)
        ax.set_xlim(-linear_below / 8, max(1.3 * ax.dataLim.x1, 10 * linear_below))
        ax.xaxis.set_major_formatter("{x:g}")
    ax.set(xlabel=label, ylim=(len(names) - 0.5, -0.5))
    ax.tick_params(axis="y", length=0)
    style.label_categories(ax.yaxis, names)
    style.colour_key(figure, colours if len(groups) > 1 else {})
    return figure
