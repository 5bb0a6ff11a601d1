"""From proteins to composite channels: the plain product, and a virtual co-stained slide."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from cisi_helpers.errors import InputError, listing
from cisi_helpers.names import select_columns

PIXELS_PER_CELL = 60


@dataclass(frozen=True)
class Slide:
    """How one staining run departs from the ideal.

    Parameters
    ----------
    shot_noise
        Whether ions are counted. Values are then read as mean counts per pixel, over a cell of
        60 pixels.
    conjugate_error
        Log-normal SD of the strength of each antibody-isotope pair. It changes the composites
        and not the truth.
    titration
        Log-normal SD of the concentration of each antibody. It changes both.
    brightness
        A factor on the whole slide. It changes both.
    background
        A signal added to every cell, as a share of each channel's median.
    """

    shot_noise: bool = False
    conjugate_error: float = 0.0
    titration: float = 0.0
    brightness: float = 1.0
    background: float = 0.0

    def __post_init__(self) -> None:
        wrong = [name for name, value in vars(self).items() if not 0 <= value < np.inf]
        if wrong:
            raise InputError(f"A slide needs finite values of 0 or more for {listing(wrong)}.")


SLIDES = {
    "clean": Slide(),
    "shot noise": Slide(shot_noise=True),
    "conjugate error": Slide(shot_noise=True, conjugate_error=0.2),
    "titration shift": Slide(shot_noise=True, titration=0.5),
    "dim slide": Slide(shot_noise=True, brightness=0.25),
    "bright slide": Slide(shot_noise=True, brightness=4),
    "another lab": Slide(
        shot_noise=True, conjugate_error=0.2, titration=0.5, brightness=2, background=0.2
    ),
}


def named_slide(slide: Slide | str) -> Slide:
    """Look a name up in ``SLIDES``."""
    if isinstance(slide, str) and slide not in SLIDES:
        raise InputError(f"There is no slide {slide!r}. Choose from {listing(SLIDES)}.")
    return SLIDES[slide] if isinstance(slide, str) else slide


def compress(cells: pd.DataFrame, barcodes: pd.DataFrame) -> pd.DataFrame:
    """Mix proteins into composite channels without noise: the paper's Y = AX.

    Parameters
    ----------
    cells
        Cells x proteins. Proteins are matched to the barcodes by name.
    barcodes
        Channels x proteins.

    Returns
    -------
    DataFrame
        Cells x channels.

    Examples
    --------
    >>> import pandas as pd
    >>> from cisi_helpers.sensing import compress
    >>> cells = pd.DataFrame({"CD3": [2.0], "CD20": [4.0]})
    >>> compress(cells, pd.DataFrame({"CD20": [0.5], "CD3": [1.0]}, index=["A"]))
         A
    0  4.0
    """
    proteins = select_columns(cells, barcodes.columns, "the cells")
    mixed = proteins.to_numpy(float) @ barcodes.to_numpy(float).T
    return pd.DataFrame(mixed, cells.index, barcodes.index)


def costain(
    cells: pd.DataFrame,
    barcodes: pd.DataFrame,
    slide: Slide | str = "conjugate error",
    random_state: int | np.random.Generator | None = None,
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Simulate one slide stained with both the barcoded and the ordinary antibodies.

    Parameters
    ----------
    cells
        Cells x proteins, not negative. With shot noise the unit matters: see
        :func:`as_ion_counts`.
    barcodes
        Channels x proteins.
    slide
        A :class:`Slide`, or the name of one in ``SLIDES``.
    random_state
        Each seed is another staining run. All cells of a run share its faults.

    Returns
    -------
    truth : DataFrame
        Cells x the barcodes' proteins, as bright as they are on this slide.
    composites : DataFrame
        Cells x channels.
    """
    slide = named_slide(slide)
    proteins = select_columns(cells, barcodes.columns, "the cells")
    unusable = proteins.columns[~(np.isfinite(proteins) & (proteins >= 0)).all()]
    if len(unusable):
        raise InputError(f"Negative or missing values cannot be stained: {listing(unusable)}.")
    rng = np.random.default_rng(random_state)
    truth = proteins * (slide.brightness * rng.lognormal(0, slide.titration, proteins.shape[1]))
    composites = compress(truth, barcodes * rng.lognormal(0, slide.conjugate_error, barcodes.shape))
    if slide.background:
        composites += slide.background * composites.median()
    if slide.shot_noise:
        ions = rng.poisson(PIXELS_PER_CELL * composites.to_numpy())
        composites = pd.DataFrame(ions / PIXELS_PER_CELL, composites.index, composites.columns)
    return truth, composites


def _root_mean_square(cells: pd.DataFrame) -> pd.Series:
    size = (cells**2).mean() ** 0.5
    if not (size > 0).all():
        raise InputError(f"No cell has any {listing(size.index[~(size > 0)])}. Leave them out.")
    return size


def normalise_proteins(cells: pd.DataFrame, weight: float = 1.0) -> pd.DataFrame:
    """Imitate titration by moving every protein towards the same vector length.

    Parameters
    ----------
    cells
        Cells x proteins.
    weight
        0 changes nothing, 1 gives every protein the mean of their lengths, and values between
        give the weighted mean of those two tables.
    """
    if not 0 <= weight <= 1:
        raise InputError(f"The normalisation weight must be from 0 to 1, not {weight}.")
    size = _root_mean_square(cells)
    return cells * (weight * size.mean() / size + 1 - weight)


def as_ion_counts(cells: pd.DataFrame) -> pd.DataFrame:
    """Make cells of any unit resemble a titrated IMC slide.

    Negative values become 0, and each marker is scaled to a root mean square of 1.
    """
    clipped = cells.astype(float).clip(lower=0)
    return clipped / _root_mean_square(clipped)
