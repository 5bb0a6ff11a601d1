"""Find the cells' positions in a table, and their unit."""

import numpy as np
import pandas as pd
from anndata import AnnData

from cisi_helpers.errors import InputError, listing
from cisi_helpers.io import columns
from cisi_helpers.io.choices import Choices
from cisi_helpers.io.layouts import Layout


def tiles_of(obs: pd.DataFrame, layout: Layout, where: str) -> pd.DataFrame | None:
    """Each cell's image, and the column and row of its tile."""
    if layout.tiles is None:
        return None
    name = columns.called(layout.tiles.column, obs)[0]
    tiles = obs[name].astype("category").str.extract(layout.tiles.value)
    if tiles[0].isna().any():
        raise InputError(
            f"Column {name!r} of {where} should hold names like 'BALBc-1_X01_Y02', but has "
            f"{listing(obs.loc[tiles[0].isna(), name].unique(), 3)}."
        )
    return tiles


def place_cells(
    cells: AnnData,
    layout: Layout,
    tiles: pd.DataFrame | None,
    choices: Choices,
    record: dict[str, str],
    where: str,
) -> None:
    """Write ``obsm["spatial"]`` and its unit."""
    given, unit, scale = choices.names("position"), cells.uns.get("spatial_unit"), None
    stored = [key for key in ("spatial", "X_spatial") if key in cells.obsm]
    if given is None and stored:
        points = _stored_points(cells.obsm[stored[0]], where)
        record["position"] = f"obsm[{stored[0]}]"
    else:
        axes, usual = ([], None) if given else columns.position_columns(cells.obs, layout, where)
        if given is not None:
            axes, unit = [[name] for name in columns.named(given, cells.obs, where)], None
        if not axes:
            cells.obsm.pop("spatial", None)
            return
        points = np.column_stack(
            [np.mean([columns.numbers(cells.obs[n], where) for n in axis], axis=0) for axis in axes]
        ).astype(float)
        unit = usual or unit
        record["position"] = ", ".join(" and ".join(axis) for axis in axes)
        if layout.tiles and tiles is not None and given is None:
            points += (tiles[[1, 2]].to_numpy(int) - 1) * layout.tiles.size
            scale = layout.tiles.pixel_size
    if points.ndim != 2 or points.shape[1] not in (2, 3):
        raise InputError(f"Positions in {where} need two or three columns. Use --position X,Y.")
    unit = {"um": "µm", "μm": "µm"}.get(choices.unit or "", choices.unit) or unit
    if choices.pixel_size is not None:
        if not 0 < choices.pixel_size < np.inf:
            raise InputError(f"The pixel size must be above 0, not {choices.pixel_size}.")
        if unit not in (None, "px"):
            raise InputError(f"Positions in {where} are in {unit}. Leave out --pixel-size.")
    if scale := choices.pixel_size or scale or {"nm": 1e-3, "mm": 1e3}.get(unit or ""):
        points, unit = points * scale, "µm"
    cells.obsm["spatial"] = points
    if unit:
        cells.uns["spatial_unit"] = unit
    else:
        cells.uns.pop("spatial_unit", None)


def _stored_points(stored: np.ndarray | pd.DataFrame, where: str) -> np.ndarray:
    if isinstance(stored, pd.DataFrame):
        stored = stored.rename(columns=str)
        axes, _ = columns.position_columns(stored, columns.recognize(list(stored)), where)
        stored = stored[[axis[0] for axis in axes]] if axes else stored
    return np.asarray(stored, dtype=float)
