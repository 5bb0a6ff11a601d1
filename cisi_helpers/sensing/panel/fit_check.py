"""Fit the model of a slide to measured composites, and say what it found.

Uneven conjugates, titration and brightness are parameters of that model. Swapped channels and
transformed values are not: they are other readings of the table, under which the same model may
find the cells much more likely.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from cisi_helpers.errors import listing
from cisi_helpers.parallel import Progress, one_blas_thread
from cisi_helpers.sensing.neural.decoder import LearnedDecoder
from cisi_helpers.sensing.neural.image_decoder import ImageDecoder
from cisi_helpers.sensing.neural.slide_model import MOST_CELLS, SlideModel
from cisi_helpers.sensing.validation import (
    MIN_CELLS,
    Cells,
    Estimator,
    check_barcodes,
    check_composites,
    check_training,
)

ALL_IMAGES = "all images"
FITS, TOO_FEW, EMPTY, TOO_DIM = "fits", "too few cells", "empty channel", "too dim"
SWAPPED, TRANSFORMED, CONJUGATE = "swapped channels", "transformed values", "failed conjugate"
UNLIKE = "unlike the training cells"
_TRANSFORMATIONS = "arcsinh, logarithm or square root"
REFUSALS = {
    TRANSFORMED: "look transformed ({}), and only raw intensities add up. Give the raw values, or "
    "add `raw=True` if these are.",
    TOO_DIM: "are too dim to tell proteins apart: {}. Check the staining and the instrument, or "
    "add `raw=True` to decode them all the same.",
}
# The gain, in nats per cell, that a swap needs. All levels were set on training tissues.
_RUN_ALARM, _IMAGE_ALARM = 0.2, 0.5
_PLAN_AGREES = 4  # a run needs this many times less, if the swap gains before any fit too
# The model dislikes long tails, so undoing even a real transformation may lose a little: this
# much for each channel of a square root, and this share of what sinh stretches.
_ROOT_ALLOWANCE, _SINH_ALLOWANCE = 0.04, 0.05
# The same share for the brightest cells. It is smaller if the slide is as noisy as a count of so
# few ions would be in cells of this many pixels, as its small values then need no other cause.
_TAIL_ALLOWANCE, _DIM_TAIL_ALLOWANCE, _LARGE_CELL = 0.55, 0.25, 170
_BRIGHTEST_SLIDE = 8  # times the training cells; squares beyond that must gain as much as a swap
_HOPELESS = -1.0  # nats per cell that a square root loses before any fit
_CELLS_PER_IMAGE, _CELLS_OF_RUN, _SWAPS_TRIED = 300, 3000, 8
_LARGEST_LOGARITHM, _MOST_NOISE = 20, 0.3
# A conjugate is dead, or weak, below these shares of the strongest conjugate of its antibody.
_DEAD_SHARE, _WEAK_SHARE = 0.28, 0.35
_WITNESSES = 2
_FAILED_IMAGE = 0.2  # of the median image's brightness
_COST_OF_DEATH, _MOST_SUSPECTS = 0.01, 6  # in nats per cell; and conjugates


class Finding(NamedTuple):
    """A verdict on some cells. The evidence is above 1 for a fault."""

    verdict: str
    detail: str = ""
    evidence: float = np.nan


class Account(NamedTuple):
    """What a staining run showed. There is no model if it had too few cells."""

    finding: Finding
    conjugates: pd.DataFrame
    model: SlideModel | None = None
    units: np.ndarray = np.ones(0)  # turn the model's proteins into those of the result
    unit_errors: np.ndarray = np.ones(0)
    expected: np.ndarray = np.ones(0)  # the mixing before this run, as designed or calibrated

    def adapt(self, decoder: LearnedDecoder) -> LearnedDecoder:
        """A copy of the decoder for this run."""
        if self.model is None:
            return decoder
        return decoder.on_slide(self.model, self.units, self.unit_errors)

    def adapt_images(self, decoder: ImageDecoder) -> ImageDecoder:
        """The same for a decoder of images."""
        if self.model is None:
            return decoder
        faulty = self.conjugates.query("verdict in ('weak', 'dead')")["protein"]
        return decoder.on_slide(self.model, self.units, self.expected, faulty)


class _Reading(NamedTuple):
    """A table as it would have been without one fault."""

    detail: str
    values: np.ndarray
    order: np.ndarray  # of the channels
    stretch: np.ndarray  # the log Jacobian of each cell
    alarm: float  # the gain that counts as a fault

    def gains(self, model: SlideModel, plain: np.ndarray) -> np.ndarray:
        """What each of the first cells gains over its ``plain`` log density."""
        return model.log_density(self.values[: len(plain)]) + self.stretch[: len(plain)] - plain

    def evidence(self, model: SlideModel, plain: np.ndarray) -> float:
        """From the mean gain, in which no cell may count for much."""
        gains = self.gains(model, plain).clip(-6, 6)
        sure = gains.mean() - gains.std() / np.sqrt(len(gains))
        return float(1 + (sure - self.alarm) / abs(self.alarm))

    def tail_evidence(self, model: SlideModel, plain: np.ndarray, as_given: SlideModel) -> float:
        """From the brightest 2% of the cells, the only ones that a mild arcsinh bends."""
        brightest = np.argsort(self.values[: len(plain)].max(axis=1))[-max(15, len(plain) // 50) :]
        stretch = self.stretch[brightest]
        lost = (-self.gains(model, plain)[brightest]).clip(-3 * stretch, 3 * stretch)
        is_dim = as_given.noise * (as_given.dimness * as_given.scales).mean() * _LARGE_CELL > 1
        allowance = _DIM_TAIL_ALLOWANCE if is_dim else _TAIL_ALLOWANCE
        return float(2 - lost.sum() / stretch.sum() / allowance)


@dataclass(eq=False, repr=False)
class FitCheck(Estimator):
    """Look for dead conjugates, swapped channels and transformed values in composites.

    Parameters
    ----------
    barcodes : DataFrame, channels x proteins
    mixing : DataFrame, optional
        What each protein really adds to each channel, if crosstalk or calibration is known.
    random_state : int
        Seeds the mixture and the choice of cells.
    """

    barcodes: pd.DataFrame
    mixing: pd.DataFrame | None = None
    random_state: int = 0

    def fit(self, training: Cells) -> Self:
        """Learn what to expect of a slide from these cells x proteins."""
        barcodes = check_barcodes(self.barcodes)
        mixing = (barcodes if self.mixing is None else self.mixing.loc[*barcodes.axes]).to_numpy()
        cells = check_training(training, barcodes.columns).cells.to_numpy()
        rng = np.random.default_rng(self.random_state)
        with one_blas_thread():
            self.plan_ = SlideModel.planned(cells, mixing, rng)
        self.shares_ = barcodes.to_numpy()
        self.outline_ = _logs(cells @ mixing.T * rng.lognormal(0, 0.2, (len(cells), len(mixing))))
        return self

    def account(
        self, composites: pd.DataFrame, linear: bool = False, images: ArrayLike | None = None
    ) -> Account:
        """Fit the model to the cells x channels of one staining run.

        ``linear`` says that the values are known not to be an arcsinh, logarithm or square root.
        ``images`` has a label for each cell. An image whose staining failed is then left out, as
        one slide's model could explain it only by faults that the other images do not have.
        """
        self._require_fitted()
        everything = check_composites(composites, self.barcodes.index).to_numpy()
        if images is not None:
            codes = pd.factorize(np.asarray(images), use_na_sentinel=False)[0]
            levels = pd.Series(everything.sum(axis=1)).groupby(codes).mean()
            everything = everything[(levels >= _FAILED_IMAGE * levels.median()).to_numpy()[codes]]
        values = self._sample(everything, MOST_CELLS)
        finding, order = self._plain_fault(everything), np.arange(values.shape[1])
        if len(values) < MIN_CELLS:
            return Account(finding or Finding(TOO_FEW), self._conjugates())
        with one_blas_thread():
            model = self.plan_.fit(values)
            if finding is None:
                finding, model, order = self._best_reading(values, model, linear)
            if finding.verdict == FITS:
                model = self._fewest_dead(values, model)

        # Only the ratio of an antibody's conjugates shows. The sound ones keep the result's unit.
        labelled = (self.shares_ > 0) & (self.plan_.mixing > 0)
        factors = labelled * model.mixing / np.where(labelled, self.plan_.mixing, 1)
        sound = np.interp(factors / factors.max(axis=0), [_DEAD_SHARE, 2 * _DEAD_SHARE], [0, 1])
        units = np.average(factors, axis=0, weights=sound)
        # Their scatter tells how far their mean may be off.
        scatter = (sound * (factors / units - 1) ** 2).sum() / max(1, (sound.sum(axis=0) - 1).sum())
        conjugates = self._conjugates(model, len(values), finding.verdict in (FITS, SWAPPED, EMPTY))
        dead = conjugates[conjugates["verdict"] == "dead"]
        if finding.verdict == FITS and len(dead):
            names = ", ".join(f"{p} in {c}" for p, c in dead[["protein", "channel"]].to_numpy())
            finding = Finding(CONJUGATE, names, _DEAD_SHARE / max(dead["strength"].min(), 0.01))
        by_row = {name: getattr(model, name)[order] for name in ("mixing", "scales", "background")}
        model = model._replace(**by_row)
        unit_errors = np.sqrt(scatter / sound.sum(axis=0))
        return Account(finding, conjugates, model, units, unit_errors, self.plan_.mixing)

    def check(
        self,
        composites: pd.DataFrame,
        images: ArrayLike | None = None,
        progress: Progress = None,
        account: Account | None = None,
    ) -> pd.DataFrame:
        """Give each image of one staining run a verdict.

        Parameters
        ----------
        composites : DataFrame, cells x channels
        images : one label per cell, optional
        account : Account, optional
            The result of :meth:`account` for these cells, if it is at hand.

        Returns
        -------
        DataFrame
            A row per image, and first the row "all images". An image with no fault of its own
            has the verdict of the run. Columns: ``cells``, ``verdict``, ``detail`` and
            ``evidence``, which is above 1 for a fault.
        """
        values = check_composites(composites, self.barcodes.index).to_numpy()
        run = account or self.account(composites, images=images)
        labels = pd.Series([] if images is None else np.asarray(images))
        members = labels.groupby(labels).indices
        found = {ALL_IMAGES: (len(values), *run.finding)}
        with one_blas_thread():
            for done, (image, rows) in enumerate(members.items(), 1):
                is_all = len(rows) == len(values)
                finding = run.finding if is_all else self._judge(values[rows], run)
                found[str(image)] = (len(rows), *finding)
                if progress:
                    progress(done, len(members))
        table = pd.DataFrame(found.values(), list(found), ["cells", *Finding._fields])
        return table.rename_axis("image")

    def _sample(self, values: np.ndarray, most: int) -> np.ndarray:
        """Cells with any signal, in random order."""
        rng = np.random.default_rng(self.random_state)
        return values[rng.permutation(np.flatnonzero(values.any(axis=1)))[:most]]

    def _plain_fault(self, values: np.ndarray) -> Finding | None:
        """What can be seen without a model."""
        if len(values) < MIN_CELLS:
            return Finding(TOO_FEW)
        flat = np.ptp(values, axis=0) == 0
        # A channel of one protein may well be empty.
        if flat.all() or (flat & (np.count_nonzero(self.shares_, axis=1) > 1)).any():
            return Finding(EMPTY, listing(self.barcodes.index[flat]), np.inf)
        counted = values[values > 0]
        is_sparse = len(counted) < 0.75 * values.size
        if is_sparse and np.median(counted) < 4 * np.quantile(counted, 0.05):
            return Finding(TOO_DIM, "most cells have only an ion or two in a channel", np.inf)
        tops = [95, 98, 99, 99.5, 99.9, 100]
        for top, levels in zip(tops, np.percentile(values, tops, axis=0), strict=True):
            if len(levels) > 2 and np.allclose(levels, 1, atol=0.02):
                return Finding(TRANSFORMED, f"each scaled to its {top}th percentile", np.inf)
        return None

    def _swaps(self, values: np.ndarray, alarm: float) -> Iterator[_Reading]:
        """The exchanges of two channels that one Gaussian favours, which is quick to work out."""
        first, second = np.triu_indices(values.shape[1], 1)
        orders = np.tile(np.arange(values.shape[1]), (len(first), 1))
        orders[np.arange(len(first)), first], orders[np.arange(len(first)), second] = second, first
        logs, usual = _logs(values), np.cov(self.outline_.T) + 0.05 * np.eye(values.shape[1])
        shifts = logs.mean(axis=0)[orders] - self.outline_.mean(axis=0)
        scatter, precision = np.atleast_2d(np.cov(logs.T)), np.linalg.inv(usual)
        misfit = [(precision * scatter[np.ix_(order, order)]).sum() for order in orders]
        names = self.barcodes.index
        for k in np.argsort(misfit + (shifts @ precision * shifts).sum(axis=1))[:_SWAPS_TRIED]:
            detail = f"{names[first[k]]} and {names[second[k]]}"
            yield _Reading(detail, values[:, orders[k]], orders[k], np.zeros(len(values)), alarm)

    def _best_reading(
        self, values: np.ndarray, model: SlideModel, linear: bool
    ) -> tuple[Finding, SlideModel, np.ndarray]:
        """The run's verdict, with the model and the order of channels to decode it by."""
        first, evidence = values[:_CELLS_OF_RUN], [float(model.noise / _MOST_NOISE)]
        planned = self.plan_.as_bright_as(values).log_density(first)
        fitted = model.log_density(first)

        def promise(other: _Reading) -> float:
            evidence = other.evidence(self.plan_.as_bright_as(other.values), planned)
            return (evidence - 1) * abs(other.alarm)

        for swap in sorted(self._swaps(values, _RUN_ALARM), key=promise)[-1:]:
            refit = self.plan_.fit(swap.values)
            gain = swap.evidence(refit, fitted)
            n_dead, n_before = len(self._dead(refit)), len(self._dead(model))
            if n_dead > n_before:  # such an order can mimic odd cells, as of one dim image
                gain = min(gain, 1)
            elif n_dead == n_before > 0:
                gain /= 2
            elif promise(swap) > 0:  # a fit hides most of a swap by straying from the plan
                gain *= _PLAN_AGREES
            evidence.append(gain)
            if evidence[-1] > 1:
                return Finding(SWAPPED, swap.detail, evidence[-1]), refit, swap.order
        squares = _undo_root(values, self.plan_.scales.mean())
        if not linear and promise(squares) > _HOPELESS:
            evidence.append(squares.evidence(self.plan_.fit(squares.values), fitted))
        # Below 1, arcsinh is as good as linear.
        if not linear and np.quantile(values, 0.999) > 1 and values.max() < _LARGEST_LOGARITHM:
            refit = self.plan_.fit((sinh := _undo_arcsinh(values)).values)
            evidence += [sinh.evidence(refit, fitted), sinh.tail_evidence(refit, fitted, model)]
        if max(evidence[1:], default=0) > 1:
            return Finding(TRANSFORMED, squares.detail, max(evidence[1:])), model, squares.order
        return Finding(UNLIKE if evidence[0] > 1 else FITS, "", max(evidence)), model, squares.order

    def _fewest_dead(self, values: np.ndarray, model: SlideModel) -> SlideModel:
        """Failures that leave the same channel look alike, so try each as the only one."""

        def merit(model: SlideModel) -> float:
            fit = model.log_density(values[:_CELLS_OF_RUN]).mean()
            return fit - _COST_OF_DEATH * len(self._dead(model))

        def left(channel: int, protein: int) -> frozenset[int]:
            return frozenset(np.flatnonzero(self.shares_[:, protein]).tolist()) - {channel}

        remains, models = {left(*conjugate) for conjugate in self._dead(model)}, [model]
        suspects = [pair for pair in np.argwhere(self.shares_) if left(*pair) in remains]
        for channel, protein in suspects if 1 < len(suspects) <= _MOST_SUSPECTS else ():
            mixing = self.plan_.mixing.copy()
            mixing[channel, protein] *= _DEAD_SHARE / 10
            models.append(self.plan_._replace(mixing=mixing).fit(values))
        return max(models, key=merit)

    def _dead(self, model: SlideModel) -> np.ndarray:
        """The channel and protein of each dead conjugate."""
        return np.argwhere((self.shares_ > 0) & (self._strengths(model) < _DEAD_SHARE))

    def _strengths(self, model: SlideModel) -> np.ndarray:
        """Each conjugate against the strongest of its antibody."""
        factors = model.mixing / np.where(self.shares_ > 0, self.shares_, np.inf)
        return factors / factors.max(axis=0)

    def _judge(self, values: np.ndarray, run: Account) -> Finding:
        """Whether one image departs from its run."""
        fault, values = self._plain_fault(values), self._sample(values, _CELLS_PER_IMAGE)
        if fault or len(values) < MIN_CELLS or run.model is None:
            return fault or Finding(TOO_FEW)
        if run.finding.verdict not in (FITS, CONJUGATE):
            return run.finding
        model = run.model._replace(weights=self.plan_.weights, doubt=self.plan_.doubt)
        model = model.as_bright_as(values)
        plain = model.log_density(values)
        found = [Finding(UNLIKE, "", 2 * model.posterior(values).unfamiliar.mean())]
        for other in self._swaps(values, _IMAGE_ALARM):
            found.append(Finding(SWAPPED, other.detail, other.evidence(model, plain)))
        worst = max(found, key=lambda finding: finding.evidence)
        return worst if worst.evidence > 1 else run.finding

    def _conjugates(
        self, model: SlideModel | None = None, n_cells: int = 0, trusted: bool = False
    ) -> pd.DataFrame:
        """Each conjugate's strength against the strongest of its antibody, and a verdict."""
        labelled, strength = self.shares_ > 0, np.full(self.shares_.shape, np.nan)
        if model is not None and trusted:
            # Witnesses are cells in which the protein gives most of a bright channel.
            signals = model.means[:, None, :] * model.mixing
            rest = np.maximum(signals.sum(axis=2) / 2, model.scales)
            witnesses = n_cells * model.weights @ (signals > rest[:, :, None]).any(axis=1)
            relative = self._strengths(model)
            seen = (witnesses >= _WITNESSES) | (labelled & (relative < _DEAD_SHARE)).any(axis=0)
            strength = np.where(seen & (labelled.sum(axis=0) > 1), relative, np.nan)
        cases = [strength < _DEAD_SHARE, strength < _WEAK_SHARE, strength >= _WEAK_SHARE]
        verdicts = np.select(cases, ["dead", "weak", "sound"], "unknown")
        return conjugate_table(self.barcodes, strength=strength.round(3), verdict=verdicts)


def conjugate_table(barcodes: pd.DataFrame, **matrices: ArrayLike) -> pd.DataFrame:
    """A row for each conjugate: its "protein", its "channel" and its entry in each matrix."""
    protein, channel = np.nonzero(barcodes.to_numpy().T)
    entries = {name: np.asarray(matrix)[channel, protein] for name, matrix in matrices.items()}
    names = {"protein": barcodes.columns[protein], "channel": barcodes.index[channel]}
    return pd.DataFrame(names | entries)


def _undo_root(values: np.ndarray, usual: float) -> _Reading:
    """Uniform tissue also varies as little as roots do, but stays about as bright as ``usual``."""
    offset, order = 0.1 * values.mean(), np.arange(values.shape[1])
    squares, stretch = values * (values + offset), np.log(2 * values + offset).sum(axis=1)
    is_plausible = squares.mean() < _BRIGHTEST_SLIDE * usual
    alarm = -_ROOT_ALLOWANCE * len(order) if is_plausible else _RUN_ALARM
    return _Reading(_TRANSFORMATIONS, squares, order, stretch, alarm)


def _undo_arcsinh(values: np.ndarray) -> _Reading:
    """Of any cofactor. This also all but undoes a logarithm."""
    stretch, order = np.log(np.cosh(values)).sum(axis=1), np.arange(values.shape[1])
    alarm = -_SINH_ALLOWANCE * stretch.mean()
    return _Reading(_TRANSFORMATIONS, np.sinh(values), order, stretch, alarm)


def _logs(values: np.ndarray) -> np.ndarray:
    return np.log(values / values.mean() + 0.1)
