"""A decoder that learns from simulated measurements of the training cells."""

from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from anndata import AnnData

from cisi_helpers.checks import require_count
from cisi_helpers.errors import InputError, listing
from cisi_helpers.parallel import Progress, chunks, in_threads
from cisi_helpers.sensing.barcodes import direct_pairs
from cisi_helpers.sensing.neural import network
from cisi_helpers.sensing.neural.augmentation import (
    Examples,
    Simulator,
    Variation,
    prominence,
    unitless,
    variances,
)
from cisi_helpers.sensing.neural.slide_model import SlideModel
from cisi_helpers.sensing.validation import (
    Cells,
    Estimator,
    check_barcodes,
    check_composites,
    check_training,
)

MOST_PROTEINS, MOST_CHANNELS = 200, 100
DEFAULT_STEPS = 2500
_PLAIN, _ADAPTED = 1, 2  # the versions of the stored state
_CELLS_PER_STEP, _CELLS_PER_JOB = 768, 2000
_MARGINS = 1, 1 - 1e-6, 1 + 1e-6  # keep an estimate inside its bounds, whatever rescaling rounds to
_KEPT_BACK, _N_CALIBRATIONS = 0.08, 49_152
# Calibration uses ordinary cells, on slides whose conjugates are realistically off.
_ORDINARY = Variation(
    overlap=0, tissue=0.2, jitter=0.3, titration=0, conjugates=0.22, brightness=0.2
)
_COVERAGES = np.linspace(0, 1, 201)
_MATCHED = np.array([0.2, 0.4, 0.6, 0.7, 0.8, 0.9, 0.93, 0.96, 0.98, 0.99, 0.997, 0.9995])
# Gains are tabulated on the square root of the estimate.
_N_KNOTS, _KNOTS_PER_ROOT = 128, 16
_LEAST_GAIN, _MOST_GAIN = 0.9, 1.25
_STRENGTH_SPREAD = 0.065  # of a root: bright cells err mostly by their conjugates' strength
_MODEL_SHARE = 0.45  # of an adapted decoder's answer; the network gives the rest
_WIDTH, _UNFAMILIAR_WIDTH = 0.8, 1.8  # logistic scales, as shares of the model's widths


class Decoded(NamedTuple):
    """Cells x proteins, their lower and upper bounds if asked for, and a flag for each cell."""

    proteins: pd.DataFrame
    bounds: list[pd.DataFrame]
    unfamiliar: np.ndarray


def require_panel_size(n_proteins: int, n_channels: int) -> None:
    """Refuse a panel beyond the limits of the learned decoder."""
    if n_proteins > MOST_PROTEINS or n_channels > MOST_CHANNELS:
        raise InputError(
            f"The limits are {MOST_PROTEINS} proteins and {MOST_CHANNELS} channels, and this panel "
            f"has {n_proteins} in {n_channels}. Choose the markers to compress."
        )


@dataclass(eq=False, repr=False)
class LearnedDecoder(Estimator):
    """Decode composite channels into proteins with a small neural network.

    The network learns from the training cells, measured on simulated slides that vary in
    titration, conjugate strength, brightness, background and counting noise. Any intensity unit
    will do, as long as the composites are in the unit of the training cells. It has been checked on
    simulated composites of real cells, and not on measured composites.

    Parameters
    ----------
    barcodes : DataFrame, channels x proteins
        How much of each protein reaches each channel. Any non-negative values will do, such as a
        calibrated mixing or one with crosstalk. A protein that has a channel to itself is passed
        through.
    n_steps : int
        Training steps. Fitting time grows in proportion; a fifth of the default loses little, and
        100 is enough to try things out.
    random_state : int, Generator or None
        The same seed gives the same decoder on the same processor.

    Attributes
    ----------
    barcodes_ : DataFrame
        The barcodes that were fitted or, after :meth:`Panel.adapt`, the slide's mixing.
    arrays_ : dict of ndarray
        The network's weights, the scales of proteins and channels, and the intervals' calibration.
    n_clipped_ : int
        Negative training values that were set to zero.

    Examples
    --------
    >>> from cisi_helpers.datasets import simulate_imc_cells
    >>> from cisi_helpers.sensing import LearnedDecoder, compress, random_barcodes
    >>> training = simulate_imc_cells(500).to_df()
    >>> barcodes = random_barcodes(training.columns, 8, random_state=0)
    >>> decoder = LearnedDecoder(barcodes, n_steps=25).fit(training)
    >>> decoder.predict(compress(training, barcodes)).shape
    (500, 16)
    """

    barcodes: pd.DataFrame
    n_steps: int = DEFAULT_STEPS
    random_state: int | np.random.Generator | None = 0

    def fit(self, training: Cells, y: None = None, progress: Progress = None) -> Self:
        """Learn from cells x proteins. Proteins are matched to the barcodes by name."""
        require_count("n_steps", self.n_steps)
        barcodes = check_barcodes(self.barcodes)
        require_panel_size(*barcodes.T.shape)
        table, n_clipped = check_training(training, barcodes.columns)
        from cisi_helpers.sensing.neural.training import on_cells, train

        cells, scales = unitless(table.to_numpy())
        arrays = {
            "protein_scales": scales,
            "channel_scales": barcodes.to_numpy() @ table.to_numpy().mean(axis=0),
            "strength_spread": np.array([_STRENGTH_SPREAD]),
        }
        cells, model = np.ascontiguousarray(cells, np.float32), _Model(arrays, barcodes.to_numpy())
        rng = np.random.default_rng(self.random_state)

        # Dim cells teach the least, so mostly those are kept back, and weighted to stand for all.
        importance = prominence(cells)[:, 0].astype(float)
        priorities = rng.exponential(importance)
        kept_back = priorities < np.quantile(priorities, _KEPT_BACK)
        # Fewer cells leave wider gaps between them to fill.
        variation = Variation(jitter=Variation.jitter * max(1, 5000 / len(cells)) ** 0.4)
        simulator = Simulator(cells, importance * ~kept_back, variation, rng)
        arrays |= train(
            network.initial_weights(network.weight_shapes(*barcodes.shape), rng),
            on_cells,
            lambda n_steps: simulator.measure(n_steps * _CELLS_PER_STEP, model.mixing),
            (model.mixing, variances(cells)),
            self.n_steps,
            progress,
        )
        everyone = Simulator(cells, np.ones(len(cells)), _ORDINARY, rng)
        model.calibrate_gains(everyone.measure(_N_CALIBRATIONS, model.mixing))
        unseen = Simulator(cells, importance * kept_back, _ORDINARY, rng)
        model.calibrate_intervals(unseen.measure(_N_CALIBRATIONS, model.mixing))
        self.barcodes_, self.arrays_, self.n_clipped_ = barcodes, arrays, n_clipped
        return self

    def predict(
        self, composites: pd.DataFrame | AnnData, progress: Progress = None
    ) -> pd.DataFrame:
        """Turn cells x channels into cells x proteins. Channels are matched by name.

        Values are never negative, and a cell's result does not depend on the other cells.
        """
        return self.decode(composites, None, progress).proteins

    def predict_interval(
        self, composites: pd.DataFrame | AnnData, coverage: float = 0.9, progress: Progress = None
    ) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Bound each protein in each cell.

        Parameters
        ----------
        composites : DataFrame or AnnData, cells x channels
        coverage : float
            The share of each protein's true values that should fall inside. It is calibrated on
            cells that training left out, on simulated slides with counting noise and conjugates
            that are about 20% off. Better slides are covered more often, and worse ones less.

        Returns
        -------
        low, high : DataFrame, cells x proteins
            They always enclose the result of :meth:`predict`.
        """
        low, high = self.decode(composites, coverage, progress).bounds
        return low, high

    def decode(
        self, composites: pd.DataFrame | AnnData, coverage: float | None, progress: Progress = None
    ) -> Decoded:
        """:meth:`predict`, :meth:`predict_interval` and the unfamiliar cells, in one pass."""
        self._require_fitted()
        if coverage is not None and not 0 < coverage < 1:
            raise InputError(f"The coverage must be between 0 and 1, such as 0.9, not {coverage}.")
        measured = check_composites(composites, self.barcodes_.index)
        values, barcodes = measured.to_numpy(), self.barcodes_.to_numpy()
        kind = _AdaptedModel if "slide_mixing" in self.arrays_ else _Model
        model = kind(self.arrays_, barcodes)
        results = np.empty((1 if coverage is None else 3, len(values), barcodes.shape[1]))
        unfamiliar = np.zeros(len(values), bool)

        def run(rows: slice) -> None:
            channels = (values[rows] / model.channel_scales).astype(np.float32)
            found, unfamiliar[rows] = model.decode(channels, coverage)
            for table, part, margin in zip(results, found, _MARGINS, strict=False):
                table[rows] = part * margin * model.protein_scales

        in_threads(run, chunks(len(values), _CELLS_PER_JOB), progress)
        # Once more in double precision, so that they come out exactly as they went in.
        results[0][:, model.direct[1]] = values[:, model.direct[0]] / barcodes[model.direct]
        proteins, *bounds = (
            pd.DataFrame(table, measured.index, self.barcodes_.columns, copy=False)
            for table in results
        )
        return Decoded(proteins, bounds, unfamiliar)

    def on_slide(self, slide: SlideModel, units: np.ndarray, unit_errors: np.ndarray) -> Self:
        """A copy for one slide, which gives the model's proteins times ``units``."""
        parts = {**slide._asdict(), "units": units, "unit_errors": unit_errors}
        adapted = copy(self)
        adapted.arrays_ = self.arrays_ | {f"slide_{name}": part for name, part in parts.items()}
        adapted.arrays_["trained"] = check_barcodes(self.barcodes).to_numpy()
        adapted.barcodes_ = pd.DataFrame(slide.mixing / units, *self.barcodes_.axes)
        return adapted

    def to_state(self) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        """The fitted decoder as named arrays, and settings that JSON can hold."""
        self._require_fitted()
        arrays = {**self.arrays_, "barcodes": self.barcodes_.to_numpy()}
        settings = {
            "version": _ADAPTED if "slide_mixing" in arrays else _PLAIN,
            "channels": self.barcodes_.index.tolist(),
            "proteins": self.barcodes_.columns.tolist(),
            "n_steps": int(self.n_steps),
            "random_state": self.random_state if isinstance(self.random_state, int) else None,
            "n_clipped": self.n_clipped_,
        }
        return {name: np.ascontiguousarray(array) for name, array in arrays.items()}, settings

    @classmethod
    def from_state(cls, arrays: Mapping[str, np.ndarray], settings: Mapping[str, Any]) -> Self:
        """Rebuild a fitted decoder from the result of :meth:`to_state`."""
        if settings.get("version") not in (_PLAIN, _ADAPTED):
            raise InputError(
                f"The decoder is stored in version {settings.get('version')}, and this release "
                f"reads up to {_ADAPTED}. Use the release that wrote it, or fit it again."
            )
        needed = ("channels", "proteins", "n_steps", "random_state", "n_clipped")
        if missing := [name for name in needed if name not in settings]:
            raise InputError(f"The stored decoder lacks {listing(missing)}. Fit it again.")
        n_channels, n_proteins = len(settings["channels"]), len(settings["proteins"])
        shapes = network.weight_shapes(n_channels, n_proteins) | {
            "barcodes": (n_channels, n_proteins),
            "protein_scales": (n_proteins,),
            "channel_scales": (n_channels,),
            "gains": (n_proteins, _N_KNOTS),
            "reach": (n_proteins, len(_COVERAGES)),  # the conformal quantiles
        }
        if "strength_spread" in arrays:  # release 0.2.0 had none
            shapes["strength_spread"] = (1,)
        if settings["version"] == _ADAPTED:
            slide = [f"slide_{name}" for name in (*SlideModel._fields, "units", "unit_errors")]
            shapes |= {name: np.shape(arrays.get(name, 0)) for name in ("trained", *slide)}
        if damaged := [
            name
            for name, shape in shapes.items()
            if np.shape(arrays.get(name, ())) != shape or not np.isfinite(arrays[name]).all()
        ]:
            raise InputError(f"The stored decoder is damaged in {listing(damaged)}. Fit it again.")
        barcodes = pd.DataFrame(arrays["barcodes"], settings["channels"], settings["proteins"])
        trained = pd.DataFrame(arrays.get("trained", barcodes), *barcodes.axes)
        decoder = cls(trained, settings["n_steps"], settings["random_state"])
        decoder.barcodes_, decoder.n_clipped_ = check_barcodes(barcodes), settings["n_clipped"]
        decoder.arrays_ = {name: arrays[name] for name in shapes if name != "barcodes"}
        return decoder


class _Model:
    """The network on unitless channels. The ``calibrate`` methods add to its ``arrays``."""

    gain_power = 1.0

    def __init__(self, arrays: dict[str, np.ndarray], barcodes: np.ndarray):
        self.arrays, self.direct = arrays, direct_pairs(barcodes)
        self.protein_scales, self.channel_scales = self._scales()
        mixing = barcodes * self.protein_scales / self.channel_scales[:, None]
        self.mixing = np.ascontiguousarray(mixing, np.float32)

    def _scales(self) -> tuple[np.ndarray, np.ndarray]:
        return self.arrays["protein_scales"], self.arrays["channel_scales"]

    def _with_gains(self, decoded: np.ndarray, channels: np.ndarray) -> np.ndarray:
        gains = self.arrays["gains"].ravel() ** self.gain_power
        place = np.fmin(np.sqrt(decoded) * _KNOTS_PER_ROOT, _N_KNOTS - 2)
        whole = np.floor(place)
        knots = whole.astype(np.intp) + np.arange(0, len(gains), _N_KNOTS)
        lower = gains.take(knots)
        decoded *= lower + (place - whole) * (gains[1:].take(knots) - lower)
        decoded[:, self.direct[1]] = channels[:, self.direct[0]] / self.mixing[self.direct]
        return decoded

    def _estimate(self, channels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        state = network.hidden_features(np, self.arrays, channels)
        decoded = network.estimate(np, self.arrays, state, channels, self.mixing)
        return self._with_gains(decoded, channels), state

    def _spreads(self, decoded: np.ndarray, state: np.ndarray, channels: np.ndarray) -> np.ndarray:
        by_strength = self.arrays.get("strength_spread", 0) * np.sqrt(decoded)
        return np.hypot(network.spreads(np, self.arrays, state, channels), by_strength)

    def decode(self, channels: np.ndarray, coverage: float | None) -> tuple[list[np.ndarray], Any]:
        """Cells x proteins, followed by any bounds; and which cells are unfamiliar."""
        decoded, state = self._estimate(channels)
        if coverage is None:
            return [decoded], False
        spans = [np.interp(coverage, _COVERAGES, row) for row in self.arrays["reach"]]
        below, above = spans * self._spreads(decoded, state, channels)
        low, high = np.maximum(np.sqrt(decoded) - below, 0), np.sqrt(decoded) + above
        return [decoded, low**2, high**2], False

    def calibrate_gains(self, examples: Examples) -> None:
        """Undo regression to the mean, so that a gate catches about as many cells as it should.

        An uncertain estimate lies between the positive and the negative cells. Small gains bring
        the quantiles of the estimates back towards those of the truth.
        """
        n_proteins = self.mixing.shape[1]
        gains = self.arrays["gains"] = np.ones((n_proteins, _N_KNOTS), np.float32)
        found = np.quantile(self._estimate(examples.channels)[0], _MATCHED, axis=0) + 1e-6
        wanted = np.quantile(examples.proteins * examples.brightness, _MATCHED, axis=0) + 1e-6
        ratios = (wanted / found).clip(_LEAST_GAIN, _MOST_GAIN)
        ratios[-1] = 1  # the brightest cells are unmistakable
        knots = (np.arange(_N_KNOTS) / _KNOTS_PER_ROOT) ** 2
        for protein in range(n_proteins):
            gains[protein] = np.interp(knots, found[:, protein], ratios[:, protein])

    def calibrate_intervals(self, examples: Examples) -> None:
        """Split conformal prediction: measure the misses, in spreads, on cells never trained on."""
        decoded, state = self._estimate(examples.channels)
        below, above = self._spreads(decoded, state, examples.channels)
        miss = np.sqrt(examples.proteins * examples.brightness) - np.sqrt(decoded)
        scores = np.maximum(-miss / below, miss / above)
        self.arrays["reach"] = np.quantile(scores, _COVERAGES, axis=0).T


class _AdaptedModel(_Model):
    """The network and a slide's model together. They err differently, so their mean beats both."""

    gain_power = 1.4  # a mean of two answers regresses further, and would miss more gates

    def _scales(self) -> tuple[np.ndarray, np.ndarray]:
        # Half of a protein's factor is left to the network, as it may be the tissue's doing.
        units = self.arrays["slide_units"]
        halfway = np.sqrt(units * np.median(units))
        return self.arrays["protein_scales"] * halfway, self.arrays["slide_scales"]

    def decode(self, channels: np.ndarray, coverage: float | None) -> tuple[list[np.ndarray], Any]:
        """Cells x proteins, followed by any bounds; and which cells are unfamiliar."""
        arrays = self.arrays
        slide = SlideModel.among(arrays)
        found = slide.posterior(channels * slide.scales, spread=coverage is not None)
        unit = (arrays["slide_units"] / self.protein_scales).astype(np.float32)
        signal = np.maximum(channels - slide.background.astype(np.float32), 0) * (channels > 0)
        # As in the network, no protein may claim more than twice what its channels hold.
        most = 2 * signal @ (self.mixing > 0) / self.mixing.sum(axis=0)
        guess = np.minimum(found.proteins * unit, most)

        # The network judges each cell as the planned slide would have measured it.
        whole = guess + (signal - guess @ self.mixing.T) @ np.linalg.pinv(self.mixing, 0.01).T
        planned = whole @ _Model(arrays, arrays["trained"]).mixing.T
        state = network.hidden_features(np, arrays, planned.clip(min=0))
        learnt = network.estimate(np, arrays, state, signal, self.mixing)
        trust = (1 - _MODEL_SHARE) * (1 - found.novel[:, None].clip(max=1))
        decoded = self._with_gains(guess + trust * (learnt - guess), channels)
        if coverage is None:
            return [decoded], found.unfamiliar
        widths = np.hypot(found.widths * unit, arrays["slide_unit_errors"] * decoded)
        widths *= np.where(found.unfamiliar, _UNFAMILIAR_WIDTH, _WIDTH)[:, None]
        widths *= np.log((1 + coverage) / (1 - coverage))
        return [decoded, (decoded - widths).clip(min=0), decoded + widths], found.unfamiliar
