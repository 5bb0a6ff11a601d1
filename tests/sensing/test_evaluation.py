from functools import partial

import numpy as np
import pandas as pd
import pytest

from cisi_helpers.datasets import (
    published_barcodes,
    published_dictionary,
    simulate_imc_cells,
    training_cells,
)
from cisi_helpers.errors import InputError
from cisi_helpers.phenotyping import CellTypeForest, compare_cell_types
from cisi_helpers.sensing import (
    SLIDES,
    LassoDecoder,
    LearnedDecoder,
    accuracy_by_channels,
    design_barcodes,
    hold_out,
    random_barcodes,
)
from cisi_helpers.sensing.evaluation import estimate_by_channels

CELLS = simulate_imc_cells(1600)
BARCODES = random_barcodes(CELLS.var_names, 8, random_state=0)


class Spy:
    """Remembers its training cells, and decodes linearly."""

    def __init__(self, barcodes):
        self.barcodes = barcodes

    def fit(self, training):
        self.seen = training.index
        return self

    def predict(self, composites):
        return composites @ self.barcodes


@pytest.mark.parametrize("n_folds", [1, 4])
def test_neither_design_nor_decoder_sees_a_held_out_subject(n_folds):
    designed_on = []
    held_out = hold_out(
        CELLS, lambda x: designed_on.append(x.index) or BARCODES, Spy, n_folds=n_folds
    )
    subjects = CELLS.obs["subject"]
    assert (held_out.by, len(held_out.folds)) == ("subjects", n_folds)
    for fold, seen in zip(held_out.folds, designed_on, strict=True):
        assert seen.equals(fold.decoder.seen) and len(seen) + len(fold.rows) == CELLS.n_obs
        assert set(subjects[seen]).isdisjoint(subjects.iloc[fold.rows])


def test_a_table_is_scored_in_its_own_counts_unless_rescaled():
    tables = [CELLS.to_df().astype(float) * unit for unit in (2**-10, 2**10)]
    dim, bright = (hold_out(table, BARCODES, Spy).accuracy().mean() for table in tables)
    assert dim["clean"] == pytest.approx(bright["clean"])
    assert dim["conjugate error"] < 0.5 * bright["conjugate error"]
    small, large = (hold_out(table, BARCODES, Spy, ion_counts=False) for table in tables)
    assert small.by == "cells" and len(small.decode("clean")[1]) == CELLS.n_obs
    pd.testing.assert_frame_equal(small.accuracy(), large.accuracy())


def test_a_protein_of_one_subject_is_named():
    cells = CELLS.copy()
    cells.X[cells.obs["subject"] != cells.obs["subject"].iloc[0], cells.var_names == "CD4"] = 0
    with pytest.raises(InputError, match=r"subjects held out.*CD4"):
        hold_out(cells, BARCODES, partial(LearnedDecoder, n_steps=1))


def test_more_channels_decode_better():
    curve = accuracy_by_channels(CELLS, [8, 6], n_steps=100, n_trials=400)
    assert list(curve.index) == [6, 8] and curve.loc[8].mean() > curve.loc[6].mean() > 0.8
    estimate = estimate_by_channels(CELLS.to_df(), BARCODES, *[curve.loc[8].mean()] * 2)
    assert list(estimate.index) == list(range(6, 13)) and (np.diff(estimate) > 0).all()
    assert estimate[8] == pytest.approx(curve.loc[8].mean())
    assert estimate[6] == pytest.approx(curve.loc[6].mean(), abs=0.02)


@pytest.mark.parametrize(("n_channels", "counts"), [(6, [6, 7, 8, 9]), (14, range(10, 17))])
def test_estimates_are_only_for_panels_that_can_be_made(n_channels, counts):
    barcodes = random_barcodes(CELLS.var_names, n_channels, random_state=0)
    estimate = estimate_by_channels(CELLS.to_df(), barcodes, 0.3, 0.2)
    assert list(estimate.index) == list(counts) and estimate.between(0, 1).all()
    direct = pd.DataFrame(np.eye(16), CELLS.var_names, CELLS.var_names)
    assert estimate_by_channels(CELLS.to_df(), direct, 1, 0.9).to_dict() == {16: 0.9}


# Training and search are shortened here, so these bounds are a little below the benchmarks'.
@pytest.fixture(scope="module")
def authors_cells(real_data):
    real_data("cisi-imc")
    return training_cells()


@pytest.fixture(scope="module")
def learned(authors_cells):
    decoder = partial(LearnedDecoder, n_steps=800)
    return hold_out(authors_cells, published_barcodes(), decoder, ion_counts=True)


def test_the_error_is_about_half_the_published_lassos(authors_cells, learned):
    lasso = partial(LassoDecoder, dictionary=published_dictionary(), tolerance=0.002, n_blocks=20)
    theirs = hold_out(authors_cells, published_barcodes(), lasso, ion_counts=True).accuracy(SLIDES)
    ours = learned.accuracy(SLIDES)
    ratios = (1 - ours.mean()) / (1 - theirs.mean())
    assert theirs["clean"].mean() == pytest.approx(0.908, abs=0.002)
    assert ratios.drop("dim slide").max() < 0.5 and ratios["dim slide"] < 0.525
    assert ours["clean"].mean() > 0.965 and ours["clean"].min() > 0.92


def test_intervals_cover_each_protein_in_new_tissues(learned):
    assert learned.coverage("conjugate error").between(0.85, 0.95).all()


def test_cell_types_survive(learned):
    forest = CellTypeForest(100, balance="weights", max_per_type=10**6)
    assert compare_cell_types(*learned.decode("clean"), forest=forest).mean_f1 > 0.925


def test_six_designed_channels_beat_the_papers_eight(authors_cells):
    # The search has its full length: after a tenth of it, the worst protein depends on the seed.
    design = partial(design_barcodes, n_channels=6)
    designed = hold_out(
        authors_cells, design, partial(LearnedDecoder, n_steps=300), ion_counts=True
    )
    r = designed.correlations("clean", n_runs=1).to_numpy()
    assert np.mean(r) > 0.92 and np.min(r) > 0.801
