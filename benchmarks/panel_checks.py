"""Checking, adapting and calibrating a panel.

Real cells are mixed into simulated composites. The model of the slide and the decoder (600 steps)
are fitted without the tissues that they then judge. Sound slides are drawn from all seven staining
conditions, and faults are planted on slides with 20% conjugate error. All settings were chosen on
the IMC tissues with other staining seeds, and none on the spleens, where blocks of tissue serve as
images. A protein's bright cells are its top 1%. A population that training lacked is the cells
above 2 counts of its marker, in a random half of the cells; the other half, without them, trains.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from benchmarks.measuring import Row
from cisi_helpers.datasets import published_barcodes
from cisi_helpers.datasets.named_tables import load_cells
from cisi_helpers.sensing import (
    SLIDES,
    FitCheck,
    LearnedDecoder,
    Slide,
    as_ion_counts,
    costain,
    fit_mixing,
    random_barcodes,
)
from cisi_helpers.sensing.panel.fit_check import FITS, SWAPPED, TOO_DIM, TRANSFORMED

N_STEPS, N_DEAD = 600, 10
TRANSFORMS = {
    "arcsinh(x / 5)": lambda values: np.arcsinh(values / 5),
    "log(1 + x)": np.log1p,
    "square root": np.sqrt,
    "scaling to the 99th percentile": lambda values: values / values.quantile(0.99),
}
POPULATIONS = ["CD20", "CD8a", "SMA", "MPO", "CD31"]


class Fold(NamedTuple):
    training: pd.DataFrame
    cells: pd.DataFrame
    images: pd.Series


def _verdicts(check: FitCheck, fold: Fold, rng: np.random.Generator) -> Iterator[tuple[str, bool]]:
    """Each case, and whether it was given the right verdict."""

    def stained(slide: Slide | str = "conjugate error") -> pd.DataFrame:
        return costain(fold.cells, check.barcodes, slide, rng)[1]

    def verdict(composites: pd.DataFrame) -> str:
        return check.account(composites).finding.verdict

    def swapped(composites: pd.DataFrame) -> pd.DataFrame:
        first, second = rng.choice(composites.columns, 2, replace=False)
        return composites.rename(columns={first: second, second: first})[composites.columns]

    for slide in SLIDES:
        whole, *images = check.check(stained(slide), fold.images)["verdict"]
        yield "Sound slides that fit", whole == FITS
        yield from (("Sound images that fit", image == FITS) for image in images)
    yield "Slides in a unit 100 times smaller that fit", verdict(stained() / 100) == FITS
    dim = stained(Slide(shot_noise=True, brightness=0.01))
    yield "Slides with 100 times fewer ions that are refused", verdict(dim) == TOO_DIM
    for name, transform in TRANSFORMS.items():
        yield f"Slides refused after {name}", verdict(transform(stained())) == TRANSFORMED
    for _ in range(3):
        yield "Swaps found in a slide", verdict(swapped(stained())) == SWAPPED
    account = check.account(composites := stained())
    each = composites.groupby(fold.images, observed=True, group_keys=False).apply(swapped)
    for image in check.check(each, fold.images[each.index], account=account)["verdict"][1:]:
        yield "Swaps found in one image", image == SWAPPED


def _dim_slides(check: FitCheck, fold: Fold) -> Iterator[tuple[str, bool]]:
    """Few ions give values as small as an arcsinh does."""
    for seed, brightness in enumerate([0.1, 0.1, 0.125, 0.125]):
        raw = costain(fold.cells, check.barcodes, Slide(True, 0.2, brightness=brightness), seed)[1]
        for case, values in {"raw": raw, "after arcsinh(x)": np.arcsinh(raw)}.items():
            refused = check.account(values).finding.verdict == TRANSFORMED
            yield f"Slides 8 to 10 times dimmer that are called transformed, {case}", refused


def _dead_conjugates(
    check: FitCheck, decoder: LearnedDecoder, fold: Fold, rng: np.random.Generator
) -> Iterator[tuple[bool, float]]:
    """Whether each was named, and its protein's bright cells as a share of the truth."""
    barcodes = check.barcodes
    for row, column in rng.permutation(np.argwhere(barcodes.to_numpy() == 0.5))[:N_DEAD]:
        failed, protein, channel = barcodes.copy(), barcodes.columns[column], barcodes.index[row]
        failed.loc[channel, protein] = 0
        truth, composites = costain(fold.cells, failed, "conjugate error", rng)
        account = check.account(composites)
        verdicts = account.conjugates.set_index(["protein", "channel"])["verdict"]
        bright = truth[protein] >= truth[protein].quantile(0.99)
        level = account.adapt(decoder).predict(composites[bright]).mean() / truth[bright].mean()
        yield verdicts[protein, channel] == "dead", level[protein]


def panel_rows(name: str, folds: list[Fold], barcodes: pd.DataFrame) -> Iterator[Row]:
    rng, verdicts, dead = np.random.default_rng(7), [], []
    for fold in folds:
        check = FitCheck(barcodes).fit(fold.training)
        verdicts += [*_verdicts(check, fold, rng), *_dim_slides(check, fold)]
        decoder = LearnedDecoder(barcodes, N_STEPS).fit(fold.training)
        dead += _dead_conjugates(check, decoder, fold, rng)
    for case, right in pd.DataFrame(verdicts).groupby(0, sort=False)[1]:
        yield Row(f"{name}. {case}", f"{right.sum()} of {len(right)}")
    levels = np.array([level for named, level in dead if named])
    yield Row(f"{name}. Dead conjugates named", f"{len(levels)} of {len(dead)}")
    yield Row(
        f"{name}. Their bright cells, as a share of the truth",
        f"median {np.median(levels):.0%}; within 25% for {(abs(levels - 1) <= 0.25).mean():.0%}",
    )


def _left_out(cells: pd.DataFrame, barcodes: pd.DataFrame, marker: str) -> Row:
    training = cells.sample(frac=0.5, random_state=0)
    truth, composites = costain(cells.drop(training.index), barcodes, random_state=7)
    training, population = training[training[marker] <= 2], truth[marker] > 2
    decoder = LearnedDecoder(barcodes, N_STEPS).fit(training)
    account = FitCheck(barcodes).fit(training).account(composites)
    proteins, _, marked = account.adapt(decoder).decode(composites, None)
    ours = (proteins[marker] >= truth[marker] / 2) | marked
    before = decoder.predict(composites)[marker] >= truth[marker] / 2
    return Row(
        f"{marker} cells left out of training: decoded to half or marked; other cells marked",
        f"{ours[population].mean():.0%}; {marked[~population].mean():.1%}",
        f"not adapted: {before[population].mean():.0%}",
    )


def imc_folds() -> list[Fold]:
    cells = load_cells("cisi-imc")
    values, tissues = cells.to_df(), cells.obs["subject"]
    held_out = [tissues.isin(tissues.cat.categories[k::4]) for k in range(4)]
    return [Fold(values[~out], values[out], cells.obs["image"][out]) for out in held_out]


def spleen_folds() -> list[Fold]:
    cells = load_cells("two-spleens")
    values, spleens = as_ion_counts(cells.to_df()), cells.obs["image"]
    block = pd.Series((cells.obsm["spatial"] // 220) @ [1, 100], values.index).astype(int)
    chosen = block.isin([101, 104, 202, 205, 303, 401, 404, 502])
    outs = [spleens == name for name in spleens.cat.categories]
    return [Fold(values[~out], values[out & chosen], block[out & chosen]) for out in outs]


def _calibration_error(cells: pd.DataFrame, barcodes: pd.DataFrame) -> Row:
    rng = np.random.default_rng(0)
    designed = barcodes.to_numpy() > 0
    errors = []
    for _ in range(10):
        real = barcodes * rng.lognormal(0, 0.3, barcodes.shape)
        truth, composites = costain(cells.sample(2000, random_state=rng), real, "shot noise", rng)
        counted = truth.apply(lambda protein: rng.poisson(60 * protein) / 60)
        fitted = fit_mixing(counted, composites, barcodes).mixing
        errors.append(
            [np.abs(m / real - 1).to_numpy()[designed].mean() for m in (fitted, barcodes)]
        )
    ours, uncalibrated = np.mean(errors, axis=0)
    what = "Mean error of a conjugate's strength, calibrated on 2,000 cells with noisy ground truth"
    return Row(what, f"{ours:.1%}", f"uncalibrated: {uncalibrated:.1%}")


def measure() -> Iterator[Row]:
    imc, spleens, published = imc_folds(), spleen_folds(), published_barcodes()
    yield from panel_rows("IMC, 16 proteins in 8 channels", imc, published)
    barcodes = random_barcodes(spleens[0].training.columns, 15, random_state=0)
    yield from panel_rows("Spleen, 29 in 15", spleens, barcodes)
    cells = pd.concat(fold.cells for fold in imc)
    yield from (_left_out(cells, published, marker) for marker in POPULATIONS)
    yield _calibration_error(cells, published)
