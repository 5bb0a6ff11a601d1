"""Clustering and cell typing.

X-shift runs with its default settings, automatic K included, on the 157,868 cells of the spleens
BALBc-1 and MRL-4. Each cluster takes its commonest published type, and k-means gets as many
clusters, on rows of unit length. Those types came from X-shift, so the score favours it. The
million cells are spleen cells drawn again with 10% noise. Typing is scored on simulated IMC cells.
"""

import time
import tracemalloc
from collections.abc import Iterator

import numpy as np
import pandas as pd
from sklearn.cluster import KMeans
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import normalize

from benchmarks.measuring import Row, race
from cisi_helpers.datasets import simulate_imc_cells, two_spleens
from cisi_helpers.phenotyping import (
    XShift,
    cluster_scores,
    confident_types,
    gated_probabilities,
    types_from_gates,
)
from cisi_helpers.phenotyping.neighbours import NeighbourIndex

K = 60


def _against_k_means(cells: pd.DataFrame, types: pd.Series) -> Iterator[Row]:
    start = time.perf_counter()
    model = XShift(random_state=0).fit(cells)
    yield Row("X-shift on both spleens, 11 values of K", f"{time.perf_counter() - start:.1f} s")
    yield Row("Clusters", f"{model.n_clusters_} at K = {model.k_}")
    directions = normalize(cells)
    rivals = (KMeans(model.n_clusters_, random_state=seed) for seed in range(5))
    theirs = pd.DataFrame([cluster_scores(types, r.fit_predict(directions)) for r in rivals])
    ours = cluster_scores(types, model.labels_)
    for score in ("macro F1", "share right"):
        what = f"Against the published types: {score}"
        spread = f"{theirs[score].min():.3f} to {theirs[score].max():.3f}"
        yield Row(what, f"{ours[score]:.3f}", f"k-means, five seeds: {spread}")


def _search(points: np.ndarray) -> Iterator[Row]:
    found = {}

    def ours() -> None:
        index = NeighbourIndex(points)
        found["ours"] = index.query(points[index.order], K)[1][np.argsort(index.order)]

    def exact() -> None:
        found["exact"] = NearestNeighbors(n_neighbors=K).fit(points).kneighbors(points)[1]

    yield race(f"The {K} nearest neighbours of every cell", ours, exact, "scikit-learn, exact", 1)
    pairs = zip(found["ours"][::50], found["exact"][::50], strict=True)
    recall = np.mean([np.isin(true, mine).mean() for mine, true in pairs])
    yield Row("True neighbours found", f"{recall:.1%}", "100%")


def _million(cells: pd.DataFrame) -> Row:
    rng = np.random.default_rng(0)
    many = cells.to_numpy(np.float32)[rng.integers(len(cells), size=1_000_000)]
    many *= 1 + 0.1 * rng.standard_normal(many.shape, np.float32)
    tracemalloc.start()
    start = time.perf_counter()
    XShift(random_state=0).fit(many)
    elapsed, peak = time.perf_counter() - start, tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return Row(
        "X-shift on a million cells", f"{elapsed:.0f} s, {peak / 1e9:.2f} GB beyond the input"
    )


def _typing() -> Row:
    cells = simulate_imc_cells(random_state=7)
    truth = cells.obs["cell_type"].to_numpy(str)
    ours = types_from_gates(cells.to_df())["cell_type"].to_numpy(str)
    paper = confident_types(gated_probabilities(cells.to_df())).to_numpy(str)
    return Row(
        "Simulated cells typed rightly from the paper's gates, unlabelled cells included",
        f"{(ours == truth).mean():.1%}",
        f"the paper's forest, above 0.8: {(paper == truth).mean():.1%}",
    )


def measure() -> Iterator[Row]:
    spleens = two_spleens()
    cells = spleens.to_df()
    XShift().fit(cells[:500])  # compiles
    yield from _against_k_means(cells, spleens.obs["cell_type"])
    yield from _search(normalize(cells))
    yield _million(cells)
    yield _typing()
