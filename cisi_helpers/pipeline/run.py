"""Take a study's images through the stages that lead to masks and a cell table."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np
from anndata import AnnData

from cisi_helpers.errors import InputError
from cisi_helpers.io import check_output, write_cells
from cisi_helpers.io.atomic import PathLike, check_result, companion, result_file, result_folder
from cisi_helpers.io.images.finding import Study
from cisi_helpers.io.images.masks import mask_files
from cisi_helpers.parallel import Progress
from cisi_helpers.pipeline import measuring, plan, tasks
from cisi_helpers.pipeline.plan import ImageWork, Settings, explain, no_image_left
from cisi_helpers.pipeline.stages import CELLS, MASK, PREVIEW, Stages
from cisi_helpers.pipeline.tasks import Arrays, Workers, is_whole, load, workspace

_N_VOTERS = 8  # images whose cell sizes are pooled


@dataclass
class Outcome:
    """What :func:`cells_from_images` made.

    Attributes
    ----------
    cells : AnnData
        As written. It has ``obs["image"]``, ``obs["label"]`` (the value in the mask),
        ``obs["area"]`` in pixels or voxels, ``obsm["spatial"]``, ``uns["spatial_unit"]``,
        ``uns["images"]`` and ``uns["left_out"]``. Runs of cycles add ``obsm["blanks"]`` and
        ``obsm["nuclear_repeats"]``, and compensation ``layers["uncompensated"]``.
    masks : Path
        The folder with one mask per image.
    failed : dict
        Why an image, or some of its tiles, was left out, by the image's name.
    notes : list of str
        What was decided or passed over on the way.
    previews : dict
        A small picture of each image's stains and mask, for the report.
    """

    cells: AnnData
    masks: Path
    failed: dict[str, str]
    notes: list[str]
    previews: dict[str, Arrays]


def cells_from_images(
    images: PathLike | Study,
    out: PathLike,
    settings: Settings | None = None,
    *,
    n_threads: int | None = None,
    scheduler: str | None = None,
    progress: Progress = None,
) -> Outcome:
    """Correct, segment and measure images, tile by tile.

    Finished tiles are kept beside ``out`` until the run succeeds, so that the same call resumes
    after an interruption. A damaged image is left out and named, and the others are finished.
    An earlier table and its masks are replaced only if nobody has changed or added to them.

    Parameters
    ----------
    images
        A path that :func:`cisi_helpers.io.find_images` accepts, or its result.
    out
        The cell table to write: h5ad, CSV, TSV or Parquet. For ``cells.h5ad`` the masks go into
        the folder ``cells_masks``.
    settings
        How to correct and segment.
    n_threads
        Tiles to work on at once. By default one per core, up to 8.
    scheduler
        The address of a Dask scheduler, whose workers then do the work.
    progress
        Called with the steps done and their total, from one thread at a time.

    Returns
    -------
    Outcome

    Examples
    --------
    >>> import pathlib, tempfile, tifffile
    >>> from cisi_helpers.datasets import simulate_tissue
    >>> from cisi_helpers.pipeline import Settings, cells_from_images
    >>> folder = pathlib.Path(tempfile.mkdtemp())
    >>> tifffile.imwrite(folder / "a.tif", simulate_tissue((128, 128)).image[:2])
    >>> outcome = cells_from_images(folder / "a.tif", folder / "cells.csv", Settings(nuclei=["1"]))
    >>> list(outcome.cells.obs), [mask.name for mask in outcome.masks.glob("*.tiff")]
    (['image', 'label', 'area'], ['a.tiff'])
    """
    out, settings = Path(out).expanduser().absolute(), settings or Settings()
    check_output(out)
    works = plan.select_images(study := plan.open_study(images, settings, n_threads), settings)

    masks = companion(out, "_masks")
    given = [work.mask_file for work in works if work.mask_file]
    inputs = [*study.inputs, *(path for work in works for path in work.inputs())]
    # Masks that are measured where they lie, perhaps after corrections by hand, stay as they are.
    writes_masks = not given or any(path.parent.resolve() != masks.resolve() for path in given)
    try:
        if writes_masks:
            check_result(masks, inputs, folder=True)
    except InputError as error:
        advice = f" To measure the masks that are there, pass `masks={masks}`."
        raise InputError(f"{error}{advice * bool(mask_files(masks))}") from error
    check_result(out, inputs)

    with (
        segmented(study, works, out, n_threads, scheduler, progress) as run,
        ExitStack() as results,
    ):
        write_cells(run.cells, results.enter_context(result_file(out, inputs)))
        if writes_masks:
            run.copy_masks(results.enter_context(result_folder(masks, inputs)))
        return Outcome(run.cells, masks, study.failed, study.notes, run.previews())


@dataclass
class Run:
    """A study whose cells have been found, while its checkpoints and workers are still there."""

    study: Study
    workers: Workers
    images: dict[str, tuple[Stages, Path]]  # those still sound, with the folder of mask and cells
    cells: AnnData

    def each_image(self, step: Callable[[Stages, Path], Any]) -> dict[str, Any]:
        """The result of a further step for each image. One that fails is noted and dropped."""
        steps = {name: partial(step, *image) for name, image in self.images.items()}
        if not (done := self.workers.each_image(steps, self.study.failed)):
            raise no_image_left(self.study.failed, self.study.notes)
        self.images = {name: self.images[name] for name in done}
        return done

    def previews(self) -> dict[str, Arrays]:
        return {name: load(results / PREVIEW) for name, (_, results) in self.images.items()}

    def copy_masks(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        for name, (_, results) in self.images.items():
            shutil.copyfile(results / MASK, folder / f"{name}.tiff")


@contextmanager
def segmented(
    study: Study,
    works: list[ImageWork],
    out: Path,
    n_threads: int | None,
    scheduler: str | None,
    progress: Progress,
    later_passes: int = 0,
) -> Iterator[Run]:
    """Find and measure the cells. The checkpoints lie beside ``out`` until the block succeeds.

    ``later_passes`` tells the progress bar how often the block goes over all tiles again.
    """
    total = sum(work.n_tasks(later_passes) for work in works)
    report, n_done, one_at_a_time = progress or (lambda done, total: None), count(1), Lock()

    def advance() -> None:
        with one_at_a_time:
            report(min(next(n_done), total - 1), total)

    with workspace(scratch := out.with_name(f"{out.name}.unfinished")) as discard:
        with tasks.start_workers(n_threads, scheduler, advance) as workers:
            done = _run_stages(study, works, scratch, workers)
            tables = [(stages.work.source, folder / CELLS) for stages, folder in done.values()]
            compensated = works[0].settings.compensate
            if not tables or not (cells := measuring.cell_table(tables, compensated)).n_obs:
                discard()
                raise InputError("No cell was found. Check `nuclei=` and `cell_diameter=`.")
            notes = [(one.name, n) for one, path in tables for n in load(path, "notes")["notes"]]
            study.notes += explain(notes, most=8)
            cells.uns["left_out"] = "\n".join(explain(study.failed.items()))
            yield Run(study, workers, done, cells)
        report(total, total)
        if not study.failed:
            discard()


def _run_stages(
    study: Study, works: list[ImageWork], scratch: Path, workers: Workers
) -> dict[str, tuple[Stages, Path]]:
    """Each finished image, with the folder of its results. The others go into ``study.failed``."""
    images = {work.source.name: Stages(work, workers, scratch) for work in works}
    if any(image.root.exists() for image in images.values()):
        study.notes.append("Resumed from the finished parts of an earlier run.")
    diameter = np.nan if works[0].mask_file else works[0].settings.cell_diameter
    if diameter is None:
        if np.isnan(diameter := _shared_diameter(images, workers, scratch / "cell_size.npz")):
            return {}
        unit = "µm" if works[0].source.pixel_size else "px"
        study.notes.append(f"Cells are about {diameter:.1f} {unit} wide.")
    stages = {name: partial(image.find_cells, diameter) for name, image in images.items()}
    if not (done := workers.each_image(stages, study.failed)):
        raise no_image_left(study.failed, study.notes)
    study.failed |= {name: " ".join(images[name].damage) for name in done if images[name].damage}
    return {name: (images[name], folder) for name, folder in done.items()}


def _shared_diameter(images: dict[str, Stages], workers: Workers, record: Path) -> float:
    """The median cell size of images spread over the study, or NaN if none shows nuclei.

    One size keeps the images comparable, and a nearly empty one from inventing its own.
    """
    if is_whole(record):
        # Replacing a damaged image should not start all the others again.
        voters, keys = set(load(record)["voters"]), {image.root.name for image in images.values()}
        if voters <= keys and 2 * len(voters) > min(len(keys), _N_VOTERS):
            return float(load(record)["diameter"])
    votes: dict[str, float] = {}
    faults: dict[str, str] = {}
    stride = -(-len(images) // _N_VOTERS)
    for start in range(stride):
        spread = {name: images[name].cell_size for name in list(images)[start::stride]}
        votes |= {name: v for name, v in workers.each_image(spread, faults).items() if v > 0}
        if 2 * len(votes) > _N_VOTERS:
            break
    if faults and not votes:
        raise no_image_left(faults)
    sound = [images[name].root.name for name in votes if not images[name].damage]
    diameter = float(np.median(list(votes.values()))) if votes else np.nan
    tasks.save(record, lambda: {"voters": sound, "diameter": diameter})
    return diameter
