"""The panel folder: plain tables, JSON and safetensors, with a version and checksums."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd
from safetensors.numpy import load_file, save

from cisi_helpers.errors import InputError, reading
from cisi_helpers.io import read_matrix, write_table
from cisi_helpers.io.atomic import Inputs, PathLike, checksum, result_folder
from cisi_helpers.sensing.neural.decoder import LearnedDecoder
from cisi_helpers.sensing.neural.image_decoder import ImageDecoder
from cisi_helpers.sensing.panel.panel import Panel

FORMAT_VERSION = 2  # version 1 had no image decoder
_FILES = {
    "labelling_sheet.csv": "The conjugates to make, with advice on titration",
    "accuracy.csv": "Pearson's r to expect for each protein",
    "advice.csv": "Precision and recall, dilutions, and markers to leave uncompressed",
    "A.csv": "The barcodes, channels x proteins",
    "U.csv": "The dictionary of the lasso, proteins x modules",
    "mixing.csv": "The barcodes with crosstalk or calibration, as the decoders expect them",
    "decoder.safetensors": "The learned decoder",
    "image_accuracy.csv": "Pearson's r to expect of decoded images",
    "image_decoder.safetensors": "The decoder of images",
    "training.parquet": "A sample of the training cells, without ids or positions",
    "panel.json": "The format's version, names, metals, settings and checksums",
    "README.txt": "This page",
}
_DECODERS: dict[str, Any] = {"decoder": LearnedDecoder, "image_decoder": ImageDecoder}
_OPTIONAL_TABLES = ("advice", "conjugates", "image_accuracy")  # of a Panel
CHANNEL_SWEEP = "accuracy_by_channels.csv"
_BENCH_ADVICE = """\
At the bench
- Make one conjugate for each row of the labelling sheet.
- Titrate each conjugate by itself, so that an antibody's conjugates give signals in the shares on
  the sheet, and together the signal that the antibody gave on the training slides.
- Decoding is best when every antibody's positive cells are about equally bright. Divide each
  concentration by its "dilution" to get there. Then calibrate, or stain new training slides.
- Stain one slide with both this mix and ordinary antibodies, and run `cisi calibrate` on it.
"""


def _binary_files(record: dict) -> list[str]:
    """The files that have checksums."""
    return [*(f"{name}.safetensors" for name in _DECODERS if name in record), "training.parquet"]


def _conjugates(panel: Panel) -> dict[str, object]:
    """What labelling fixes: the metals, and a digest of the barcodes that survives spreadsheets."""
    shares = panel.barcodes.round(4).astype(float) + 0.0
    digest = hashlib.sha256(json.dumps(shares.to_dict(), sort_keys=True).encode()).hexdigest()
    return {"barcodes": digest, "metals": None if panel.metals is None else panel.metals.to_dict()}


@contextmanager
def panel_folder(
    path: PathLike, inputs: Inputs = (), replace: bool = False, panel: Panel | None = None
) -> Iterator[Path]:
    """Yield a draft that becomes ``path`` on success, by the rules of :func:`write_panel`.

    ``panel`` has the barcodes and metals that will be written, if they are known yet.
    """
    record = Path(path) / "panel.json"

    def protect_barcodes() -> None:
        if replace or not record.is_file():
            return
        stored = json.loads(record.read_bytes())
        if panel is None or any(stored.get(k) != v for k, v in _conjugates(panel).items()):
            raise InputError(
                f"{path} holds a panel, whose barcodes may already be conjugated. Write "
                "elsewhere, or give `replace=True` to discard them."
            )

    with result_folder(path, inputs) as draft:
        protect_barcodes()
        yield draft
        protect_barcodes()  # again, as another run may have finished meanwhile


def write_panel(panel: Panel, path: PathLike, inputs: Inputs = (), replace: bool = False) -> None:
    """Write a panel folder, whole or not at all.

    A folder is never replaced if any file in it has been edited or added.

    Parameters
    ----------
    panel : Panel
    path : str or Path
    inputs : paths
        Files and folders that must not be replaced.
    replace : bool
        Whether an earlier panel may go although its barcodes or metals differ from these.
    """
    with panel_folder(path, inputs, replace, panel) as folder:
        write_table(panel.labelling_sheet(), folder / "labelling_sheet.csv")
        for name in ("accuracy", "advice", "image_accuracy"):
            if (table := getattr(panel, name)) is not None:
                rounded = table.round(3).rename_axis("protein")
                write_table(rounded, folder / f"{name}.csv", index=True)
        modules = panel.dictionary.set_axis(range(1, panel.dictionary.shape[1] + 1), axis=1)
        for name, matrix in {"A": panel.barcodes, "U": modules, "mixing": panel.mixing}.items():
            write_table(matrix.rename_axis(None), folder / f"{name}.csv", index=True)
        write_table(panel.training, folder / "training.parquet")
        settings = {}
        for name in _DECODERS:
            if decoder := getattr(panel, name):
                arrays, settings[name] = decoder.to_state()
                (folder / f"{name}.safetensors").write_bytes(save(arrays))
        record = {
            "format": "cisi-panel",
            "version": FORMAT_VERSION,
            **_conjugates(panel),
            "notes": panel.notes,
            **{
                name: json.loads(table.to_json(orient="split"))
                for name in _OPTIONAL_TABLES
                if (table := getattr(panel, name)) is not None
            },
            **settings,
            "hot_pixels": panel.hot_pixels,
            "sha256": {name: checksum(folder / name) for name in _binary_files(settings)},
        }
        (folder / "panel.json").write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")
        title = f"A panel of {panel.barcodes.shape[1]} proteins in {len(panel.barcodes)} channels"
        listed = [name for name in _FILES if panel.image_decoder or "image" not in name]
        files = "\n".join(f"{name:<27}{_FILES[name]}" for name in listed)
        readme = "\n\n".join([title, "\n".join(panel.notes), files, _BENCH_ADVICE])
        (folder / "README.txt").write_text(readme, encoding="utf-8")


def read_panel(path: PathLike) -> Panel:
    """Open a panel folder that this or an earlier release wrote. No code in it is run."""
    folder = Path(path).expanduser()
    if not (folder / "panel.json").is_file():
        raise InputError(
            f"{folder} is not a panel folder, as it has no panel.json. Make one with "
            "`cisi design`, which also takes finished barcodes (`barcodes=A.csv`)."
        )
    with reading(folder / "panel.json", "part of a sound panel"):
        record = json.loads((folder / "panel.json").read_text(encoding="utf-8"))
        if record["version"] not in (1, FORMAT_VERSION):
            raise InputError(
                f"{folder} has version {record['version']} of the panel format, and this release "
                f"reads up to version {FORMAT_VERSION}. Upgrade cisi-helpers."
            )
        for name in _binary_files(record):
            if not (folder / name).is_file() or checksum(folder / name) != record["sha256"][name]:
                raise InputError(f"In {folder}, {name!r} is missing or damaged. Copy it again.")
        decoders: dict[str, Any] = {
            name: kind.from_state(load_file(folder / f"{name}.safetensors"), record[name])
            for name, kind in _DECODERS.items()
            if name in record
        }
        panel = Panel(
            read_matrix(folder / "A.csv"),
            decoders["decoder"],
            read_matrix(folder / "U.csv"),
            pd.read_parquet(folder / "training.parquet"),
            read_matrix(folder / "accuracy.csv"),
            record["metals"] and pd.Series(record["metals"], name="metal"),
            record["notes"],
            image_decoder=decoders.get("image_decoder"),
            hot_pixels=record.get("hot_pixels", "auto"),
            **{name: pd.DataFrame(**record[name]) for name in _OPTIONAL_TABLES if name in record},
        )
        if _conjugates(panel)["barcodes"] != record["barcodes"]:
            raise InputError(
                f"{folder / 'A.csv'} has been changed, and the decoder no longer fits it. Make a "
                "panel for the new barcodes with `cisi design` and `barcodes=A.csv`."
            )
    return panel
