"""How clusters relate to each other."""

from itertools import islice

import networkx as nx
import numpy as np
import pandas as pd
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from scipy.spatial.distance import pdist, squareform

from cisi_helpers.plots import style
from cisi_helpers.plots.layout import colour_key

_MOST_IN_LEGEND = 30


def cluster_tree(
    profiles: pd.DataFrame, sizes: pd.Series, title: str, names: pd.Series | None = None
) -> Figure:
    """Join clusters (rows of ``profiles``) by their minimum spanning tree of angular distances.

    Discs grow with ``sizes`` and are coloured by ``names``. Both are indexed like ``profiles``.
    """
    distances = np.nan_to_num(squareform(pdist(profiles, "cosine")), nan=1) + 1e-9
    np.fill_diagonal(distances, 0)
    tree = nx.minimum_spanning_tree(nx.from_numpy_array(distances))
    # Shortening the long paths curls the branches, so that they fill the page.
    spacing = {
        node: {other: steps**0.75 for other, steps in lengths.items()}
        for node, lengths in nx.shortest_path_length(tree)
    }
    layout = nx.kamada_kawai_layout(tree, spacing, nx.kamada_kawai_layout(tree, weight=None))
    places = np.array([layout[node] for node in range(len(profiles))])

    labels = pd.Series("", profiles.index) if names is None else names[profiles.index].astype(str)
    colours = style.category_colours(labels)
    figure, ax = style.subplots(title, height=5.5)
    edges = [places[list(edge)] for edge in tree.edges]
    ax.add_collection(LineCollection(edges, colors=style.LIGHT_GREY, zorder=0))
    areas = 110 + 300 * np.sqrt(sizes[profiles.index] / sizes.max())
    ax.scatter(*places.T, s=areas, c=labels.map(colours), edgecolors="white", linewidths=0.5)
    for cluster, place, label in zip(profiles.index, places, labels, strict=True):
        ink = style.ink_on(colours[label])
        ax.text(*place, str(cluster), color=ink, fontsize=6.5, ha="center", va="center")
    ax.set_axis_off()
    if names is not None:
        colour_key(figure, dict(islice(colours.items(), _MOST_IN_LEGEND)))
    return figure
