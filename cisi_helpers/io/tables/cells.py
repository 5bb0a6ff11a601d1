"""Read and write cell tables."""

import io
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import anndata
import h5py
import numpy as np
import pandas as pd
from anndata import AnnData
from pandas.api.types import is_scalar

from cisi_helpers.checks import dense_table
from cisi_helpers.errors import InputError, about, listing, reading
from cisi_helpers.io.atomic import Inputs, PathLike, atomic_file, check_path
from cisi_helpers.io.tables import columns, layouts, to_anndata
from cisi_helpers.io.tables.files import PARQUET, read_table, write_table
from cisi_helpers.io.tables.to_anndata import ROLES, Choices, declined, layer_names
from cisi_helpers.names import as_labels, as_list, name_key, select_columns

Names = str | Sequence[str] | None
_WRITTEN = (".h5ad", ".csv", ".tsv", ".csv.gz", *PARQUET)
_SLASH = "\N{DIVISION SLASH}"


def read_cells(
    path: PathLike,
    *,
    markers: Names = None,
    image: Names = None,
    subject: Names = None,
    condition: Names = None,
    cell_type: Names = None,
    compartment: Names = None,
    position: Names = None,
    unit: str | None = None,
    pixel_size: float | None = None,
    layer: str | None = None,
    cell_part: str | None = None,
    expected: Names = None,
) -> AnnData:
    """Read a table with a row per cell.

    The columns of steinbock, MCMICRO, QuPath, HALO, inForm, histoCAT, CellProfiler, ark, CODEX
    Processor and the CODEX spleen paper are recognised, and so are the usual names in any other
    table. Names are matched whatever their letter case or spacing. An empty list for a column
    means that there is none. What was decided still holds after :func:`write_cells`.

    Parameters
    ----------
    path : str or Path
        An h5ad, CSV, TSV, Excel, Parquet or FCS file, or a steinbock folder.
    markers : list of str, optional
        The markers or columns to take, in this order. By default, all that the file has.
    image, subject, condition, cell_type, compartment : str or list of str, optional
        The column for each. Several columns are joined into one label.
    position : list of str, optional
        The x, y and perhaps z columns.
    unit : str, optional
        The unit of the positions, if the file does not say. "nm" and "mm" are converted to µm.
    pixel_size : float, optional
        Micrometres per pixel, which converts positions to µm.
    layer : str, optional
        The layer to read in place of ``X``. "raw" also reaches an h5ad file's ``.raw``.
    cell_part : {"cell", "nucleus", "cytoplasm", "membrane"}, optional
        Which to take, if the table measures several parts of each cell.
    expected : list of str, optional
        Names that are markers if the file has them, even if their values are constant.

    Returns
    -------
    AnnData
        Dense ``X``, cells x markers. Where the file has them: ``obsm["spatial"]`` as
        (x, y[, z]), ``uns["spatial_unit"]``, and categorical ``obs["image"]``, ``["subject"]``,
        ``["condition"]``, ``["cell_type"]`` and ``["compartment"]``. Other columns stay in
        ``obs``, and ``uns["columns_read"]`` says which column was taken as what.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> from cisi_helpers.io import read_cells
    >>> path = pathlib.Path(tempfile.mkdtemp()) / "cells.csv"
    >>> _ = path.write_text("ROI,Pos_X,Pos_Y,CD3_mean,CD3_max,Area\\nr1,10,20,1.5,7,50\\n")
    >>> cells = read_cells(path, pixel_size=0.5)
    >>> list(cells.var_names), cells.obsm["spatial"].tolist(), list(cells.obs["image"])
    (['CD3'], [[5.0, 10.0]], ['r1'])
    """
    path = Path(path).expanduser()
    part = cell_part and columns.cell_part_of(cell_part)
    if cell_part and not part:
        raise InputError(f"Choose `cell_part=` from {listing(layouts.PARTS)}, not {cell_part!r}.")
    options = (markers, expected, position, image, subject, condition, cell_type, compartment)
    names = {
        role: as_list(given)
        for role, given in zip(("markers", "expected", "position", *ROLES), options, strict=True)
        if given is not None
    }
    choices = Choices(names, unit, pixel_size, layer, part)
    if path.suffix.lower() == ".h5ad":
        with reading(path, "an h5ad file"), warnings.catch_warnings(action="ignore"):
            cells = anndata.read_h5ad(path)  # it warns of old formats, and repeats that we handle
        cells.obs, cells.var, cells.uns = map(_with_slashes, (cells.obs, cells.var, cells.uns))
        with about(path):
            return to_anndata.from_anndata(cells, choices)
    # Labels are read as text, so that core 1.10 is not core 1.1.
    chosen = {name_key(name) for role in ROLES for name in names.get(role, ())}
    labels = "|".join([*layouts.ROLES["image"], *(layouts.ROLES[role][0] for role in ROLES[1:])])
    if path.is_dir():
        frame = _read_steinbock(path.resolve())
    else:
        frame = read_table(path, lambda n: name_key(n) in chosen or layouts.matches(labels, n))
    with about(path):
        return to_anndata.from_frame(frame, choices)


def _read_steinbock(folder: Path) -> pd.DataFrame:
    """Join each image's intensities and region properties, as steinbock's own export does.

    The intensity tables name their channels, so the rows of ``panel.csv`` with ``keep=0``,
    which are not in the images, cannot shift a name.
    """
    found = [folder] if folder.match("intensities*") else sorted(folder.glob("intensities*/"))
    if len(found) > 1:
        sets = listing(path.name for path in found)
        raise InputError(f"{folder} has several sets of intensities: {sets}. Name one of them.")
    tables = {}
    for file in sorted(file for place in found for file in place.glob("[!.]*.csv")):
        table = read_table(file)
        shapes = file.parent.with_name(file.parent.name.replace("intensities", "regionprops", 1))
        if (shapes / file.name).exists():
            geometry = read_table(shapes / file.name)
            ours, theirs = (sorted(each.get("Object", [])) for each in (table, geometry))
            if ours != theirs or len(set(ours)) != len(table):
                raise InputError(f"{file} and {shapes} do not list the same 'Object' numbers.")
            table = table.merge(geometry, on="Object")
        if len(table):
            tables[file] = table.assign(Image=f"{file.stem}.tiff")
    if not tables:
        raise InputError(
            f"{folder} is a folder without steinbock's intensities of any cells. Name a cell "
            "table, or make one from images with `cisi cells`."
        )
    names = max((table.columns for table in tables.values()), key=len)
    alike = [select_columns(table, names, str(file)) for file, table in tables.items()]
    return pd.concat(alike, ignore_index=True)


def check_output(path: PathLike, inputs: Inputs = ()) -> None:
    """Refuse a path that :func:`write_cells` would refuse, before any slow work."""
    check_path(Path(path), inputs)
    if not str(path).lower().endswith(_WRITTEN):
        raise InputError(f"The name {path} must end in one of {listing(_WRITTEN)}.")


def write_cells(cells: AnnData, path: PathLike, inputs: Inputs = ()) -> None:
    """Write cells as h5ad, CSV, TSV or Parquet, whole or not at all.

    h5ad keeps everything. The flat formats keep ids, ``obs``, positions with their unit, markers
    and layers, in a form that :func:`read_cells` reads back. In every format, the markers and
    the columns that were chosen or declined are read back as they are, with no new guess.

    Parameters
    ----------
    cells : AnnData
    path : str or Path
        Its suffix chooses the format.
    inputs : iterable of paths
        Files that must not be replaced.
    """
    check_output(path, inputs)
    if Path(path).suffix.lower() != ".h5ad":
        write_table(_flat(cells), path)
        return
    slots = {slot: dict(getattr(cells, slot)) for slot in ("obsm", "varm", "obsp", "varp")}
    slots["layers"] = {name: cells.layers[name] for name in layer_names(cells)}
    uns = {"columns_read": {"layout": layouts.OURS.name}, **cells.uns}
    storable = AnnData(cells.X, *map(_storable, (cells.obs, cells.var, uns)), **slots)
    storable.raw = None if cells.raw is None else cells.raw.to_adata()
    storable.strings_to_categoricals()
    # HDF5 can crash if the disk fills up under it, even through a Python file. So it gets memory.
    with (
        h5py.File(memory := io.BytesIO(), "w") as store,
        anndata.settings.override(allow_write_nullable_strings=True),
    ):
        anndata.io.write_elem(store, "/", storable)
    with atomic_file(path) as draft:
        draft.write_bytes(memory.getvalue())


def _storable_name(name: object) -> str:
    """HDF5 takes a slash or a lone dot for a folder, and anndata reserves "_index"."""
    return f"{name}_in_file" if name in ("", ".", "_index") else str(name).replace("/", _SLASH)


def _storable(value: Any) -> Any:
    """HDF5 cannot hold every name, nor lists, nor text or floats with gaps."""
    if isinstance(value, pd.Series | pd.DataFrame):
        frame = pd.DataFrame(value).rename(columns=_storable_name)
        if isinstance(frame.index, pd.MultiIndex):
            return _storable(frame.reset_index())
        for name, column in frame.items():
            kind = pd.api.types.infer_dtype(column, skipna=False)
            if column.dtype.kind in "OMm" and kind not in ("string", "categorical"):
                is_nested = not all(map(is_scalar, column.dropna().head(1)))
                frame[name] = as_labels(column.map(str, "ignore") if is_nested else column)
            elif isinstance(column.array, pd.arrays.FloatingArray):
                frame[name] = column.astype(float)
        return frame.rename_axis(index=None) if frame.index.name in frame.columns else frame
    if hasattr(value, "items"):
        return {_storable_name(key): _storable(item) for key, item in value.items()}
    return list(value) if isinstance(value, tuple) else value


def _with_slashes(value: Any) -> Any:
    """Give back the slashes that :func:`_storable` replaced."""
    if isinstance(value, pd.DataFrame):
        return value.rename(columns=lambda name: name.replace(_SLASH, "/"))
    if isinstance(value, dict):
        return {key.replace(_SLASH, "/"): _with_slashes(item) for key, item in value.items()}
    return value


def _flat(cells: AnnData) -> pd.DataFrame:
    flat: dict[str, Any] = {str(name): column.array for name, column in cells.obs.items()}
    if "cell_id" not in flat or (cells.obs["cell_id"].astype(str) != cells.obs_names).any():
        flat.pop("obs_names", None)
        flat = {"obs_names" if "cell_id" in flat else "cell_id": cells.obs_names, **flat}
    if "spatial" in cells.obsm:
        points = dict(zip("xyz", np.asarray(cells.obsm["spatial"]).T, strict=False))
        for name in [name for name in flat if name_key(name) in ("x", "y", "z")]:
            if not np.array_equal(column := flat.pop(name), points.get(name_key(name), [])):
                flat[f"{name}_in_file"] = column
        flat |= points
        if unit := cells.uns.get("spatial_unit"):
            flat["spatial_unit"] = unit
    if settled := declined(cells) + ["markers"] * bool(columns.never_markers(cells.var_names)):
        flat[layouts.SETTLED] = " ".join(settled)
    for marker in set(cells.var_names) & set(flat):
        flat[f"{marker}_in_file"] = flat.pop(marker)
    for layer in layer_names(cells):
        flat |= {f"{marker} [{layer}]": c.array for marker, c in dense_table(cells, layer).items()}
    flat[layouts.FORMAT_COLUMN] = np.int8(layouts.FORMAT_VERSION)
    if cells.X is not None:
        flat |= {marker: column.array for marker, column in dense_table(cells).items()}
    return pd.DataFrame(flat, copy=False)
