import numpy as np
import pandas as pd
import pytest
from hypothesis import given, strategies as st

from cisi_helpers.errors import InputError
from cisi_helpers.sensing import cell_correlations, decoding_scores, protein_correlations

TRUTH = pd.DataFrame(np.random.default_rng(0).random((30, 4)), columns=list("abcd"))


@given(st.integers(0, 1000))
def test_scores_equal_pandas_in_any_order(seed):
    decoded = TRUTH + np.random.default_rng(seed).random(TRUTH.shape)
    shuffled = decoded.iloc[::-1, ::-1]
    assert np.allclose(protein_correlations(TRUTH, shuffled), TRUTH.corrwith(decoded))
    assert np.allclose(cell_correlations(TRUTH, shuffled), TRUTH.corrwith(decoded, axis=1))


def test_a_constant_protein_counts_as_zero():
    scores = decoding_scores(TRUTH, TRUTH.assign(a=0.1))
    assert scores["worst r"] == 0
    assert scores["mean r"] == pytest.approx(0.75)


def test_other_cells_are_refused():
    with pytest.raises(InputError, match="same cells"):
        protein_correlations(TRUTH, TRUTH.iloc[1:])
