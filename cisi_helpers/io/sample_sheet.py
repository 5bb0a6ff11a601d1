"""Sample sheets, which say to which subject and condition each image belongs."""

import re

import pandas as pd
from anndata import AnnData

from cisi_helpers.categories import clean_labels
from cisi_helpers.errors import InputError, listing
from cisi_helpers.io import columns, layouts
from cisi_helpers.io.atomic import PathLike
from cisi_helpers.io.tables import read_table
from cisi_helpers.names import name_key

_IMAGE_SUFFIX = re.compile(r"(\.ome)?\.(tiff?|qptiff|mcd|czi|png)$", re.IGNORECASE)


def _read_sheet(path: PathLike) -> pd.DataFrame:
    table = read_table(path, text=True)
    sheet = pd.DataFrame(index=table.index)
    for role in ("image", "subject", "condition"):
        if sources := columns.role_columns(table, role, layouts.PLAIN, str(path)):
            sheet[role] = columns.labels(table, sources).astype(object)
    if sheet.shape[1] < 2:
        raise InputError(
            f"{path} needs the columns image, subject and condition, or two of them. "
            f"It has {listing(table.columns)}."
        )
    return sheet.dropna(subset=sheet.columns[0])


def _image_key(name: str) -> str:
    return name_key(_IMAGE_SUFFIX.sub("", name))


def apply_sample_sheet(cells: AnnData, path: PathLike) -> list[str]:
    """Set ``obs["subject"]`` and ``obs["condition"]`` from a sheet with a row for each image.

    A sheet without an image column maps subjects to conditions. Names are matched whatever their
    letter case, spacing or image suffix, and rows about other images are ignored.

    Returns
    -------
    list of str
        The columns that were set.
    """
    sheet = _read_sheet(path)
    key, *roles = sheet.columns
    if key not in cells.obs:
        raise InputError(f"{path} lists each {key}, but the cells have none. Name its column.")
    sheet[roles] = sheet[roles].apply(clean_labels, unify=True)
    ours = pd.Categorical(cells.obs[key]).remove_unused_categories().rename_categories(str)
    names = ours.categories
    # Names that differ only in spelling can be told apart only by matching them exactly.
    match = _image_key if names.map(_image_key).is_unique else str
    sheet = sheet.set_axis(sheet[key].map(match))[roles].loc[
        lambda rows: rows.index.isin(names.map(match))
    ]
    listed = sheet.groupby(level=0).nunique().reindex(names.map(match)).set_axis(names)
    for problem, culprits in {
        "has no row for": listed.isna().any(axis=1),
        f"leaves the {' or '.join(roles)} empty for": (listed == 0).any(axis=1),
        "has rows that disagree about": (listed > 1).any(axis=1),
    }.items():
        if culprits.any():
            raise InputError(f"{path} {problem} the {key} {listing(names[culprits])}.")
    assigned = sheet.groupby(level=0).first().reindex(names.map(match))
    for role in roles:
        values = pd.Categorical(assigned[role], sheet[role].dropna().unique())
        cells.obs[role] = values.take(ours.codes, allow_fill=True)
    return roles
