"""Contacts between cell types.

On the four measured spleens (320,766 cells). Both programs build a Delaunay graph for each spleen
and shuffle labels within it, and both are timed after a first small call. squidpy gets both
cores. Shuffled labels are averaged over 10 shuffles of BALBc-1, with the worst in brackets. The
large tables are copies of the four spleens with their 29 markers; memory is the whole process's.
"""

import io
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import redirect_stdout
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pandas as pd
from anndata import AnnData, concat
from scipy import sparse

from benchmarks.measuring import Row, run_measured, seconds
from cisi_helpers.datasets import four_spleens
from cisi_helpers.datasets.real.spleens import MICROMETRES_PER_PIXEL
from cisi_helpers.spatial import (
    contact_graph,
    find_niches,
    interactions,
    obs_columns,
    shuffle_types,
)

PAIRS = [
    ("B cells", "B cells", "log_odds"),
    ("B cells", "CD4(+) T cells", "log_odds"),
    ("F4/80(+) mphs", "erythroblasts", "log_odds"),
    ("CD4(+) T cells", "ERTR7(+) stroma", "log_odds"),
    ("B cells", "CD4(-)CD8(+)cDC", "contacts"),
]


def analyse(cells: AnnData, **options) -> None:
    contact_graph(cells)
    interactions(cells, **options)


def odds(cells: AnnData) -> Iterator[Row]:
    table = interactions(cells)
    for a, b, column in PAIRS:
        values = table[column][(table["type_a"] == a) & (table["type_b"] == b)]
        shown = "; ".join(f"{v:,}" if column == "contacts" else f"{v:z.2f}" for v in values)
        yield Row(f"{a} with {b}, {column.replace('_', ' ')} in BALBc-1, -2, -3 and MRL-4", shown)
    census = cells.obs.value_counts(["image", "cell_type"])
    diagonal = table[table["type_a"] == table["type_b"]].set_index(["image", "type_a"])
    common = diagonal["log_odds"][census.index[census >= 100]]
    yield Row(
        "Positive diagonal, types of 100 cells or more", f"{(common > 0).sum()} of {len(common)}"
    )


def calibration(spleen: AnnData) -> Iterator[Row]:
    for within, where in ((None, "over the image"), ("compartment", "inside compartments")):
        scores = []
        for seed in range(10):
            table = interactions(shuffle_types(spleen, within, random_state=seed), within=within)
            common = table[table["expected"] >= 50]
            means = common.groupby(common["type_a"] == common["type_b"])["log_odds"].mean()
            alarms = ((part["p_value"].dropna() < 0.05).mean() for part in (table, common))
            scores.append([means[True], means[False], *alarms])
        mean, worst = np.mean(scores, axis=0), np.abs(scores).max(axis=0)
        yield Row(
            f"Shuffled {where}: mean log odds on and off the diagonal, pairs expecting 50",
            f"{mean[0]:z.3f} ({worst[0]:.3f}) and {mean[1]:z.3f} ({worst[1]:.3f})",
        )
        yield Row(
            f"Shuffled {where}: p < 0.05 among all pairs, and among those expecting 50",
            f"{mean[2]:.1%} ({worst[2]:.1%}) and {mean[3]:.1%} ({worst[3]:.1%})",
        )


def is_tie(pixels: np.ndarray, graph: sparse.csr_matrix, a: int, b: int) -> bool:
    """Whether an edge's ends and two of their common neighbours lie exactly on one circle."""
    shared = np.intersect1d(graph[a].indices, graph[b].indices)
    offsets = (pixels[[b, *shared]] - pixels[a]).astype(object)
    edge, *others = ([x, y, x * x + y * y] for x, y in offsets)
    return any(np.dot(edge, np.cross(u, v)) == 0 for i, u in enumerate(others) for v in others[:i])


def against_squidpy(cells: AnnData) -> Iterator[Row]:
    with warnings.catch_warnings(action="ignore"):
        import squidpy

    def theirs(table: AnnData) -> None:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()):
            squidpy.gr.spatial_neighbors_delaunay(table)
            squidpy.gr.nhood_enrichment(
                table, cluster_key="cell_type", rng=0, n_jobs=-1, show_progress_bar=False
            )

    spleens = [cells[rows].copy() for _, rows in obs_columns.groups(obs_columns.images(cells))]
    theirs(spleens[0][:500].copy())
    peer = seconds(lambda: list(map(theirs, spleens)), 2)
    other = sparse.block_diag([spleen.obsp["spatial_connectivities"] for spleen in spleens])
    name = f"squidpy {version('squidpy')} with 1,000 permutations"
    for test, options in {
        "1,000 permutations": {"n_permutations": 1000},
        "default test": {},
    }.items():
        ours = seconds(lambda options=options: analyse(cells, **options))
        speed = f"{ours:.2g} s, {peer / ours:.0f} times as fast"
        yield Row(f"Graph and {test}", speed, f"{name}: {peer:.3g} s")

    cells = concat(spleens)
    contact_graph(cells, prune=False)
    graph = cells.obsp["spatial_connectivities"]
    pixels = np.rint(cells.obsm["spatial"] / MICROMETRES_PER_PIXEL).astype(int)
    places = pd.DataFrame(pixels).assign(image=cells.obs["image"].array)
    differing = np.column_stack(sparse.triu(graph - other).nonzero())
    at_twin = places.duplicated(keep=False).to_numpy()[differing].any(axis=1)
    ties = [is_tie(pixels, graph, a, b) for a, b in differing[~at_twin]]
    yield Row(
        f"Of {graph.nnz // 2:,} unpruned edges, those that differ from squidpy's",
        f"{sum(ties)} where four cells lie on a circle, {at_twin.sum()} at cells that share a "
        f"position, {len(ties) - sum(ties)} elsewhere",
    )


def time_copies(n_copies: int) -> float:
    """Build a large table, and time its graph and default test."""
    four = four_spleens()
    analyse(four[::100].copy())
    n_images = len(four.obs["image"].cat.categories)
    image = four.obs["image"].cat.codes.to_numpy() + n_images * np.arange(n_copies)[:, None]
    rows = np.tile(np.arange(four.n_obs), n_copies)
    obs = {"image": pd.Categorical(image.ravel()), "cell_type": four.obs["cell_type"].array[rows]}
    with warnings.catch_warnings(action="ignore"):  # about numbered cells
        cells = AnnData(
            four.X[rows], pd.DataFrame(obs), obsm={"spatial": four.obsm["spatial"][rows]}
        )
    return seconds(lambda: analyse(cells), 1)


def scaling(cells: AnnData) -> Iterator[Row]:
    for n_copies in (2, 22):
        with tempfile.TemporaryDirectory() as folder:
            note = Path(folder) / "seconds"
            _, peak = run_measured([sys.executable, "-m", __name__, n_copies, note])
            elapsed, millions = float(note.read_text()), n_copies * cells.n_obs / 1e6
        yield Row(
            f"Graph and default test, {millions:.1f} million cells in {4 * n_copies} images",
            f"{elapsed:.2g} s ({elapsed / millions:.2g} s per million), {peak / 1e9:.1f} GB",
        )


def measure() -> Iterator[Row]:
    cells = four_spleens()
    yield from odds(cells)
    yield from calibration(cells[cells.obs["image"] == "BALBc-1"].copy())
    yield from against_squidpy(cells)
    yield Row("100 i-niches", f"{seconds(lambda: find_niches(cells)):.2g} s")
    yield from scaling(cells)


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(str(time_copies(int(sys.argv[1]))))
