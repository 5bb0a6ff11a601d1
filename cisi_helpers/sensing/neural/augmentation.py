"""Endless simulated measurements of the training cells, to learn from.

Everything here is free of units: each protein has a root mean square of 1 in the training cells,
and each channel a mean of 1.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

_CELLS_PER_SLIDE = 16
_MOST_LOG_SHIFT = 2.0
_POOL = 2**21


@dataclass(frozen=True)
class Variation:
    """How far simulated cells and slides stray from the training data.

    Spreads are log-normal SDs. Titration and conjugate errors are multiplied by a random severity,
    so that most slides are nearly right and a few are far off.
    """

    overlap: float = 0.4  # the share of cells that take in part of another, as in segmentation
    tissue: float = 0.55  # moves related proteins together, as another tissue would
    jitter: float = 0.07  # moves each protein by itself
    titration: float = 0.17
    conjugates: float = 0.06
    brightness: float = 0.8
    background: float = 0.15  # at its worst, as a share of a channel's mean
    counts: float = 70.0  # the ions or photons behind a channel's mean value, on a typical slide
    counts_spread: float = 0.8

    def mixings(self, mixing: np.ndarray, n_slides: int, rng: np.random.Generator) -> np.ndarray:
        """Slides x proteins x channels: the mixing, with each slide's conjugate errors."""
        severity = rng.standard_normal((n_slides, 1, 1), np.float32)
        errors = rng.standard_normal((n_slides, *mixing.T.shape), np.float32)
        return mixing.T * np.exp(self.conjugates * severity * errors)


class Examples(NamedTuple):
    """Simulated cells. The truth is ``proteins * brightness``."""

    channels: np.ndarray
    proteins: np.ndarray
    brightness: np.ndarray


def unitless(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Cells with each protein at a root mean square of 1, and the scales that were divided out."""
    scales = np.sqrt((values**2).mean(axis=0))
    return values / scales, scales


def variances(cells: np.ndarray) -> np.ndarray:
    """The error of decoding each protein as a constant. A flat protein must not dominate."""
    return np.maximum(cells.var(axis=0), 0.05)


def prominence(cells: np.ndarray) -> np.ndarray:
    """How strongly each cell bears on Pearson's r, which a few bright cells dominate."""
    return (cells * cells).mean(axis=-1, keepdims=True) ** 0.5 + 0.25


@dataclass(eq=False, repr=False)
class Simulator:
    """Draws the given cells in proportion to ``frequencies``, and varies and measures them."""

    cells: np.ndarray
    frequencies: np.ndarray
    variation: Variation
    rng: np.random.Generator

    def __post_init__(self) -> None:
        cells, shares = self.cells, self.frequencies / self.frequencies.sum()
        self.pool = np.repeat(np.arange(len(cells)), self.rng.multinomial(_POOL, shares))
        logs = np.log1p(cells, dtype=float)
        covariance = np.atleast_2d(np.cov(logs.T)) + 1e-6 * np.eye(cells.shape[1])
        root = np.linalg.cholesky(covariance).T
        self.correlation_root = (root / np.linalg.norm(root, axis=0)).astype(cells.dtype)

    def _normal(self, *shape: int) -> np.ndarray:
        return self.rng.standard_normal(shape, self.cells.dtype)

    def proteins(self, n_cells: int) -> np.ndarray:
        """New cells, as other tissues and other titrations might give them."""
        variation, cells = self.variation, self.cells[self.rng.choice(self.pool, n_cells)]
        overlaps, shares = self.rng.random((2, n_cells, 1), cells.dtype)
        cells += (overlaps < variation.overlap) * shares * np.roll(cells, 1, axis=0)
        spread = np.hypot(variation.jitter, variation.titration * self._normal(n_cells, 1))
        shifts = spread * self._normal(*cells.shape)
        shifts += variation.tissue * self._normal(*cells.shape) @ self.correlation_root
        return cells * np.exp(shifts.clip(-_MOST_LOG_SHIFT, _MOST_LOG_SHIFT))

    def measure(self, n_cells: int, mixing: np.ndarray) -> Examples:
        """New cells on many random slides. Their number must be a multiple of 16."""
        variation, normal, proteins = self.variation, self._normal, self.proteins(n_cells)
        n_slides, n_channels = n_cells // _CELLS_PER_SLIDE, len(mixing)
        mixings = variation.mixings(mixing, n_slides, self.rng)
        signal = proteins.reshape(n_slides, _CELLS_PER_SLIDE, -1) @ mixings
        haze = variation.background * self.rng.random((n_slides, 1, 1), np.float32) ** 3
        signal = (signal + haze * np.abs(normal(n_slides, 1, n_channels))).reshape(n_cells, -1)
        brightness = np.exp(variation.brightness * normal(n_cells, 1))
        counts = variation.counts * np.exp(variation.counts_spread * normal(n_cells, 1))
        signal += np.sqrt(signal / (counts * brightness)) * normal(n_cells, n_channels)
        return Examples(np.maximum(signal, 0) * brightness, proteins, brightness)
