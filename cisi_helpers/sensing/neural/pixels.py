"""Simulated composites of real images, to learn from and to score on.

The ions that one antibody left in a pixel are sent to its channels at random. If counting is a
Poisson process, that gives just what the instrument would have counted in those channels.
"""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.ndimage import uniform_filter

from cisi_helpers.errors import InputError, listing
from cisi_helpers.sensing.neural.augmentation import Variation
from cisi_helpers.sensing.staining import Slide, named_slide
from cisi_helpers.sensing.validation import (
    Image,
    check_barcodes,
    check_composites,
    check_image,
)

CROP, BLOCK = 24, 8  # in pixels: the side of a training crop, and of a square as large as a cell
MOST_PIXELS = 200_000_000
VARIATION = Variation(
    overlap=0.3, titration=0.22, conjugates=0.17, brightness=0.15, background=0.06
)
_PASTED, _DROPPED, _THINNED = 0.6, 0.03, 0.5  # shares of crops, of their proteins, and of crops
_CONTEXT_SPREAD = 0.7


def blocks(pixels: np.ndarray, side: int = BLOCK) -> np.ndarray:
    """The means of whole squares of (..., Y, X, channels), in NumPy or JAX."""
    *lead, height, width, depth = pixels.shape
    rows, columns = height // side, width // side
    whole = pixels[..., : rows * side, : columns * side, :]
    return whole.reshape(*lead, rows, side, columns, side, depth).mean(axis=(-4, -2))


def value_of_a_count(planes: Iterable[np.ndarray]) -> float:
    """1 for ion counts. For fluorescence, the value that varies as much as one photon would."""
    rows = [plane[:: max(1, len(plane) // 32)].astype(float).clip(min=0) for plane in planes]
    values = np.concatenate([part.ravel() for part in rows])
    if not values.any() or (
        np.mean(values == 0) > 0.05 and 0.5 <= np.quantile(values[values > 0], 0.05) < 1.5
    ):
        return 1.0
    # Between neighbours of one brightness, (a - b)^2 / (a + b) is chi-squared times that value.
    pairs = np.hstack([[part[:, 1:].ravel(), part[:, :-1].ravel()] for part in rows])
    first, second = pairs[:, pairs.any(axis=0)]
    noise = np.median((first - second) ** 2 / (first + second)) / 0.455
    return float(max(noise, np.quantile(values, 0.999) / 1000, values.max() / 60_000))


def split_ions(counts: np.ndarray, chances: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Send slides x pixels x proteins to channels, by the chances slides x proteins x channels.

    Ions are lost where a protein's chances add up to less than 1. ``counts`` is rounded in place.
    """
    from cisi_helpers.sensing.neural._ions import scatter  # decoding needs no numba

    n_slides, n_proteins, n_channels = chances.shape
    edges = np.round(256 * chances.cumsum(axis=2)).astype(int)
    sizes = np.diff(edges, prepend=0, append=256)
    lots = np.tile(np.arange(n_channels + 1, dtype=np.uint8), n_slides * n_proteins)
    lots = lots.repeat(sizes.ravel()).reshape(n_slides, n_proteins, 256)
    return scatter(counts, chances, lots, np.uint64(rng.integers(2**63)))


def costain_image(
    image: Image,
    barcodes: pd.DataFrame,
    slide: Slide | str = "conjugate error",
    random_state: int | np.random.Generator | None = None,
) -> tuple[dict[Hashable, np.ndarray], dict[Hashable, np.ndarray]]:
    """Simulate the composites of a real image, ion by ion, as :func:`costain` does for cells.

    Parameters
    ----------
    image : mapping from name to (Y, X) array
        Single-protein channels, with their own noise.
    barcodes : DataFrame, channels x proteins
    slide : Slide or str
        Ions are always counted. A background is a share of each channel's mean.
    random_state : int, Generator or None
        Images with the same seed lie on the same slide.

    Returns
    -------
    truth : dict
        The barcodes' proteins, as bright as they are on this slide.
    composites : dict
        The barcodes' channels, and the image's other channels unchanged.
    """
    slide, barcodes = named_slide(slide), check_barcodes(barcodes)
    planes, rng = check_image(image, barcodes.columns), np.random.default_rng(random_state)
    strengths = slide.brightness * rng.lognormal(0, slide.titration, len(planes))
    mixing = (barcodes * rng.lognormal(0, slide.conjugate_error, barcodes.shape) * strengths).T
    gains, unit = mixing.sum(axis=1).clip(lower=1).to_numpy(), value_of_a_count(planes)
    counts = (np.stack(planes, axis=-1).clip(min=0) * (gains / unit)).astype(np.float32)
    chances = mixing.to_numpy() / gains[:, None]
    channels = split_ions(counts.reshape(1, -1, len(planes)), chances[None], rng)[0]
    if slide.background:
        channels += rng.poisson(slide.background * channels.mean(axis=0), channels.shape)
    mixed = unit * channels.T.reshape(-1, *planes[0].shape)
    truth = [np.float32(gain) * plane for gain, plane in zip(strengths, planes, strict=True)]
    others = {name: plane for name, plane in image.items() if name not in barcodes.columns}
    return dict(zip(barcodes.columns, truth, strict=True)), others | dict(
        zip(barcodes.index, mixed, strict=True)
    )


class Crops(NamedTuple):
    """Simulated crops, as crops x Y x X x channels. The truth is ``proteins * counted``."""

    channels: np.ndarray
    context: np.ndarray
    proteins: np.ndarray
    counted: np.ndarray  # crops x proteins: the share of ions that reached a channel
    weights: np.ndarray


class PixelSimulator:
    """Draws crops of training images, most often where rare proteins are, and varies them.

    Proteins are held as counts of ``unit``, and the context in units of its ``context_scales``.
    """

    def __init__(
        self,
        images: Sequence[Image] | Image,
        proteins: Sequence[Hashable],
        context: Sequence[Hashable],
        rng: np.random.Generator,
    ):
        self.rng, self.n_proteins = rng, len(proteins)
        names, images = [*proteins, *context], [images] if isinstance(images, Mapping) else images
        fields = [
            check_image(image, names, f"training image {number}")
            for number, image in enumerate(images, 1)
        ]
        if not 0 < (n_pixels := sum(planes[0].size for planes in fields)) <= MOST_PIXELS:
            raise InputError(
                f"Training takes from one image up to {MOST_PIXELS:,} pixels in all, and these "
                f"have {n_pixels:,}. Give some crops of each subject."
            )
        sums = np.sum([[plane.sum(dtype=float) for plane in planes] for planes in fields], axis=0)
        if broken := [n for n, total in zip(names, sums, strict=True) if not np.isfinite(total)]:
            raise InputError(f"The training images hold NaN or infinity in {listing(broken)}.")
        sample = np.hstack([[plane[::5, ::5].ravel() for plane in planes] for planes in fields])
        check_composites(pd.DataFrame(sample.T, columns=names), names)
        if empty := [name for name, total in zip(names, sums, strict=True) if total <= 0]:
            raise InputError(
                f"These channels are zero in every training image: {listing(empty)}. Leave them "
                "out, or add images that show them."
            )
        self.unit = value_of_a_count(p for planes in fields for p in planes[: len(proteins)])
        self.emptiness = np.mean(sample[: len(proteins)] < self.unit / 2)
        self.context_scales = sums[len(proteins) :] / n_pixels
        units = np.append(np.full(len(proteins), self.unit), self.context_scales)

        # All pixels lie in one table, so that a crop is a list of its rows.
        shapes = np.maximum([planes[0].shape for planes in fields], CROP)
        starts = np.append(0, shapes.prod(axis=1).cumsum())
        self.pixels = np.empty((starts[-1], len(names)), np.float16)
        means, places = [], []
        for planes, shape, start in zip(fields, shapes, starts, strict=False):
            pixels = np.stack(planes, axis=-1, dtype=np.float32) / units.astype(np.float32)
            lacking = [*((0, more) for more in shape - planes[0].shape), (0, 0)]
            pixels = np.pad(pixels.clip(0, 60_000), lacking, "symmetric")
            self.pixels[start : start + shape.prod()] = pixels.reshape(-1, len(names))
            means.append(blocks(pixels[..., : len(proteins)]))
            corners = np.argwhere(np.ones(means[-1].shape[:2])) * BLOCK - (CROP - BLOCK) // 2
            places.append(np.hstack([corners, np.tile([*shape, start], (len(corners), 1))]))
        self.places = np.concatenate(places)  # a crop's corner, and its image's shape and start
        squares = np.concatenate([part.reshape(-1, len(proteins)) for part in means])
        self.means = np.maximum(squares.mean(axis=0), 1e-6)
        self.variances = np.maximum(squares.var(axis=0), 0.05 * self.means**2)
        around = [uniform_filter(part**2, (3, 3, 1)).reshape(-1, len(proteins)) for part in means]
        energies = np.concatenate(around).clip(min=0) / self.variances
        self.frequencies = (energies.mean(axis=1, dtype=float) + 0.02) ** 0.75
        self.frequencies /= self.frequencies.mean()
        # For all proteins and then for each, the running total of the crops' chances.
        self.totals = np.vstack([self.frequencies, energies.T**0.7]).cumsum(axis=1)

    def _draw(self, proteins: Iterable[int]) -> tuple[np.ndarray, np.ndarray]:
        """Places that are rich in these proteins (-1 for any), and their rows, turned at random."""
        rng, steps = self.rng, np.arange(CROP)
        totals = [self.totals[protein + 1] for protein in proteins]
        chosen = np.array([row.searchsorted(rng.random() * row[-1]) for row in totals], int)
        corners, shapes, start = np.split(self.places[chosen], [2, 4], axis=1)
        corners = (corners + rng.integers(-4, 5, corners.shape)).clip(0, shapes - CROP)
        flips = rng.random((3, len(chosen), 1)) < 0.5
        down = (corners[:, :1] + np.where(flips[0], steps, steps[::-1])) * shapes[:, 1:] + start
        across = corners[:, 1:] + np.where(flips[1], steps, steps[::-1])
        first, second = np.where(flips[2], [down, across], [across, down])
        return chosen, first[:, :, None] + second[:, None, :]

    def tissue(self, n_crops: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Proteins and context as other tissues might give them, and how often such crops come."""
        rng, n_proteins = self.rng, self.n_proteins
        chosen, rows = self._draw([-1] * n_crops)
        pixels = self.pixels.take(rows, axis=0).astype(np.float32)
        # Overlaid and pasted proteins meet in new ways. In dense tissue they meet anyway.
        overlaid = np.flatnonzero(rng.random(n_crops) < VARIATION.overlap * self.emptiness**4)
        pixels[overlaid] += pixels[overlaid - 1] * rng.random((len(overlaid), 1, 1, 1), np.float32)
        pasted = np.flatnonzero(rng.random(n_crops) < _PASTED * self.emptiness**2)
        which = rng.integers(n_proteins, size=len(pasted))
        patches = self.pixels[self._draw(which)[1], which[:, None, None]]
        pixels[pasted, ..., which] += patches * rng.random((len(pasted), 1, 1), np.float32)
        spreads = np.full(pixels.shape[-1], _CONTEXT_SPREAD)
        spreads[:n_proteins] = VARIATION.titration
        gains = rng.lognormal(rng.normal(0, VARIATION.brightness, (n_crops, 1)), spreads)
        # A protein that is sometimes dropped cannot be guessed from the others.
        gains[:, :n_proteins] *= rng.random((n_crops, n_proteins)) > _DROPPED
        factors = gains.astype(np.float32)[:, None, None]
        proteins, context = (
            pixels[..., part] * factors[..., part] for part in np.s_[:n_proteins, n_proteins:]
        )
        return proteins, context, self.frequencies[chosen]

    def measure(self, n_crops: int, mixing: np.ndarray) -> Crops:
        """New crops, each on a slide of its own. ``mixing`` is channels x proteins."""
        rng, (proteins, context, frequencies) = self.rng, self.tissue(n_crops)
        gains = mixing.sum(axis=0)
        proteins *= gains
        chances = VARIATION.mixings(mixing / gains, n_crops, rng)
        counted = np.where(rng.random(n_crops) < _THINNED, rng.uniform(0.4, 1, n_crops), 1)
        chances *= counted[:, None, None]
        chances /= chances.sum(axis=2, keepdims=True).clip(min=1)
        channels = split_ions(proteins.reshape(n_crops, CROP**2, -1), chances, rng)
        # Stray ions are few in sparse tissue, and a haze where the tissue is bright.
        haze = VARIATION.background * max(1, (mixing @ self.means).mean() / 2) ** 0.5
        n_stray = rng.poisson(channels[0].size * haze * rng.random(n_crops) ** 3)
        crops = np.arange(n_crops).repeat(n_stray)
        channels[crops, *(rng.integers(size, size=len(crops)) for size in channels.shape[1:])] += 1
        # Rare proteins are drawn often, and half of that favour is taken back.
        weights = (frequencies**-0.5 / np.sqrt(self.frequencies).mean()).astype(np.float32)
        channels = channels.reshape(n_crops, CROP, CROP, -1)
        return Crops(channels, context, proteins, chances.sum(axis=2), weights)
