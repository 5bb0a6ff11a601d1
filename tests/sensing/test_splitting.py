import pytest
from hypothesis import given, strategies as st

from cisi_helpers.datasets import simulate_imc_cells
from cisi_helpers.sensing import split_cells

CELLS = simulate_imc_cells(800)


@given(st.integers(0, 1000))
def test_no_subject_is_on_both_sides(seed):
    training, held_out, by = split_cells(CELLS, random_state=seed)
    assert by == "subjects"
    assert not set(training.obs["subject"]) & set(held_out.obs["subject"])
    assert (training.n_obs, held_out.n_obs) == (600, 200)


@pytest.mark.parametrize(
    ("columns", "by"), [(["image"], "images"), ([], "cells"), (["image", "subject"], "images")]
)
def test_the_next_best_unit_is_taken(columns, by):
    cells = CELLS.copy()
    cells.obs = cells.obs.assign(subject=["stray"] + 799 * ["one"])[columns]
    split = split_cells(cells, max_cells=400)
    assert split.by == by
    assert len({*split.training.obs_names, *split.held_out.obs_names}) == 400
    assert 80 <= split.held_out.n_obs <= 120
