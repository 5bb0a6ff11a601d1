import numpy as np
import pytest
from hypothesis import assume, given, strategies as st

from cisi_helpers.errors import InputError
from cisi_helpers.sensing import draw_candidates, fewest_channels, random_barcodes


@given(st.integers(3, 40), st.integers(0, 12), st.integers(1, 4), st.integers(0, 100))
def test_every_candidate_obeys_the_rules(n_proteins, spare, most, seed):
    n_channels = max(fewest_channels(n_proteins, min(most, 2)), 3) + spare
    assume(n_channels <= n_proteins)
    candidates = draw_candidates(
        range(n_proteins), n_channels, 4, max_per_protein=most, random_state=seed
    )
    for matrix in candidates.matrices:
        sizes = (matrix > 0).sum(axis=0)
        assert matrix == pytest.approx((matrix > 0) / sizes)
        assert sizes.min() >= 1
        assert sizes.max() <= most
        assert matrix.any(axis=1).all()
        assert np.triu(np.corrcoef(matrix[:, sizes < n_channels].T), 1).max() <= 0.8 + 1e-9


def test_the_papers_panel_is_spread_evenly_over_29_to_32_entries():
    entries = draw_candidates(range(16), 8, 40, random_state=0).entries
    assert sorted(entries) == sorted([29, 30, 31, 32] * 10)


def test_a_wide_panel_of_mixed_sizes_has_no_similar_barcodes():
    (matrix,) = draw_candidates(
        range(80), 40, 1, max_per_protein=4, n_entries=[200], random_state=0
    ).matrices
    assert np.count_nonzero(matrix) == 200
    assert np.triu(np.corrcoef(matrix.T), 1).max() <= 0.8


def test_every_barcode_can_be_used_and_a_seed_repeats():
    barcodes = random_barcodes(range(36), 8, random_state=1)
    assert not barcodes.T.duplicated().any()
    assert barcodes.equals(random_barcodes(range(36), 8, random_state=1))
    assert not barcodes.equals(random_barcodes(range(36), 8, random_state=2))


@pytest.mark.parametrize(
    ("proteins", "n_channels", "options", "message"),
    [
        (range(37), 8, {}, "at least 9 channels"),
        (range(16), 8, {"max_per_protein": 1}, "at least 16 channels"),
        (range(3), 7, {}, "cannot fill 7 channels"),
        (range(16), 8, {"n_entries": [20]}, "from 24 to 32"),
        (range(16), 0, {}, "number of channels"),
        (["CD3", "cd3"], 2, {}, "repeated"),
    ],
)
def test_impossible_requests_say_what_would_do(proteins, n_channels, options, message):
    with pytest.raises(InputError, match=message):
        draw_candidates(proteins, n_channels, 1, **options)
