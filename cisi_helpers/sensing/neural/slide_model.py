"""One account of a slide: which cells lie on it, and how each conjugate adds them to the channels.

The cells' proteins x follow a mixture of Student's t distributions, learnt from training cells.
The channels y = Mx + background + noise then follow such a mixture too, so both their likelihood
and the best guess of x given y have closed forms. Everything here is arrays, with cells (or
pixels) as rows, in the units in which they were given.
"""

from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np
from scipy.cluster.vq import vq

from cisi_helpers.sensing.neural.augmentation import Simulator, Variation, prominence, unitless

_DEGREES = 8.0  # of freedom: tails heavy enough to forgive a stray cell
_VARIATION, _BRIGHTNESS = Variation(tissue=0.35, jitter=0.15, titration=0), 0.3
_MOST_COMPONENTS, _CLUSTERED, _ROUNDS, _ROUND, _MEMORY = 310, 100_000, 60, 2500, 0.9
# Spare components, for populations that training lacked, turn one protein this bright.
_NOVEL_LEVELS, _NOVEL_SHARE, _NOVEL_SPREAD = (0.35, 1.0), 0.01, 0.15
# A protein with no cell of a quarter of the usual brightness may also join the commonest kinds.
_LACKING, _MOST_LACKING, _KINDS = 0.25, 3, 10
_STEPS, _BATCH, _RATE = 100, 400, 0.12
MOST_CELLS = _STEPS * _BATCH
# A tissue shifts all the cells of a component together, so they count as at most this many.
_INDEPENDENT_CELLS = 30
_PRIOR_CELLS = 100  # the training cells' weights count as this many cells
# Student's priors (scale, degrees of freedom) on what a slide changes, mostly as logarithms.
_PRIORS = {
    "brightness": (2, 99),
    "noise": (2, 99),
    "background": (1.5, 99),
    "channel": (0.1, 3),
    "protein": (0.3, 10),
    "conjugate": (0.15, 3),
}
_RESIDUAL = 0.04  # the error of a conjugate's strength that no fit removes
_FLOOR = 0.002  # the least variance of a channel, or cells without any ions would decide the fit
_SUSPECT = 0.2  # the probability of a lacking protein at which a cell is marked
_STRAY = 0.3  # a cell with less pull lies far outside every component


class Posterior(NamedTuple):
    """What a slide's model makes of some cells."""

    proteins: np.ndarray
    widths: np.ndarray  # how far each true value tends to lie from that
    novel: np.ndarray  # the probability of a population that training lacked
    unfamiliar: np.ndarray


class _Assignment(NamedTuple):
    """How points relate to the components. The first two are components x points."""

    shares: np.ndarray  # the posterior probability of each component
    pulls: np.ndarray  # below 1 for a point in a component's tail
    log_density: np.ndarray
    whitening: np.ndarray  # turns (point, 1) into precision @ (point - mean)


def _products(points: np.ndarray) -> np.ndarray:
    """The outer product of each (point, 1), in which all sums over a mixture are linear."""
    points = np.column_stack([points, np.ones(len(points))]).astype(np.float32)
    return (points[:, :, None] * points[:, None, :]).reshape(len(points), -1)


def _assign(
    products: np.ndarray, weights: np.ndarray, means: np.ndarray, covariances: np.ndarray
) -> _Assignment:
    n_components, size = means.shape
    centring = np.dstack([np.broadcast_to(np.eye(size), covariances.shape), -means])
    whitening = np.linalg.inv(covariances) @ centring
    forms = (centring.mT @ whitening).reshape(n_components, -1).astype(np.float32)
    pulls = (_DEGREES + size) / (_DEGREES + np.maximum(forms @ products.T, 0))
    peaks = np.log(weights) - np.linalg.slogdet(covariances)[1] / 2
    logs = peaks.astype(np.float32)[:, None] + (_DEGREES + size) / 2 * np.log(pulls)
    top = logs.max(axis=0)
    shares = np.exp(np.maximum(logs - top, -40))
    total = shares.sum(axis=0)
    return _Assignment(shares / total, pulls, top + np.log(total), whitening)


def _diagonal(rows: np.ndarray) -> np.ndarray:
    return rows[:, :, None] * np.eye(rows.shape[1])


def _fit_mixture(cells: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
    """Weights, means and covariances of varied unitless cells: k-means, then online EM."""
    size = cells.shape[1]
    simulator = Simulator(cells, prominence(cells)[:, 0].astype(float), _VARIATION, rng)
    varied = simulator.proteins(_CLUSTERED)
    varied *= rng.lognormal(0, _BRIGHTNESS, (_CLUSTERED, 1))
    # Large panels get fewer components and rounds, so that the time stays about the same.
    logs = np.log(varied + 0.5)
    centres, few = logs[: min(_MOST_COMPONENTS, 5000 // size)], logs[:8000]
    for _ in range(8):
        nearest = vq(few, centres)[0]
        centres = np.array([few[nearest == k].mean(axis=0) for k in np.unique(nearest)])
    nearest, padded = vq(logs, centres)[0], np.column_stack([varied, np.ones(_CLUSTERED)])
    clusters = [padded[nearest == k] for k in np.unique(nearest)]
    moments = np.array([cluster.T @ cluster for cluster in clusters]) / 4
    counts = moments[:, -1, -1]

    def mixture() -> list[np.ndarray]:
        means = moments[:, -1, :-1] / moments[:, -1, -1:]
        scatter = moments[:, :-1, :-1] - means[:, :, None] * moments[:, -1:, :-1]
        floor = _diagonal(0.002 + 0.1 * means**2 / (counts[:, None] + 1))
        return [counts / counts.sum(), means, scatter / counts[:, None, None] + floor]

    for _ in range(min(_ROUNDS, 4_000_000 // moments.size)):
        products = _products(varied[rng.integers(_CLUSTERED, size=_ROUND)])
        found = _assign(products, *mixture())
        fresh = (found.shares * found.pulls) @ products
        moments = _MEMORY * moments + fresh.reshape(moments.shape)
        counts = _MEMORY * counts + found.shares.sum(axis=1)
    weights, means, covariances = mixture()
    weights = weights / prominence(means)[:, 0]  # prominent cells were drawn more often
    return [weights / weights.sum(), means, covariances]


def _spare_components(cells: np.ndarray, units: np.ndarray) -> list[np.ndarray]:
    """Unitless populations that the cells may lack: means, covariances and ``spare``."""
    bright = np.quantile(cells, 0.995, axis=0) * units
    turned = np.diag(np.maximum(bright, np.median(bright)) / units)
    rest = _NOVEL_SPREAD * np.cov(np.minimum(cells, np.quantile(cells, 0.97, axis=0)).T)
    spares = [(cells.mean(axis=0) / 2, rest, row) for row in turned]
    lacking = bright < _LACKING * np.median(bright)
    kinds = np.where(lacking, 0, cells).argmax(axis=1)
    for kind in np.argsort(-np.bincount(kinds))[:_KINDS]:
        if len(members := cells[kinds == kind]) > 10:
            crowded = 1.3 * members.mean(axis=0), 2 * np.cov(members.T)  # as cells overlap
            for protein in np.argsort(bright)[: min(lacking.sum(), _MOST_LACKING)]:
                spares.append((*crowded, turned[protein]))
    spares = [(mean, cov, level * row) for level in _NOVEL_LEVELS for mean, cov, row in spares]
    means, covariances, added = map(np.array, zip(*spares, strict=True))
    covariances = covariances.reshape(*means.shape, -1) + _diagonal((0.4 * added) ** 2)
    return [means + added, covariances, np.where(added[:, lacking].any(axis=1), 2.0, 1.0)]


class SlideModel(NamedTuple):
    """A mixture of cells, and the way in which one slide measures them."""

    weights: np.ndarray
    spare: np.ndarray  # 1 if no training cell is of this kind; 2 if none even has its protein
    means: np.ndarray  # components x proteins
    covariances: np.ndarray  # components x proteins x proteins
    mixing: np.ndarray  # channels x proteins
    scales: np.ndarray  # each channel's usual value, which is the unit of the next two
    background: np.ndarray
    noise: np.ndarray  # the variance of a bright channel at its usual value
    doubt: np.ndarray  # the relative error of each conjugate's strength

    @classmethod
    def planned(cls, training: np.ndarray, mixing: np.ndarray, rng: np.random.Generator) -> Self:
        """What to expect of any slide, from cells x proteins and the planned mixing."""
        cells, units = unitless(training)
        weights, means, covariances = _fit_mixture(cells.astype(np.float32), rng)
        spare_means, spare_covariances, spare = _spare_components(cells, units)
        return cls(
            np.append(weights, np.full(len(spare), _NOVEL_SHARE / len(spare))),
            np.append(np.zeros(len(weights)), spare),
            np.concatenate([means, spare_means]) * units,
            np.concatenate([covariances, spare_covariances]) * np.outer(units, units),
            mixing,
            scales=mixing @ training.mean(axis=0),
            background=np.zeros(len(mixing)),
            noise=np.array(0.02),
            doubt=np.array(0.2),
        )

    @classmethod
    def among(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        """The model in the arrays of an adapted decoder."""
        return cls(*(arrays[f"slide_{name}"] for name in cls._fields))

    @property
    def dimness(self) -> np.ndarray:
        """How many times fewer ions each channel has than a bright one, and at least 1.

        Counting noise and stray ions weigh that much more in it. A model that does not allow for
        this explains a nearly empty channel by the death of its conjugates.
        """
        return (np.quantile(self.scales, 0.75, method="lower") / self.scales).clip(min=1)

    def as_bright_as(self, channels: np.ndarray) -> Self:
        """The same slide in the unit, or at the brightness, of these cells x channels."""
        # Sorted, so that every order of the channels gets the same unit and is judged alike.
        ratios = np.sort(channels.mean(axis=0)) / np.sort(self.scales)
        gain = np.median(ratios[ratios > 0])
        return self._replace(mixing=gain * self.mixing, scales=gain * self.scales)

    def _measured(self) -> list[np.ndarray]:
        """The components' unitless channels: means, covariances, and those with the proteins."""
        mixing = self.mixing / self.scales[:, None]
        means, cross = self.means @ mixing.T + self.background, mixing @ self.covariances
        dimness = self.dimness
        noise = self.noise * dimness * np.abs(means) + _FLOOR * dimness**2
        noise += (self.doubt * self.means) ** 2 @ mixing.T**2
        return [means, cross @ mixing.T + _diagonal(noise), cross]

    def log_density(self, channels: np.ndarray) -> np.ndarray:
        """The log-likelihood of each of cells x channels, up to a constant."""
        found = _assign(_products(channels / self.scales), self.weights, *self._measured()[:2])
        return found.log_density - np.log(self.scales).sum()

    def fit(self, channels: np.ndarray) -> Self:
        """The most probable slide for these cells x channels, which must be in random order.

        Adam climbs the log posterior of the factors in ``_PRIORS``, while the mixture's weights
        follow the cells' shares. With few cells the priors keep everything near the plan.
        """
        start = self.as_bright_as(channels)._replace(doubt=np.array(_RESIDUAL))
        (n_channels, n_proteins), (rows, columns) = self.mixing.shape, np.nonzero(self.mixing)
        sizes = [1, 1, n_channels, n_channels, n_proteins, len(rows)]
        spread, degrees = np.repeat(list(_PRIORS.values()), sizes, axis=0).T
        n_cells, batch = len(channels), min(len(channels), _BATCH)
        counts = n_cells * self.weights
        values, drift, power = np.zeros((3, sum(sizes)))
        model, dimness = start, start.dimness
        for step in range(_STEPS):
            cells = channels[np.arange(step * batch, (step + 1) * batch) % n_cells]
            seen, slopes = model._slopes(cells, n_cells / batch, counts)
            slopes -= (degrees + 1) * values / (degrees * spread**2 + values**2)
            drift, power = 0.7 * drift + 0.3 * slopes, 0.9 * power + 0.1 * slopes**2
            rate = _RATE * min(1, 1.5 * (1 - step / _STEPS))
            values += rate * drift / (np.sqrt(power) + 1e-8)
            counts = 0.7 * counts + 0.3 * seen
            level, noise, haze, channel, protein, own = np.split(values, np.cumsum(sizes)[:-1])
            mixing = start.mixing.copy()
            mixing[rows, columns] *= np.exp(level + channel[rows] + protein[columns] + own)
            model = start._replace(
                weights=(counts + _PRIOR_CELLS * self.weights) / (n_cells + _PRIOR_CELLS),
                mixing=mixing,
                background=0.2 * dimness * haze,
                noise=start.noise * np.exp(noise[0]),
            )
        return model

    def _slopes(self, cells: np.ndarray, each: float, counts: np.ndarray) -> list[np.ndarray]:
        """Cells per component, and the likelihood's gradient. A cell stands for ``each``."""
        means, covariances, cross = self._measured()
        products = _products(cells / self.scales)
        shares, pulls, _, whitening = _assign(products, self.weights, means, covariances)
        seen, size = each * shares.sum(axis=1), len(self.scales) + 1
        misses = whitening @ (each * (shares * pulls) @ products).reshape(-1, size, size)
        trust = 1 / (1 + counts[:, None, None] / _INDEPENDENT_CELLS)
        # By the covariances and the means first, then by the chain rule.
        wider = trust * (misses @ whitening.mT - seen[:, None, None] * whitening[:, :, :-1]) / 2
        noisier = np.einsum("kcc->kc", wider) * (dimness := self.dimness)
        higher = (trust * misses)[:, :, -1] + self.noise * noisier
        mixing = self.mixing / self.scales[:, None]
        stronger = mixing * (2 * (wider @ cross).sum(axis=0) + higher.T @ self.means)
        slopes = [
            [stronger.sum(), self.noise * (noisier * np.abs(means)).sum()],
            0.2 * dimness * higher.sum(axis=0),
            stronger.sum(axis=1),
            stronger.sum(axis=0),
            stronger[np.nonzero(mixing)],
        ]
        return [seen, np.concatenate(slopes)]

    def posterior(self, channels: np.ndarray, spread: bool = False) -> Posterior:
        """Decode cells x channels. Without ``spread`` the widths stay zero, which is quicker."""
        means, covariances, cross = self._measured()
        products = _products(channels / self.scales)
        shares, pulls, _, whitening = _assign(products, self.weights, means, covariances)
        # Each component decodes linearly: x = mean + cross' precision (y - its mean).
        linear, padded = cross.mT @ whitening, products[:, -len(self.scales) - 1 :]
        linear[:, :, -1] += self.means
        linear = linear.astype(np.float32)
        proteins = np.einsum("ipc,ic->ip", np.tensordot(shares, linear, (0, 0)), padded)
        spare = self.spare > 0
        novel = shares[spare].sum(axis=0)
        # Being common on this slide helps to decode a cell, but does not make it less familiar.
        rarity = _NOVEL_SHARE / spare.sum() / self.weights[spare]
        strange = rarity.clip(max=1) @ shares[spare] > 1 - novel
        strange |= shares[self.spare == 2].sum(axis=0) > _SUSPECT
        stray = np.einsum("ki,ki->i", shares, pulls) < _STRAY
        widths = np.zeros_like(proteins)
        if spread:
            left = np.einsum("kpp->kp", self.covariances - linear[:, :, :-1] @ cross).clip(min=0)
            for k, rows in enumerate(map(np.flatnonzero, shares > 0.01)):
                misses = padded[rows] @ linear[k].T - proteins[rows]
                variances = misses**2 + left[k] / pulls[k, rows, None]
                widths[rows] += shares[k, rows, None] * np.sqrt(variances)
        return Posterior(proteins.clip(min=0), widths, novel, strange | stray)
