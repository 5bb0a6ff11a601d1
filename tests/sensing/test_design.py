import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings, strategies as st

from cisi_helpers.datasets import simulate_imc_cells
from cisi_helpers.errors import InputError
from cisi_helpers.sensing import assign_metals, design_barcodes, fewest_channels, random_barcodes
from cisi_helpers.sensing.design import surrogate

CELLS = simulate_imc_cells(1500).to_df().astype(float)
FEW = CELLS[["CD3", "CD4", "CD8a", "CD20", "CD68", "MPO", "SMA"]]


def surrogate_errors(cells, mixing):
    model = surrogate.cell_surrogate(cells.to_numpy(), len(mixing), np.random.default_rng(5))
    errors = surrogate.squared_errors(model, mixing.to_numpy())
    return model, mixing.to_numpy() * model.scales, pd.Series(errors, cells.columns)


def test_the_surrogate_equals_its_formula():
    model, mixing, errors = surrogate_errors(FEW, random_barcodes(FEW.columns, 4, random_state=0))
    truth, measured = model.cells, mixing @ model.cells * model.noise
    covariances = mixing @ model.moments @ mixing.T * (1 + surrogate._NOISE**2 * np.eye(4))
    solved = np.linalg.solve(covariances, measured)
    chances = (model.priors / np.sqrt(np.linalg.det(covariances)))[:, None]
    chances = chances / (measured * solved).sum(axis=1) ** 2
    decoded = (model.moments @ mixing.T @ solved * chances[:, None]).sum(0) / chances.sum(0)
    np.testing.assert_allclose(errors, ((decoded.clip(0) - truth) ** 2).sum(axis=1), rtol=1e-4)


@settings(max_examples=15)
@given(st.integers(1, 8), st.data())
def test_barcodes_can_be_made(n_proteins, data):
    cells = CELLS.iloc[:, :n_proteins]
    alone = data.draw(st.lists(st.sampled_from(list(cells)), unique=True))
    n_free = n_proteins - len(alone)
    n_channels = len(alone) + data.draw(st.integers(n_free and fewest_channels(n_free), n_free))
    barcodes = design_barcodes(cells, n_channels, uncompressed=alone, n_trials=200)
    assert barcodes.shape == (n_channels, n_proteins)
    assert barcodes.isin([0, 0.5, 1]).all(axis=None) and (barcodes.sum() == 1).all()
    assert barcodes.any(axis=1).all() and not barcodes.T.duplicated().any()
    last = barcodes[n_channels - len(alone) :]
    assert np.array_equal(last[alone], np.eye(len(alone))) and last.sum().sum() == len(alone)


def test_a_seed_repeats_in_any_unit():
    first = design_barcodes(FEW, 4, n_trials=400)
    assert first.equals(design_barcodes(FEW * 1024, 4, n_trials=400))


def test_a_weight_buys_accuracy_for_its_protein():
    plain = surrogate_errors(FEW, design_barcodes(FEW, 4, n_trials=1500))[2]
    worst = plain.idxmax()
    weighted = design_barcodes(FEW, 4, weights={worst.lower(): 100}, n_trials=1500)
    assert surrogate_errors(FEW, weighted)[2][worst] < 0.8 * plain[worst]


def test_antibodies_get_two_isotopes_where_that_costs_little(monkeypatch):
    def lone_isotopes():
        designs = (design_barcodes(CELLS, 7, n_trials=2400, random_state=s) for s in range(2))
        return sum((barcodes == 1).sum().sum() for barcodes in designs)

    by_default = lone_isotopes()
    monkeypatch.setattr("cisi_helpers.sensing.design.search._WORTH", 0)
    assert by_default <= 2 and by_default < lone_isotopes()


def test_owned_conjugates_are_kept_unless_that_costs_much():
    owned = {"cd20": ["Nd142", "Sm152"], "SMA": "142Nd", "MPO": "Er166"}
    barcodes = design_barcodes(FEW, 5, owned=owned, n_trials=1500)
    metals = assign_metals(FEW, barcodes, metals=["Yb172", "Yb174", "Yb176"], owned=owned)
    used = barcodes.rename(index=metals) > 0
    assert used.loc[["Nd142", "Sm152"], "CD20"].all()
    assert used.at["Nd142", "SMA"] and used.at["Er166", "MPO"]
    crowded = design_barcodes(CELLS, 8, owned=dict.fromkeys(CELLS, "Nd142"), n_trials=1500)
    assert 4 < (crowded > 0).sum(axis=1).max() < 9


@given(st.permutations(range(5)), st.integers(1, 4), st.booleans())
@settings(max_examples=10)
def test_owned_metals_go_to_their_antibodys_channel(order, n_owned, leaking):
    metals = [f"Nd{142 + i}" for i in range(5)]
    barcodes = pd.DataFrame(np.eye(4), list("abcd"), FEW.columns[:4])
    owned = {FEW.columns[i]: metals[order[i]] for i in range(4 - n_owned, 4)}
    spillover = pd.DataFrame(np.eye(5) + 0.02 * leaking * np.eye(5, k=1), metals, metals)
    assigned = assign_metals(FEW, barcodes, spillover, owned=owned)
    assert assigned.is_unique and list(assigned[-n_owned:]) == list(owned.values())


def test_a_bright_protein_is_kept_out_of_a_leaking_channel():
    metals = ["Nd142", "Nd143", "Sm152", "Er166", "Yb176"]
    crosstalk = pd.DataFrame(np.eye(5), metals, metals)
    crosstalk.loc[metals[:3]] = np.maximum(crosstalk.loc[metals[:3]], 0.2)
    cells = FEW.assign(CD20=30 * FEW["CD20"])
    barcodes = design_barcodes(cells, 5, crosstalk=crosstalk.iloc[:, ::-1], n_trials=1500)
    assert list(barcodes.index) == metals and not barcodes.loc[metals[:3], "CD20"].any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_channels": 5}, "at least 6 channels"),
        ({"n_channels": 17}, "no more than 16"),
        ({"n_channels": 7, "uncompressed": ["CD3", "CD4", "CD20"]}, "at least 8 channels"),
        ({"n_channels": 2, "uncompressed": ["CD3", "CD4", "CD20"]}, "at least 8 channels"),
        ({"uncompressed": "CD99"}, "CD99"),
        ({"uncompressed": ["CD3", "cd3"]}, "repeated"),
        ({"weights": {"CD3": -1}}, "CD3"),
        ({"weights": {"CD3": "high"}}, "CD3"),
        ({"weights": dict.fromkeys(CELLS, 0)}, "above 0"),
        ({"crosstalk": pd.DataFrame(np.eye(7))}, "each of the 8"),
        ({"crosstalk": pd.DataFrame(100 * np.eye(8))}, "shares from 0 to 1"),
        ({"owned": {"CD99": "Nd142"}}, "CD99"),
        ({"owned": {"CD3": "Nd142"}, "crosstalk": pd.DataFrame(np.eye(8))}, "fixes them"),
        ({"n_trials": 0}, "n_trials"),
    ],
)
def test_impossible_requests_are_explained(options, message):
    with pytest.raises(InputError, match=message):
        design_barcodes(CELLS, **options)
