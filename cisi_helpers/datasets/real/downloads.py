"""The real data that can be downloaded: addresses, checksums, credits and the cache."""

import hashlib
import os
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from cisi_helpers.errors import DataUnavailableError, InputError, listing
from cisi_helpers.io import atomic

_GITHUB = "https://raw.githubusercontent.com"
_CISI = f"{_GITHUB}/BodenmillerGroup/CISI-IMC/f2c552ca3e296c779c2e0d1014db908c8db26d2a/demo/data"
_CONTROLS = f"{_GITHUB}/huBioinfo/CytoCommunity/b8d1ed968162412a77a1cf9883c38cae2262bc23"
_TILE = (
    f"{_GITHUB}/murphygroup/CellSegmentationEvaluator/6def33dd172ad9074bd856399535a5deea3e3fd6"
    "/full_pipeline/pipeline/analysis/expert_annotation/R001_X003_Y004"
)
_ISLETS = f"{_GITHUB}/SydneyBioX/spicyR/80db1daf0ff953ff4957901511ea04b0383bbf00/data"
_BREAST = (
    f"{_GITHUB}/SydneyBioX/spicyWorkflow/a2f450497307ede335c9170db33c14b372c49907"
    "/inst/extdata/images"
)
_IMC_SPLEEN = (
    f"{_GITHUB}/ImmuneDynamics/Spectre/e65ef2f3c25d8c29821ca573970e79b8d6964bfa"
    "/workflows/Spatial%20workflows/Spatial%20-%20simple/data"
)
_NINE_SPLEENS = "https://ndownloader.figshare.com/files/38538101"
CISI_CREDIT = "The CISI-IMC authors, BodenmillerGroup/CISI-IMC, MIT licence"
SPLEEN_CREDIT = "Goltsev et al., Cell 2018; Mendeley Data zjnpwh8m5b, CC BY 4.0"
ISLETS_CREDIT = "Damond et al., Cell Metabolism 2019; SydneyBioX/spicyR, GPL-2 or later"
BREAST_CREDIT = "Risom et al., Cell 2022; SydneyBioX/spicyWorkflow, GPL-3"
IMC_SPLEEN_CREDIT = "Ashhurst et al., Cytometry A 2022; ImmuneDynamics/Spectre, MIT licence"
_AT_ONCE = 8  # downloads, as images come in many small files
_TIMEOUT_SECONDS = (5, 60)  # to connect, and between two pieces of a file


@dataclass(frozen=True)
class Download:
    """A data set. ``files`` has the address for each path in the cache or under ``CISI_DATA``."""

    description: str
    credit: str
    files: dict[str, str]
    in_default_book: bool = True


# Each file's SHA-256, or else Git's hash of it, by its path.
_LISTED = Path(__file__).with_name("checksums.txt").read_text(encoding="utf-8").split()
CHECKSUMS = dict(zip(_LISTED[1::2], _LISTED[::2], strict=True))


def _files(folder: str, url: str, *names: str) -> dict[str, str]:
    """Files to keep in one folder: those named, or all that have a checksum there.

    Each one's name takes the place of any braces in ``url``.
    """
    listed = (path.partition("/")[2] for path in CHECKSUMS if path.startswith(f"{folder}/"))
    return {f"{folder}/{name}": url.format(name) for name in names or listed}


DOWNLOADS = {
    "cisi-imc": Download(
        "6,775 training cells from 9 tissues, with the published barcodes and dictionary",
        CISI_CREDIT,
        _files("cisi-imc", _CISI + "/{}", "A.csv", "U.csv", "training_sce_demo.h5ad"),
    ),
    "cisi-imc-evaluation": Download(
        "16,140 cells with measured composites and co-stained ground truth",
        CISI_CREDIT,
        _files("cisi-imc", _CISI + "/{}", "evaluation_sce_demo.h5ad"),
    ),
    "control-spleens": Download(
        "Positions, cell types and compartments of the three BALB/c spleens",
        f"{SPLEEN_CREDIT}; as distributed by huBioinfo/CytoCommunity, MIT licence",
        _files("spleen", _CONTROLS + "/{}", "CODEX_SpleenDataset.zip"),
    ),
    "nine-spleens": Download(
        "All nine spleens: 707,474 cells with 29 markers (159 MB)",
        f"{SPLEEN_CREDIT}; as distributed by the CellCharter authors",
        _files("spleen", _NINE_SPLEENS, "codex_nine_spleens.h5ad"),
        in_default_book=False,
    ),
    "islets": Download(
        "Positions and types of 253,777 cells of 12 donors at three stages of diabetes",
        ISLETS_CREDIT,
        _files("islets", _ISLETS + "/{}"),
    ),
    "codex-tile": Download(
        "One CODEX tile, with the cell masks that two experts drew",
        "Chen and Murphy, Mol Biol Cell 2023; murphygroup/CellSegmentationEvaluator, MIT licence",
        _files("codex-tile", _TILE + "/{}"),
    ),
    "dcis": Download(
        "MIBI images of breast tissue: 58 fields of 52 patients, with 24 channels (52 MB)",
        BREAST_CREDIT,
        _files("dcis", _BREAST + "/{}"),
    ),
    "imc-spleen": Download(
        "IMC images of spleen: 6 fields with 13 channels, and their masks (41 MB)",
        IMC_SPLEEN_CREDIT,
        _files("imc-spleen", _IMC_SPLEEN + "/{}"),
    ),
}


def cache_folder() -> Path:
    """Where downloads are kept: ``CISI_CACHE``, or the user's cache folder."""
    return Path(os.environ.get("CISI_CACHE") or platformdirs.user_cache_dir("cisi-helpers"))


def _is_intact(path: Path, relative: str) -> bool:
    if not path.is_file():
        return False
    kind, _, expected = CHECKSUMS[relative].rpartition(":")
    if kind == "git-blob":
        header = f"blob {path.stat().st_size}\0".encode()
        return hashlib.sha1(header + path.read_bytes()).hexdigest() == expected
    return atomic.checksum(path) == expected


def local_copy(relative: str) -> Path | None:
    """Find an undamaged copy of a file, first under ``CISI_DATA`` and then in the cache."""
    folders = [Path(folder) for folder in (os.environ.get("CISI_DATA"), cache_folder()) if folder]
    copies = (folder.expanduser() / relative for folder in folders)
    return next((copy for copy in copies if _is_intact(copy, relative)), None)


def _download(relative: str, url: str) -> Path:
    absent = f"There is no undamaged copy of {relative} under CISI_DATA or in the cache"
    if os.environ.get("CISI_OFFLINE"):
        raise DataUnavailableError(f"{absent}, and CISI_OFFLINE forbids downloads.")
    import requests

    target = cache_folder() / relative
    with atomic.atomic_file(target) as draft:
        try:
            with requests.get(url, stream=True, timeout=_TIMEOUT_SECONDS) as response:
                response.raise_for_status()
                with draft.open("wb") as file:
                    file.writelines(response.iter_content(2**20))
        except requests.RequestException as error:
            raise DataUnavailableError(
                f"{absent}, and downloading {url} failed ({type(error).__name__})."
            ) from error
        if not _is_intact(draft, relative):
            raise DataUnavailableError(f"{absent}, and {url} has the wrong checksum.")
    return target


def fetch(name: str, only: Collection[str] | None = None) -> dict[str, Path]:
    """Return the checked files of a data set, or ``only`` some, downloading those that are missing.

    Files go by their paths inside the data set's folder. Raises ``DataUnavailableError`` if one
    cannot be had.
    """
    if name not in DOWNLOADS:
        raise InputError(f"There is no data set {name!r}. Choose from {listing(DOWNLOADS)}.")
    urls = DOWNLOADS[name].files
    paths = {relative.partition("/")[2]: relative for relative in urls}

    def obtain(file: str) -> tuple[str, Path]:
        return file, local_copy(paths[file]) or _download(paths[file], urls[paths[file]])

    with ThreadPoolExecutor(_AT_ONCE) as pool:
        return dict(pool.map(obtain, paths if only is None else only))
