"""From ordinary images to what a panel is designed on: their cells, and some of their pixels."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from anndata import AnnData

from cisi_helpers.errors import InputError, listing
from cisi_helpers.io import apply_sample_sheet
from cisi_helpers.io.atomic import PathLike
from cisi_helpers.io.images.base import Image, require_finite
from cisi_helpers.io.images.finding import Study
from cisi_helpers.names import match_names, name_key
from cisi_helpers.parallel import Progress
from cisi_helpers.pipeline import plan
from cisi_helpers.pipeline.plan import ImageWork, Settings
from cisi_helpers.pipeline.run import segmented
from cisi_helpers.pipeline.stages import CELLS, Stages
from cisi_helpers.pipeline.tasks import Arrays, fingerprint, load

_MOST_PIXELS, _MOST_VALUES = 30_000_000, 400_000_000  # of all images, and in all their channels
_CROP = 256


@dataclass
class TrainingSet:
    """What :func:`training_set` gathered.

    Attributes
    ----------
    cells : AnnData
        As :func:`cells_from_images` measures them, without the context channels.
    images : dict
        For each image, its (Y, X) arrays by channel. A large one is crops, one below the other.
    context : list of str
    pixel_size : float or None
        In µm.
    hot_pixels : str
        The filter that composites need, to be like these images.
    failed, notes
        As in :class:`Outcome`.
    """

    cells: AnnData
    images: dict[str, dict[str, np.ndarray]]
    context: list[str]
    pixel_size: float | None
    hot_pixels: str
    failed: dict[str, str]
    notes: list[str]

    def for_design(self, proteins: Iterable[str] = ()) -> dict[str, Any]:
        """The arguments of ``design_panel`` on images, for a panel that must hold ``proteins``."""
        _refuse_context(proteins, self.context)
        return {"images": self.images, "context": self.context, "pixel_size": self.pixel_size}


def training_set(
    images: PathLike | Study,
    out: PathLike,
    settings: Settings | None = None,
    *,
    context: Sequence[str] | None = None,
    markers: Sequence[str] | None = None,
    samples: PathLike | None = None,
    n_threads: int | None = None,
    scheduler: str | None = None,
    progress: Progress = None,
) -> TrainingSet:
    """Measure the cells of single-protein images, and load at most 30 million of their pixels.

    Parameters
    ----------
    images, settings, n_threads, scheduler, progress
        As for :func:`cells_from_images`. By default no membrane stain is used, since the
        compressed slides will have none to segment on.
    out : str or Path
        Where the panel will go. Nothing is written there, but the checkpoints lie beside it.
    context : sequence of str, optional
        Channels that stay outside the panel, and that the decoder may look at, by name or by
        number from 1. By default the nuclear stain.
    markers : sequence of str, optional
        The channels to keep besides the context. By default all.
    samples : path, optional
        A sheet with each image's subject, as for :func:`cisi_helpers.io.apply_sample_sheet`.

    Returns
    -------
    TrainingSet

    Examples
    --------
    >>> import pathlib, tempfile, tifffile
    >>> from cisi_helpers.datasets import simulate_fields
    >>> from cisi_helpers.pipeline import training_set
    >>> folder, [field] = pathlib.Path(tempfile.mkdtemp()), simulate_fields(1, (96, 96))
    >>> for name in ("HH3", "CD3", "SMA"):
    ...     tifffile.imwrite(folder / f"{name}.tif", field.image[name])
    >>> found = training_set(folder, folder / "panel")
    >>> list(found.cells.var_names), found.context
    (['CD3', 'SMA'], ['HH3'])
    """
    settings = settings or Settings()
    study = plan.open_study(images, settings, n_threads)
    if settings.compensate:
        raise InputError("A panel is trained on plain means. Leave out `compensate=True`.")
    works = plan.select_images(study, replace(settings, membrane=settings.membrane or []))
    pixel_size, first = _common_pixel_size(works), works[0]
    places = first.nuclei() if context is None else plan.pick_channels(first.source, context)
    context = list(dict.fromkeys(first.source.channels[place] for place in places))
    study.notes.append(f"Context, which stays outside the panel: {listing(context) or 'none'}.")
    offered = [first.source.channels[c] for c in plan.channel_roles(first.source)[0]]
    if markers is None:
        markers = [name for name in offered if name not in context]
    names = [str(name) for name in match_names([*markers, *context], offered, "the markers")]
    _refuse_context(markers, context)
    if not markers:
        raise InputError(f"The images have no protein to barcode besides {listing(context)}.")

    out = Path(out).expanduser().resolve()
    with segmented(study, works, out, n_threads, scheduler, progress) as run:
        cells = run.cells[:, match_names(markers, run.cells.var_names, "the markers")].copy()
        names[: cells.n_vars] = cells.var_names
        if samples:
            apply_sample_sheet(cells, samples)
        counts = cells.uns["images"]["n_cells"]
        run.images = {name: image for name, image in run.images.items() if counts[name]}
        share = min(_MOST_PIXELS, _MOST_VALUES // len(names)) // len(run.images)

        def sample(stages: Stages, folder: Path) -> dict[str, np.ndarray]:
            checkpoint = folder / f"sample_{fingerprint((names, share))}.npz"
            stages.workers.run(checkpoint, _sample, stages.pixels(), names, share, folder / CELLS)
            stages.free_scratch()
            return dict(zip(names, load(checkpoint)["pixels"], strict=True))

        pixels = run.each_image(sample)
    cells = cells[cells.obs["image"].isin(list(pixels))].copy()
    is_filtered = any(work.hot_pixels == "steinbock" for work in works)
    hot_pixels = "steinbock" if is_filtered else settings.hot_pixels
    return TrainingSet(cells, pixels, context, pixel_size, hot_pixels, study.failed, study.notes)


def _refuse_context(proteins: Iterable[str], context: Sequence[str]) -> None:
    """Refuse a panel's proteins if any is also its context."""
    if both := [name for name in proteins if name_key(name) in map(name_key, context)]:
        raise InputError(
            f"The context keeps channels of its own outside the panel, so {listing(both)} cannot "
            "be in the panel too. Leave that out, or choose another `context=`."
        )


def _common_pixel_size(works: list[ImageWork]) -> float | None:
    sizes = {work.source.name: size for work in works if (size := plan.square_pixel(work.source))}
    if not sizes:
        return None
    fine, coarse = min(sizes, key=sizes.__getitem__), max(sizes, key=sizes.__getitem__)
    if sizes[coarse] > plan.SAME_SCALE * sizes[fine]:
        raise InputError(
            f"{fine!r} has pixels of {sizes[fine]:g} µm, and {coarse!r} of {sizes[coarse]:g} µm. "
            "Train on images of one scale."
        )
    return float(np.median(list(sizes.values())))


def _sample(image: Image, names: list[str], n_pixels: int, cells: Path) -> Arrays:
    """A small flat image whole, or else crops that are drawn in proportion to their cells."""
    places = [image.channels.index(str(n)) for n in match_names(names, image.channels, image.name)]
    if image.shape[0] == 1 and prod(image.shape) <= n_pixels:
        pixels = image.read(places)[:, 0]
    else:
        side = min(_CROP, int(n_pixels**0.5))
        crop = np.minimum((1, side, side), image.shape)
        centres = load(cells, "spatial")["spatial"][:, ::-1] / (image.voxel_size or 1)
        centres = np.pad(centres, ((0, 0), (3 - centres.shape[1], 0)))  # (z, y, x)
        squares, counts = np.unique(np.rint(centres) // crop, axis=0, return_counts=True)
        n_crops = min(len(squares), n_pixels // crop.prod())
        drawn = np.random.default_rng(0).choice(squares, n_crops, False, counts / counts.sum())
        corners = np.minimum(drawn * crop, image.shape - crop).astype(int)
        boxes = (list(map(slice, c.tolist(), (c + crop).tolist())) for c in corners)
        pixels = np.hstack([image.read(places, (y, x), z)[:, 0] for z, y, x in boxes])
    require_finite(pixels, names)
    return {"pixels": pixels}
