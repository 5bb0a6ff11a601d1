"""Put markers on one scale, from 0 to 1, before gating or classifying."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from cisi_helpers.checks import require_numbers
from cisi_helpers.errors import InputError
from cisi_helpers.names import require_distinct, select_columns

_TOP_QUANTILE = 0.9999


def require_finite(cells: pd.DataFrame) -> None:
    """Refuse a table that is empty, repeats a marker, or has missing or infinite values."""
    if cells.empty:
        raise InputError(f"The table has {len(cells)} cells and {cells.shape[1]} markers.")
    require_distinct(cells.columns, "the cells' markers")
    require_numbers(cells, "the cells")


@dataclass(frozen=True)
class MarkerScale:
    """The raw values of each marker that become 0 and 1, with arcsinh between them."""

    bottom: pd.Series
    top: pd.Series

    @classmethod
    def of(cls, cells: pd.DataFrame) -> "MarkerScale":
        """From each marker's minimum to its 99.99th percentile."""
        require_finite(cells)
        bottom = cells.min()
        # Compensation leaves negative values, which would push "no signal" up the scale.
        bottom = bottom.where(cells.mean() <= 0.05 * cells.abs().mean(), bottom.clip(lower=0))
        return cls(bottom, np.sinh(np.arcsinh(cells).quantile(_TOP_QUANTILE)))

    def unbounded(self, cells: pd.DataFrame) -> pd.DataFrame:
        """Scale a table, and let values beyond the range fall outside 0 to 1."""
        values = select_columns(cells, self.top.index, "the cells' markers")
        low, high = np.arcsinh(self.bottom), np.arcsinh(self.top)
        return (np.arcsinh(values) - low) / (high - low).where(high > low, 1)

    def __call__(self, cells: pd.DataFrame) -> pd.DataFrame:
        return self.unbounded(cells).clip(0, 1)


def scale_markers(cells: pd.DataFrame) -> pd.DataFrame:
    """Take arcsinh, then scale each marker from its minimum (0) to its 99.99th percentile (1).

    ``cells`` is cells x markers. Negative values count as zero unless a marker is centred.
    """
    return MarkerScale.of(cells)(cells)


def median_profiles(cells: pd.DataFrame, types: pd.Series | np.ndarray) -> pd.DataFrame:
    """The median scaled value of each marker (columns) in each cell type or cluster (rows)."""
    return scale_markers(cells).groupby(types, observed=True).median()
