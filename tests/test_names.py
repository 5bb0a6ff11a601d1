import pandas as pd
import pytest
from hypothesis import given, strategies as st

from cisi_helpers.errors import InputError, listing
from cisi_helpers.names import match_names, name_key, select_columns

MARKERS = ["Ki-67", "DC-LAMP", "CD3", "CD31", "Granzyme B", "CD8a"]


@given(st.permutations(MARKERS), st.sampled_from(["", " ", "_", ".", "\u00a0"]), st.booleans())
def test_values_follow_their_names_in_any_order_and_spelling(order, gap, upper):
    typed = [f" {name.replace('-', gap).replace(' ', gap)} " for name in order]
    table = pd.DataFrame([order], columns=[name.upper() if upper else name for name in typed])
    assert select_columns(table, MARKERS, "the file").iloc[0].tolist() == MARKERS


@pytest.mark.parametrize(("one", "other"), [("CD3.1", "CD31"), ("CD4-", "CD4"), ("CD4+", "CD4-")])
def test_different_markers_are_never_confused(one, other):
    assert name_key(one) != name_key(other)


def test_missing_and_repeated_names_are_listed():
    with pytest.raises(InputError, match="Missing from the file: 'CD4'"):
        match_names(["CD3", "CD4"], ["cd3"], "the file")
    with pytest.raises(InputError, match="repeated in the file: 'CD3', 'cd 3'"):
        match_names(["CD3"], ["CD3", "cd 3"], "the file")


def test_long_lists_are_cut_short():
    assert listing(range(5), most=2) == "'0', '1' and 3 more"
