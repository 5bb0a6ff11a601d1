"""Distances between the cells of one image."""

import numpy as np
from scipy.spatial import KDTree

_SAMPLED_CELLS = 500


def quick_tree(points: np.ndarray) -> KDTree:
    """A tree that is quick to build, and for evenly spread cells as quick to search."""
    return KDTree(points, balanced_tree=False, compact_nodes=False)


def typical_reach(points: np.ndarray, n_neighbours: int) -> float:
    """The median distance within which a cell has this many neighbours, or all that there are."""
    sample = points[:: len(points) // _SAMPLED_CELLS + 1]
    k = min(n_neighbours + 1, len(points))
    return float(np.median(quick_tree(points).query(sample, k=[k])[0]))
