"""The accuracy to expect of a panel, scored on cells that its decoder never saw."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData

from cisi_helpers.checks import require_count
from cisi_helpers.errors import InputError
from cisi_helpers.parallel import Progress
from cisi_helpers.sensing.design import design_barcodes
from cisi_helpers.sensing.effort import with_effort
from cisi_helpers.sensing.learned import LearnedDecoder
from cisi_helpers.sensing.measuring import Slide, costain
from cisi_helpers.sensing.scores import protein_correlations
from cisi_helpers.sensing.splitting import group_folds, split_cells, subsample
from cisi_helpers.sensing.validation import check_barcodes, check_training

_MOST_CELLS = 60_000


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

    def coverage(self, slide: Slide | str, coverage: float = 0.9, n_runs: int = 3) -> pd.Series:
        """The share of each protein's true values that lie inside the decoders' intervals."""
        inside = []
        for run in range(n_runs):
            truth, measured = self.stain(slide, run)
            bounds = [
                decoder.predict_interval(channels, coverage) for decoder, channels in measured
            ]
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
    ion_counts: bool = False,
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
        Whether values are mean ion counts per pixel. If not, simulated slides are given the
        counting noise of IMC cells with a root mean square of 1.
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
        ``uncompressed`` and ``weights``, as for :func:`design_barcodes`.

    Returns
    -------
    DataFrame
        Pearson's r, channel counts x proteins.
    """
    n_steps, n_trials = with_effort(n_steps, effort), with_effort(n_trials, effort)
    counts, rows = sorted(set(channel_counts)), {}
    for count in counts:
        held_out = hold_out(
            cells,
            partial(
                design_barcodes,
                n_channels=count,
                n_trials=n_trials,
                random_state=random_state,
                **design,
            ),
            partial(LearnedDecoder, n_steps=n_steps, random_state=random_state),
            n_folds=1,
            random_state=random_state,
        )
        rows[count] = held_out.correlations(slide).mean(axis=1)
        if progress:
            progress(len(rows), len(counts))
    return pd.DataFrame(rows).T.rename_axis("channels")
