from itertools import combinations

import anndata
import numpy as np
import pytest
from hypothesis import given, strategies as st
from scipy import sparse
from scipy.spatial import Delaunay

from cisi_helpers.errors import InputError
from cisi_helpers.spatial import contact_graph, interactions


def stored_edges(cells):
    upper = sparse.triu(cells.obsp["spatial_connectivities"], format="coo")
    return set(zip(upper.row.tolist(), upper.col.tolist(), strict=True))


def edges(cells, **options):
    contact_graph(cells, **options)
    return stored_edges(cells)


def qhull_edges(points):
    simplices = np.sort(Delaunay(points).simplices).tolist()
    return {pair for simplex in simplices for pair in combinations(simplex, 2)}


def cloud(n, dimensions=2, seed=0):
    return np.random.default_rng(seed).random((n, dimensions)) * 100


@given(st.integers(5, 300), st.sampled_from([2, 3]), st.integers(0, 1000))
def test_unpruned_edges_are_delaunay(cells_at, n, dimensions, seed):
    points = cloud(n, dimensions, seed) ** (1 + seed % 3)
    assert edges(cells_at(points), prune=False) == qhull_edges(points)


@given(st.sets(st.tuples(st.integers(0, 7), st.integers(0, 7)), min_size=9))
def test_lattices_full_of_ties_get_a_whole_triangulation(cells_at, lattice):
    points = np.array(sorted(lattice), float)
    found = edges(cells_at(points), prune=False)
    assert len(found) == len(qhull_edges(points))
    assert edges(cells_at(points), prune=False, method="gabriel") <= found & qhull_edges(points)


def test_edges_equal_squidpys_wherever_the_triangulation_is_unique(embedded_spleens):
    squidpy = pytest.importorskip("squidpy")
    ours = embedded_spleens[embedded_spleens.obs["image"] == "BALBc-1"].copy()
    theirs, pixels = ours.copy(), np.rint(ours.obsm["spatial"] / 0.188).astype(int).astype(object)
    squidpy.gr.spatial_neighbors_delaunay(theirs)
    mine, other = edges(ours, prune=False), stored_edges(theirs)
    assert len(mine) == len(other)
    assert len(mine - other) < len(mine) / 1000
    for a, b in mine - other:
        graph = ours.obsp["spatial_connectivities"]
        shared = sorted(set(graph[a].indices) & set(graph[b].indices))
        rows = ([pixels[k] - pixels[a] for k in (b, *pair)] for pair in combinations(shared, 2))
        lifted = ([[x, y, x * x + y * y] for x, y in row] for row in rows)
        assert any(np.dot(u, np.cross(v, w)) == 0 for u, v, w in lifted), "not on one circle"


def test_no_edge_joins_two_images(cells_at):
    points, image = cloud(200), np.arange(200) % 2
    found = edges(cells_at(points, image=image), prune=False)
    expected = {(2 * a + i, 2 * b + i) for i in (0, 1) for a, b in qhull_edges(points[i::2])}
    assert found == expected


@pytest.mark.parametrize("columns", [{"image": "ROI 1"}, {}])
def test_two_subjects_never_share_an_image(cells_at, columns):
    cells = cells_at(cloud(100), subject=np.arange(100) % 2, **columns)
    assert all(a % 2 == b % 2 for a, b in edges(cells))


def test_holes_and_stray_cells_are_pruned_by_default(cells_at):
    points = cloud(3000)
    points = np.vstack([points[np.linalg.norm(points - 50, axis=1) > 20], [[400, 400]]])
    cells = cells_at(points)
    n_kept = len(edges(cells))
    assert cells.obsp["spatial_distances"].max() < 7
    assert cells.obsp["spatial_connectivities"][-1].nnz == 0
    report = cells.uns["contact_graph"].iloc[0]
    assert (report["edges"], report["pruned"]) == (n_kept, len(qhull_edges(points)) - n_kept)


def test_loose_stroma_keeps_its_contacts_beside_a_dense_tumour(cells_at):
    cells = cells_at(np.vstack([cloud(4000), cloud(200, seed=1) + np.array([100, 0])]))
    contact_graph(cells)
    degree = cells.obsp["spatial_connectivities"].getnnz(axis=1)
    assert degree[4000:].mean() > 5.3
    assert cells.obsp["spatial_distances"][cells.obsm["spatial"][:, 0] < 90].max() < 7


@pytest.mark.parametrize("step", [1, 0.3])
def test_a_z_that_counts_focal_planes_is_no_coordinate(cells_at, step):
    points, planes = cloud(250), np.random.default_rng(1).integers(1, 12, 250)
    assert edges(cells_at(np.c_[points, step * planes])) == edges(cells_at(points))


def test_a_volume_in_whole_voxels_keeps_its_z(cells_at):
    points = np.rint(cloud(3000, 3) * [2, 2, 0.3])
    assert len(edges(cells_at(points))) > 5 * 3000


@pytest.mark.parametrize("change", ["move one", "move all", "split"])
def test_a_stale_graph_is_built_again_with_its_options(cells_at, change):
    cells = cells_at(cloud(300), cell_type=np.arange(300) % 3)
    before = edges(cells, method="gabriel", max_length=9)
    if change == "split":
        cells.obs["image"] = np.arange(300) % 2
    else:
        n_moved = 1 if change == "move one" else 300
        cells.obsm["spatial"][:n_moved] = cloud(n_moved, seed=1)
    interactions(cells)
    assert before != stored_edges(cells) == edges(cells, method="gabriel", max_length=9)


def test_a_subset_or_a_new_unit_keeps_the_graph(cells_at):
    cells = cells_at(cloud(300), cell_type="T")
    contact_graph(cells, max_length=9)
    cells = cells[::2].copy()
    before = stored_edges(cells)
    cells.obsm["spatial"] = cells.obsm["spatial"] * 1000 + 5
    assert interactions(cells)["contacts"].sum() == len(before)


def test_a_very_far_stray_does_not_flatten_the_tissue(cells_at):
    points = cloud(200)
    found = edges(cells_at(np.vstack([points, [[2**31, 2**31]]])))
    assert len(found & qhull_edges(points)) > 540


@pytest.mark.parametrize(("scale", "offset"), [(1e-6, 0), (1000, 0), (1, 1e7)])
def test_the_unit_and_origin_do_not_matter(cells_at, scale, offset):
    assert edges(cells_at(cloud(500) * scale + offset)) == edges(cells_at(cloud(500)))


def test_row_order_does_not_decide_ties(cells_at):
    grid = np.indices((12, 12)).reshape(2, -1).T
    order = np.random.default_rng(0).permutation(144)
    renumbered = {tuple(sorted(order[[a, b]])) for a, b in edges(cells_at(grid[order]))}
    assert renumbered == edges(cells_at(grid))


@pytest.mark.parametrize("dimensions", [2, 3])
@pytest.mark.parametrize("method", ["delaunay", "gabriel"])
def test_cells_at_one_position_share_their_neighbours(cells_at, dimensions, method):
    points = cloud(60, dimensions)
    cells = cells_at(np.vstack([points, points[[7, 7]]]))
    contact_graph(cells, method=method)
    graph = cells.obsp["spatial_connectivities"]
    rings = [{*graph[row].indices, row} for row in (7, 60, 61)]
    assert rings[0] == rings[1] == rings[2]
    assert len(rings[0]) > 3
    assert not graph.diagonal().any()


def test_the_real_duplicates_keep_neighbours(embedded_spleens):
    places = embedded_spleens.obs[["image"]].assign(
        place=embedded_spleens.obsm["spatial"] @ [1, 1j]
    )
    twins = places.duplicated(keep=False).to_numpy()
    assert twins.sum() == 4
    assert embedded_spleens.obsp["spatial_connectivities"][twins].getnnz(axis=1).min() > 2


@pytest.mark.parametrize(
    ("points", "expected"),
    [
        ([[1, 1]], set()),
        ([[0, 0], [5, 1]], {(0, 1)}),
        ([[2, 2], [2, 2]], {(0, 1)}),
        ([[0, 0], [0, 2], [0, 1]], {(0, 2), (1, 2)}),
        ([[0.1 * i, 0.3 * i] for i in range(4)], {(0, 1), (1, 2), (2, 3)}),
        ([[i, i, i] for i in range(3)], {(0, 1), (1, 2)}),
        ([[0, 0, 0], [1, 0, 1], [0, 1, 0]], {(0, 1), (0, 2), (1, 2)}),
        ([[0, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 1]], set(combinations(range(4), 2))),
    ],
)
@pytest.mark.filterwarnings("error")
def test_tiny_and_flat_images_get_the_obvious_graph(cells_at, points, expected):
    assert edges(cells_at(points)) == expected


def test_an_image_without_cells_is_passed_over(cells_at):
    cells = cells_at(cloud(20), image="a", cell_type="T")
    cells.obs["image"] = cells.obs["image"].astype("category").cat.add_categories("empty")
    assert interactions(cells)["image"].tolist() == ["a"]


def test_a_plane_in_space_is_treated_as_a_plane(cells_at):
    points, turn = cloud(200), np.linalg.qr(cloud(3, 3))[0]
    level = np.column_stack([points, np.full(200, 4)])
    assert edges(cells_at(level)) == edges(cells_at(level @ turn)) == edges(cells_at(points))


@pytest.mark.parametrize("dimensions", [2, 3])
def test_gabriel_edges_have_empty_balls(cells_at, dimensions):
    points = cloud(60, dimensions)
    squared = ((points[:, None] - points) ** 2).sum(axis=2)
    expected = {
        (a, b)
        for a, b in combinations(range(60), 2)
        if (squared[a] + squared[b] >= squared[a, b]).all()
    }
    assert edges(cells_at(points), method="gabriel", prune=False) == expected


def test_distances_and_a_chosen_longest_edge(cells_at):
    points = cloud(200)
    cells, length = cells_at(points), lambda a, b: np.linalg.norm(points[a] - points[b], axis=-1)
    assert edges(cells, max_length=8) == {e for e in qhull_edges(points) if length(*e) <= 8}
    stored = cells.obsp["spatial_distances"].tocoo()
    np.testing.assert_allclose(stored.data, length(stored.row, stored.col), rtol=1e-6)


def test_results_survive_a_round_trip(cells_at, tmp_path):
    cells = cells_at(cloud(50), image=["a/1", "b"] * 25)
    found = edges(cells)
    cells.write_h5ad(tmp_path / "cells.h5ad")
    back = anndata.read_h5ad(tmp_path / "cells.h5ad")
    assert stored_edges(back) == found
    assert back.uns["contact_graph"].equals(cells.uns["contact_graph"])


@pytest.mark.parametrize(
    ("points", "columns", "options", "message"),
    [
        ([[0, 0], [1, np.nan]], {}, {}, "no position: '1'"),
        ([[0], [1]], {}, {}, "2 or 3 columns"),
        (np.zeros((0, 2)), {}, {}, "no cells"),
        (np.zeros((99, 2)), {}, {}, "share one position"),
        ([[0, 0], [1, 1]], {"image": ["a", None]}, {}, "1 cells have no image"),
        ([[0, 0]], {}, {"method": "knn"}, "knn"),
        ([[0, 0]], {}, {"max_length": 0}, "above zero"),
    ],
)
def test_mistakes_are_named(cells_at, points, columns, options, message):
    with pytest.raises(InputError, match=message):
        contact_graph(cells_at(points, **columns), **options)
