"""Put cells into the standard slots, and record which columns were taken as what."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from anndata import AnnData
from scipy import sparse

from cisi_helpers.checks import dense_table
from cisi_helpers.errors import InputError, listing
from cisi_helpers.io.tables import columns, layouts
from cisi_helpers.io.tables.columns import Marker
from cisi_helpers.io.tables.layouts import SETTLED, Layout, called
from cisi_helpers.names import as_labels, match_names, name_key, require_distinct

ROLES = ("image", "subject", "condition", "cell_type", "compartment")
NONE = "none"  # in the record, for a role that the user declined
MOST_VALUES = 2_000_000_000
_MOST_PLANES = 64


@dataclass
class Choices:
    """What the user said about a table. :func:`read_cells` explains each field."""

    names: dict[str, list[str]]  # of the markers and roles that were given; empty if declined
    unit: str | None
    pixel_size: float | None
    layer: str | None
    cell_part: str | None


def declined(cells: AnnData) -> list[str]:
    """The roles that the user declined when the cells were read, and that are still unfilled."""
    filled = {*cells.obs.columns, *(["position"] if "spatial" in cells.obsm else [])}
    record = cells.uns.get("columns_read", {})
    return [r for r in (*ROLES, "position") if record.get(r) == NONE and r not in filled]


def layer_names(cells: AnnData) -> list[str]:
    """The layers, without the one called None as which newer anndata lists ``X``."""
    return [name for name in cells.layers if name is not None]


def from_frame(frame: pd.DataFrame, choices: Choices) -> AnnData:
    """Split a flat table into markers and annotations."""
    repeated = frame.columns[frame.columns.duplicated(keep=False)]
    require_distinct((n for n in repeated if not layouts.matches(layouts.BLANK, n)), "the table")
    frame.columns = [f"{n} {at}" if n in repeated else n for at, n in enumerate(frame.columns)]
    layout = columns.recognize(list(frame.columns))
    if layout is layouts.OURS:
        return _from_our_frame(frame, choices)
    if choices.layer:
        raise InputError("There are no layers. Leave out `layer=`.")
    frame, notes = _one_row_per_cell(frame, choices)
    given = [name for role in (*ROLES, "position") for name in choices.names.get(role, ())]
    free = frame.columns.difference(columns.named(given, frame), sort=False)
    numeric = [name for name in free if columns.mostly_numbers(frame[name])]
    areas = called("nucleus area(?!.*percent).*", numeric)[:1]
    areas += called("cytoplasm area(?!.*percent).*", numeric)[:1]
    found = columns.markers_by_name(numeric, layout, choices.cell_part, areas)
    markers = _as_chosen(found, frame, choices)

    obs = _annotations(frame, markers, layout)
    roles = _fill_roles(obs, layout, choices)
    needed = choices.names.get("markers") or choices.names.get("expected", [])
    if doubts := columns.doubtful_markers(markers, frame, obs.get("image"), needed):
        obs = obs.assign(**{marker.column: frame[marker.column] for marker in doubts})
        markers = [marker for marker in markers if marker not in doubts]
        notes["not_markers"] = ", ".join(f"{m.name!r} ({why})" for m, why in doubts.items())
    cells = AnnData(_values(frame, markers), obs)
    return _finish(cells, markers, layout, choices, roles | notes)


def _from_our_frame(frame: pd.DataFrame, choices: Choices) -> AnnData:
    """Undo the flattening by ``write_cells``."""
    version = called(layouts.OURS.signature[0], frame)[0]
    after = list(frame.columns[frame.columns.get_loc(version) + 1 :])
    if (columns.numbers(frame.pop(version)) > layouts.FORMAT_VERSION).any():
        raise InputError("It was written by a later release. Upgrade cisi-helpers.")
    unit = next(iter(frame.pop("spatial_unit").dropna()), None) if "spatial_unit" in frame else None
    settled = " ".join(frame.pop(SETTLED).dropna().unique()).split() if SETTLED in frame else []
    # The user may have added columns at the end.
    added = set() if "markers" in settled else columns.never_markers(after)
    after = [n for n in after if n in frame and n not in added]
    after = [n for n in after if columns.mostly_numbers(frame[n]) or frame[n].dtype.kind == "f"]
    markers = _as_chosen([Marker(name, name) for name in after], frame, choices)

    obs, layers = _annotations(frame, markers, layouts.OURS), {}
    for layer in dict.fromkeys(n.rpartition(" [")[2][:-1] for n in frame if n.endswith("]")):
        if after and set(stored := [f"{name} [{layer}]" for name in after]) <= set(obs):
            obs = obs.drop(columns=stored)
            if all(marker.column in after for marker in markers):
                layers[layer] = frame[[f"{m.column} [{layer}]" for m in markers]].to_numpy(float)
    uns = {"spatial_unit": unit, "columns_read": dict.fromkeys(settled, NONE)}
    var = pd.DataFrame(index=pd.Index([marker.name for marker in markers], dtype=str))
    cells = from_anndata(AnnData(_values(frame, markers), obs, var, uns, layers=layers), choices)
    is_placed = cells.uns["columns_read"].get("position", "").startswith("x, y")
    cells.obs = cells.obs.drop(columns=["obs_names", *"xyz" * is_placed], errors="ignore")
    return cells


def from_anndata(cells: AnnData, choices: Choices) -> AnnData:
    """Make the markers dense floats, and move whatever is not a marker to ``obs``.

    Only names decide here. A constant column of ``X`` is a marker that did not stain.
    """
    layers = layer_names(cells)
    if choices.layer is None and cells.X is None and cells.n_vars:
        if len(layers) != 1:
            raise InputError(f"There is no X. Choose `layer=` from {listing(layers)}.")
        (choices.layer,) = layers
    raw = ["raw"] if cells.raw is not None and "raw" not in map(name_key, layers) else []
    if choices.layer and name_key(choices.layer) in raw:  # it may have more markers than X
        slots = {slot: dict(getattr(cells, slot)) for slot in ("uns", "obsm", "obsp")}
        cells = AnnData(cells.raw.X, cells.obs, cells.raw.var, **slots)
    elif choices.layer:
        cells.X = cells.layers[match_names([choices.layer], layers + raw, "the layers")[0]]
    names = list(cells.var_names)
    if "columns_read" in cells.uns:  # we wrote it, so its columns are decided
        layout, found = layouts.OURS, [Marker(name, name) for name in names]
        choices.names = {role: [] for role in declined(cells)} | choices.names
        cells.layers.pop("None", None)  # 0.2.0 made this copy of X on Python 3.13
    else:
        layout = columns.recognize([*cells.obs.columns, *names])
        found = columns.markers_by_name(names, layout, choices.cell_part)
    markers = _as_chosen(found, names, choices)
    chosen = [marker.column for marker in markers]
    require_distinct(cells.var_names[cells.var_names.isin(chosen)], "the table")
    if cells.n_obs * len(markers) > MOST_VALUES:
        raise InputError(
            f"{cells.n_obs:,} cells and {len(markers):,} markers are more than the limit of "
            f"{MOST_VALUES:,} values. Choose fewer with `markers=`."
        )
    cells.obs_names_make_unique()
    spoken_for = {*chosen, *cells.obs.columns, *(marker.column for marker in found)}
    if (moved := ~cells.var_names.isin(spoken_for) & ~cells.var_names.duplicated()).any():
        cells.obs = cells.obs.join(dense_table(cells[:, moved]))
    if chosen != names:
        cells = cells[:, cells.var_names.get_indexer_for(chosen)].copy()
    values: Any = np.empty(cells.shape) if cells.X is None else cells.X
    values = values.toarray() if sparse.issparse(values) else values
    cells.X = values if values.dtype in (np.float32, np.float64) else values.astype(float)
    return _finish(cells, markers, layout, choices, _fill_roles(cells.obs, layout, choices))


def _one_row_per_cell(frame: pd.DataFrame, choices: Choices) -> tuple[pd.DataFrame, dict[str, str]]:
    """Leave out the rows that are about the cells' nuclei, or about annotations, with a note."""
    wanted = [layouts.PARTS[choices.cell_part or "cell"], layouts.PARTS["cell"], "detection"]
    notes = {}
    for name in called(layouts.ROW_KIND, frame):
        kinds = frame[name].astype("string").fillna("")
        if best := next(filter(None, (called(each, kinds.unique()) for each in wanted)), None):
            if columns.cell_part_of(best[0]) == choices.cell_part:  # the rows have settled it
                choices.cell_part = None
            if not (keep := kinds.isin(best)).all():
                notes["rows"] = f"{keep.sum():,} of {len(keep):,}, whose {name} is {best[0]!r}"
                frame = frame[keep].reset_index(drop=True)
    return frame, notes


def _as_chosen(found: list[Marker], names: Iterable[str], choices: Choices) -> list[Marker]:
    """The markers that the user asks for, each by its own name or by that of its column."""
    known = {marker.name: marker for marker in found}
    spellings = set(map(name_key, known))
    known |= {n: Marker(n, n) for n in names if name_key(n) not in spellings}
    if (wanted := choices.names.get("markers")) is not None:
        spelt = columns.named(wanted, known)
        markers = [known[s]._replace(name=name) for name, s in zip(wanted, spelt, strict=True)]
    else:
        needed = set(map(name_key, choices.names.get("expected", ())))
        expected = [marker for name, marker in known.items() if name_key(name) in needed]
        markers = list({marker.column: marker for marker in (*found, *expected)}.values())
    require_distinct((marker.name for marker in markers), "the table")
    require_distinct((marker.column for marker in markers), "the chosen markers")
    return markers


def _values(frame: pd.DataFrame, markers: list[Marker]) -> np.ndarray:
    """Cells x markers."""
    narrow = all(frame[marker.column].dtype == np.float32 for marker in markers)
    values = np.empty((len(frame), len(markers)), np.float32 if narrow else float, order="F")
    for marker, column in zip(markers, values.T, strict=True):
        column[:] = columns.numbers(frame[marker.column])
        if marker.blend:
            outside, inner, outer = (columns.numbers(frame[name]) for name in marker.blend)
            with np.errstate(invalid="ignore", divide="ignore"):
                whole = (column * inner + outside * outer) / (inner + outer)
            np.copyto(column, whole, where=np.isfinite(whole))  # some cells are all nucleus
    return values


def _annotations(frame: pd.DataFrame, markers: list[Marker], layout: Layout) -> pd.DataFrame:
    """The columns that are neither markers nor a saved index, under the cells' ids or numbers."""
    patterns = (*layout.roles.get("id", ()), *layouts.ROLES["id"])
    candidates = (frame[name] for pattern in patterns for name in called(pattern, frame))
    ids = next((c for c in candidates if c.is_unique and c.notna().all()), np.arange(len(frame)))
    texts = pa.array(ids if ids.dtype.kind in "iO" else as_labels(ids)).cast(pa.string())
    frame.index = pd.Index(texts.to_pandas(deduplicate_objects=False))  # thrice as fast as pandas
    spent = {marker.column for marker in markers if not marker.blend}
    for name in called(r"unnamed( \d+)+", frame):
        if frame[name].dtype.kind == "i" or (frame[name] == frame.index).all():
            spent.add(name)
    return frame[[name for name in frame.columns if name not in spent]].copy(deep=False)


def _spleen_tiles(obs: pd.DataFrame) -> pd.DataFrame:
    """Each cell's spleen, under its column's name, and the column and row of its tile."""
    name = called(layouts.SPLEEN.signature[0], obs)[0]
    codes, labels = pd.factorize(obs[name], use_na_sentinel=False)
    tiles = pd.Series(labels).astype(str).str.extract(r"(?i)(.+)_X(\d+)_Y(\d+)")
    if (odd := tiles[0].isna()).any():
        raise InputError(f"{name} has {listing(labels[odd], 3)}, not names like 'BALBc-1_X01_Y02'.")
    tiles = tiles.astype({0: "category", 1: int, 2: int}).rename(columns={0: name})
    return tiles.take(codes).set_axis(obs.index)


def _fill_roles(obs: pd.DataFrame, layout: Layout, choices: Choices) -> dict[str, str]:
    """Add the standard columns to ``obs``, and say where each came from."""
    if not len(obs):
        raise InputError("It has no cells.")
    record, before = {}, obs.copy(deep=False)
    for role in ROLES:
        table, sources = before, []
        if role in choices.names:
            sources, record[role] = columns.named(choices.names[role], table), NONE
        elif role == "image" and role not in obs and layout is layouts.SPLEEN:
            table = _spleen_tiles(obs)
            sources = list(table.columns[:1])
        else:
            try:
                sources = columns.role_columns(table, role, layout)
            except InputError as doubt:
                if role != "condition":  # most work needs none, and none goes wrong without one
                    raise
                record[role] = f"not taken. {doubt}"
        if role in obs and sources != [role] and (column := obs.pop(role)).notna().any():
            obs[f"{role}_in_file"] = column
        if sources:
            obs[role], record[role] = columns.labels(table, sources), " + ".join(sources)
    return record


def _finish(
    cells: AnnData, markers: list[Marker], layout: Layout, choices: Choices, notes: dict[str, str]
) -> AnnData:
    """Name the markers, place the cells, and record all that was decided."""
    cells.var_names = pd.Index([m.name for m in markers], dtype=str, name=cells.var_names.name)
    record = {"layout": layout.name, "position": _place_cells(cells, layout, choices), **notes}
    if marker := next((m for m in markers if name_key(m.name) != name_key(m.column)), None):
        blend = f" and {marker.blend[0]!r}, weighted by area" if marker.blend else ""
        record["markers"] = f"columns like {marker.column!r}{blend}"
    record["layer"] = choices.layer
    cells.uns["columns_read"] = {key: text for key, text in record.items() if text}
    return cells


def _place_cells(cells: AnnData, layout: Layout, choices: Choices) -> str | None:
    """Write ``obsm["spatial"]`` and its unit, and say where they came from."""
    given, obs = choices.names.get("position"), cells.obs
    unit, scale = cells.uns.pop("spatial_unit", None), None
    stored = [key for key in ("spatial", "X_spatial") if key in cells.obsm]
    if given is None and stored:
        points, sources = cells.obsm[stored[0]], [f"obsm[{stored[0]}]"]
        if isinstance(points, pd.DataFrame):
            points = points.rename(columns=str)
            axes, _ = columns.position_columns(points, columns.recognize(list(points)))
            points = points[[axis[0] for axis in axes] or list(points)]
        points = np.asarray(points, dtype=float)
    else:
        if given is None:
            axes, usual = columns.position_columns(obs, layout)
            unit = usual or unit
        else:
            names = columns.named(given, obs)
            axes, unit = [[n] for n in names], columns.position_columns(obs[names[:2]], layout)[1]
        if not axes:
            cells.obsm.pop("spatial", None)
            return None if given is None else NONE
        middles = [np.mean([columns.numbers(obs[n]) for n in axis], axis=0) for axis in axes]
        points, sources = np.stack(middles, 1, dtype=float), [" and ".join(a) for a in axes]
        if layout is layouts.SPLEEN and given is None:
            points += (_spleen_tiles(obs)[[1, 2]].to_numpy() - 1) * layouts.SPLEEN_TILE
            scale = layouts.SPLEEN_PIXEL_SIZE
    if points.ndim != 2 or points.shape[1] not in (2, 3):
        raise InputError("Positions need two or three columns. Use `position=X,Y`.")
    if given is None and points.shape[1] == 3:
        z = points[np.isfinite(points[:, 2]), 2]
        may_count_planes = layout is not layouts.OURS and unit in (None, "px") and all(z % 1 == 0)
        is_flat = not len(z) or (len(z) > 1 and np.ptp(z) == 0)
        if is_flat or (may_count_planes and np.ptp(z) < _MOST_PLANES):
            points, sources = points[:, :2].copy(), sources[:2]

    unit = {"um": "µm", "μm": "µm"}.get(choices.unit or "", choices.unit) or unit
    if choices.pixel_size is not None:
        if not 0 < choices.pixel_size < np.inf:
            raise InputError(f"The pixel size must be above 0, not {choices.pixel_size}.")
        if unit not in (None, "px"):
            raise InputError(f"Positions are in {unit}. Leave out `pixel_size=`.")
    if scale := choices.pixel_size or scale or {"nm": 1e-3, "mm": 1e3}.get(unit or ""):
        points, unit = points * scale, "µm"
    cells.obsm["spatial"] = points
    if unit:
        cells.uns["spatial_unit"] = unit
    return ", ".join(sources)
