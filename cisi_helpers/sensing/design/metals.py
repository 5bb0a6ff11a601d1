"""Give each composite channel a metal, and put the crosstalk between metals into the mixing."""

import re
from collections.abc import Iterable, Mapping

import numpy as np
import pandas as pd

from cisi_helpers.errors import InputError, listing
from cisi_helpers.names import as_list, match_names, name_key
from cisi_helpers.sensing.staining import compress
from cisi_helpers.sensing.validation import Cells, check_training

_ISOTOPE = re.compile(r"([a-z]{1,2})(\d{2,3})(?:di|dd)?|(\d{2,3})([a-z]{1,2})")
_RESTARTS = 20

Owned = Mapping[str, str | Iterable[str]] | None  # the metal or metals that each antibody carries


def metal_key(name: object) -> str:
    """Spell ``Nd143``, ``143Nd`` and ``Nd143Di`` alike."""
    key = name_key(re.sub(r"[()]", "", str(name)))
    isotope = _ISOTOPE.fullmatch(key)
    return f"{isotope[1] or isotope[4]}{isotope[2] or isotope[3]}" if isotope else key


def owned_conjugates(owned: Owned, proteins: pd.Index) -> pd.DataFrame:
    """Proteins x metals, with 1 for each conjugate that exists already."""
    stock, spelling = pd.DataFrame(index=proteins), dict[str, str]()
    for antibody, metals in (owned or {}).items():
        (protein,) = match_names([antibody], proteins, "the panel's proteins")
        for metal in as_list(metals):
            stock.loc[protein, spelling.setdefault(metal_key(metal), metal)] = 1.0
    return stock.fillna(0)


def reusing_metals(barcodes: np.ndarray, stock: np.ndarray) -> tuple[np.ndarray, int]:
    """The pairs of channel and metal that reuse the most owned conjugates, and how many."""
    from scipy.optimize import linear_sum_assignment  # decoding needs only the metals' names

    reused = (barcodes > 0) @ stock
    pairs = np.column_stack(linear_sum_assignment(reused, maximize=True))
    counts = reused[*pairs.T]
    return pairs[counts > 0], int(counts.sum())


def spillover_among(spillover: pd.DataFrame | None, metals: Iterable[str]) -> pd.DataFrame:
    """The share of each of these metals (rows) that is counted in each one's channel (columns).

    A matrix with 100 on its diagonal is taken as percentages. No matrix means no spillover.
    """
    metals = list(metals)
    keys = pd.Index([metal_key(metal) for metal in metals])
    if keys.has_duplicates:
        repeated = np.array(metals)[keys.duplicated(keep=False)]
        raise InputError(f"Metals are repeated: {listing(repeated)}. Name each once.")
    if spillover is None:
        return pd.DataFrame(np.eye(len(metals)), metals, metals)
    matrix = spillover.rename(index=metal_key, columns=metal_key)
    known = matrix.index.intersection(matrix.columns)
    if missing := [metal for metal, key in zip(metals, keys, strict=True) if key not in known]:
        raise InputError(
            f"The spillover matrix needs a row and a column for {listing(missing)}. "
            f"It has {listing(spillover.index, 50)}."
        )
    if matrix.index.has_duplicates or matrix.columns.has_duplicates:
        raise InputError("The spillover matrix names a metal twice. Keep one of each.")
    shares = matrix.loc[keys, keys].to_numpy(float, na_value=0.0)
    own = np.diag(shares)[:, None]
    shares = shares / np.where(own > 0, own, 1)
    np.fill_diagonal(shares, 0)
    if (wrong := ~((shares >= 0) & (shares < 0.5)).all(axis=1)).any():
        raise InputError(
            f"The spillover of {listing(np.array(metals)[wrong])} is not between 0 and 50%. "
            "Give fractions with 1 on the diagonal, or percentages with 100 on it."
        )
    return pd.DataFrame(shares + np.eye(len(metals)), metals, metals)


def free_metals(
    metals: Iterable[str] | None,
    spillover: pd.DataFrame | None,
    n_channels: int,
    owned: Iterable[str] = (),
) -> pd.DataFrame:
    """The spillover among the named metals (or else all) and the owned, at least one a channel."""
    if metals is None:
        metals = () if spillover is None else spillover.index
    metals = list(metals)
    metals += [metal for metal in owned if metal_key(metal) not in map(metal_key, metals)]
    shares = spillover_among(spillover, metals)
    if len(shares) < n_channels:
        raise InputError(
            f"{n_channels} channels need as many metals, but only {len(shares)} are free. "
            "Name more in `metals=`."
        )
    return shares


def assign_metals(
    training: Cells,
    barcodes: pd.DataFrame,
    spillover: pd.DataFrame | None = None,
    metals: Iterable[str] | None = None,
    random_state: int = 0,
    owned: Owned = None,
) -> pd.Series:
    """Choose a metal for each channel, so that spillover does the least harm.

    Spillover from one channel into another harms most in cells where the first is bright and the
    second dim. Its square, relative to the receiving channel, is averaged over the training cells.

    Parameters
    ----------
    training : cells x proteins
    barcodes : DataFrame, channels x proteins
    spillover : DataFrame, optional
        The share of each metal (rows) that is counted in each channel (columns), as CATALYST
        writes it. Without it, the metals are taken in order.
    metals : names, optional
        The metals that are free. By default, every row of ``spillover``.
    owned : mapping from antibody to a metal or a list of metals, optional
        Conjugates that exist already. Their metals count as free, and go first to the channels in
        which the most of them can be used.

    Returns
    -------
    Series
        The metal of each channel.
    """
    from scipy.optimize import quadratic_assignment

    stock = owned_conjugates(owned, barcodes.columns)
    shares = free_metals(metals, spillover, n_channels := len(barcodes), stock.columns)
    stock = stock.rename(columns=metal_key).reindex(columns=shares.index.map(metal_key))
    fixed, _ = reusing_metals(barcodes.to_numpy(), stock.fillna(0).to_numpy())
    composites = compress(check_training(training, barcodes.columns).cells, barcodes).to_numpy()
    receiving = (composites + 0.1 * composites.mean(axis=0)) ** -2
    harm = np.zeros(shares.shape)  # metals beyond the channels stand idle, and harm nothing
    harm[:n_channels, :n_channels] = (composites**2).T @ receiving / len(composites)
    leaks = (shares.to_numpy() - np.eye(len(shares))) ** 2

    order = np.delete(np.arange(len(shares)), fixed[:, 1])
    order = np.insert(order, fixed[:, 0] - np.arange(len(fixed)), fixed[:, 1])
    if leaks.any():
        options = {"partial_match": fixed, "rng": np.random.default_rng(random_state)}
        found = [quadratic_assignment(harm, leaks, "2opt", options) for _ in range(_RESTARTS)]
        order = min(found, key=lambda assignment: assignment.fun).col_ind
    return pd.Series(shares.index[order[:n_channels]], barcodes.index, name="metal")


def with_crosstalk(
    barcodes: pd.DataFrame, metals: pd.Series, spillover: pd.DataFrame | None
) -> pd.DataFrame:
    """What each protein (columns) adds to each channel (rows) once its metals have spilled over.

    Examples
    --------
    >>> import pandas as pd
    >>> from cisi_helpers.sensing import with_crosstalk
    >>> barcodes = pd.DataFrame({"CD3": [1.0, 0.0], "CD20": [0.0, 1.0]}, ["A", "B"])
    >>> metals = pd.Series(["Nd142", "Nd143"], ["A", "B"])
    >>> spillover = pd.DataFrame([[1, 0.02], [0, 1]], metals, metals)
    >>> with_crosstalk(barcodes, metals, spillover)["CD3"].to_dict()
    {'A': 1.0, 'B': 0.02}
    """
    shares = spillover_among(spillover, metals[barcodes.index]).to_numpy()
    return pd.DataFrame(shares.T @ barcodes.to_numpy(float), barcodes.index, barcodes.columns)
