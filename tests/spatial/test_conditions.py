import anndata
import numpy as np
import pandas as pd
import pytest
from scipy import stats

from benchmarks.false_alarms import MEASURES, Arm, as_cells, count_fields, cut_fields, run_studies
from cisi_helpers.datasets import islet_cells, simulate_cohort
from cisi_helpers.errors import InputError
from cisi_helpers.spatial import (
    compare_abundance,
    compare_conditions,
    images_by_condition,
    interactions,
    pair_matrix,
    stage_spleens,
)
from cisi_helpers.spatial.conditions import compare_samples, find_cohort


@pytest.fixture(scope="module")
def study():
    return simulate_cohort(["control"] * 4 + ["early"] * 4, n_cells=8000, markers=False)


@pytest.fixture(scope="module")
def run_test(cells_at):
    def run(values, subjects, conditions):
        """Compare shares that are 1 + values / 10,000 times the usual, with no counting noise."""
        cells = cells_at(np.zeros((len(values), 2)), subject=subjects, condition=conditions)
        counts = 1e14 * (1 + values / 1e4)
        counts = np.c_[counts, 2e14 * values.shape[1] - counts.sum(axis=1)]
        features = pd.DataFrame(index=range(counts.shape[1]))
        return compare_samples(find_cohort(cells, None, "condition"), features, counts)[:-1]

    return run


@pytest.mark.parametrize(
    ("n_controls", "n_cases", "spread"), [(2, 1, 1), (3, 1, 1), (3, 3, 1), (10, 2, 1), (8, 4, 3)]
)
def test_false_alarms_stay_near_five_percent(run_test, n_controls, n_cases, spread):
    values = np.random.default_rng(0).normal(size=(n_controls + n_cases, 20_000))
    values[n_controls:] *= spread
    conditions = ["control"] * n_controls + ["sick"] * n_cases
    p = run_test(values, np.arange(len(values)), conditions)["p_value"]
    assert 0.02 < (p < 0.05).mean() < 0.062


def test_one_animal_gets_crawford_and_howells_test(run_test):
    result = run_test(np.array([[1.0], [2], [4], [9]]), range(4), ["control"] * 3 + ["sick"])
    t = (9 - 7 / 3) / (np.std([1, 2, 4], ddof=1) * (1 + 1 / 3) ** 0.5)
    assert result["p_value"][0] == pytest.approx(2 * stats.t.sf(t, 2), rel=1e-2)
    assert result["test"][0] == "single case"


def test_subjects_in_both_conditions_are_paired(run_test):
    values = np.random.default_rng(0).normal(size=(10, 4))
    result = run_test(values, list("abcde") * 2, ["normal"] * 5 + ["tumour"] * 5)
    expected = stats.ttest_rel(values[5:], values[:5]).pvalue
    np.testing.assert_allclose(result["p_value"], expected, rtol=1e-2)


@pytest.mark.parametrize("likeness", [0, 3])
def test_subjects_that_lack_a_condition_still_count(run_test, likeness):
    rng, subjects = np.random.default_rng(0), np.r_[0:8, 3:12]
    values = rng.normal(size=(17, 20_000)) + likeness * rng.normal(size=(12, 20_000))[subjects]
    result = run_test(values, subjects, ["normal"] * 8 + ["tumour"] * 9)
    assert result.loc[0, ["n_reference", "n_condition", "test"]].tolist() == [8, 9, "partly paired"]
    assert 0.01 < (result["p_value"] < 0.05).mean() < 0.065


@pytest.mark.parametrize("name", ["{}", "m{}", "Mouse 0{}"])
def test_mice_numbered_in_each_group_are_different_mice(run_test, name):
    subjects = [name.format(number) for number in [1, 2, 3, *range(1, 9)]]
    result = run_test(np.arange(11.0)[:, None], subjects, ["WT"] * 3 + ["KO"] * 8)
    assert result.loc[0, ["n_reference", "n_condition", "test"]].tolist() == [3, 8, "two groups"]


@pytest.fixture(scope="module")
def healthy(embedded_spleens):
    cells = embedded_spleens[embedded_spleens.obs["image"] == "BALBc-1"]
    return as_cells(np.array(cells.obsm["spatial"]), cell_type=cells.obs["cell_type"].array)


@pytest.fixture(scope="module")
def fields(healthy):
    cut = cut_fields([healthy] * 150, [200] * 150, np.random.default_rng(0))
    return count_fields(cut) | {"side": np.full(150, 200)}


@pytest.mark.parametrize("measure", MEASURES)
def test_less_tissue_of_one_spleen_is_no_change_and_real_changes_are_found(fields, measure):
    four, one = Arm(20, 4, np.arange(150)), Arm(20, 1, np.arange(150))
    for arms in ((four, one), (one, one)):
        p = run_studies(fields, measure, arms, 1, 20)[0]
        assert (p[np.isfinite(p)] < 0.05).mean() <= 0.075
    found, by_log_shares = (run_studies(fields, measure, (one, one), 0.5, 20) < 0.05).mean((1, 2))
    assert found >= 0.9 * by_log_shares > 0.03


def test_pairs_of_a_resection_and_a_biopsy_of_patchy_tissue_show_no_change(cells_at):
    rng, pairs = np.random.default_rng(0), np.tile(np.arange(20), 2)
    cells = cells_at(np.zeros((40, 2)), subject=pairs, condition=np.arange(40) >= 20)
    cohort, features = find_cohort(cells, None, "condition"), pd.DataFrame(index=range(4000))
    n_fields = np.repeat([6, 1], 20)[:, None]
    patchy = rng.gamma(0.15 * n_fields, 1e4, (40, 4000))
    assert (compare_samples(cohort, features, patchy)["p_value"] < 0.05).mean() < 0.075
    # Where subjects differ far more than their two samples do, pairing keeps its power.
    steady = rng.lognormal(9, 0.5, (20, 4000))[pairs] * rng.gamma(100 * n_fields, 1, (40, 4000))
    steady[20:, :100] *= 1.2
    assert (compare_samples(cohort, features, steady)["p_value"][:100] < 0.05).mean() > 0.9


@pytest.mark.parametrize("within", [None, "half"])
def test_larger_fields_of_one_spleen_are_no_change(healthy, within):
    cells = cut_fields([healthy] * 40, [500] * 20 + [200] * 20, np.random.default_rng(0))
    number = cells.obs["image"].astype(int)
    cells.obs["subject"], cells.obs["condition"] = number, number >= 20
    cells.obs["half"] = cells.obsm["spatial"][:, 0] > 900
    result = compare_conditions(cells, table=interactions(cells, within=within))
    for table in (result.abundance, result.contacts, result.odds):
        assert (table["p_value"].dropna() < 0.05).mean() <= 0.075
        assert not (table["q_value"] < 0.05).any()
    # Whole fields of 500 µm would give B cells higher odds with themselves.
    assert abs(pair_matrix(result.odds, "change").loc["B cells", "B cells"]) < 0.12


def test_the_change_has_the_sign_of_the_difference_in_means(cells_at):
    n_rare = [10, 10, 10, 1, 1, 40]  # the second group has the higher mean and the lower logs
    types = np.concatenate([np.arange(100) < n for n in n_rare])
    subject = np.arange(600) // 100
    cells = cells_at(np.zeros((600, 2)), cell_type=types, subject=subject, condition=subject > 2)
    row = compare_abundance(cells).iloc[1]
    assert [row["mean_reference"], row["mean_condition"]] == pytest.approx([0.1, 0.14])
    assert row["change"] == pytest.approx(np.log(1.4), abs=0.01)


@pytest.mark.parametrize(
    "names",
    [
        ["Onset", "Long-duration", "Non-diabetic"],
        ["diabetic", "nondiabetic"],
        ["Infected", "Uninfected"],
        ["Unhealthy", "AML", "Healthy donor"],
        ["Non-small cell", "Abnormal", "Adjacent normal"],
        ["WT + drug", "KO", "WT"],
        ["WT_treated", "KO_untreated", "WT_untreated"],
        ["Recurrence", "No recurrence"],
        ["Post", "Pre"],
    ],
)
def test_names_that_mean_the_reference(cells_at, names):
    conditions = pd.Categorical(names, names)
    cells = cells_at(np.zeros((len(names), 2)), image=names, condition=conditions)
    assert next(iter(images_by_condition(cells))) == names[-1]


def test_planted_changes_are_found_and_attributed(study):
    comparison = compare_conditions(study)
    assert comparison.reference == "BALBc"
    for table in (comparison.abundance, comparison.contacts, comparison.odds):
        rows = table.dropna(subset="change")
        difference = rows["mean_condition"] - rows["mean_reference"]
        assert (np.sign(rows["change"]) == np.sign(difference)).all()
    assert comparison.abundance.set_index("cell_type").loc["erythroblasts", "q_value"] < 0.05
    assert pair_matrix(comparison.odds, "change").loc["CD4(+) T cells", "ERTR7(+) stroma"] > 0.3
    drivers = comparison.drivers.set_index(["type_a", "type_b"])
    assert drivers.loc[("erythroblasts", "granulocytes"), "driver"] == "abundance"
    assert (comparison.chi["contacts"] > comparison.chi["odds"]).all()


def test_a_change_of_attraction_alone_is_called_attraction():
    pair = "CD8(+) T cells", "ERTR7(+) stroma"
    arms = {
        name: simulate_cohort(["control"] * 3, 6000, attractions={pair: share}, markers=False)
        for name, share in {"control": 0, "sticky": 0.7}.items()
    }
    cells = anndata.concat(arms, label="condition", index_unique="/")
    cells.obs["subject"] = cells.obs["subject"].astype(str) + cells.obs["condition"].astype(str)
    drivers = compare_conditions(cells).drivers.set_index(["type_a", "type_b"])
    assert drivers.loc[pair, "driver"] == "attraction"
    assert abs(drivers.loc[pair, "from_abundance"]) < 0.1


def test_more_images_of_the_same_animals_are_not_more_replicates(study):
    halved = study.copy()
    halved.obs["image"] = halved.obs["image"].astype(str) + (
        halved.obsm["spatial"][:, 0] > 250
    ).astype(str)
    pd.testing.assert_frame_equal(compare_abundance(halved), compare_abundance(study))
    assert compare_conditions(halved).contacts["n_reference"].max() == 4


def test_without_subjects_or_replicates_there_are_no_p_values(study):
    anonymous = study.copy()
    del anonymous.obs["subject"]
    two = study[study.obs["subject"].cat.codes.isin([0, 7])].copy()
    for cells in (anonymous, two):
        result = compare_conditions(cells).abundance
        assert result["p_value"].isna().all()
        assert set(result["test"]) == {"none"}
        assert result["change"].notna().any()


def test_a_type_that_controls_happen_to_lack_is_no_discovery(cells_at):
    types = np.array(["T"] * 4000)
    types[-1] = "X"
    subject = np.arange(4000) // 1000
    cells = cells_at(np.zeros((4000, 2)), cell_type=types, subject=subject, condition=subject == 3)
    assert compare_abundance(cells)["p_value"].min() > 0.3


@pytest.mark.parametrize("paired", [False, True])
@pytest.mark.parametrize("reference", ["rich", "poor"])
@pytest.mark.parametrize("strays", [[0, 0, 0, 0], [0, 0, 0, 5], [0, 1, 0, 30], [2, 0, 90, 0]])
def test_stray_cells_do_not_hide_that_a_type_has_vanished(cells_at, strays, reference, paired):
    subjects, conditions = list("abcdabcd" if paired else "abcdefgh"), ["rich"] * 4 + ["poor"] * 4
    cells = cells_at(np.zeros((8, 2)), subject=subjects, condition=conditions)
    cohort = find_cohort(cells, reference, "condition")
    found = pd.Series([1100, 1400, 900, 1500, *strays], [subjects, conditions])
    found = found[pd.MultiIndex.from_frame(cohort.samples)].to_numpy()
    row = compare_samples(cohort, pd.DataFrame(index=[0, 1]), np.c_[found, 20_000 - found]).iloc[0]
    assert row["p_value"] < (0.01 if paired else 0.001)
    assert abs(row["change"]) == pytest.approx(np.log(4900.5 / (sum(strays) + 0.5)))


def test_a_type_that_both_groups_sometimes_lack_has_not_clearly_vanished(cells_at):
    cells = cells_at(np.zeros((9, 2)), subject=range(9), condition=np.arange(9) > 5)
    found = np.array([0, 75, 280, 325, 330, 380, 0, 0, 0])
    cohort = find_cohort(cells, None, "condition")
    table = compare_samples(cohort, pd.DataFrame(index=[0, 1]), np.c_[found, 5000 - found])
    assert table["p_value"][0] > 0.003


def test_the_loss_of_beta_cells_is_the_clearest_change_in_the_islets(real_data):
    real_data("islets")
    changes = compare_abundance(islet_cells()).sort_values("q_value")
    assert changes.iloc[0][["condition", "cell_type"]].tolist() == ["Long-duration", "beta"]
    assert changes.iloc[0]["q_value"] < 0.01


def test_chi_is_the_root_of_summed_squared_z_scores(study):
    cells = study.copy()
    cells.obs["cell_type"] = cells.obs["cell_type"] == "B cells"
    counts = interactions(cells)["contacts"].to_numpy().reshape(8, 3)
    shares = counts / counts.sum(axis=1, keepdims=True)
    z = stats.zmap(shares[4:], shares[:4], ddof=1)
    np.testing.assert_allclose(compare_conditions(cells).chi["contacts"], np.linalg.norm(z, axis=1))


def test_the_reference_is_found_by_name(cells_at):
    cells = cells_at(np.zeros((2, 2)), image=["a", "b"], condition=["Cancer", "Wild type"])
    assert images_by_condition(cells) == {"Wild type": ["b"], "Cancer": ["a"]}
    assert list(images_by_condition(cells)) == ["Wild type", "Cancer"]
    assert next(iter(images_by_condition(cells, "cancer"))) == "Cancer"
    with pytest.raises(InputError, match="'healthy'"):
        images_by_condition(cells, "healthy")


def test_an_image_of_two_conditions_is_refused(cells_at):
    cells = cells_at([[0, 0], [1, 1]], image="a", cell_type="T", condition=["x", "y"])
    with pytest.raises(InputError, match="several conditions: 'a'"):
        compare_conditions(cells)


@pytest.mark.parametrize("seed", range(3))
def test_staging_recovers_a_simulated_course(seed):
    cells = simulate_cohort(n_cells=6000, markers=False, random_state=seed)
    truth = cells.obs.groupby("subject", observed=True)["stage"].first()
    assert stage_spleens(cells)["stage"].tolist() == truth.tolist()


def test_staging_shows_its_evidence_on_the_real_spleens(embedded_spleens):
    evidence = stage_spleens(embedded_spleens).loc["MRL-4"]
    assert evidence["stage"] == "early"
    assert evidence[["zone_percent", "dn_percent"]].tolist() == pytest.approx(
        [0.87, 1.45], abs=0.01
    )
    with pytest.raises(InputError, match="'MZM'"):
        stage_spleens(embedded_spleens, marginal_zone="MZM")
