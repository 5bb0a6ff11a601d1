"""Make a panel from training cells, and remake it with the real mixing of a co-stained slide."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy.optimize import nnls

from cisi_helpers.checks import dense_table
from cisi_helpers.errors import InputError, listing
from cisi_helpers.names import as_list, name_key
from cisi_helpers.parallel import Progress, stage
from cisi_helpers.sensing import protein_correlations
from cisi_helpers.sensing.barcodes import direct_pairs
from cisi_helpers.sensing.design.metals import (
    Owned,
    assign_metals,
    free_metals,
    metal_key,
    owned_conjugates,
    with_crosstalk,
)
from cisi_helpers.sensing.design.search import default_trials, design_barcodes
from cisi_helpers.sensing.evaluation import Fold, HeldOut, hold_out
from cisi_helpers.sensing.neural.decoder import DEFAULT_STEPS, LearnedDecoder
from cisi_helpers.sensing.neural.image_decoder import IMAGE_STEPS, ImageDecoder
from cisi_helpers.sensing.panel.fit_check import conjugate_table
from cisi_helpers.sensing.panel.for_images import split_images, with_image_decoder
from cisi_helpers.sensing.panel.panel import Panel, titration
from cisi_helpers.sensing.scores import pearson, positive_level, protein_scores
from cisi_helpers.sensing.smaf import SMAF
from cisi_helpers.sensing.splitting import split_cells, subsample
from cisi_helpers.sensing.staining import costain
from cisi_helpers.sensing.validation import (
    Image,
    barcodable,
    check_barcodes,
    check_composites,
    check_dictionary,
    check_training,
    with_effort,
)

MOST_CELLS, _STORED_CELLS, _SMAF_CELLS = 200_000, 20_000, 10_000
_SCORED_CELLS = 8000
# The slides of the promise, and their staining runs. Each run draws other conjugate errors.
_RUNS = {"clean": 1, "shot noise": 1, "conjugate error": 32}
_LEAST_SHARE = 0.01  # of a channel's signal, for an entry that the design did not foresee
_LEAST_STANDARD_ERRORS = 6
_LEAST_AGREEMENT = 0.5
_MOST_IF_DEAD, _MOST_IF_WEAK = 0.2, 0.5  # of what a conjugate should give
_VERDICTS = {
    "dead": "Dead conjugates, to be made again",
    "weak": "Weak conjugates",
    "unknown": "Conjugates that this slide cannot confirm",
}


def _sample(training: pd.DataFrame, most: int, random_state: int) -> pd.DataFrame:
    """At most so many cells without their ids, among them each protein's brightest."""
    priority = np.random.default_rng(random_state).random(len(training))
    priority[training.to_numpy().argmax(axis=0)] = -1
    rows = np.sort(np.argsort(priority)[:most])
    return training.iloc[rows].reset_index(drop=True).astype(np.float32)


def _dictionary(training: pd.DataFrame, random_state: int) -> pd.DataFrame:
    sample = _sample(training, _SMAF_CELLS, random_state)
    return SMAF(random_state=random_state).fit(sample).dictionary_


def _simulate(cells: pd.DataFrame, decoder: LearnedDecoder, slide: str) -> pd.DataFrame:
    """A decoder's scores on virtual stains of cells that it has learned from."""
    cells = cells.sample(min(len(cells), _SCORED_CELLS), random_state=0)
    everything = Fold(np.arange(len(cells)), decoder.barcodes_, decoder)
    return HeldOut(cells, [everything], "cells").scores(slide, _RUNS[slide])


def _promise(apparent: pd.DataFrame, rehearsal: HeldOut, slide: str) -> pd.DataFrame:
    """Correct a panel's scores on its own training cells for their optimism.

    That is how much better the rehearsal scores cells in a fold that has seen them. The panel is
    better trained than a fold and knows more subjects, so it is taken to lose less in proportion.
    """
    folds, n_runs = rehearsal.folds, min(_RUNS[slide], 4)
    rotated = [fold._replace(rows=folds[i - 1].rows) for i, fold in enumerate(folds)]
    seen = rehearsal._replace(folds=rotated).scores(slide, n_runs)
    optimism = (seen - rehearsal.scores(slide, n_runs)).clip(lower=0)
    errors = ((1 - apparent.mean()) / (1 - seen.mean() + 1e-9)).clip(upper=1)
    return (apparent - optimism * errors * (1 - 1 / len(folds))).clip(lower=0)


def _advise(
    scores: pd.DataFrame,
    advice: pd.DataFrame,
    cells: pd.DataFrame,
    decoder: LearnedDecoder,
    slide: str,
) -> pd.DataFrame:
    """Try the dilutions of :func:`titration` on a virtual slide, and drop them if they do harm."""
    after = scores
    if (advice["dilution"] != 1).any():
        n_steps = min(decoder.n_steps, DEFAULT_STEPS // 4)
        diluted = replace(decoder, barcodes=decoder.barcodes_ / advice["dilution"], n_steps=n_steps)
        gain = _simulate(cells, diluted.fit(cells), slide) - _simulate(cells, decoder, slide)
        if gain["r"].mean() > -0.01:  # allows for the shorter training
            after = (scores + gain).clip(0, 1)
        else:
            advice = advice.assign(dilution=1.0)
    return pd.concat([scores, advice, after.add_suffix(" after dilution")], axis=1)


def _needs_own_channel(advice: pd.DataFrame, cells: pd.DataFrame) -> pd.Series:
    """The proteins that decode poorly even after dilution, and mostly because of compression."""
    r, precision, recall = advice.filter(like=" after dilution").to_numpy().T
    direct = pd.DataFrame(np.diag(1 / advice["dilution"]), cells.columns, cells.columns)
    alone = protein_correlations(*costain(cells, direct, "shot noise", 0))
    return ((r < 0.85) | (np.minimum(precision, recall) < 0.5)) & (1 - alone < (1 - r) / 2)


def design_panel(
    cells: AnnData,
    channels: int | pd.DataFrame = 8,
    *,
    keep: Iterable[str] = (),
    uncompressed: Iterable[str] = (),
    weights: Mapping[Any, float] | None = None,
    metals: Iterable[str] | None = None,
    spillover: pd.DataFrame | None = None,
    owned: Owned = None,
    dictionary: pd.DataFrame | None = None,
    max_per_protein: int = 2,
    images: Mapping[str, Image] | None = None,
    context: Iterable[str] = (),
    pixel_size: float | None = None,
    effort: float = 1.0,
    random_state: int = 0,
    progress: Progress = None,
) -> Panel:
    """Design barcodes, assign metals, fit both decoders and measure the accuracy to expect.

    Parameters
    ----------
    cells
        Training cells, with raw intensities, which the expected accuracy reads as mean ion counts
        per pixel. ``obs["subject"]`` or else ``obs["image"]`` decides which cells are held out
        together. At most 200,000 are used.
    channels
        The number of channels, or finished barcodes (channels x proteins).
    keep
        Nuclear, background and blank channels are left out, and listed in the panel's ``notes``,
        unless they are named here, in ``uncompressed``, in ``weights`` or in finished barcodes.
    uncompressed, weights, max_per_protein
        As for :func:`design_barcodes`.
    metals, spillover
        As for :func:`assign_metals`. The decoders then expect that crosstalk.
    owned
        Conjugates to keep where that costs little, as ``{"CD3": "Er170"}`` or with lists of metals.
    dictionary
        For the lasso. By default :class:`SMAF` learns one.
    images
        The images that the cells were measured on, or crops of them, by the names in
        ``obs["image"]``. The barcodes are then designed for pixels, and the panel decodes images.
    context, pixel_size
        As for :class:`ImageDecoder`.
    effort
        A factor on the length of the search and of training. 0.1 is enough to try things out.

    Returns
    -------
    Panel
        :func:`cisi_helpers.io.write_panel` stores it.
    """
    n_steps = with_effort(DEFAULT_STEPS, effort)
    given = check_barcodes(channels) if isinstance(channels, pd.DataFrame) else None
    uncompressed = as_list(uncompressed)
    if given is not None and (uncompressed or weights):
        raise InputError("Finished barcodes leave no choice of uncompressed markers or weights.")
    cells = subsample(cells, MOST_CELLS, random_state)
    left_out, keep = list[str](), as_list(keep)
    if given is None:
        cells, left_out = barcodable(cells, [*keep, *uncompressed, *(weights or ())])
    training, n_clipped = check_training(cells, None if given is None else given.columns)
    stock = owned_conjugates(owned, training.columns)
    if has_metals := (metals is not None or spillover is not None or not stock.empty):
        n_channels = channels if given is None else len(given)
        metals = free_metals(metals, spillover, n_channels, stock.columns).index

    barcodes, context, split = given, as_list(context), None
    if images is not None:
        split = split_images(cells, images, list(training.columns), context, random_state)
        progress, later = stage(progress, 0, 35), stage(progress, 35, 100)
    if barcodes is None:
        n_trials = with_effort(default_trials(channels, training.shape[1]), effort)
        search = partial(design_barcodes, uncompressed=uncompressed, weights=weights, owned=owned)
        search = partial(search, n_channels=channels, random_state=random_state)
        search = partial(search, max_per_protein=max_per_protein, context=context, keep=keep)
        tissue = training if split is None else split.training
        barcodes = search(tissue, n_trials=n_trials, progress=stage(progress, 0, 40))
    mixing, assigned = barcodes, None
    if has_metals:
        assigned = assign_metals(training, barcodes, spillover, metals, random_state, owned)
        mixing = with_crosstalk(barcodes, assigned, spillover)
    is_searched = given is None and images is None
    # A short form of the whole design, repeated without some subjects, shows what new ones lose.
    rehearsal = hold_out(
        subsample(cells, _STORED_CELLS, random_state),
        partial(search, n_trials=max(1, n_trials // 16)) if is_searched else mixing,
        partial(LearnedDecoder, n_steps=max(1, n_steps // 8), random_state=random_state),
        random_state=random_state,
        progress=stage(progress, 40, 75),
    )
    decoder = LearnedDecoder(mixing, n_steps, random_state)
    decoder.fit(training, progress=stage(progress, 75, 100))
    sample = _sample(training, _STORED_CELLS, random_state)
    if dictionary is None:
        dictionary = _dictionary(sample, random_state)

    scores = {s: _promise(_simulate(sample, decoder, s), rehearsal, s) for s in _RUNS}
    accuracy = pd.DataFrame({slide: table["r"] for slide, table in scores.items()})
    slide = "conjugate error"
    advice = _advise(scores[slide], titration(sample, barcodes, mixing), sample, decoder, slide)
    advice["leave uncompressed"] = _needs_own_channel(advice, sample)
    notes = [
        f"Trained on {len(training):,} cells"
        + (f"; {n_clipped:,} negative values were set to zero." if n_clipped else "."),
        f"Accuracy is what to expect on new {rehearsal.by}, from simulated slides that read the "
        "values as mean ion counts per pixel. Measured slides do worse; calibration scores one.",
    ]
    if assigned is not None and not stock.empty:
        needed = barcodes.T.rename(columns=assigned.map(metal_key)) > 0
        kept = stock.rename(columns=metal_key) * needed > 0
        names = assigned.set_axis(assigned.map(metal_key))
        advice["owned"] = kept.apply(lambda row: ", ".join(names[row.index[row]]), axis=1)
        notes.append(f"Uses {kept.sum().sum()} of the {stock.sum().sum():.0f} owned conjugates.")
    if left_out:
        notes.append(f"Left out as nuclear, background or blank: {listing(left_out, 100)}.")
    modules = check_dictionary(dictionary, barcodes.columns).T
    panel = Panel(barcodes, decoder, modules, sample, accuracy, assigned, notes, advice=advice)
    if split is None:
        return panel
    n_steps = with_effort(IMAGE_STEPS, effort)
    of_images = ImageDecoder(mixing, context, pixel_size, n_steps, random_state)
    return with_image_decoder(panel, of_images, split, later)


class Calibration(NamedTuple):
    """The fitted mixing (channels x proteins), and what the slide says of each channel.

    ``agreement`` is each channel's r between the measured and the fitted values.
    ``unseen`` lists proteins that left no trace in any channel; they keep their designed shares.
    ``conjugates`` has a row for each: protein, channel, strength (against the antibody's stronger
    conjugate, or if unseen the typical antibody) and verdict ("sound", "weak", "dead", "unknown").
    """

    mixing: pd.DataFrame
    agreement: pd.Series
    unseen: list[str]
    conjugates: pd.DataFrame


def fit_mixing(
    truth: pd.DataFrame, composites: pd.DataFrame, barcodes: pd.DataFrame
) -> Calibration:
    """Explain each composite channel as a non-negative sum of proteins and a background.

    The designed entries are always fitted. Another entry is kept only if the cells leave no doubt
    of it, so that noise does not pass for crosstalk.

    Parameters
    ----------
    truth : DataFrame, cells x proteins
        Measured with the ordinary antibodies.
    composites : DataFrame, the same cells x channels
    barcodes : DataFrame, channels x proteins
        The mixing as designed.
    """
    barcodes = check_barcodes(barcodes)
    if not truth.index.equals(composites.index):
        raise InputError("The ground truth and the composites must list the same cells in order.")
    proteins = check_training(truth, barcodes.columns, 10 * barcodes.shape[1]).cells.to_numpy()
    measured = check_composites(composites, barcodes.index).to_numpy()
    design = np.column_stack([proteins, np.ones(len(proteins))])
    foreseen = np.column_stack([barcodes.to_numpy() > 0, np.ones(len(barcodes), bool)])
    fits = [_fit_channel(design, *pair) for pair in zip(measured.T, foreseen, strict=True)]
    fitted, errors = np.stack(fits, axis=1)

    agreement = pearson(design @ fitted.T, measured)
    poor = agreement < _LEAST_AGREEMENT
    if not poor.all():  # an uncompressed channel that fails alone holds a dead conjugate
        poor[direct_pairs(barcodes.to_numpy())[0]] = False
    if poor.any():
        raise InputError(
            f"The ground truth does not explain {listing(barcodes.index[poor])} (r is "
            f"{agreement.min():.2f} at worst). Check that the columns are named rightly, that the "
            "values are raw, that the slide was stained with this panel, and that the conjugates "
            "there are not dead."
        )
    mixing = pd.DataFrame(fitted[:, :-1], barcodes.index, barcodes.columns)
    planned = barcodes.where(barcodes > 0)
    strength, error = mixing / planned, errors[:, :-1] / planned
    seen, typical = strength > 3 * error, strength.max().median()
    # Noise in the ground truth lends a dead antibody a little of its channel-mates' signal.
    shares = (mixing * proteins.mean(axis=0)).div(measured.mean(axis=0), axis=0)
    unseen = ~seen.any() | ((strength.max() < typical / 10) & (shares.max() < 3 * _LEAST_SHARE))
    expected = strength.max().mask(unseen, typical)
    most = (strength + 2 * error) / expected
    cases = [most < _MOST_IF_DEAD, most < _MOST_IF_WEAK, seen]
    verdicts = np.select(cases, ["dead", "weak", "sound"], "unknown")
    conjugates = conjugate_table(barcodes, strength=strength / expected, verdict=verdicts)
    mixing.loc[:, unseen] = barcodes.loc[:, unseen] * typical
    agreement = pd.Series(agreement, barcodes.index)
    return Calibration(mixing, agreement, list(mixing.columns[unseen]), conjugates)


def _fit_channel(design: np.ndarray, measured: np.ndarray, foreseen: np.ndarray) -> np.ndarray:
    """The coefficients, above their standard errors."""
    if not measured.any():
        return np.zeros((2, len(foreseen)))
    scale = np.linalg.norm(design, axis=0)
    expected = measured
    for _ in range(2):
        # Bright cells are noisier, and would otherwise decide everything.
        weight = (expected + 0.2 * measured.mean()) ** -0.5
        weighted, target = design / scale * weight[:, None], measured * weight
        fitted = nnls(weighted, target)[0]
        expected = design @ (fitted / scale)
    residual = target - weighted @ fitted
    error = np.linalg.norm(np.linalg.pinv(weighted) * residual, axis=1)
    share = fitted / scale * design.mean(axis=0) / measured.mean()
    kept = foreseen | ((fitted > _LEAST_STANDARD_ERRORS * error) & (share > _LEAST_SHARE))
    fitted = np.zeros(len(foreseen))
    fitted[kept] = nnls(weighted[:, kept], target)[0]
    return np.array([fitted, error]) / scale


def on_scale_of(training: pd.DataFrame, truth: pd.DataFrame) -> pd.DataFrame:
    """Rescale each protein of the training cells to the units of the ground truth.

    Another concentration or unit moves a protein's positive cells and its background alike, and
    another tissue seldom does. So a protein departs from the others only as far as both agree.
    """
    positive = positive_level(truth) / positive_level(training)
    background = truth[truth > 0].median() / training[training > 0].median()
    typical = np.full(len(positive), np.sqrt(positive * background).median())
    return training * np.median([positive, background, typical], axis=0)


def _ground_truth(panel: Panel, cells: AnnData) -> pd.DataFrame:
    """Find each protein as ``GT_<protein>`` or under its own name."""
    channels = dict(zip(panel.barcodes.index, panel.channel_columns(cells.var_names), strict=True))
    own_channel = {protein: channels[channel] for channel, protein in panel.uncompressed.items()}
    spelling = {name_key(name): name for name in cells.var_names}
    found = {
        protein: spelling.get(name_key(f"GT_{protein}"))
        or spelling.get(name_key(protein), own_channel.get(protein))
        for protein in panel.barcodes.columns
    }
    if missing := [protein for protein, column in found.items() if column is None]:
        raise InputError(
            f"The co-stained cells have no ground truth for {listing(missing)}. Name those columns "
            f"like 'GT_{missing[0]}'. Found there: {listing(cells.var_names, 30)}."
        )
    return dense_table(cells)[list(found.values())].set_axis(list(found), axis=1)


def calibrate_panel(
    panel: Panel,
    costained: AnnData,
    *,
    effort: float = 1.0,
    random_state: int = 0,
    progress: Progress = None,
) -> Panel:
    """Fit the real mixing from a co-stained slide, and refit the decoders to it.

    A quarter of the slide is kept back. The new panel's ``accuracy`` is measured there, "before
    calibration" and "after calibration". It decodes to the units of the ground truth. Its
    ``conjugates`` name the dead and weak ones, and its sheet's dilutions start from this slide's.

    Parameters
    ----------
    costained
        Cells with the panel's channels, and each protein as ``GT_<protein>`` or by its own name.
    effort
        A factor on the length of training.
    """
    n_steps = with_effort(DEFAULT_STEPS, effort)
    split = split_cells(costained, max_cells=MOST_CELLS, random_state=random_state)
    truth = _ground_truth(panel, split.training)
    fitted = fit_mixing(truth, panel.composites(split.training), panel.barcodes)
    unseen_truth = _ground_truth(panel, split.held_out).clip(lower=0)
    unseen = panel.composites(split.held_out)
    before = protein_correlations(unseen_truth, panel.decoder.predict(unseen))

    truth = truth.clip(lower=0)
    rescaled = on_scale_of(panel.training, truth)
    decoder = LearnedDecoder(fitted.mixing, n_steps, random_state)
    decoder.fit(pd.concat([rescaled, truth], ignore_index=True), progress=progress)
    after = protein_scores(unseen_truth, decoder.predict(unseen))
    # One slide must not crowd the other tissues out of the stored cells.
    some = truth.sample(min(len(truth), len(rescaled)), random_state=random_state)
    sample = _sample(pd.concat([rescaled, some]), _STORED_CELLS, random_state)
    # A wider tolerance than the design's, or the sheets would chase differences between tissues.
    advice = titration(sample, panel.barcodes, fitted.mixing, tolerance=4)
    advice.loc[fitted.unseen, "dilution"] = 1

    notes = [
        f"Calibrated on {len(truth):,} co-stained cells, whose ground truth explains the channels "
        f"with r of {fitted.agreement.min():.2f} or more.",
        f"Accuracy is Pearson's r on {len(unseen):,} further cells of that table, "
        + ("drawn at random." if split.by == "cells" else f"from other {split.by}."),
    ]
    faulty = fitted.conjugates.query("verdict != 'sound'")
    for verdict, rows in faulty.groupby("verdict"):
        names = rows["protein"] + " in " + rows["channel"]
        notes.append(f"{_VERDICTS[verdict]}: {listing(names, 100)}.")
    if fitted.unseen:
        notes.append(
            f"No channel follows {listing(fitted.unseen)}, so the designed shares were kept. "
            "Do not trust those decoded values until a calibration finds the antibody."
        )
    of_images = panel.image_decoder
    brightness = (fitted.mixing @ rescaled.mean()) / (panel.mixing @ panel.training.mean())
    return replace(
        panel,
        decoder=decoder,
        image_decoder=of_images and of_images.with_mixing(fitted.mixing, brightness.median()),
        dictionary=_dictionary(sample, random_state).T,
        training=sample,
        accuracy=pd.DataFrame({"before calibration": before, "after calibration": after["r"]}),
        notes=notes,
        conjugates=fitted.conjugates,
        advice=_advise(after, advice, sample, decoder, "shot noise"),
    )
