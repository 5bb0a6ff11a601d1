"""Find the images in a file or folder, and name their channels."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from cisi_helpers.errors import InputError, listing
from cisi_helpers.io.atomic import PathLike
from cisi_helpers.io.images import codex
from cisi_helpers.io.images.base import Acquisition
from cisi_helpers.io.images.channels import (
    IRIDIUM,
    SIDECARS,
    ChannelList,
    distinct_names,
    find_file,
    read_channel_list,
)
from cisi_helpers.io.images.marker_files import marker_image
from cisi_helpers.io.images.masks import masked_names
from cisi_helpers.io.images.mcd import McdImage, mcd_images
from cisi_helpers.io.images.tiff import TIFF_SUFFIX, tiff_images
from cisi_helpers.io.tables import read_table
from cisi_helpers.names import match_names

Described = TypeVar("Described", bound=Acquisition)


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

    images: list[Acquisition] = field(default_factory=list)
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
        A TIFF or ``.mcd`` file, a folder of them, a steinbock project or a CODEX experiment. A
        folder with a TIFF for each marker is one image, and its parent may hold many.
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
    """
    path = Path(path).expanduser().absolute()
    if not path.exists():
        raise InputError(f"There is no file or folder {path}.")
    for option, length in (("--pixel-size", pixel_size), ("--z-step", z_step)):
        if length is not None and not 0 < length < float("inf"):
            raise InputError(f"{option} must be a positive number of µm, not {length}.")
    folder = path if path.is_dir() else path.parent
    project = folder.parent if folder.name in ("img", "raw") else folder
    study, panel = Study(), None
    if channels is not None and not isinstance(channels, str | Path):
        panel = ChannelList("--channels", tuple(channels))
    elif source := channels or find_file(folder, SIDECARS) or find_file(project, SIDECARS[:1]):
        study.inputs.append(Path(source).expanduser())
        panel = read_channel_list(study.inputs[0])

    if path.is_dir() and (regions := codex.cycle_folders(path)):
        _add_codex(study, path, regions, panel, codex.Stage(grid, overlap, tile_order))
    elif not (path.is_dir() and channels is None and _add_marker_folders(study, path, axes)):
        files = _image_files(study, path) if path.is_dir() else [path]
        if not files:
            files = _project_files(study, path)
        described: set[Path] = set()  # an OME-TIFF can span several files
        for file in files:
            if file.resolve() not in described:
                _add_file(study, file, axes, panel, insist=channels is not None)
                described.update(
                    part.resolve() for last in study.images[-1:] for part in last.files
                )
        study.inputs += described
        _apply_project_scale(study, project)
    for place, image in enumerate(study.images):
        size = (pixel_size, pixel_size) if pixel_size else image.pixel_size
        study.images[place] = replace(image, pixel_size=size, z_step=z_step or image.z_step)
    _refuse_repeated_names(study.images)
    return study


def _image_files(study: Study, folder: Path) -> list[Path]:
    files = [
        file
        for file in sorted(folder.glob("[!.]*"))
        if TIFF_SUFFIX.search(file.name) or file.suffix.lower() == ".mcd"
    ]
    stems = {TIFF_SUFFIX.sub("", file.name).casefold() for file in files}
    if masks := {file for file in files if masked_names(file) & stems}:
        names = listing(sorted(file.name for file in masks))
        study.notes.append(f"Taken for masks and not for images: {names}.")
    return [file for file in files if file not in masks]


def _add_marker_folders(study: Study, path: Path, axes: str | None) -> bool:
    """Add the folder, or else its subfolders, if they hold a TIFF per marker. Say if any did."""
    folders = [path]
    if not _image_files(Study(), path) and not any((path / n).is_dir() for n in ("img", "raw")):
        folders = [found for found in sorted(path.glob("[!.]*")) if found.is_dir()]
    passed_over = []
    for folder in folders:
        files = _image_files(Study(), folder)
        with study.attempt(folder.name):
            if image := marker_image(folder, files, axes):
                study.images.append(image)
                study.inputs += files
            elif files and "mask" not in folder.name.casefold():
                passed_over.append(folder.name)
    if not (study.images or study.failed):
        return False
    study.notes.append("Each TIFF was taken as one marker, and its folder as the image.")
    if passed_over:
        study.notes.append(f"These folders hold no TIFF per marker: {listing(passed_over)}.")
    return True


def _project_files(study: Study, project: Path) -> list[Path]:
    files = _image_files(study, project / "img")
    files = files or sorted((project / "raw").glob("**/[!.]*.mcd"))
    if not files:
        raise InputError(
            f"{project} holds no TIFF or .mcd files, no folders with a TIFF per marker, no CODEX "
            "cycle folders such as cyc001_reg001, and no steinbock folder img or raw with images."
        )
    study.mask_folders = [found for found in sorted(project.glob("masks*")) if found.is_dir()]
    return files


def _add_file(
    study: Study, file: Path, axes: str | None, panel: ChannelList | None, insist: bool
) -> None:
    study.inputs.append(file)
    with study.attempt(file.name):
        if file.suffix.lower() == ".mcd":
            regions, unacquired = mcd_images(file)
            study.notes += [f"Skipped {name}: it was never acquired." for name in unacquired]
            for region in regions:
                with study.attempt(region.name):
                    study.images.append(_named_by_metal(region, panel, insist))
            return
        for image in tiff_images(file, axes, len(panel.names) if panel else 0):
            filtered = file.parent.name == "img" and panel is not None and bool(panel.metals)
            stains = (*image.channels, *(panel.names + panel.metals if panel else ()))
            image = replace(image, raw_ion_counts=any(map(IRIDIUM.search, stains)) and not filtered)
            study.images.append(_named(image, panel if insist or not any(image.channels) else None))


def _named(image: Described, panel: ChannelList | None) -> Described:
    if panel is None:
        return replace(image, channels=distinct_names(image.channels))
    if len(panel.names) != len(image.channels):
        raise InputError(
            f"It has {len(image.channels)} channels, but {panel.source} names {len(panel.names)}."
        )
    names = distinct_names(panel.names)
    return replace(image, channels=names, nuclei=panel.nuclei, membrane=panel.membrane)


def _named_by_metal(image: McdImage, panel: ChannelList | None, insist: bool) -> McdImage:
    if panel is None or not panel.metals or panel.metals[0].isdigit():
        return _named(image, panel if insist else None)
    metals = match_names(panel.metals, image.metals, f"its metals, though {panel.source} has them")
    columns = tuple(image.columns[image.metals.index(str(metal))] for metal in metals)
    return _named(
        replace(image, metals=panel.metals, channels=panel.metals, columns=columns), panel
    )


def _add_codex(
    study: Study,
    folder: Path,
    regions: dict[int, dict[int, Path]],
    panel: ChannelList | None,
    stage: codex.Stage,
) -> None:
    experiment = codex.read_experiment(folder)
    for number, cycles in regions.items():
        study.inputs += cycles.values()
        with study.attempt(name := f"reg{number:03}"):
            region = codex.codex_region(name, dict(sorted(cycles.items())), experiment, stage)
            study.images.append(_named(region, panel or codex.stated_channels(experiment)))


def _apply_project_scale(study: Study, project: Path) -> None:
    """steinbock's TIFFs state no scale, but its list of images has their widths in µm."""
    if not (path := project / "images.csv").is_file() or not (project / "img").is_dir():
        return
    study.inputs.append(path)
    table = read_table(path)
    if {"image", "width_px", "acquisition_width_um"} <= set(table):
        table = table[table["acquisition_width_um"] > 0]
        names = table["image"].astype(str).str.replace(TIFF_SUFFIX, "", regex=True)
        sizes = dict(zip(names, table["acquisition_width_um"] / table["width_px"], strict=True))
        for place, image in enumerate(study.images):
            if image.pixel_size is None and (size := sizes.get(image.name)):
                study.images[place] = replace(image, pixel_size=(size, size))


def _refuse_repeated_names(images: list[Acquisition]) -> None:
    first: dict[str, Acquisition] = {}
    for image in images:
        if (other := first.setdefault(image.name.casefold(), image)) is not image:
            raise InputError(
                f"{other.files[0]} and {image.files[0]} would both give an image called "
                f"{image.name!r}. Rename or move one of them."
            )
