"""The trained network with its two calibrations, on unitless channels, in NumPy."""

import numpy as np

from cisi_helpers.sensing.barcodes import direct_pairs
from cisi_helpers.sensing.learning import network
from cisi_helpers.sensing.learning.examples import Examples, Variation

# Calibration uses ordinary cells, on slides whose conjugates are realistically off.
ORDINARY = Variation(
    overlap=0, tissue=0.2, jitter=0.3, titration=0, conjugates=0.22, brightness=0.2
)
_COVERAGES = np.linspace(0, 1, 201)
_MATCHED = np.array([0.2, 0.4, 0.6, 0.7, 0.8, 0.9, 0.93, 0.96, 0.98, 0.99, 0.997, 0.9995])
# Gains are tabulated on the square root of the estimate.
_N_KNOTS, _KNOTS_PER_ROOT = 128, 16
_LEAST_GAIN, _MOST_GAIN = 0.9, 1.25


def array_shapes(n_channels: int, n_proteins: int) -> dict[str, tuple[int, ...]]:
    """The arrays that make up a fitted model."""
    return network.weight_shapes(n_channels, n_proteins) | {
        "protein_scales": (n_proteins,),
        "channel_scales": (n_channels,),
        "gains": (n_proteins, _N_KNOTS),
        "reach": (n_proteins, len(_COVERAGES)),
    }


class Model:
    """A view of the fitted ``arrays``, which the ``calibrate`` methods add to."""

    def __init__(self, arrays: dict[str, np.ndarray], barcodes: np.ndarray):
        self.arrays = arrays
        mixing = barcodes * arrays["protein_scales"] / arrays["channel_scales"][:, None]
        self.mixing = np.ascontiguousarray(mixing, np.float32)
        self.direct_channels, self.direct_proteins = direct_pairs(barcodes)

    def _decode(self, state: np.ndarray, channels: np.ndarray) -> np.ndarray:
        decoded = network.estimate(np, self.arrays, state, channels, self.mixing)
        gains = self.arrays["gains"].ravel()
        place = np.fmin(np.sqrt(decoded) * _KNOTS_PER_ROOT, _N_KNOTS - 2)
        whole = np.floor(place)
        knots = whole.astype(np.intp) + np.arange(0, len(gains), _N_KNOTS)
        lower = gains.take(knots)
        decoded *= lower + (place - whole) * (gains[1:].take(knots) - lower)
        direct = self.direct_channels, self.direct_proteins
        decoded[:, self.direct_proteins] = channels[:, self.direct_channels] / self.mixing[direct]
        return decoded

    def decode(self, channels: np.ndarray) -> np.ndarray:
        """Cells x proteins."""
        return self._decode(network.describe(np, self.arrays, channels), channels)

    def _roots(self, channels: np.ndarray) -> list[np.ndarray]:
        state = network.describe(np, self.arrays, channels)
        root = np.sqrt(self._decode(state, channels))
        return [root, *network.spreads(np, self.arrays, state, channels)]

    def reach(self, coverage: float) -> np.ndarray:
        """How many spreads an interval must span, for each protein."""
        rows = self.arrays["reach"]
        return np.array([np.interp(coverage, _COVERAGES, row) for row in rows], np.float32)

    def bounds(self, channels: np.ndarray, reach: np.ndarray) -> list[np.ndarray]:
        """The lower and the upper ends of the intervals."""
        root, below, above = self._roots(channels)
        # The margin keeps the estimate inside, whatever squaring and rescaling round to.
        low, high = np.maximum(root - reach * below, 0), root + reach * above
        return [low**2 * (1 - 1e-6), high**2 * (1 + 1e-6)]

    def calibrate_gains(self, examples: Examples) -> None:
        """Undo regression to the mean, so that a gate catches about as many cells as it should.

        An uncertain estimate lies between the positive and the negative cells. Small gains bring
        the quantiles of the estimates back towards those of the truth.
        """
        n_proteins = self.mixing.shape[1]
        gains = self.arrays["gains"] = np.ones((n_proteins, _N_KNOTS), np.float32)
        found = np.quantile(self.decode(examples.channels), _MATCHED, axis=0) + 1e-6
        wanted = np.quantile(examples.proteins * examples.brightness, _MATCHED, axis=0) + 1e-6
        ratios = (wanted / found).clip(_LEAST_GAIN, _MOST_GAIN)
        ratios[-1] = 1  # the brightest cells are unmistakable
        knots = (np.arange(_N_KNOTS) / _KNOTS_PER_ROOT) ** 2
        for protein in range(n_proteins):
            gains[protein] = np.interp(knots, found[:, protein], ratios[:, protein])

    def calibrate_reach(self, examples: Examples) -> None:
        """Split conformal prediction: measure the misses, in spreads, on cells never trained on."""
        root, below, above = self._roots(examples.channels)
        miss = np.sqrt(examples.proteins * examples.brightness) - root
        scores = np.maximum(-miss / below, miss / above)
        self.arrays["reach"] = np.quantile(scores, _COVERAGES, axis=0).T
