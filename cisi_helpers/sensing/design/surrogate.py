"""A model of the learned decoders that scores barcodes without any training.

The cells' directions are modelled as a mixture of angular Gaussians. Barcodes map each component
to another such Gaussian, so the best decoder under the model has a closed form: a weighted mean of
one linear decoder per component. With second moments S_k and barcodes A,

    x(y) = sum over k of P(k | y) S_k A' (A S_k A')^-1 y.

For images, patches of 2 x 2 pixels take the place of cells. They hold fewer proteins and fewer
ions, and their surroundings hint at their component, whatever the barcodes are.
"""

from typing import NamedTuple

import numpy as np
from scipy.ndimage import gaussian_filter, uniform_filter

from cisi_helpers.sensing.neural.augmentation import (
    Simulator,
    Variation,
    prominence,
    unitless,
    variances,
)
from cisi_helpers.sensing.neural.pixels import PixelSimulator, blocks

_N_COMPONENTS, _N_FITTED, _N_ROUNDS, N_TEST_CELLS = 32, 8000, 15, 2048
# Barcodes cannot be changed later, so they must suit cells far from the training data.
_VARIATION = Variation(overlap=0.8, jitter=0.55)
_NOISE = 0.04  # of each channel, as a share of its value
_FLOOR = 1e-3

_PATCH, _N_CROPS, _PATCH_COMPONENTS, _N_TEST_PATCHES = 2, 5000, 64, 8192
_COUNTING = 0.06  # the share of a patch's counting variance that is left in the mean of a cell
_PATCH_NOISE, _PATCH_POWER = 0.16, 2.0


class PatchTerms(NamedTuple):
    """What only the patches of an image have."""

    hints: np.ndarray  # components x patches: the log-likelihood of a patch's looks
    jolts: np.ndarray  # channels x patches: counting noise, over the root of the channel's value
    spreads: np.ndarray  # components x proteins: counting variance, before mixing


class Surrogate(NamedTuple):
    """The fitted mixture, and the test cells on which barcodes are judged."""

    moments: np.ndarray  # components x proteins x proteins
    priors: np.ndarray
    cells: np.ndarray  # proteins x cells, of unit length
    noise: np.ndarray  # channels x cells, as factors
    scales: np.ndarray  # of the proteins, since a bright one drowns its channel's others
    energies: np.ndarray  # the squared error of each protein if it were decoded as a constant
    power: float = 2.5  # of the mean of the proteins' errors: the worst count for more
    patches: PatchTerms | None = None


def _by_error(
    points: np.ndarray, drawn: np.ndarray, n_points: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Rows and their lengths, as often as they add to a squared error, not as they were drawn."""
    lengths = np.linalg.norm(points, axis=1)
    frequencies = lengths**2 / drawn
    chosen = rng.choice(len(points), n_points, p=frequencies / frequencies.sum())
    return chosen, lengths[chosen, None]


def _fit_mixture(points: np.ndarray, n_components: int) -> tuple[np.ndarray, np.ndarray]:
    """Second moments, and points x components, by expectation-maximisation."""
    n_proteins, log_densities = points.shape[1], 20 * points @ points[:n_components].T
    distances = np.ones_like(log_densities)
    for _ in range(_N_ROUNDS):
        responsibilities = np.exp(log_densities - log_densities.max(axis=1, keepdims=True)) + 1e-9
        responsibilities /= responsibilities.sum(axis=1, keepdims=True)
        priors = responsibilities.mean(axis=0)
        pulls = responsibilities / distances
        moments = np.stack([(points.T * pull) @ points for pull in pulls.T])
        moments /= np.trace(moments, axis1=1, axis2=2)[:, None, None]
        moments += _FLOOR / n_proteins * np.eye(n_proteins)
        inverses, log_volumes = np.linalg.inv(moments), np.linalg.slogdet(moments)[1]
        distances = np.stack([np.einsum("ij,ij->i", points @ each, points) for each in inverses], 1)
        log_densities = np.log(priors) - (log_volumes + n_proteins * np.log(distances)) / 2
    return moments, responsibilities


def cell_surrogate(training: np.ndarray, n_channels: int, rng: np.random.Generator) -> Surrogate:
    """Fit the mixture to varied copies of cells x proteins."""
    cells, scales = unitless(training)

    def directions(n_cells: int) -> np.ndarray:
        varied = Simulator(cells, prominence(cells)[:, 0], _VARIATION, rng).proteins(8 * n_cells)
        chosen, lengths = _by_error(varied, prominence(varied)[:, 0], n_cells, rng)
        return varied[chosen] / lengths

    moments, responsibilities = _fit_mixture(directions(_N_FITTED), _N_COMPONENTS)
    tests = directions(N_TEST_CELLS).T.astype(np.float32, "C")
    noise = rng.lognormal(0, _NOISE, (n_channels, N_TEST_CELLS)).astype(np.float32)
    energies = (tests**2).sum(axis=1) * variances(cells) + 1e-9
    priors = responsibilities.mean(axis=0)
    return Surrogate(moments, priors, tests, noise, scales / scales.max(), energies)


def _looks(proteins: np.ndarray, context: np.ndarray) -> np.ndarray:
    """What any barcodes leave visible: all ions together at four scales, and the context at two."""
    total = proteins.sum(axis=-1, keepdims=True)
    parts = [total, np.abs(total - uniform_filter(total, 3, axes=(1, 2)))]
    for pixels, width in (total, 2), (total, 5), (context, 1), (context, 4):
        parts.append(gaussian_filter(pixels, width, axes=(1, 2)))
    return np.concatenate(parts, axis=-1)


def patch_surrogate(simulator: PixelSimulator, n_channels: int) -> Surrogate:
    """Fit the mixture to patches of varied training images."""
    rng, (proteins, context, frequencies) = simulator.rng, simulator.tissue(_N_CROPS)
    patches, looks = (
        blocks(pixels, _PATCH).reshape(-1, pixels.shape[-1])
        for pixels in (proteins, _looks(proteins, context))
    )
    drawn = frequencies.repeat(len(patches) // _N_CROPS)
    powers = np.average(patches**2, axis=0, weights=1 / drawn) + 1e-9
    # Halfway to a cell's spread: part of a patch's error is noise, which a cell averages out.
    scales = (powers * simulator.variances) ** 0.25
    chosen, lengths = _by_error(patches / scales, drawn, _N_TEST_PATCHES + 2 * _N_FITTED, rng)
    points, looks = patches[chosen] / scales / lengths, looks[chosen]
    looks = np.log(looks + 0.3 * looks.mean(axis=0) + 1e-6)
    looks = looks / (looks.std(axis=0) + 1e-6) + 0.3 * rng.standard_normal(looks.shape)
    counting = _COUNTING / (lengths * _PATCH**2)

    tests, fitted = np.s_[:_N_TEST_PATCHES, _N_TEST_PATCHES:]
    moments, responsibilities = _fit_mixture(points[fitted], _PATCH_COMPONENTS)
    shares, hints = (responsibilities / responsibilities.sum(axis=0)).T, []
    for share in shares:
        spread = np.cov(looks[fitted].T, aweights=share, ddof=0) + 0.05 * np.eye(looks.shape[1])
        misses = looks[tests] - share @ looks[fitted]
        distances = np.einsum("ij,ij->i", misses @ np.linalg.inv(spread), misses)
        hints.append(-(distances + np.linalg.slogdet(spread)[1]) / 2)
    noise, jolts = rng.standard_normal((2, n_channels, _N_TEST_PATCHES), np.float32)
    jolts *= np.sqrt(counting[tests, 0])
    terms = PatchTerms(np.array(hints, np.float32), jolts, shares @ (points * counting)[fitted])
    cells = points[tests].T.astype(np.float32, "C")
    energies, priors = (cells**2).sum(axis=1) * scales**2 / powers, responsibilities.mean(axis=0)
    noise = np.exp(_PATCH_NOISE * noise)
    return Surrogate(moments, priors, cells, noise, scales, energies + 1e-9, _PATCH_POWER, terms)


def squared_errors(model: Surrogate, mixing: np.ndarray, cells: slice = slice(None)) -> np.ndarray:
    """Each protein's squared error, summed over some test cells, for channels x proteins."""
    n_channels, n_proteins = mixing.shape
    truth, mixing, patches = model.cells[:, cells], mixing * model.scales, model.patches
    measured = mixing.astype(np.float32) @ truth * model.noise[:, cells]

    # Each component's whitener turns the channels into independent units of variance 1.
    cross, noise = mixing @ model.moments, _PATCH_NOISE if patches else _NOISE
    covariances = cross @ mixing.T * (1 + noise**2 * np.eye(n_channels))
    if patches:
        measured += np.sqrt(measured) * patches.jolts[:, cells]
        covariances += (patches.spreads @ mixing.T)[:, :, None] * np.eye(n_channels)
    whiteners = np.linalg.inv(np.linalg.cholesky(covariances))
    units = whiteners.reshape(-1, n_channels).astype(np.float32) @ measured
    units = units.reshape(len(whiteners), n_channels, -1)

    logs = -n_channels / 2 * np.log(np.einsum("kci,kci->ki", units, units))
    logs += (np.log(model.priors) + np.log(np.einsum("kcc->kc", whiteners)).sum(axis=1))[:, None]
    if patches:
        logs += patches.hints[:, cells]
    posteriors = np.exp(np.maximum(logs - logs.max(axis=0), -30))
    units *= (posteriors / posteriors.sum(axis=0))[:, None]

    gains = (whiteners @ cross).reshape(-1, n_proteins).astype(np.float32)
    misses = np.maximum(gains.T @ units.reshape(len(gains), -1), 0) - truth
    return np.einsum("pi,pi->p", misses, misses).astype(float)
