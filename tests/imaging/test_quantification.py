import anndata
import numpy as np
import pandas as pd
import pytest
import tifffile
from hypothesis import given, strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from scipy import sparse
from skimage import measure

from cisi_helpers.datasets import simulate_tissue
from cisi_helpers.errors import InputError
from cisi_helpers.imaging import (
    cleanup_gates,
    compensate_spillover,
    quantify,
    segment,
    spillover_matrix,
)

masks = arrays(
    np.int64, array_shapes(min_dims=2, max_dims=3, max_side=7), elements=st.integers(0, 6)
)


def noise(mask, channels=2):
    return np.random.default_rng(0).random((channels, *mask.shape))


def test_steinbock_intensities_and_positions_from_its_masks(real_data):
    project = real_data("steinbock")
    paths = sorted((project / "img").glob("*.tiff"))
    assert len(paths) == 15
    for path in paths:
        means, shapes = (
            pd.read_csv(project / f"{kind}_deepcell" / f"{path.stem}.csv", index_col="Object")
            for kind in ("intensities", "regionprops")
        )
        mask = tifffile.imread(project / "masks_deepcell" / path.name)
        cells = quantify(tifffile.imread(path), mask, channel_names=means.columns)
        assert list(cells.obs["label"]) == list(means.index)
        assert list(cells.obs["area"]) == list(shapes["area"])
        np.testing.assert_allclose(cells.X, means, rtol=1e-12)
        np.testing.assert_allclose(cells.obsm["spatial"], shapes[["centroid-1", "centroid-0"]])


@given(masks, st.sampled_from(["u1", "u2", ">u2", "i4", "f2", "f4", "f8"]))
def test_means_and_centroids_agree_with_scikit_image(mask, kind):
    image = (250 * noise(mask)).astype(kind)
    spacing = (2.0, 0.5, 0.25)[-mask.ndim :]
    cells = quantify(image, mask, voxel_size=spacing)
    regions = measure.regionprops(mask, np.moveaxis(image, 0, -1).astype(float), spacing=spacing)
    assert list(cells.obs_names) == [str(region.label) for region in regions]
    for region, means, position in zip(regions, cells.X, cells.obsm["spatial"], strict=True):
        np.testing.assert_allclose(means, region.intensity_mean)
        np.testing.assert_allclose(position, region.centroid[::-1], atol=1e-12)
    assert cells.uns["spatial_unit"] == "µm"


def test_more_than_65535_cells_keep_their_labels():
    mask = np.arange(1, 300 * 300 + 1, dtype=np.uint32).reshape(300, 300)
    cells = quantify(mask[None], mask, compensate=True)
    assert np.array_equal(cells.obs["label"], mask.ravel())
    assert np.array_equal(cells.layers["uncompensated"][:, 0], mask.ravel())


@given(masks, st.sampled_from([2, 10**15, 2.0]))
def test_labels_are_ids_and_not_positions(mask, factor):
    plain, spaced = (quantify(noise(mask), m, compensate=True) for m in (mask, mask * factor))
    assert list(spaced.obs["label"]) == list(plain.obs["label"] * factor)
    np.testing.assert_array_equal(spaced.X, plain.X)


def test_share_is_half_the_fraction_of_the_receivers_border():
    mask = np.zeros((8, 10), int)
    mask[2:6, 1:5], mask[3:5, 5:7] = 1, 2
    np.testing.assert_allclose(spillover_matrix(mask).toarray(), [[1, 1 / 16], [1 / 8, 1]])


def test_faces_count_by_their_area():
    mask = np.pad(np.array([[[1]], [[2]]]), 1)
    share = spillover_matrix(mask, (4, 1, 1))[0, 1]
    assert share == pytest.approx(0.5 * 1 / (2 * 1 + 4 * 4))


def test_a_cell_that_touches_none_is_unchanged():
    mask = np.array([[1, 2, 0, 0, 3]])
    cells = quantify(noise(mask), mask, compensate=True)
    changed = (cells.layers["uncompensated"] != cells.X).all(axis=1)
    assert list(changed) == [True, True, False]


def test_contacts_are_found_across_a_gap_of_one_pixel():
    touching = np.pad(np.array([[1, 1, 2, 2]] * 2), 2)
    assert (spillover_matrix(np.insert(touching, 4, 0, 1)) != spillover_matrix(touching)).nnz == 0
    packed = simulate_tissue((96, 96)).mask
    parted = packed.copy()
    parted[:-1][packed[:-1] != packed[1:]] = parted[:, :-1][packed[:, :-1] != packed[:, 1:]] = 0
    assert spillover_matrix(parted).nnz > 0.85 * spillover_matrix(packed).nnz


@given(masks, st.randoms(use_true_random=False))
def test_compensation_solves_the_system_whatever_the_order_of_the_axes(mask, random):
    image, spacing = noise(mask), np.array([3.0, 1.0, 0.5][-mask.ndim :])
    order = random.sample(range(mask.ndim), mask.ndim)
    cells = quantify(image, mask, True, voxel_size=spacing)
    turned = np.stack([channel.transpose(order) for channel in image])
    again = quantify(turned, mask.transpose(order), True, voxel_size=spacing[order])
    np.testing.assert_allclose(again.X, cells.X, atol=1e-10)
    measured = spillover_matrix(mask, spacing) @ cells.X
    np.testing.assert_allclose(measured, cells.layers["uncompensated"], atol=1e-10)


def test_a_failed_solve_is_an_error():
    with pytest.raises(InputError, match="no solution"):
        compensate_spillover(np.array([[1.0], [2.0]]), sparse.csr_array(np.ones((2, 2))))


@pytest.mark.parametrize("shape", [(400, 400), (13, 200, 200)])
def test_compensation_cuts_false_double_positives_fourfold(shape):
    tissue = simulate_tissue(shape, random_state=21)
    mask = segment(*tissue.image[:2], voxel_size=tissue.voxel_size)
    cells = quantify(
        tissue.image, mask, True, channel_names=tissue.channel_names, voxel_size=tissue.voxel_size
    )[:, ["CD4", "CD8a"]]
    has = tissue.truth_of(mask)[["CD4", "CD8a"]].to_numpy() > 0
    gate = 0.2 * np.nanmedian(np.where(has, cells.layers["uncompensated"], np.nan), axis=0)
    before, after = (
        (values > gate).all(axis=1)[~has.all(axis=1)].sum()
        for values in (cells.layers["uncompensated"], cells.X)
    )
    assert before >= max(4 * after, 40)
    assert (gate < cells.X)[has].mean() >= 0.95


@pytest.mark.parametrize("n_cells", [0, 3])
def test_the_table_survives_a_round_trip(tmp_path, n_cells):
    mask = np.arange(4).reshape(2, 2).clip(max=n_cells)
    cells = quantify(noise(mask), mask, compensate=True)
    cells.write_h5ad(tmp_path / "cells.h5ad")
    read = anndata.read_h5ad(tmp_path / "cells.h5ad")
    assert read.shape == (n_cells, 2) == read.obsm["spatial"].shape
    assert read.uns["spatial_unit"] == "px"
    assert len(cleanup_gates(read, "channel_1")) == n_cells


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"image": np.ones((3, 4, 2))}, "channels first"),
        ({"mask": np.ones((3, 4), bool)}, "its own number"),
        ({"mask": np.full((3, 4), 0.5)}, "whole numbers"),
        ({"mask": np.full((3, 4), -1)}, "label -1"),
        ({"channel_names": ["CD4"]}, "2 channels"),
        ({"channel_names": ["CD4", "cd 4"]}, "repeated"),
        ({"image": np.ones((2, 3, 4)) * [[[1]], [[np.nan]]]}, "in 'channel_2'"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises(InputError, match=message):
        quantify(**{"image": np.ones((2, 3, 4)), "mask": np.ones((3, 4), int)} | arguments)


@pytest.fixture(scope="module")
def dirty():
    tissue = simulate_tissue((400, 400), debris=0.04)
    cells = quantify(tissue.image, tissue.mask, True, channel_names=tissue.channel_names)
    return cells, tissue.cells["cell_type"].to_numpy()


@pytest.mark.parametrize(("blanks", "least"), [(["Blank"], 0.99), ([], 0.8)])
def test_gates_remove_debris_and_keep_cells(dirty, blanks, least):
    cells, types = dirty
    clean = cleanup_gates(cells[:, : 7 + len(blanks)], "draq5", blanks).all(axis=1)
    assert (~clean[types == "debris"]).mean() >= least
    assert clean[types != "debris"].mean() > 0.97
    assert clean[types == "CD4 CD8 T"].mean() > 0.9


def test_gates_remove_clumps_and_judge_each_image_alone(dirty):
    cells, bright = dirty[0].copy(), dirty[0].copy()
    bright.layers["uncompensated"] *= 30
    both = anndata.concat([cells, bright], label="image", index_unique="-")
    alone, together = (cleanup_gates(table, "DRAQ5", ["blank"]) for table in (cells, both))
    assert np.array_equal(together, np.vstack([alone, alone]))
    cells.obs.loc["1", "area"] = 4 * int(cells.obs["area"].median())
    assert not cleanup_gates(cells, "DRAQ5").loc["1", "size"]
