"""Read labelled matrices: barcodes in either orientation, dictionaries and spillover."""

import re
from collections.abc import Iterable

import numpy as np
import pandas as pd

from cisi_helpers.categories import as_labels
from cisi_helpers.errors import InputError, listing
from cisi_helpers.io.atomic import PathLike
from cisi_helpers.io.columns import mostly_numbers, numbers
from cisi_helpers.io.tables import read_table
from cisi_helpers.names import name_key, require_distinct

_CHANNEL = re.compile(r"(cisi|channel|ch|composite|comp)\d+|[a-z]{1,2}1\d\d(di)?|1\d\d[a-z]{1,2}")


def read_matrix(path: PathLike) -> pd.DataFrame:
    """Read numbers whose first column of text names the rows. An empty field is 0."""
    table = read_table(path)
    if table.shape[1] < 2 or table.empty:
        raise InputError(f"{path} needs a column of row names, and then columns of numbers.")
    require_distinct(table.columns, str(path))
    texts = [
        name for name in table if table[name].dtype.kind == "O" and not mostly_numbers(table[name])
    ]
    rows = table[texts[0]] if texts else table.iloc[:, 0]
    if rows.isna().any() or not (texts or rows.is_unique):
        raise InputError(f"The first column of {path} must give every row a name of its own.")
    table = table.drop(columns=[rows.name, *texts, *table.filter(regex="^Unnamed: ")])
    names = list(as_labels(rows))
    require_distinct(names, str(path))
    values = {name: numbers(table[name], str(path)) for name in table}
    matrix = pd.DataFrame(values, index=names, dtype=float).fillna(0)
    if (infinite := np.isinf(matrix).any()).any():
        raise InputError(f"{path} has infinite values under {listing(matrix.columns[infinite])}.")
    return matrix


def read_barcodes(path: PathLike, proteins: Iterable[str] = ()) -> pd.DataFrame:
    """Read a barcode table, whether its rows are the channels or the proteins.

    Parameters
    ----------
    path
        A table whose first column names the rows. Empty fields count as 0.
    proteins
        Names known to be proteins, which settle the orientation. Without them it is taken from
        names such as ``CISI_1`` or ``Yb172``, and then from there being fewer channels.

    Returns
    -------
    DataFrame
        Channels x proteins.
    """
    matrix = read_matrix(path)
    known = {name_key(protein) for protein in proteins}

    def evidence_for_proteins(names: pd.Index) -> tuple[float, float, int]:
        keys = [name_key(name) for name in names]
        channels = all(_CHANNEL.fullmatch(key) and not key.startswith("cd") for key in keys)
        return sum(key in known for key in keys) / len(keys), -channels, len(keys)

    down, across = evidence_for_proteins(matrix.index), evidence_for_proteins(matrix.columns)
    if down == across:
        raise InputError(
            f"The rows of {path} could be channels or proteins. Name the channels CISI_1, "
            "CISI_2 and so on."
        )
    return matrix.T if down > across else matrix
