"""X-shift: clusters are the basins of peaks in a nearest-neighbour density."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClusterMixin
from sklearn.utils.validation import check_is_fitted

from cisi_helpers.errors import InputError
from cisi_helpers.names import select_columns
from cisi_helpers.parallel import Progress
from cisi_helpers.phenotyping.modes import climb, join_modes, join_ripples, merge_close
from cisi_helpers.phenotyping.neighbours import NeighbourIndex
from cisi_helpers.phenotyping.scaling import require_finite

_SWEEP = (5, 10, 15, 20, 25, 30, 40, 50, 60, 80, 100)
_MIN_CELLS = 20
_FEW_MARKERS = 10
_LEAST_K_WITH_FEW = 25
_RIPPLE = 8.0  # found on Gaussian populations of 2 to 9 markers
_MAX_K = 1000
_MAX_MARKERS = 500


def elbow(counts: pd.Series) -> int:
    """The K (index) at which a curve of cluster counts hangs farthest below its chord."""
    ks, values = counts.index.to_numpy(), counts.to_numpy()
    chord = np.interp(ks, ks[[0, -1]], values[[0, -1]])
    return int(ks[np.argmax((chord - values).round(9))])


def _by_size(labels: np.ndarray) -> np.ndarray:
    _, labels, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    return np.argsort(np.argsort(-sizes, kind="stable"))[labels]


class XShift(ClusterMixin, BaseEstimator):
    """Density-based clustering that finds the number of clusters itself (Samusik et al., 2016).

    A cell's density is minus its summed distance to its K nearest cells. Each cell links to its
    nearest denser neighbour, and so climbs to a mode. Modes with no valley between them join, and
    clusters that overlap merge.

    With fewer than 10 markers that rule alone takes sampling noise for valleys, and shatters each
    population. There, modes also join across valleys as shallow as that noise, and the sweep
    starts at K = 25.

    Parameters
    ----------
    k
        A larger K smooths the density and gives fewer clusters. Given several, X-shift tries
        each and takes the elbow of cluster count against K. None tries 5 to 100.
    metric
        "angular" compares the proportions of markers and ignores a cell's brightness.
        "euclidean" suits a few markers, or values that are already transformed.
    max_dominance
        A marker more than this many times as strong as the median marker, as DNA often is, is
        scaled down to that. 1 evens out an untitrated panel, and ``inf`` changes nothing.
    merge_distance
        Clusters closer than this many SDs merge. Raising it gives fewer clusters.
    max_cells
        Larger tables are clustered on a random sample of this size, and the other cells are
        assigned as in :meth:`predict`.
    random_state
        Seeds that sample and the neighbour search, which is approximate above 8,000 cells.

    Attributes
    ----------
    labels_ : ndarray of shape (cells,)
        Clusters from 0, largest first. With the angular metric, a cell without any signal is -1.
    k_ : int
        The K that was given or chosen.
    n_clusters_ : int
        The number of clusters at that K.
    sweep_ : DataFrame
        For each K tried, the number of "modes", of "joined modes" and of final "clusters".
    sweep_labels_ : DataFrame
        The clusters at each K (columns) of the clustered cells, indexed by their row numbers.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> cells = rng.normal(np.repeat(10 * np.eye(3), 100, axis=0))
    >>> XShift(random_state=0).fit(cells).n_clusters_
    3
    """

    def __init__(
        self,
        k: int | Sequence[int] | None = None,
        metric: str = "angular",
        max_dominance: float = 5.0,
        merge_distance: float = 2.0,
        max_cells: int = 200_000,
        random_state: int | None = None,
    ) -> None:
        self.k = k
        self.metric = metric
        self.max_dominance = max_dominance
        self.merge_distance = merge_distance
        self.max_cells = max_cells
        self.random_state = random_state

    def fit(self, X: ArrayLike, y: None = None, progress: Progress = None) -> Self:
        """Cluster cells x markers. ``progress(done, total)`` is called along the way."""
        table = self._checked(X)
        self._markers = table.columns if isinstance(X, pd.DataFrame) else None
        self.n_features_in_ = table.shape[1]
        self._weights = self._marker_weights(table)
        points, usable = self._embed(table)
        rows = np.flatnonzero(usable)
        if len(rows) > self.max_cells:
            rng = np.random.default_rng(self.random_state)
            rows = np.sort(rng.choice(rows, self.max_cells, replace=False))
        ks = self._ks(len(rows))
        usable[rows] = False
        report = progress or (lambda done, total: None)
        total = 2 * len(rows) + int(usable.sum())

        self._index = NeighbourIndex(points[rows], self.random_state)
        self._sweep(points[rows], ks, lambda share: report(round(share * 2 * len(rows)), total))
        self.sweep_labels_.index = pd.Index(rows)
        self.k_ = elbow(self.sweep_["clusters"])
        self.n_clusters_ = int(self.sweep_.loc[self.k_, "clusters"])
        self.labels_ = self._assign(
            points, usable, lambda done: report(2 * len(rows) + done, total)
        )
        self.labels_[rows] = self.sweep_labels_[self.k_]
        return self

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Give each new cell the cluster of the nearest cell that was clustered."""
        check_is_fitted(self)
        if isinstance(X, pd.DataFrame) and self._markers is not None:
            X = select_columns(X, self._markers, "the cells' markers")
        table = self._checked(X)
        if table.shape[1] != self.n_features_in_:
            raise InputError(f"Expected {self.n_features_in_} markers, found {table.shape[1]}.")
        return self._assign(*self._embed(table), lambda done: None)

    def _checked(self, X: ArrayLike) -> pd.DataFrame:
        if self.metric not in ("angular", "euclidean"):
            raise InputError(f'The metric is "angular" or "euclidean", not {self.metric!r}.')
        if np.ndim(X) != 2:
            raise InputError("X-shift needs a dense table of cells (rows) by markers.")
        table = X if isinstance(X, pd.DataFrame) else pd.DataFrame(np.asarray(X), copy=False)
        fewest = 2 if self.metric == "angular" else 1
        if not fewest <= table.shape[1] <= _MAX_MARKERS:
            raise InputError(
                f"With the {self.metric} metric X-shift takes {fewest} to {_MAX_MARKERS} markers, "
                f"and the table has {table.shape[1]}."
            )
        require_finite(table)
        return table

    def _ks(self, n_cells: int) -> list[int]:
        if n_cells < _MIN_CELLS:
            raise InputError(f"X-shift needs {_MIN_CELLS} cells with signal; found {n_cells}.")
        if self.k is None:
            possible = [k for k in _SWEEP if k <= n_cells // 4]
            least = _LEAST_K_WITH_FEW if self.n_features_in_ < _FEW_MARKERS else 0
            return [k for k in possible if k >= least] or possible[-1:]
        ks, most = np.unique(self.k), min(n_cells, _MAX_K)
        if not len(ks) or ks.dtype.kind not in "iu" or ks[0] < 2 or ks[-1] > most:
            raise InputError(f"K must be a whole number from 2 to {most}, not {self.k}.")
        return ks.tolist()

    def _marker_weights(self, table: pd.DataFrame) -> np.ndarray:
        if not self.max_dominance > 0:
            raise InputError(f"max_dominance must be above 0, not {self.max_dominance}.")
        columns = (column.to_numpy(float) for _, column in table.items())
        exact = [np.hypot(x.std(), x.mean() * (self.metric == "angular")) for x in columns]
        # The last digits differ between libraries, and would steer the approximate search.
        strength = np.array([float(f"{value:.4g}") for value in exact])
        if not strength.any():
            raise InputError("All cells are the same, so there is nothing to cluster.")
        typical = np.median(strength[strength > 0])
        return 1 / np.maximum(typical, strength / self.max_dominance)

    def _embed(self, table: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
        """The cells as points of the search, and which of them have a place there."""
        points = np.multiply(table.to_numpy(), self._weights, dtype=np.float32, order="C")
        usable = points.any(axis=1) | (self.metric == "euclidean")
        return self._project(points), usable

    def _project(self, points: np.ndarray) -> np.ndarray:
        if self.metric == "angular":
            lengths = np.linalg.norm(points, axis=1, keepdims=True)
            points /= np.where(lengths > 0, lengths, 1)
        return points

    def _densities(self, distances: np.ndarray) -> np.ndarray:
        """Density for every K up to the number of columns of these straight-line distances."""
        distances = distances.astype(float)
        if self.metric == "angular":
            distances = 2 * np.arcsin(np.minimum(distances / 2, 1))
        return -distances.cumsum(axis=1)

    def _density_at(self, places: np.ndarray, k: int) -> np.ndarray:
        return self._densities(self._index.query(self._project(places), k)[0])[:, -1]

    def _join(self, modes: np.ndarray, density: np.ndarray, k: int) -> np.ndarray:
        density_at = partial(self._density_at, k=k)
        if self.n_features_in_ >= _FEW_MARKERS:
            return join_modes(modes, density, density_at)
        dimensions = self.n_features_in_ - (self.metric == "angular")
        return join_ripples(modes, density, density_at, _RIPPLE / (dimensions**2 * math.sqrt(k)))

    def _sweep(self, points: np.ndarray, ks: list[int], report: Callable[[float], None]) -> None:
        n_cells, n_markers = points.shape
        n_links = math.ceil(max((n_markers + 1) / 2, -math.log2(0.01 / n_cells)))
        n_links = min(n_links + 1, n_cells)  # a cell is its own nearest neighbour
        density = np.empty((len(ks), n_cells))
        neighbours = np.empty((n_cells, n_links), np.int32)
        order = self._index.order  # similar queries read the same blocks, which stay in the cache
        for rows, distances, ids in self._index.batches(points[order], max(ks[-1], n_links)):
            density[:, order[rows]] = self._densities(distances).T[np.subtract(ks, 1)]
            neighbours[order[rows]] = ids[:, :n_links]
            report(0.8 * rows.stop / n_cells)

        counts, labels = {}, {}
        for k, heights in zip(ks, density, strict=True):
            modes, basins = np.unique(climb(heights, neighbours), return_inverse=True)
            joined = self._join(points[modes], heights[modes], k)
            labels[k] = _by_size(merge_close(points, joined[basins], self.merge_distance))
            counts[k] = len(modes), len(np.unique(joined)), labels[k].max() + 1
            report(0.8 + 0.2 * len(counts) / len(ks))
        stages = ["modes", "joined modes", "clusters"]
        self.sweep_ = pd.DataFrame(counts, stages).T.rename_axis("K")
        self.sweep_labels_ = pd.DataFrame(labels).rename_axis(columns="K")

    def _assign(
        self, points: np.ndarray, wanted: np.ndarray, report: Callable[[int], None]
    ) -> np.ndarray:
        labels, rows = np.full(len(points), -1), np.flatnonzero(wanted)
        known = self.sweep_labels_[self.k_].to_numpy()
        for batch, _, ids in self._index.batches(points[rows], 1):
            labels[rows[batch]] = known[ids[:, 0]]
            report(batch.stop)
        return labels
