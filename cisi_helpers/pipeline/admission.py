"""Decide which of a study's images can be worked on together, and say why others cannot."""

from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

from cisi_helpers.errors import InputError, listing
from cisi_helpers.io.images.finding import Study
from cisi_helpers.io.images.masks import choose_mask, index_masks, mask_files
from cisi_helpers.names import name_key
from cisi_helpers.pipeline.corrections import works_in_3d
from cisi_helpers.pipeline.image_plan import ImageWork
from cisi_helpers.pipeline.settings import Settings


def admit(study: Study, settings: Settings) -> list[ImageWork]:
    """The work for each usable image. The others are noted in ``study.failed``."""
    return _alike(study, _works(study, _with_absolute_paths(settings)))


def explain(by_image: dict[str, str]) -> list[str]:
    """One line for each different message, after the images that it is about."""
    names = defaultdict(list)
    for name, message in by_image.items():
        names[message].append(name)
    return [f"{listing(group, 100)}: {message}" for message, group in names.items()]


def require_some(works: list[ImageWork], study: Study) -> None:
    """Stop if no image is left."""
    if not works:
        reasons = [*explain(study.failed), *study.notes]
        raise InputError("\n".join(["No image could be used.", *reasons]))


def _with_absolute_paths(settings: Settings) -> Settings:
    """Workers have other working directories."""
    named = settings.files()
    changes = {
        option: Path(value).absolute()
        for option in ("psf", "flat_field")
        if isinstance(value := getattr(settings, option), str | Path) and Path(value) in named
    }
    return replace(settings, **changes)  # type: ignore[arg-type]


def _mask_source(study: Study, settings: Settings) -> Path | None:
    if settings.masks is not None:
        return Path(settings.masks).absolute()
    folders = [] if settings.segment else list(filter(mask_files, study.mask_folders))
    if len(folders) > 1:
        raise InputError(
            f"The project has several sets of masks: {listing(folder.name for folder in folders)}. "
            "Pass one folder as --masks, or pass --segment."
        )
    if folders and (settings.nuclei or settings.membrane or settings.cell_diameter):
        return None  # choices about segmentation ask for one
    return folders[0] if folders else None


def _works(study: Study, settings: Settings) -> list[ImageWork]:
    source, works = _mask_source(study, settings), []
    if source and source.is_file() and len(study.images) + len(study.failed) > 1:
        raise InputError(f"There are several images, so --masks must be a folder, not {source}.")
    own = {file for image in study.images for file in image.files}
    index = index_masks([f for f in mask_files(source) if f not in own]) if source else {}
    for image in study.images:
        with study.attempt(image.name):
            mask = choose_mask(image, index, source) if source and source.is_dir() else source
            work = ImageWork(image, settings, mask)
            work.check()
            works.append(work)
    require_some(works, study)
    if source:
        study.notes.append(f"Cells are taken from the masks in {source}.")
    else:
        nuclei, membrane = ([works[0].source.channels[c] for c in s] for s in works[0].stains())
        study.notes.append(f"Nuclei: {listing(nuclei)}. Membranes: {listing(membrane) or 'none'}.")
    return works


def _alike(study: Study, works: list[ImageWork]) -> list[ImageWork]:
    """Keep the images that can share a table: those of the commonest kind."""

    def kind(work: ImageWork) -> tuple[frozenset[str], bool, bool]:
        image = work.source
        channels = frozenset(map(name_key, image.channels))
        return channels, works_in_3d(image, work.settings), image.pixel_size is None

    counts = Counter(map(kind, works))
    model = max(works, key=lambda work: (counts[kind(work)], len(work.source.channels)))
    usual, other = kind(model), model.source.name
    for work in works:
        channels, in_3d, unscaled = kind(work)
        if channels != usual[0]:
            names = (*work.source.channels, *model.source.channels)
            odd = [name for name in names if name_key(name) in channels ^ usual[0]]
            reason = f"Only one of it and {other!r} has {listing(odd)}. Run each panel on its own."
        elif in_3d != usual[1]:
            reason = f"Only one of it and {other!r} is a stack. Pass --best-plane."
        elif unscaled != usual[2]:
            reason = f"Only one of it and {other!r} states its scale. Pass --pixel-size."
        else:
            continue
        study.failed[work.source.name] = reason
    return [work for work in works if work.source.name not in study.failed]
