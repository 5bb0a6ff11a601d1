"""Checks of parameters and tables that several parts of the package share."""

from numbers import Integral
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from cisi_helpers.errors import InputError, listing

if TYPE_CHECKING:
    from anndata import AnnData


def require_count(name: str, value: object) -> None:
    """Refuse a parameter that is not a whole number of at least 1."""
    if not isinstance(value, Integral) or int(value) < 1:
        raise InputError(f"{name} must be a whole number of at least 1, not {value!r}.")


def dense_table(cells: "AnnData", layer: str | None = None) -> pd.DataFrame:
    """As ``cells.to_df(layer)``, which gives sparse columns for a sparse matrix."""
    values = cells.X if layer is None else cells.layers[layer]
    if hasattr(values, "toarray"):
        return pd.DataFrame(values.toarray(), cells.obs_names, cells.var_names)
    return cells.to_df(layer)


def require_numbers(table: pd.DataFrame, where: str) -> None:
    """Refuse columns that hold text, or missing or infinite values."""
    if text := [name for name, column in table.items() if not is_numeric_dtype(column)]:
        raise InputError(f"Columns of {where} are not numbers: {listing(text)}. Leave them out.")
    if broken := [n for n, column in table.items() if not np.isfinite(column.astype(float)).all()]:
        raise InputError(
            f"There are missing (NaN) or infinite values in {where}: {listing(broken)}. Leave out "
            "those rows or columns; if the values come from a logarithm, use the raw ones."
        )
