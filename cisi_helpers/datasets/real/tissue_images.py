"""Multiplexed images with one protein to a channel: breast tissue by MIBI, and spleen by IMC."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tifffile

from cisi_helpers.datasets.real.downloads import DOWNLOADS, fetch
from cisi_helpers.names import as_list, match_names

Names = str | Iterable[str] | None


@dataclass(frozen=True)
class Field:
    """One field of view.

    Attributes
    ----------
    name, subject : str
    image : dict of str to ndarray, (Y, X)
        Each channel's ion counts.
    pixel_size : float
        In µm.
    mask : ndarray, (Y, X), or None
        The cells, numbered from 1.
    """

    name: str
    subject: str
    image: dict[str, np.ndarray]
    pixel_size: float
    mask: np.ndarray | None = None


def _chosen(wanted: Names, known: Iterable[str], where: str) -> dict[str, str]:
    """Each wanted name with the data set's spelling of it."""
    known = list(dict.fromkeys(known))
    names = known if wanted is None else as_list(wanted)
    return dict(zip(names, map(str, match_names(names, known, where)), strict=True))


def _read_channels(data_set: str, channels: Names, fields: Names) -> dict[str, dict]:
    """The image of each field, from files such as ``FIELD/CD3.tif`` or ``FIELD/CD3_Er170.tiff``."""
    paths = [Path(path) for path in DOWNLOADS[data_set].files if "/masks/" not in path]
    listed = {
        (path.parent.name, path.stem.split("_")[0]): "/".join(path.parts[1:]) for path in paths
    }
    folders = _chosen(fields, (field for field, _ in listed), f"the fields of {data_set}").values()
    names = _chosen(channels, (name for _, name in listed), f"the channels of {data_set}")
    files = fetch(data_set, [listed[field, name] for field in folders for name in names.values()])
    return {
        field: {ours: tifffile.imread(files[listed[field, name]]) for ours, name in names.items()}
        for field in folders
    }


def breast_field_names() -> list[str]:
    """The names of the 58 fields of :func:`breast_fields`, without a download."""
    return sorted({Path(path).parent.name for path in DOWNLOADS["dcis"].files})


def breast_fields(channels: Names = None, fields: Names = None) -> list[Field]:
    """Measured MIBI images of normal breast, ductal carcinoma in situ and invasive cancer.

    These are 58 fields of 52 patients (Risom et al., 2022), binned 2 × 2 to 512 × 512 pixels of
    about 1 µm. They have no masks. Only the files that are asked for are downloaded, of 52 MB in
    all. Raises ``DataUnavailableError`` if one cannot be had.

    Parameters
    ----------
    channels : list of str, optional
        By default all 24. "HH3" shows the nuclei.
    fields : list of str, optional
        Some of :func:`breast_field_names`. By default all.
    """

    def binned(counts: np.ndarray) -> np.ndarray:
        rows = counts[::2].astype(np.uint16) + counts[1::2]
        return rows[:, ::2] + rows[:, 1::2]

    return [
        Field(name, name.split("_")[1], {key: binned(image.pop(key)) for key in list(image)}, 1.0)
        for name, image in _read_channels("dcis", channels, fields).items()
    ]


def spleen_fields(channels: Names = None, fields: Names = None) -> list[Field]:
    """Measured IMC images of dense spleen, with their raw noise (Ashhurst et al., 2022).

    The six fields have about 500 × 500 pixels of 1 µm. They are probably of one specimen, and so
    share one subject. A program drew their masks. Only the files that are asked for are
    downloaded, of 41 MB in all. Raises ``DataUnavailableError`` if one cannot be had.

    Parameters
    ----------
    channels : list of str, optional
        By default all 13, named without their metals. "DNA1" shows the nuclei.
    fields : list of str, optional
        Some of "ROI002", "ROI004" and so on to "ROI012". By default all.
    """
    images = _read_channels("imc-spleen", channels, fields)
    files = fetch("imc-spleen", [f"masks/{name}_Cell_mask.tiff" for name in images]).values()
    # The files spread their labels over all 16 bits.
    masks = (np.unique(tifffile.imread(file), return_inverse=True)[1] for file in files)
    return [
        Field(name, "spleen", image, 1.0, mask.astype(np.int32))
        for (name, image), mask in zip(images.items(), masks, strict=True)
    ]
