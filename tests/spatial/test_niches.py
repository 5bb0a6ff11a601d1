import anndata
import numpy as np
import pandas as pd
import pytest
from scipy import ndimage
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_rand_score

from cisi_helpers import spatial
from cisi_helpers.datasets import simulate_cohort, two_spleens
from cisi_helpers.errors import InputError
from cisi_helpers.spatial.niches import default_niches


@pytest.fixture(scope="module")
def course():
    cells = simulate_cohort(["control", "late"], n_cells=9000)
    return cells, spatial.find_niches(cells, 30)


def test_niches_are_k_means_of_the_rings(course):
    cells, composition = course
    graph = cells.obsp["spatial_connectivities"]
    rings = graph @ pd.get_dummies(cells.obs["cell_type"]).to_numpy(float) / graph.sum(axis=1).A
    means = pd.DataFrame(rings).groupby(cells.obs["niche"].array, observed=True).mean()
    np.testing.assert_allclose(composition, means, atol=1e-3)
    ours = ((rings - means.to_numpy()[cells.obs["niche"].cat.codes]) ** 2).sum()
    assert ours < 1.05 * KMeans(30, n_init=1, random_state=0).fit(rings).inertia_


def test_a_seed_repeats_and_the_result_can_be_stored(course, tmp_path):
    cells = course[0].copy()
    pd.testing.assert_frame_equal(spatial.find_niches(cells, 30), course[1])
    cells.write_h5ad(tmp_path / "cells.h5ad")
    back = anndata.read_h5ad(tmp_path / "cells.h5ad")
    pd.testing.assert_series_equal(back.obs["niche"], course[0].obs["niche"])


def test_the_index_cell_is_left_out_and_a_stray_has_no_niche(cells_at):
    cells = cells_at([[0, 0], [1, 0], [2, 0], [3, 0], [90, 0]], cell_type=list("ABABA"))
    composition = spatial.find_niches(cells)
    assert len(composition) == 2
    assert composition.idxmax(axis=1)[cells.obs["niche"][:4]].tolist() == list("BABA")
    assert pd.isna(cells.obs["niche"].iloc[4])


def test_tracers_follow_a_compartment_into_disease(course):
    cells, _ = course
    homes = spatial.niche_compartments(cells[cells.obs["stage"] == "control"])
    np.testing.assert_allclose(homes.sum(axis=1), 1)
    healthy, late = spatial.trace_compartments(cells, homes).loc["PALS"].sum()
    assert healthy > 0.05
    assert late < healthy / 2


def test_tracers_keep_a_subjects_conditions_apart(course):
    cells = course[0].copy()
    cells.obs["subject"] = "mouse"
    tracers = spatial.trace_compartments(cells, spatial.niche_compartments(cells))
    assert list(tracers) == ["mouse (BALBc)", "mouse (MRL/lpr)"]


def test_inferred_compartments_resemble_the_true_ones(course):
    control = course[0][course[0].obs["stage"] == "control"].copy()
    zones = spatial.infer_compartments(control)
    assert adjusted_rand_score(control.obs["compartment"], zones.cat.codes) > 0.55


def test_inferred_zones_are_named_after_what_sets_them_apart():
    spleens = two_spleens()
    cells = spleens[spleens.obs["image"] == "BALBc-1"].copy()
    zones = spatial.infer_compartments(cells)
    assert zones.cat.categories.str.replace(r"zone \d|\d+%", "", regex=True).is_unique
    red_pulp = zones[cells.obs["cell_type"] == "erythroblasts"].mode()[0]
    assert "erythroblasts" in red_pulp
    assert "B cells" not in red_pulp


def test_the_default_number_of_niches_follows_the_number_of_cells(course):
    cells = course[0]
    found = [len(spatial.find_niches(cells[:n].copy())) for n in (600, 9000, 18_000)]
    assert found == [5, 9, 18]
    assert default_niches(5_000_000) == 100


def test_markers_by_niche_shows_a_planted_effect(course):
    cells, composition = course
    levels = spatial.markers_by_niche(cells[cells.obs["stage"] == "control"], "b CELLS")["CD2135"]
    marginal = composition["marginal zone mphs"].idxmax()
    assert levels[marginal] > 1.25 * levels[composition["FDCs"].idxmax()]


def test_partial_r2_equals_least_squares_and_finds_the_planted_marker(course):
    cells = course[0][course[0].obs["stage"] == "control"]
    effects = spatial.niche_effects(cells, n_shifts=39).set_index("marker")
    designs = [pd.get_dummies(cells.obs[c]) for c in (["cell_type"], ["cell_type", "niche"])]
    values = np.asarray(cells.X, float)
    small, large = (
        ((values - x @ np.linalg.lstsq(x, values)[0]) ** 2).sum(axis=0)
        for x in (design.to_numpy(float) for design in designs)
    )
    np.testing.assert_allclose(effects["partial_r2"], 1 - large / small, atol=1e-8)
    assert effects["partial_r2"].idxmax() == "CD2135"
    assert (effects["p_value"].drop("CD2135") <= 0.05).sum() <= 4


def test_patchy_staining_fools_the_f_test_but_not_the_spatial_null(course):
    control = course[0][course[0].obs["stage"] == "control"]
    noise = np.random.default_rng(0).normal(size=(80, 80, 100))
    x, y = (control.obsm["spatial"] // 8).astype(int).T
    stains = ndimage.gaussian_filter(noise, (3, 3, 0), mode="wrap")[x, y]
    cells = anndata.AnnData(stains, control.obs.copy(), obsm=dict(control.obsm))
    effects = spatial.niche_effects(cells, n_shifts=39)
    assert (effects["p_uncalibrated"] <= 0.05).mean() > 0.8
    assert (effects["p_value"] <= 0.05).mean() <= 0.12


@pytest.mark.filterwarnings("error")
def test_missing_and_constant_markers(course):
    cells = course[0][:, :3].copy()
    cells.X[:9000, 0], cells.X[:, 1] = np.nan, 0.1
    effects = spatial.niche_effects(cells, n_shifts=3)
    assert effects["partial_r2"].isna().tolist() == [True, False, False, True, False]
    with pytest.raises(InputError, match="no markers"):
        spatial.niche_effects(cells[:, :0])
