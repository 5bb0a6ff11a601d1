"""Find the images in a file or folder, and name their channels."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from cisi_helpers.errors import InputError, listing
from cisi_helpers.io import read_table, read_text
from cisi_helpers.io.atomic import PathLike
from cisi_helpers.io.images import base, codex
from cisi_helpers.io.images.base import IRIDIUM, Box, Image, distinct_names, find_file, read_each
from cisi_helpers.io.images.imc import imc_images, is_imc_text
from cisi_helpers.io.images.masks import masked_names
from cisi_helpers.io.images.tiff import TIFF_SUFFIX, tiff_images
from cisi_helpers.names import HISTONE, match_names, name_key

_SIDECARS = ("panel.csv", "markers.csv", "channelnames.txt", "channel_names.txt", "channels.txt")
_NAME_COLUMNS = ("markername", "name", "marker", "channelname", "target", "channel")
_NO = ("0", "0.0", "false", "no", "n")
_MOST_LEVELS = 3  # how far down folders with a TIFF per marker are looked for
_CD_MARKER = re.compile(r"(?<![a-z])cd\d+[a-z]*", re.IGNORECASE)
_STAINS = (base.NUCLEAR_DYE, base.DNA, HISTONE, _CD_MARKER)
# Instruments that name each file after its region, cycle and marker.
_CYCLIC_NAMES = (
    # Akoya's stitched files: reg001_cyc002_ch002_CD31
    re.compile(r"(.*_)?(?P<region>reg\d+)_cyc\d+_cha?\d+_(?P<marker>.+)", re.IGNORECASE),
    # MACSima: C-001_S-000_S_APC_R-01_W-A-1_ROI-01_A-CD3_C-REA613
    re.compile(
        r".*?_(?P<region>(R-\d+_)?(W-[^_]+_)?ROI-?\d+(_F-\d+)?)_A-(?P<marker>.+?)(_[A-Z]+-.*)?"
    ),
)
# MACSima's bleached and empty scans
_NOT_STAINED = re.compile(r"_(ST-)?(AFB?|B)_.*ROI|_A-None(_|$)")


@dataclass
class Study:
    """The images that :func:`find_images` found.

    Attributes
    ----------
    images : list
        Each has a ``name``, ``channels``, a (Z, Y, X) ``shape`` and a ``voxel_size``. Except for
        raw CODEX regions, ``read(channels, window)`` returns (C, Z, Y, X) pixels.
    failed : dict
        Why a file or region cannot be used, by its name.
    notes : list of str
        What was passed over on purpose.
    mask_folders : list of Path
        The masks that a steinbock project already has.
    inputs : list of Path
        Every file that must not be written over.
    """

    images: list[Image] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    mask_folders: list[Path] = field(default_factory=list)
    inputs: list[Path] = field(default_factory=list)

    @contextmanager
    def attempt(self, name: str) -> Iterator[None]:
        """Record a fault under an image's name, and carry on."""
        try:
            yield
        except InputError as error:
            self.failed[name] = str(error)


def holds_images(path: Path) -> bool:
    """Whether a path stands for images, and not for a cell table such as steinbock's."""
    if not (path := path.expanduser()).exists():
        return not path.suffix  # so that a mistyped folder is reported as missing
    if path.is_dir():
        return not (path.resolve().match("intensities*") or any(path.glob("intensities*/")))
    return bool(TIFF_SUFFIX.search(path.name)) or path.suffix.lower() == ".mcd" or is_imc_text(path)


def find_images(
    path: PathLike,
    *,
    channels: PathLike | Sequence[str] | None = None,
    axes: str | None = None,
    pixel_size: float | None = None,
    z_step: float | None = None,
    grid: tuple[int, int] | None = None,
    overlap: float | None = None,
    tile_order: str | None = None,
) -> Study:
    """Describe the images at a path, without reading their pixels.

    Parameters
    ----------
    path
        A TIFF, an IMC ``.mcd`` or ``.txt`` file, a folder of them, a steinbock project or a CODEX
        experiment. A folder with a TIFF for each marker is one image, and may lie among many up
        to three levels down.
    channels
        The channel names in order, or a file of them. By default they come from the images, or
        else from a ``panel.csv``, ``markers.csv`` or ``channelNames.txt`` beside them.
    axes
        The order of a TIFF's axes, such as "CZYX", where the file does not state it.
    pixel_size, z_step
        In µm. They override what the files state.
    grid, overlap, tile_order
        For CODEX: (columns, rows), the share of a tile that its neighbour repeats, and "snake"
        or "rows". They override ``experiment.json``.

    Returns
    -------
    Study

    Examples
    --------
    >>> import pathlib, tempfile, numpy as np, tifffile
    >>> from cisi_helpers.io import find_images
    >>> path = pathlib.Path(tempfile.mkdtemp()) / "tonsil.tif"
    >>> tifffile.imwrite(path, np.zeros((2, 60, 80), np.uint16))
    >>> (image,) = find_images(path, channels=["DAPI", "CD3"]).images
    >>> image.name, image.read([1]).shape
    ('tonsil', (1, 1, 60, 80))
    """
    path = Path(path).expanduser().absolute()
    if not path.exists():
        raise InputError(f"There is no file or folder {path}.")
    for option, length in (("pixel_size", pixel_size), ("z_step", z_step)):
        if length is not None and not 0 < length < float("inf"):
            raise InputError(f"`{option}=` must be a positive number of µm, not {length}.")
    folder = path if path.is_dir() else path.parent
    project = folder.parent if folder.name in ("img", "raw") else folder
    study, panel = Study(), None
    if channels is not None and not isinstance(channels, str | Path):
        panel = ChannelList("`channels=`", tuple(channels))
    elif source := channels or find_file(folder, _SIDECARS) or find_file(project, _SIDECARS[:1]):
        study.inputs.append(Path(source).expanduser())
        panel = read_channel_list(study.inputs[0])

    scales = {}
    if path.is_dir() and (regions := codex.cycle_folders(path)):
        experiment = codex.read_experiment(path, grid, overlap, tile_order)
        if not panel and (names := experiment.get("channelNames")):
            panel = ChannelList("experiment.json", tuple(map(str, names)))
        n_names = len(panel.names) if panel else 0
        for name, cycles in regions.items():
            study.inputs += cycles.values()
            with study.attempt(name):
                region = codex.codex_region(name, cycles, experiment, n_names)
                study.images.append(_named(region, panel))
    elif not (path.is_dir() and channels is None and _add_marker_folders(study, path, axes)):
        files = _image_files(path, study.notes) if path.is_dir() else [path]
        described: set[Path] = set()  # an OME-TIFF can span several files
        for file in files or _project_files(study, path):
            if file.resolve() not in described:
                _add_file(study, file, axes, panel, insist=channels is not None)
                described |= {part.resolve() for last in study.images[-1:] for part in last.files}
        study.inputs += described
        scales = _project_scales(study, project)

    counts = Counter(image.name.casefold() for image in study.images)
    if twice := [image.files[0] for image in study.images if counts[image.name.casefold()] > 1]:
        raise InputError(f"{listing(twice)} would give images the same name. Rename or move one.")
    for place, image in enumerate(study.images):
        size = (pixel_size,) * 2 if pixel_size else image.pixel_size or scales.get(image.name)
        study.images[place] = replace(image, pixel_size=size, z_step=z_step or image.z_step)
    return study


class ChannelList(NamedTuple):
    """The channels that are in the images, in order."""

    source: str
    names: tuple[str, ...]
    metals: tuple[str, ...] = ()
    nuclei: tuple[str, ...] = ()
    membrane: tuple[str, ...] = ()


def read_channel_list(path: Path) -> ChannelList:
    """Read a text file with a name on each line, or a table with a column of names."""
    if path.suffix.lower() == ".txt":
        lines = read_text(path).splitlines()
        return ChannelList(str(path), tuple(filter(None, map(str.strip, lines))))
    table = read_table(path, text=True).astype(object).fillna("")
    header = list(table.columns)
    table = table.rename(columns=name_key)
    columns = [column for column in _NAME_COLUMNS if column in table]
    if not columns and len(header) == 1:
        return ChannelList(str(path), (*header, *table.iloc[:, 0]))
    if not columns:
        raise InputError(f"{path} needs a column called 'name'. It has {listing(header)}.")
    if "keep" in table:
        table = table[~table["keep"].str.lower().isin(_NO)]
    metals = table.get("channel", pd.Series("", table.index))
    names = table[columns[0]].where(table[columns[0]] != "", metals)
    unique = pd.Series(distinct_names(names), table.index)
    panel = ChannelList(str(path), tuple(names), tuple(metals) if metals.all() else ())
    for tool in ("deepcell", "cellpose"):  # steinbock writes both columns, and users fill in one
        if tool in table and not (panel.nuclei or panel.membrane):
            groups = pd.to_numeric(table[tool].str.replace(",", "."), errors="coerce")
            nuclei, membrane = (tuple(unique[groups == group]) for group in (1, 2))
            panel = panel._replace(nuclei=nuclei, membrane=membrane)
    return panel


def _image_files(folder: Path, notes: list[str]) -> list[Path]:
    entries = sorted(folder.glob("[!.]*"))
    files = [f for f in entries if TIFF_SUFFIX.search(f.name) or f.suffix.lower() == ".mcd"]
    # The instrument writes each region of an .mcd as text too.
    files = files or list(filter(is_imc_text, entries))
    stems = {TIFF_SUFFIX.sub("", file.name).casefold() for file in files}
    if masks := {file for file in files if masked_names(file) & stems}:
        notes.append(f"Taken for masks, not images: {listing(sorted(m.name for m in masks))}.")
    return [file for file in files if file not in masks]


def _add_marker_folders(study: Study, path: Path, axes: str | None) -> bool:
    """Add the nearest folders that hold a TIFF per marker, and say if there are any."""
    is_leaf = _image_files(path, []) or any((path / name).is_dir() for name in ("img", "raw"))
    folders, passed_over = [path], []
    for _ in range(1 if is_leaf else 1 + _MOST_LEVELS):
        # In fov1/TIFs and fov2/TIFs, the last name alone does not tell the images apart.
        holding = {folder: files for folder in folders if (files := _image_files(folder, []))}
        repeated = len({folder.name for folder in holding}) < len(holding)
        for folder, files in holding.items():
            name = "_".join(folder.relative_to(path).parts) if repeated else folder.name
            with study.attempt(name):
                study.images += (images := _marker_images(name, files, axes))
                study.inputs += files
                passed_over += [] if images else [name]
        if study.images or study.failed:
            study.notes.append("Each TIFF was taken as one marker, and its folder as the image.")
            if passed_over:
                study.notes.append(f"No TIFF per marker is in {listing(passed_over)}.")
            return True
        inside = (found for folder in folders for found in sorted(folder.glob("[!.]*/")))
        folders = [f for f in inside if not re.search(r"mask|\.unfinished$", f.name, re.I)]
    return False


def _stain_in(name: str) -> str | None:
    hits = (pattern.search(name) for pattern in _STAINS)
    return next((re.sub(r"[\W_]", "", hit[0]).casefold() for hit in hits if hit), None)


def _differences(names: Sequence[str]) -> list[str]:
    """The names without the words that all have in one place, counted from the start or the end."""
    words = [re.findall(r"[_\- .]*[^_\- .]+", name) for name in names]
    for _ in range(2):
        columns = enumerate(zip(*words, strict=False))
        shared = {k for k, column in columns if len({word.lstrip("_- .") for word in column}) == 1}
        kept = ([word for k, word in enumerate(each) if k not in shared] or each for each in words)
        words = [each[::-1] for each in kept]
    return ["".join(each).lstrip("_- .") for each in words]


def _marker_images(name: str, files: Sequence[Path], axes: str | None) -> list[Image]:
    """The images that a folder's files make up, or none if they are not named after markers."""
    stems = {f: TIFF_SUFFIX.sub("", f.name) for f in files if "mask" not in f.name.casefold()}
    if not all(TIFF_SUFFIX.search(file.name) for file in stems):
        return []
    regions: dict[str, dict[Path, str]] = defaultdict(dict)
    for (file, stem), pattern in product(stems.items(), _CYCLIC_NAMES):
        if (parts := pattern.fullmatch(stem)) and not _NOT_STAINED.search(stem):
            regions[parts["region"]][file] = parts["marker"]
    cyclic = bool(regions)
    if not cyclic and len(set(map(_stain_in, stems.values()))) > 1:
        regions[""] = dict(zip(stems, _differences(list(stems.values())), strict=True))
    names = {region: f"{name}_{region}" if len(regions) > 1 else name for region in regions}
    found = (_stacked(names[region], regions[region], axes, cyclic) for region in regions)
    return [image for image in found if image]


def _stacked(name: str, markers: dict[Path, str], axes: str | None, cyclic: bool) -> Image | None:
    """The image with a channel from each file, or None if they are evidently whole images."""
    parts, faults, names = [], [], list(markers.values())
    for file in markers:
        try:
            parts += (images := tiff_images(file, axes))
            if len(images) > 1 or len(images[0].channels) > 1:
                return None
        except InputError as fault:
            faults.append(fault)
    stated = {part.channels[0] for part in parts}
    if not parts or (len(parts) > 1 and len(stated) == 1 and any(stated) and not cyclic):
        return None
    if faults:
        raise faults[0]
    cds = [hit[0].casefold() for hit in map(_CD_MARKER.search, names) if hit]
    endings = {re.split(r"[_\- .]", marker)[-1].casefold() for marker in names}
    has_repeats = len(set(cds)) < len(cds) or 2 * len(endings) <= len(names)
    if len({part.shape for part in parts}) > 1 or (has_repeats and not cyclic):
        raise InputError(
            f"{parts[0].files[0].parent} seems to hold the markers of several images: "
            f"{listing(file.name for file in markers)}. Put the markers of each image into a "
            "folder of its own, named like DAPI.tif and CD3.tif. If each file is an image by "
            "itself, name its one channel with `channels=`."
        )
    return replace(
        parts[0],
        name=name,
        files=tuple(markers),
        channels=distinct_names(names),
        raw_ion_counts=any(map(IRIDIUM.search, names)),
        cyclic=cyclic,
        reader=partial(read_each, [part.reader for part in parts]),
        band_rows=max(part.band_rows for part in parts),
        interleaved=False,
    )


def _project_files(study: Study, project: Path) -> list[Path]:
    files = _image_files(project / "img", study.notes)
    files = files or sorted((project / "raw").glob("**/[!.]*.mcd"))
    files = files or list(filter(is_imc_text, sorted((project / "raw").glob("**/[!.]*"))))
    if not files:
        raise InputError(
            f"{project} holds no TIFF or IMC files, no folders with a TIFF per marker, no CODEX "
            "cycle folders such as cyc001_reg001, and no steinbock folder img or raw with images."
        )
    study.mask_folders = sorted(project.glob("masks*/"))
    return files


def _add_file(
    study: Study, file: Path, axes: str | None, panel: ChannelList | None, insist: bool
) -> None:
    study.inputs.append(file)
    with study.attempt(file.name):
        if file.suffix.lower() == ".mcd" or is_imc_text(file):
            for name, region in imc_images(file).items():
                with study.attempt(name):
                    if region:
                        study.images.append(_named_by_metal(region, panel, insist))
                    else:
                        study.notes.append(f"Skipped {name}: it was never acquired.")
            return
        for image in tiff_images(file, axes, len(panel.names) if panel else 0):
            filtered = file.parent.name == "img" and panel is not None and bool(panel.metals)
            listed = panel.names + panel.metals if panel else ()
            is_raw = (image.raw_ion_counts or any(map(IRIDIUM.search, listed))) and not filtered
            image = replace(image, raw_ion_counts=is_raw)
            if panel and set(panel.nuclei + panel.membrane) <= set(image.channels):
                image = replace(image, nuclei=panel.nuclei, membrane=panel.membrane)
            study.images.append(_named(image, panel if insist or not any(image.channels) else None))


def _named(image: Image, panel: ChannelList | None) -> Image:
    if panel is None:
        return replace(image, channels=distinct_names(image.channels))
    names = distinct_names(panel.names)
    if len(names) != (count := len(image.channels)):
        raise InputError(f"It has {count} channels, but {panel.source} names {len(names)}.")
    return replace(image, channels=names, nuclei=panel.nuclei, membrane=panel.membrane)


def _named_by_metal(image: Image, panel: ChannelList | None, insist: bool) -> Image:
    if panel is None or not panel.metals or panel.metals[0].isdigit():
        return _named(image, panel if insist else None)
    metals = match_names(panel.metals, image.metals, f"its metals, though {panel.source} has them")
    reader = partial(_read_columns, image, [image.metals.index(str(metal)) for metal in metals])
    return _named(replace(image, metals=panel.metals, channels=panel.metals, reader=reader), panel)


def _read_columns(image: Image, columns: list[int], channels: list[int], box: Box) -> np.ndarray:
    return image.read([columns[channel] for channel in channels], box[1:], box[0])


def _project_scales(study: Study, project: Path) -> dict[str, tuple[float, float]]:
    """steinbock's TIFFs state no scale, but its list of images has their widths in µm."""
    if not (path := project / "images.csv").is_file() or not (project / "img").is_dir():
        return {}
    study.inputs.append(path)
    if not {"image", "width_px", "acquisition_width_um"} <= set(table := read_table(path)):
        return {}
    sizes = (table["acquisition_width_um"] / table["width_px"]).set_axis(table["image"]).dropna()
    return {TIFF_SUFFIX.sub("", str(name)): (um, um) for name, um in sizes[sizes > 0].items()}
