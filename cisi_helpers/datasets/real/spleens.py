"""The measured CODEX mouse spleens of Goltsev et al., all in one layout.

``obsm["spatial"]`` is (x, y) in µm with y pointing down. ``obs`` holds ``image`` and ``subject``
(both the spleen's name), ``condition`` ("BALBc" or "MRL/lpr"), the paper's ``stage``,
``cell_type`` and ``published_niche``, and ``tile`` and ``area`` (voxels). ``X`` holds 29
compensated markers and ``obsm["blanks"]`` four blank channels. What was not published for a
spleen is missing (NaN).
"""

import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
from anndata import AnnData, read_h5ad

from cisi_helpers.checks import dense_table
from cisi_helpers.datasets.real.downloads import fetch
from cisi_helpers.errors import DataUnavailableError

EMBEDDED = Path(__file__).with_name("spleens.parquet")
MICROMETRES_PER_PIXEL = 0.188
CONTROL, DISEASE = "BALBc", "MRL/lpr"
STAGES = {
    **dict.fromkeys(("BALBc-1", "BALBc-2", "BALBc-3"), "control"),
    **dict.fromkeys(("MRL-4", "MRL-5", "MRL-6"), "early"),
    **dict.fromkeys(("MRL-7", "MRL-8"), "intermediate"),
    "MRL-9": "late",
}
MARKERS = (
    "CD45", "Ly6C", "TCR", "Ly6G", "CD19", "CD169", "CD106", "CD3", "CD1632", "CD8a", "CD90",
    "F480", "CD11c", "Ter119", "CD11b", "IgD", "CD27", "CD5", "B220", "CD71", "CD31", "CD4", "IgM",
    "CD79b", "ERTR7", "CD35", "CD2135", "CD44", "NKp46",
)  # fmt: skip
BLANKS = ("blank_1", "blank_2", "blank_3", "blank_4")


def _pixels(image: pd.Series, x: np.ndarray, y_up: np.ndarray) -> dict[str, np.ndarray]:
    """Whole pixels, with y counted down from each spleen's topmost cell."""
    y = pd.Series(np.rint(y_up))
    down = y.groupby(image.to_numpy()).transform("max") - y
    return {"x": np.rint(x).astype(np.int32), "y": down.to_numpy(np.int32)}


def published_table(path: str | Path) -> pd.DataFrame:
    """Flatten an h5ad file of spleens, as CellCharter's authors publish them, into one table."""
    source = read_h5ad(path)
    obs = source.obs.reset_index(drop=True)
    x, y_up = np.asarray(source.obsm["spatial"]).T / (1000 * MICROMETRES_PER_PIXEL)
    return pd.DataFrame(
        {
            "image": obs["sample"],
            **_pixels(obs["sample"], x, y_up),
            "cell_type": obs["cell_type"],
            "published_niche": obs["i-niche"].astype(float),
            "tile": obs["tile"],
            "area": obs["area"],
            **dict(zip(MARKERS, dense_table(source)[list(MARKERS)].to_numpy().T, strict=True)),
            **dict(zip(BLANKS, np.asarray(source.obsm["blanks"]).T, strict=True)),
        }
    )


def _control_table() -> pd.DataFrame:
    names = [name for name, stage in STAGES.items() if stage == "control"]
    with zipfile.ZipFile(fetch("control-spleens")["CODEX_SpleenDataset.zip"]) as archive:
        files = {
            name: pd.read_csv(archive.open(f"CODEX_SpleenDataset/{name}.csv")) for name in names
        }
    source = pd.concat(files, names=["image"]).reset_index()
    return source[["image"]].assign(
        **_pixels(source["image"], *source[["x_coordinate", "y_coordinate"]].to_numpy().T),
        cell_type=source["CellType"],
        compartment=source["Compartment"].mask(source["Compartment"] == "NoAnnotation"),
    )


def _with_compartments(table: pd.DataFrame, controls: pd.DataFrame) -> pd.DataFrame:
    place = ["image", "x", "y"]
    return table.merge(controls.drop_duplicates(place)[[*place, "compartment"]], how="left")


def as_spleen_cells(*tables: pd.DataFrame) -> AnnData:
    """Join flat tables of spleens into the common layout."""
    table = pd.concat(tables, ignore_index=True)
    image = table["image"].astype("category")
    stage = image.map(lambda name: STAGES.get(name, "control"), na_action=None)
    obs = pd.DataFrame({"image": image, "subject": image})
    obs["condition"] = pd.Categorical.from_codes((stage != "control") * 1, [CONTROL, DISEASE])
    obs["stage"] = stage.astype("category")
    for name in table.columns.intersection(["cell_type", "compartment"]):
        obs[name] = table[name].astype("category")
    obs[["published_niche", "tile", "area"]] = table[["published_niche", "tile", "area"]]
    return AnnData(
        np.ascontiguousarray(table[list(MARKERS)].to_numpy(np.float32)),
        obs=obs.set_axis(obs.index.astype(str)),
        var=pd.DataFrame(index=list(MARKERS)),
        obsm={
            "spatial": table[["x", "y"]].to_numpy(float) * MICROMETRES_PER_PIXEL,
            "blanks": table[list(BLANKS)].to_numpy(np.float32),
        },
        uns={"spatial_unit": "µm"},
    )


def two_spleens() -> AnnData:
    """BALBc-1 and MRL-4 with their markers: 157,868 cells that ship with the package."""
    return as_spleen_cells(pd.read_parquet(EMBEDDED))


def four_spleens() -> AnnData:
    """The three controls and MRL-4: 320,766 cells, after a download of 1.4 MB.

    The controls have ``obs["compartment"]``. BALBc-2 and BALBc-3 have no markers (NaN).
    """
    controls = _control_table()
    embedded = _with_compartments(pd.read_parquet(EMBEDDED), controls)
    return as_spleen_cells(embedded, controls[~controls["image"].isin(embedded["image"].unique())])


def nine_spleens() -> AnnData:
    """All nine spleens with their markers: 707,474 cells, after a download of 159 MB.

    The controls have ``obs["compartment"]`` if the download of :func:`four_spleens` can be had.
    """
    table = published_table(fetch("nine-spleens")["codex_nine_spleens.h5ad"])
    with suppress(DataUnavailableError):
        table = _with_compartments(table, _control_table())
    return as_spleen_cells(table)
