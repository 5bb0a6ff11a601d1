from itertools import permutations

import numpy as np
import pandas as pd
import pytest

from cisi_helpers.datasets import (
    published_barcodes,
    simulate_imc_cells,
    spleen_fields,
    training_cells,
)
from cisi_helpers.errors import InputError
from cisi_helpers.imaging import quantify
from cisi_helpers.sensing import (
    FitCheck,
    Slide,
    assign_metals,
    compress,
    costain,
    fit_mixing,
    random_barcodes,
    with_crosstalk,
)


@pytest.fixture(scope="module")
def cells():
    return simulate_imc_cells(4000).to_df()


@pytest.fixture(scope="module")
def barcodes(cells):
    return random_barcodes(cells.columns, 8, random_state=0)


@pytest.fixture(scope="module")
def check(cells, barcodes):
    return FitCheck(barcodes).fit(cells.iloc[:2500])


def test_only_the_swapped_image_is_named(cells, barcodes, check):
    composites = costain(
        cells.iloc[2500:].sample(frac=1, random_state=0), barcodes, random_state=0
    )[1]
    images = np.repeat(["a", "b", "c", "tiny"], [490, 500, 500, 10])
    composites.loc[images == "b", ["CISI_2", "CISI_5"]] = composites[
        ["CISI_5", "CISI_2"]
    ].to_numpy()[images == "b"]
    verdicts = check.check(composites * 1000, images).iloc[1:]
    assert verdicts["verdict"].tolist() == ["fits", "swapped channels", "fits", "too few cells"]
    assert verdicts.at["b", "detail"] == "CISI_2 and CISI_5"


def test_one_dim_image_neither_swaps_channels_nor_changes_the_conjugates(real_data):
    """Two channels that a bright histone fills are nearly alike, and so nearly exchangeable."""
    real_data("imc-spleen")
    channels = {
        "CD11b": [3], "CD20": [1], "CD3": [2, 6], "CD45": [1, 2], "CD4": [4, 6], "CD68": [4, 5],
        "CD8a": [3, 6], "CollagenI": [2, 5], "HistoneH3": [1, 5], "VIM": [2, 4], "alphaSMA": [5],
    }  # fmt: skip
    shares = {name: pd.Series(1 / len(own), own) for name, own in channels.items()}
    barcodes = pd.DataFrame(shares).fillna(0).sort_index().rename(index="CISI_{}".format)
    tables = [
        quantify(np.stack([*one.image.values()]), one.mask, channel_names=list(one.image)).to_df()
        for one in spleen_fields(list(channels))
    ]
    check = FitCheck(barcodes).fit(pd.concat(tables[:3]))
    composites = costain(pd.concat(tables[3:], ignore_index=True), barcodes, random_state=3)[1]
    swapped = composites.rename(columns={"CISI_2": "CISI_4", "CISI_4": "CISI_2"})
    assert check.account(swapped).finding[:2] == ("swapped channels", "CISI_2 and CISI_4")
    images = np.repeat([0, 1, 2], list(map(len, tables[3:])))
    composites.loc[images == 0] /= 30
    assert check.account(composites).finding.verdict == "fits"
    of_the_others = check.account(composites[images > 0]).conjugates
    pd.testing.assert_frame_equal(
        check.account(composites, images=images).conjugates, of_the_others
    )


@pytest.mark.parametrize("transform", [np.arcsinh, np.log1p, np.sqrt])
def test_transformed_values(cells, barcodes, check, transform):
    composites = costain(cells.iloc[2500:], barcodes, "bright slide", 0)[1]
    assert check.check(transform(composites))["verdict"].item() == "transformed values"


def test_values_known_to_be_linear_are_not_called_transformed(cells, barcodes, check):
    roots = np.sqrt(costain(cells.iloc[2500:], barcodes, "bright slide", 0)[1])
    assert check.account(roots, linear=True).finding.verdict != "transformed values"


def test_a_dim_slide_is_told_from_an_arcsinh_with_values_as_small(real_data):
    real_data("cisi-imc/training_sce_demo.h5ad")
    cells, barcodes = training_cells(), published_barcodes()
    tissue = cells.obs["subject"].cat.codes.isin([0, 4, 8])
    check = FitCheck(barcodes).fit(cells.to_df()[~tissue])
    for seed, brightness in enumerate([0.1, 0.125, 0.17]):
        dim = Slide(shot_noise=True, conjugate_error=0.2, brightness=brightness)
        raw = costain(cells.to_df()[tissue], barcodes, dim, seed)[1]
        assert check.account(raw).finding.verdict != "transformed values"
    bright = costain(cells.to_df()[tissue], barcodes, random_state=0)[1]
    for values in (np.arcsinh(bright / 5), np.arcsinh(raw), np.sqrt(raw)):
        assert check.account(values).finding.verdict == "transformed values"


def test_failed_conjugates_are_often_named(cells, barcodes, check):
    named = []
    for row, column in np.argwhere(barcodes.to_numpy() == 0.5):
        failed = barcodes.copy()
        failed.iloc[row, column] = 0
        detail = check.check(costain(cells.iloc[2500:], failed, random_state=0)[1])["detail"].item()
        named.append(detail == f"{barcodes.columns[column]} in {barcodes.index[row]}")
    assert np.mean(named) > 0.4  # most are of rare or dim proteins, and leave little trace


def test_calibration_finds_errors_and_crosstalk_but_invents_none(cells, barcodes):
    real = barcodes * np.random.default_rng(0).lognormal(0, 0.3, barcodes.shape)
    real.iloc[tuple(np.argwhere(barcodes.to_numpy() == 0)[0])] = 0.2
    truth, composites = costain(cells, real, "shot noise", 0)
    mixing = fit_mixing(truth, composites + 0.3, barcodes).mixing
    np.testing.assert_allclose(mixing, real, rtol=0.1)
    with pytest.raises(InputError, match="does not explain"):
        fit_mixing(truth, composites.iloc[::-1].set_axis(truth.index), barcodes)


def test_metals_are_the_best_of_all_assignments(cells):
    barcodes = random_barcodes(cells.columns[:6], 4, random_state=0)
    metals = [f"Nd{mass}" for mass in range(142, 148)]
    shares = np.random.default_rng(0).uniform(0, 0.04, (6, 6))
    np.fill_diagonal(shares, 1)
    composites = compress(cells, barcodes).to_numpy()
    exposure = (composites**2).T @ (composites + 0.1 * composites.mean(axis=0)) ** -2
    best = min(
        permutations(range(6), 4),
        key=lambda order: ((shares - np.eye(6))[np.ix_(order, order)] ** 2 * exposure).sum(),
    )
    percent = pd.DataFrame(100 * shares, [f"{metal}Di" for metal in metals], metals)
    assigned = assign_metals(cells, barcodes, percent, metals)
    assert assigned.tolist() == [metals[place] for place in best]
    expected = shares[np.ix_(best, best)].T @ barcodes.to_numpy()
    np.testing.assert_allclose(with_crosstalk(barcodes, assigned, percent), expected)
    with pytest.raises(InputError, match="only 3 are free"):
        assign_metals(cells, barcodes, percent, metals[:3])
