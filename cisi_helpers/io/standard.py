"""Put cells into the standard slots, and record which columns were taken as what."""

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from cisi_helpers.categories import as_labels
from cisi_helpers.errors import InputError, listing
from cisi_helpers.io import columns, layouts
from cisi_helpers.io.choices import ROLES, Choices
from cisi_helpers.io.layouts import Layout
from cisi_helpers.io.positions import place_cells, tiles_of
from cisi_helpers.names import match_names, require_distinct

FORMAT_VERSION = 1
MOST_VALUES = 2_000_000_000
_INDEX = "Unnamed: 0"


def from_frame(frame: pd.DataFrame, choices: Choices, where: str) -> AnnData:
    """Split a flat table into markers and annotations. To save memory, the table is used up."""
    if choices.layer:
        raise InputError(f"Only h5ad files have layers, and {where} is not one.")
    if frame.columns.has_duplicates:
        require_distinct(frame.columns[frame.columns.duplicated(keep=False)], where)
    layout = columns.recognize(list(frame.columns))
    roles = (*ROLES, "position")
    taken = {n for role in roles for n in columns.named(choices.names(role) or (), frame, where)}
    pairs = columns.marker_columns(frame, layout, taken, choices.cell_part, where)
    if (wanted := choices.names("markers")) is not None:
        used = {column for marker, column in pairs if marker == column}
        known = pairs + [(name, name) for name in frame.columns if name not in used]
        spelling = match_names(wanted, (marker for marker, _ in known), where)
        pairs = [
            (name, dict(known)[str(spelt)]) for name, spelt in zip(wanted, spelling, strict=True)
        ]
    require_distinct((marker for marker, _ in pairs), where)
    require_distinct((column for _, column in pairs), "the chosen markers")

    narrow = all(frame[column].dtype == np.float32 for _, column in pairs)
    values = np.empty((len(frame), len(pairs)), np.float32 if narrow else float, order="F")
    for place, (_, column) in enumerate(pairs):
        values[:, place] = columns.numbers(frame.pop(column), where)
    frame.index = _cell_names(frame, layout)
    if _INDEX in frame and (
        frame[_INDEX].dtype.kind == "i" or (frame[_INDEX] == frame.index).all()
    ):
        del frame[_INDEX]
    cells = AnnData(
        values, obs=frame, var=pd.DataFrame(index=pd.Index([m for m, _ in pairs], dtype=str))
    )
    if layout is layouts.OURS:
        _restore_ours(cells, where)
    _annotate(cells, layout, choices, where)
    if layout is layouts.OURS:
        cells.obs = cells.obs.drop(columns=["x", "y", "z", "obs_names"], errors="ignore")
    return cells


def _cell_names(obs: pd.DataFrame, layout: Layout) -> pd.Index:
    """The cells' ids if these tell them apart, and otherwise their row numbers."""
    patterns = (layout.roles.get("id"), *layouts.ROLES["id"])
    for name in (
        name for pattern in filter(None, patterns) for name in columns.called(pattern, obs)
    ):
        ids = obs[name]
        if ids.is_unique and ids.notna().all():
            text = as_labels(ids) if ids.dtype.kind == "f" else ids
            return pd.Index(text.astype(str).to_numpy())
    return pd.RangeIndex(len(obs)).astype(str)


def _restore_ours(cells: AnnData, where: str) -> None:
    """Undo the flattening by ``write_cells``."""
    obs = cells.obs
    version = columns.numbers(obs.pop(columns.called(layouts.OURS.signature[0], obs)[0]), where)
    if (version > FORMAT_VERSION).any():
        raise InputError(f"{where} was written by a later release. Upgrade cisi-helpers.")
    if layouts.UNIT_COLUMN in obs and len(obs):
        cells.uns["spatial_unit"] = str(obs.pop(layouts.UNIT_COLUMN).iloc[0])
    for layer in {name.rpartition(" [")[2][:-1] for name in obs if name.endswith("]")}:
        names = [f"{marker} [{layer}]" for marker in cells.var_names]
        if names and all(name in obs for name in names):
            cells.layers[layer] = np.column_stack(
                [columns.numbers(obs.pop(n), where) for n in names]
            )


def from_anndata(cells: AnnData, choices: Choices, where: str) -> AnnData:
    """Make the markers dense floats, and move whatever is not a marker to ``obs``."""
    layer = choices.layer
    if layer is None and cells.X is None and cells.n_vars:
        if len(cells.layers) != 1:
            raise InputError(f"{where} has no X. Choose --layer from {listing(cells.layers)}.")
        (layer,) = cells.layers
    if layer is not None:
        cells.X = cells.layers[match_names([layer], cells.layers, f"the layers of {where}")[0]]

    names = list(cells.var_names)
    others = columns.called(layouts.NEVER_MARKERS, names)
    wanted = choices.names("markers")
    kept = [name for name in names if name not in others]
    if wanted is not None:
        kept = [str(name) for name in match_names(wanted, names, where)]
    require_distinct(kept, where)
    if cells.n_obs * len(kept) > MOST_VALUES:
        raise InputError(
            f"{where} has {cells.n_obs:,} cells and {len(kept):,} markers, more than the limit "
            f"of {MOST_VALUES:,} values. Choose fewer with --markers."
        )
    for name in others:
        if name not in kept and name not in cells.obs:
            cells.obs[name] = _dense(cells.X[:, [names.index(name)]]).ravel()
    if kept != names:
        cells = cells[:, [names.index(name) for name in kept]].copy()
    if wanted is not None:
        cells.var_names = wanted
    cells.X = np.empty((cells.n_obs, 0), np.float32) if cells.X is None else _dense(cells.X)
    if not cells.obs_names.is_unique:
        cells.obs_names_make_unique()
    read_before = "columns_read" in cells.uns
    _annotate(
        cells, layouts.OURS if read_before else columns.recognize(list(cells.obs)), choices, where
    )
    if layer is not None:
        cells.uns["columns_read"]["layer"] = layer
    return cells


def _dense(matrix: np.ndarray | sparse.spmatrix) -> np.ndarray:
    values = matrix.toarray() if isinstance(matrix, sparse.spmatrix | sparse.sparray) else matrix
    return values if values.dtype in (np.float32, np.float64) else values.astype(np.float64)


def _annotate(cells: AnnData, layout: Layout, choices: Choices, where: str) -> None:
    if not cells.n_obs:
        raise InputError(f"{where} has no cells.")
    obs, record = cells.obs, {"layout": layout.name}
    tiles = tiles_of(obs, layout, where)
    place_cells(cells, layout, tiles, choices, record, where)
    found = {}
    for role in ROLES:
        given = choices.names(role)
        if (
            given is None
            and role == "image"
            and role not in obs
            and layout.tiles
            and tiles is not None
        ):
            found[role] = tiles[0].astype("category")
            record[role] = columns.called(layout.tiles.column, obs)[0]
            continue
        try:
            sources = columns.named(given or (), obs, where)
            if given is None:
                sources = columns.role_columns(obs, role, layout, where)
        except InputError as doubt:
            if given or role != "condition":
                raise
            # Most work needs no condition, and none goes wrong without one.
            record[role], sources = f"not taken. {doubt}", []
        if sources:
            found[role], record[role] = columns.labels(obs, sources), " + ".join(sources)
    for role in ROLES:
        if role in obs and record.get(role) != role:
            column = obs.pop(role)
            if column.notna().any():
                obs[f"{role}_in_file"] = column
        if role in found:
            obs[role] = found[role]
    cells.uns["columns_read"] = record
