"""The small tables that people type: sample sheets, barcodes and other labelled matrices."""

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

import pandas as pd

from cisi_helpers.checks import require_numbers
from cisi_helpers.errors import InputError, about, listing
from cisi_helpers.io.atomic import PathLike
from cisi_helpers.io.tables import columns, layouts
from cisi_helpers.io.tables.files import read_table
from cisi_helpers.names import as_labels, clean_labels, name_key, require_distinct

if TYPE_CHECKING:
    from anndata import AnnData


def _image_key(name: str) -> str:
    return name_key(re.sub(r"(?i)(\.ome)?\.(tiff?|qptiff|mcd|czi|png)$", "", name))


def apply_sample_sheet(cells: "AnnData", path: PathLike) -> list[str]:
    """Set ``obs["subject"]`` and ``obs["condition"]`` from a sheet with a row for each image.

    A sheet without an image column maps subjects to conditions. Names are matched whatever their
    letter case, spacing or image suffix, and rows about other images are ignored.

    Returns
    -------
    list of str
        The columns that were set.
    """
    table, sheet = read_table(path, text=True), {}
    require_distinct(table.columns[table.columns.duplicated(keep=False)], str(path))
    with about(path):
        for role in ("image", "subject", "condition"):
            if sources := columns.role_columns(table, role, layouts.PLAIN):
                sheet[role] = columns.labels(table, sources).astype(object)
    if len(sheet) < 2:
        raise InputError(
            f"{path} needs the columns image, subject and condition, or two of them, filled in. "
            f"It has {len(table):,} rows under {listing(table.columns)}."
        )
    key, *roles = sheet
    if key not in cells.obs:
        lack = "has no column of images, and" if key == "subject" else "lists images, but"
        raise InputError(
            f"{path} {lack} the cells have no {key}s. Name their column with `{key}=`."
        )
    ours = pd.Categorical(cells.obs[key]).remove_unused_categories().rename_categories(str)
    # Names that differ only in spelling can be told apart only by matching them exactly.
    match = _image_key if ours.categories.map(_image_key).is_unique else str
    wanted = ours.categories.map(match)
    rows = pd.DataFrame(sheet).dropna(subset=key).set_index(key)
    is_ours = rows.index.map(match).isin(wanted)
    spare = rows.index[~is_ours].unique()
    rows = rows.rename(index=match).apply(clean_labels, unify=True)[is_ours]
    if len(absent := ours.categories[~wanted.isin(rows.index)]):
        hint = f" Its rows for {listing(spare)} match no {key} of the cells." if len(spare) else ""
        raise InputError(f"{path} has no row for the {key} {listing(absent)}.{hint}")
    listed = rows.groupby(key).nunique().reindex(wanted)
    for problem, culprits in {
        f"leaves the {' or '.join(roles)} empty for": (listed == 0).any(axis=1),
        "has rows that disagree about": (listed > 1).any(axis=1),
    }.items():
        if culprits.any():
            raise InputError(f"{path} {problem} the {key} {listing(ours.categories[culprits])}.")
    for role, values in rows.groupby(key).first().reindex(wanted).items():
        in_sheet_order = pd.Categorical(values, rows[role].dropna().unique())
        cells.obs[role] = in_sheet_order.take(ours.codes, allow_fill=True)
    return roles


def read_matrix(path: PathLike) -> pd.DataFrame:
    """Read numbers whose first column of text names the rows. An empty field is 0."""
    table = read_table(path)
    if table.shape[1] < 2 or table.empty:
        raise InputError(f"{path} needs a column of row names, and then columns of numbers.")
    require_distinct(table.columns, str(path))
    texts = [n for n, c in table.items() if c.dtype.kind == "O" and not columns.mostly_numbers(c)]
    rows = table[texts[0]] if texts else table.iloc[:, 0]
    if rows.isna().any() or not (texts or rows.is_unique):
        raise InputError(f"The first column of {path} must give every row a name of its own.")
    table = table.drop(columns=[rows.name, *texts, *table.filter(regex="^Unnamed: ")])
    names = list(as_labels(rows))
    require_distinct(names, str(path))
    with about(path):
        values = {name: columns.numbers(table[name]) for name in table}
    matrix = pd.DataFrame(values, index=names, dtype=float).fillna(0)
    require_numbers(matrix, str(path))
    return matrix


def read_barcodes(path: PathLike, proteins: Iterable[str] = ()) -> pd.DataFrame:
    """Read a barcode table, whether its rows are the channels or the proteins.

    Parameters
    ----------
    path : str or Path
        A table whose first column names the rows. Empty fields count as 0.
    proteins : iterable of str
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
        channels = all(layouts.matches(layouts.CHANNEL, key) for key in keys)
        return sum(key in known for key in keys) / len(keys), -channels, len(keys)

    down, across = evidence_for_proteins(matrix.index), evidence_for_proteins(matrix.columns)
    if down == across:
        raise InputError(
            f"The rows of {path} could be channels or proteins. Name the channels CISI_1, "
            "CISI_2 and so on."
        )
    return matrix.T if down > across else matrix
