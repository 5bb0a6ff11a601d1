"""The accuracy to expect of a panel, scored on cells that its decoder never saw."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData
from sklearn.base import clone

from cisi_helpers.checks import dense_table, require_count
from cisi_helpers.errors import InputError
from cisi_helpers.names import select_columns
from cisi_helpers.parallel import Progress
from cisi_helpers.sensing.barcodes import direct_pairs, fewest_channels
from cisi_helpers.sensing.design.search import design_barcodes
from cisi_helpers.sensing.neural.decoder import LearnedDecoder
from cisi_helpers.sensing.scores import protein_correlations, protein_scores
from cisi_helpers.sensing.selection import quick_selection
from cisi_helpers.sensing.splitting import group_folds, split_cells, subsample
from cisi_helpers.sensing.staining import Slide, as_ion_counts, costain
from cisi_helpers.sensing.validation import (
    check_barcodes,
    check_cells,
    check_composites,
    check_training,
    with_effort,
)

_MOST_CELLS = 60_000
_PILOT_SHARE = 0.3


class Fold(NamedTuple):
    """The positions of held-out cells, and the barcodes and decoder that were made without them."""

    rows: np.ndarray
    barcodes: pd.DataFrame
    decoder: Any


class HeldOut(NamedTuple):
    """Decoders that were each fitted without some "subjects", "images" or "cells" (``by``)."""

    cells: pd.DataFrame
    folds: list[Fold]
    by: str

    def predict(self, composites: pd.DataFrame) -> pd.DataFrame:
        """Decode composites with a row for each of ``cells``, by decoders that never saw them."""
        if len(composites) != len(self.cells):
            raise InputError(f"Give composites for the {len(self.cells):,} cells, in their order.")
        parts = [decoder.predict(composites.iloc[rows]) for rows, _, decoder in self.folds]
        return pd.concat(parts).iloc[np.concatenate([fold.rows for fold in self.folds]).argsort()]

    def stain(
        self, slide: Slide | str, run: int = 0
    ) -> tuple[pd.DataFrame, list[tuple[Any, pd.DataFrame]]]:
        """One staining run: the held-out cells' truth, and each fold's decoder and composites."""
        truths, measured = [], []
        for rows, barcodes, decoder in self.folds:
            truth, composites = costain(self.cells, barcodes, slide, run)
            truths.append(truth.iloc[rows])
            measured.append((decoder, composites.iloc[rows]))
        return pd.concat(truths), measured

    def decode(self, slide: Slide | str, run: int = 0) -> tuple[pd.DataFrame, pd.DataFrame]:
        """The true and the decoded proteins of all held-out cells in one staining run."""
        truth, measured = self.stain(slide, run)
        return truth, pd.concat(decoder.predict(composites) for decoder, composites in measured)

    def correlations(self, slide: Slide | str, n_runs: int = 3) -> pd.DataFrame:
        """Pearson's r over all held-out cells, as proteins x staining runs."""
        runs = {run: protein_correlations(*self.decode(slide, run)) for run in range(n_runs)}
        return pd.DataFrame(runs)

    def accuracy(self, slides: Iterable[str] = ("clean", "conjugate error")) -> pd.DataFrame:
        """Pearson's r as proteins x slides (names from ``SLIDES``), averaged over three runs."""
        return pd.DataFrame({name: self.correlations(name).mean(axis=1) for name in slides})

    def scores(self, slide: Slide | str, n_runs: int = 3) -> pd.DataFrame:
        """Each protein's "r", and "precision" and "recall" of positive calls, over some runs."""
        runs = [protein_scores(*self.decode(slide, run)) for run in range(n_runs)]
        return pd.concat(runs).groupby(level=0, sort=False).mean()

    def coverage(self, slide: Slide | str, coverage: float = 0.9, n_runs: int = 3) -> pd.Series:
        """The share of each protein's true values that lie inside the decoders' intervals."""
        inside = []
        for run in range(n_runs):
            truth, measured = self.stain(slide, run)
            bounds = [decoder.predict_interval(part, coverage) for decoder, part in measured]
            low, high = map(pd.concat, zip(*bounds, strict=True))
            inside.append((low <= truth) & (truth <= high))
        return pd.concat(inside).mean().rename("coverage")


def mean_r_on_slide(
    decoder: Any, cells: pd.DataFrame, barcodes: pd.DataFrame, slide: Slide | str = "clean"
) -> float:
    """A fitted decoder's r on these cells, averaged over proteins and three virtual stains."""
    runs = (costain(cells, barcodes, slide, random_state=run) for run in range(3))
    return float(np.mean([protein_correlations(x, decoder.predict(y)).mean() for x, y in runs]))


def hold_out(
    cells: AnnData | pd.DataFrame,
    barcodes: pd.DataFrame | Callable[[pd.DataFrame], pd.DataFrame],
    decoder: Callable[[pd.DataFrame], Any] = LearnedDecoder,
    *,
    n_folds: int = 4,
    ion_counts: bool = True,
    random_state: int | None = 0,
    progress: Progress = None,
) -> HeldOut:
    """Fit decoders without some subjects (else images, else cells), to score them on those.

    Parameters
    ----------
    cells : AnnData or DataFrame, cells x proteins
        Groups come from ``obs["subject"]`` or ``obs["image"]``. At most 60,000 cells are used.
    barcodes : DataFrame, or a function from training cells to one
        Barcodes that were designed on all the cells have seen the held-out ones, which flatters
        them a little. A function designs them again for each fold.
    decoder : function from barcodes to an unfitted decoder
        Such as ``LassoDecoder`` or ``functools.partial(LearnedDecoder, n_steps=500)``.
    n_folds : int
        Each fold fits one decoder. With 1, a quarter of the cells is held out and scored.
    ion_counts : bool
        Values are read as mean ion counts per pixel, so dim cells get more counting noise. If
        false, the table is first scaled to a root mean square of 1, like a typical IMC slide.
    random_state : int or None
        Chooses the cells. The decoder has its own seed.

    Returns
    -------
    HeldOut
        Its ``accuracy()`` is the expected r per protein.
    """
    require_count("n_folds", n_folds)
    if not isinstance(cells, AnnData):
        cells = AnnData(check_training(cells).cells.reset_index(drop=True).rename(index=str))
    cells = subsample(cells, _MOST_CELLS, random_state)
    table = check_training(cells, None if callable(barcodes) else check_barcodes(barcodes)).cells
    if not ion_counts:
        table = table / np.sqrt((table**2).mean(axis=None))
    positions = np.arange(cells.n_obs)
    if n_folds == 1:
        numbered = AnnData(obs=cells.obs.set_axis(positions.astype(str)))
        split = split_cells(numbered, random_state=random_state)
        parts, by = [split.held_out.obs_names.to_numpy(int)], split.by
    else:
        parts, by = group_folds(cells, n_folds)
    folds = []
    for rows in parts:
        training = table.iloc[np.delete(positions, rows)]
        try:
            panel = barcodes(training) if callable(barcodes) else barcodes
            folds.append(Fold(rows, panel, decoder(panel).fit(training)))
        except InputError as error:
            raise InputError(f"With some {by} held out: {error}") from error
        if progress:
            progress(len(folds), len(parts))
    return HeldOut(table, folds, by)


def accuracy_by_channels(
    cells: AnnData | pd.DataFrame,
    channel_counts: Iterable[int],
    *,
    slide: Slide | str = "clean",
    n_steps: int = 600,
    n_trials: int = 6000,
    effort: float = 1.0,
    random_state: int | None = 0,
    progress: Progress = None,
    **design: Any,
) -> pd.DataFrame:
    """Show what each further channel buys, before choosing how many to use.

    For each count, barcodes and a decoder are made from three quarters of the cells and scored on
    the rest. The search and the training are short, so a final panel does a little better.

    Parameters
    ----------
    cells : AnnData or DataFrame, cells x proteins
    channel_counts : iterable of int
    slide : Slide or str
        The simulated slide to score on.
    n_steps, n_trials : int
        For :class:`LearnedDecoder` and :func:`design_barcodes`.
    effort : float
        A factor on both.
    random_state : int or None
    **design
        ``uncompressed``, ``weights`` and ``max_per_protein``, as for :func:`design_barcodes`.

    Returns
    -------
    DataFrame
        Pearson's r, channel counts x proteins.
    """
    n_steps, n_trials = with_effort(n_steps, effort), with_effort(n_trials, effort)
    search = partial(design_barcodes, n_trials=n_trials, random_state=random_state, **design)
    decoder = partial(LearnedDecoder, n_steps=n_steps, random_state=random_state)
    counts, rows = sorted(set(channel_counts)), {}
    for count in counts:
        barcodes = partial(search, n_channels=count)
        held_out = hold_out(cells, barcodes, decoder, n_folds=1, random_state=random_state)
        rows[count] = held_out.correlations(slide).mean(axis=1)
        if progress:
            progress(len(rows), len(counts))
    return pd.DataFrame(rows).T.rename_axis("channels")


def estimate_by_channels(
    cells: pd.DataFrame, barcodes: pd.DataFrame, clean_r: float, mean_r: float
) -> pd.Series:
    """Extend the mean r of one panel to between 3/4 and 3/2 of its channels, by a rule of thumb.

    Of what is lost against a channel for each protein, the part that a clean slide loses too grows
    with the channels saved per shared channel. The rest is noise, and grows with those saved.
    """
    (n_channels, n_proteins), n_alone = barcodes.shape, len(direct_pairs(barcodes.to_numpy())[0])
    if n_channels >= n_proteins:
        return pd.Series({n_channels: mean_r})
    fewest = n_alone + fewest_channels(n_proteins - n_alone, (barcodes > 0).sum().max())
    lowest = min(n_channels, max(fewest, round(0.75 * n_channels)))
    counts = np.arange(lowest, min(n_proteins, (3 * n_channels + 1) // 2) + 1)
    direct = pd.DataFrame(np.eye(n_proteins), barcodes.columns, barcodes.columns)
    best = max(mean_r, protein_correlations(*costain(cells, direct, "shot noise", 0)).mean())
    to_mixing = min(1 - clean_r, best - mean_r)
    saved = (n_proteins - counts) / (n_proteins - n_channels)
    crowding = (n_channels - n_alone) / (counts - n_alone)
    lost = saved * (to_mixing * crowding + best - mean_r - to_mixing)
    return pd.Series(best - lost, counts).clip(lower=0)


@dataclass(frozen=True)
class Experiment:
    """Cells with both composite channels and the truth, and the cells that decoders may learn from.

    Attributes
    ----------
    cells : AnnData
        The scored cells, whose rows are those of ``truth`` and ``composites``.
    barcodes : DataFrame
        Channels x proteins.
    dictionary : DataFrame or None
        The published one, where it suits the cells.
    folds : list
        Pairs of training cells, and the row numbers that are decoded after learning from them.
    measured : bool
        Whether the composites came from an instrument.
    description : str
        A few sentences for the reader.
    by : str
        What keeps the scored cells apart from the training cells, as in :class:`HeldOut`.
    """

    cells: AnnData
    truth: pd.DataFrame
    composites: pd.DataFrame
    barcodes: pd.DataFrame
    dictionary: pd.DataFrame | None
    folds: list[tuple[pd.DataFrame, np.ndarray]]
    measured: bool
    description: str
    by: str = "subjects"

    def fit(self, decoder: Any) -> HeldOut:
        """Fit a copy of a decoder for each fold. The result's ``predict`` decodes composites."""
        folds = [Fold(rows, self.barcodes, clone(decoder).fit(cells)) for cells, rows in self.folds]
        return HeldOut(self.truth, folds, self.by)


def measured_experiment(
    cells: AnnData, barcodes: pd.DataFrame, dictionary: pd.DataFrame, training: pd.DataFrame
) -> Experiment:
    """Take the barcodes' channels and each ``GT_<protein>`` from a co-stained slide, by name."""
    table = dense_table(cells)
    truth = select_columns(table, "GT_" + barcodes.columns, "the ground-truth channels")
    return Experiment(
        cells,
        check_cells(truth.set_axis(barcodes.columns, axis=1), barcodes.columns),
        check_composites(table, barcodes.index),
        barcodes,
        dictionary,
        [(training, np.arange(cells.n_obs))],
        measured=True,
        description=f"The table holds composites and co-stained truth for {cells.n_obs:,} cells. "
        f"Decoders learn from {len(training):,} training cells of other slides.",
    )


def virtual_experiment(
    cells: AnnData,
    slide: Slide | str,
    barcodes: pd.DataFrame | None = None,
    dictionary: pd.DataFrame | None = None,
    ion_counts: bool = False,
    random_state: int | None = 0,
) -> Experiment:
    """Stain cells virtually. Without barcodes, some cells are set aside to choose them on."""
    cells, training = cells.copy(), check_training(cells)
    cells.X = training.cells if ion_counts else as_ion_counts(training.cells)
    notes = [f"{training.n_clipped:,} negative values became 0."] * bool(training.n_clipped)
    if not ion_counts:
        notes.append("Each marker was scaled to resemble ion counts.")
    pilot = cells[:0]
    if barcodes is None:
        cells, pilot, _ = split_cells(cells, _PILOT_SHARE, random_state=random_state)
        barcodes = quick_selection(pilot, random_state=random_state).barcodes
        notes.append(f"The barcodes were chosen on {pilot.n_obs:,} cells that are not scored.")

    values, (halves, by) = dense_table(cells), group_folds(cells, 2)
    trainings = [pd.concat([dense_table(pilot), values.iloc[others]]) for others in halves[::-1]]
    folds = list(zip(trainings, halves, strict=True))
    notes.append(
        f"We simulate {len(barcodes)} composite channels for {cells.n_vars} proteins in "
        f"{cells.n_obs:,} cells. Whatever we train learns from one half of the {by} and decodes "
        "the other, and then the halves swap."
    )
    truth, composites = costain(values, barcodes, slide, random_state)
    description = " ".join(notes)
    return Experiment(cells, truth, composites, barcodes, dictionary, folds, False, description, by)
