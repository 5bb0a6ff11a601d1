"""The part of a panel that decodes images, and its accuracy on subjects that it never saw."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy.ndimage import gaussian_filter

from cisi_helpers.checks import dense_table
from cisi_helpers.errors import InputError
from cisi_helpers.names import match_names
from cisi_helpers.parallel import Progress, stage
from cisi_helpers.sensing.neural.image_decoder import ImageDecoder
from cisi_helpers.sensing.neural.pixels import BLOCK, blocks, costain_image
from cisi_helpers.sensing.panel.panel import Panel
from cisi_helpers.sensing.scores import pearson
from cisi_helpers.sensing.splitting import split_cells
from cisi_helpers.sensing.staining import Slide
from cisi_helpers.sensing.validation import Image, check_image

_HELD_OUT, _N_SPLITS = 0.25, 8


class ImageSplit(NamedTuple):
    """All images, those for training and those held out, and what was held out."""

    images: Sequence[Image]
    training: Sequence[Image]
    held_out: Sequence[Image]
    by: str


def split_images(
    cells: AnnData,
    images: Mapping[str, Image],
    proteins: list[str],
    context: list[str],
    random_state: int,
) -> ImageSplit:
    """Keep back a quarter of the subjects, else of the images, else of each image's rows."""
    if "image" not in cells.obs or not cells.obs["image"].isin(images).any():
        raise InputError("The cells need a column 'image' with the names of the `images=`.")
    channels = [*proteins, *context]
    images = {
        name: dict(zip(channels, check_image(image, channels, f"image {name!r}"), strict=True))
        for name, image in images.items()
    }
    everything = list(images.values())
    cells = cells[cells.obs["image"].isin(images), match_names(proteins, cells.var_names, "cells")]
    splits = [split_cells(cells, _HELD_OUT, None, random_state + i) for i in range(_N_SPLITS)]

    totals = dense_table(cells).sum()

    def rarest(side: AnnData) -> float:
        return (dense_table(side).sum() / totals).min()

    # A protein can be neither learnt nor scored on a side that lacks it.
    split = max(splits, key=lambda split: min(rarest(split.training), rarest(split.held_out)))
    if split.by != "cells":
        sides = (dict.fromkeys(side.obs["image"]) for side in split[:2])
        training, held_out = ([images[name] for name in names] for names in sides)
        return ImageSplit(everything, training, held_out, split.by)
    cut = [
        {name: np.split(plane, [int(len(plane) * (1 - _HELD_OUT))]) for name, plane in i.items()}
        for i in everything
    ]
    top, bottom = ([{name: parts[k] for name, parts in i.items()} for i in cut] for k in (0, 1))
    return ImageSplit(everything, top, bottom, "parts of the images")


def score_images(
    decoder: ImageDecoder,
    images: Iterable[Image],
    slide: Slide | str = "conjugate error",
    random_state: int = 0,
) -> pd.DataFrame:
    """Pearson's r of each protein, on simulated composites of single-protein images.

    Returns
    -------
    DataFrame
        "squares" are the means of 8 x 8 pixels, about a cell at 1 µm. "pixels" are smoothed by one
        pixel, as a viewer shows them. All images lie on the same slide.
    """
    parts: dict[str, list[np.ndarray]] = {"squares": [], "pixels": []}
    for image in images:
        truth, composites = costain_image(image, decoder.barcodes_, slide, random_state)
        pair = np.array([np.dstack(list(i.values())) for i in (truth, decoder.predict(composites))])
        smooth = gaussian_filter(pair, 1, axes=(1, 2))[:, ::3, ::3]
        for level, values in zip(parts, (blocks(pair, BLOCK), smooth), strict=True):
            parts[level].append(values.reshape(2, -1, pair.shape[-1]))
    scores = {level: pearson(*np.hstack(pairs, dtype=float)) for level, pairs in parts.items()}
    return pd.DataFrame(scores, decoder.barcodes_.columns)


def with_image_decoder(
    panel: Panel, decoder: ImageDecoder, split: ImageSplit, progress: Progress
) -> Panel:
    """Fit the decoder to all images, after a shorter trial without the held-out ones."""
    trial = replace(decoder, n_steps=max(1, decoder.n_steps // 5))
    trial.fit(split.training, progress=stage(progress, 0, 20))
    scores = [
        score_images(trial, split.held_out, slide).add_suffix(f", {slide}")
        for slide in ("shot noise", "conjugate error")
    ]
    decoder.fit(split.images, progress=stage(progress, 20, 100))
    note = (
        f"The accuracy of images is that of a shorter training, on held-out {split.by}. Their "
        "composites were simulated from the real images."
    )
    accuracy, notes = pd.concat(scores, axis=1), [*panel.notes, note]
    return replace(panel, image_decoder=decoder, image_accuracy=accuracy, notes=notes)
