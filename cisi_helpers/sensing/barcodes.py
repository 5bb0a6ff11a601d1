"""Barcodes: the matrix A, channels x proteins, drawn at random under the paper's rules."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from functools import cache
from itertools import combinations, count
from math import comb

import numpy as np
import pandas as pd

from cisi_helpers.checks import require_count
from cisi_helpers.errors import InputError
from cisi_helpers.names import require_distinct

MOST_CORRELATION = 0.8
_MOST_PER_PROTEIN, _MOST_CHANNELS, _MOST_ATTEMPTS = 4, 100, 1000


def channel_names(n_channels: int) -> list[str]:
    """``CISI_1``, ``CISI_2`` and so on, as in the authors' files."""
    return [f"CISI_{number}" for number in range(1, n_channels + 1)]


def direct_pairs(barcodes: np.ndarray) -> tuple[np.ndarray, ...]:
    """The channels that hold one protein and all of it, and those proteins."""
    present = barcodes > 0
    return np.nonzero(present & (present.sum(axis=0) == 1) & (present.sum(axis=1)[:, None] == 1))


def count_barcodes(n_channels: int, max_per_protein: int = 2) -> int:
    """How many different barcodes the channels allow.

    >>> from cisi_helpers.sensing import count_barcodes
    >>> count_barcodes(8)
    36
    """
    return sum(comb(n_channels, size) for size in range(1, max_per_protein + 1))


def fewest_channels(n_proteins: int, max_per_protein: int = 2) -> int:
    """The fewest channels that give every protein its own barcode.

    >>> from cisi_helpers.sensing import fewest_channels
    >>> fewest_channels(16)
    6
    """
    require_count("max_per_protein", max_per_protein)
    return next(n for n in count(1) if count_barcodes(n, max_per_protein) >= n_proteins)


def twofold_channels(n_proteins: int) -> int:
    """Half as many channels as proteins, as in the paper, or the fewest that will do."""
    return max(-(-n_proteins // 2), fewest_channels(n_proteins))


@cache
def _channel_sets(n_channels: int, size: int) -> np.ndarray:
    return np.fromiter(combinations(range(n_channels), size), np.dtype((np.int8, (size,))))


def _filled(n_proteins: int, n_channels: int, sizes: Iterable[int]) -> list[int]:
    """Barcode sizes when those of each size are used up before the next."""
    taken = [size for size in sizes for _ in range(min(comb(n_channels, size), n_proteins))]
    return taken[:n_proteins]


def possible_entries(n_proteins: int, n_channels: int, max_per_protein: int = 2) -> range:
    """The numbers of non-zero entries that a matrix of different barcodes can have.

    >>> from cisi_helpers.sensing import possible_entries
    >>> possible_entries(16, 8)
    range(24, 33)
    """
    sizes = range(1, max_per_protein + 1)
    fewest, most = (sum(_filled(n_proteins, n_channels, way)) for way in (sizes, sizes[::-1]))
    return range(max(fewest, n_channels), most + 1)


def _draw_sizes(
    smallest: list[int], n_entries: int, room: list[int], rng: np.random.Generator
) -> Counter[int]:
    """Give random proteins one more channel each, while barcodes of that size are left."""
    sizes, counts = smallest.copy(), Counter(smallest)
    for draw in rng.random(n_entries - sum(sizes)).tolist():
        growing = [i for i, size in enumerate(sizes) if counts.get(size + 1, 0) < room[size + 1]]
        chosen = growing[int(draw * len(growing))]
        counts[sizes[chosen]] -= 1
        sizes[chosen] += 1
        counts[sizes[chosen]] += 1
    return +counts


def _draw(counts: Counter[int], n_channels: int, rng: np.random.Generator) -> np.ndarray:
    """Hand out so many barcodes of each size, then mend empty channels and similar barcodes."""
    labelled = np.zeros((n_channels, counts.total()))
    order, done = rng.permutation(counts.total()), 0
    for size, wanted in counts.items():
        pool = _channel_sets(n_channels, size)
        chosen = pool[rng.choice(len(pool), wanted, replace=False)]
        labelled[chosen, order[done : done + wanted, None]] = 1
        done += wanted
    for _ in range(_MOST_ATTEMPTS):
        for empty in np.flatnonzero(~labelled.any(axis=1)):
            shared = labelled * (labelled.sum(axis=1, keepdims=True) > 1)
            places = np.argwhere(shared)
            channel, protein = places[rng.choice(len(places))]
            labelled[[channel, empty], protein] = 0, 1
        # Different barcodes of one or two channels never correlate above 0.71.
        if max(counts) <= 2 or not (alike := _like_an_earlier_one(labelled)).any():
            return labelled
        labelled[:, alike] = rng.permuted(labelled[:, alike], axis=0)
    raise InputError(
        f"Barcodes this dense keep correlating above {MOST_CORRELATION}. "
        "Lower max_per_protein or n_entries."
    )


def _like_an_earlier_one(labelled: np.ndarray) -> np.ndarray:
    centred = labelled - labelled.mean(axis=0)
    lengths = np.linalg.norm(centred, axis=0)
    # Some pairs correlate at exactly the limit, and rounding must not decide about them.
    limits = (MOST_CORRELATION + 1e-9) * np.outer(lengths, lengths)
    return np.triu(centred.T @ centred > limits, 1).any(axis=0)


def draw_matrices(
    names: pd.Index,
    n_channels: int,
    n_candidates: int,
    max_per_protein: int,
    n_entries: Sequence[int] | None,
    rng: np.random.Generator,
) -> np.ndarray:
    """Random matrices, candidates x channels x proteins, that take ``n_entries`` in turn."""
    require_distinct(names, "the proteins")
    require_count("n_candidates", n_candidates)
    n_proteins = len(names)
    require_count("The number of proteins", n_proteins)
    require_count("The number of channels", n_channels)
    if n_channels < (fewest := fewest_channels(n_proteins, max_per_protein)):
        raise InputError(
            f"{n_channels} channels give only {count_barcodes(n_channels, max_per_protein)} "
            f"barcodes of up to {max_per_protein} isotopes, too few for {n_proteins} proteins. "
            f"Use at least {fewest} channels."
        )
    if n_channels > max_per_protein * n_proteins:
        raise InputError(
            f"{n_proteins} proteins cannot fill {n_channels} channels. "
            f"With {n_proteins} channels, each protein is measured directly."
        )
    if max_per_protein > _MOST_PER_PROTEIN or n_channels > _MOST_CHANNELS:
        raise InputError(
            f"The limits are {_MOST_CHANNELS} channels, and {_MOST_PER_PROTEIN} for one protein."
        )
    sizes = range(1, max_per_protein + 1)
    smallest = _filled(n_proteins, n_channels, sizes)
    possible = possible_entries(n_proteins, n_channels, max_per_protein)
    n_entries = possible[-4:] if n_entries is None else n_entries
    if not len(n_entries) or any(entries not in possible for entries in n_entries):
        raise InputError(f"n_entries must be from {possible[0]} to {possible[-1]} for this panel.")
    room = [0, *(comb(n_channels, size) for size in sizes), 0]
    matrices = np.empty((n_candidates, n_channels, n_proteins))
    for i in range(n_candidates):
        counts = _draw_sizes(smallest, n_entries[i % len(n_entries)], room, rng)
        matrices[i] = _draw(counts, n_channels, rng)
    return matrices / matrices.sum(axis=1, keepdims=True)


def random_barcodes(
    proteins: Iterable[Hashable],
    n_channels: int,
    *,
    max_per_protein: int = 2,
    random_state: int | np.random.Generator | None = None,
) -> pd.DataFrame:
    """Draw one barcode matrix at random.

    Each protein is shared equally among its channels, no channel is empty, and no two barcodes
    correlate above 0.8.

    Parameters
    ----------
    proteins : names
    n_channels : int
    max_per_protein : int
        The most channels in one barcode, up to 4.
    random_state : int, Generator or None

    Returns
    -------
    DataFrame, channels x proteins
        Each column sums to 1.

    Examples
    --------
    >>> from cisi_helpers.sensing import random_barcodes
    >>> barcodes = random_barcodes(["CD3", "CD4", "CD20", "CD68"], 3, random_state=0)
    >>> barcodes.shape, barcodes.sum().tolist()
    ((3, 4), [1.0, 1.0, 1.0, 1.0])
    """
    names, rng = pd.Index(list(proteins)), np.random.default_rng(random_state)
    one_per_density = draw_matrices(names, n_channels, 4, max_per_protein, None, rng)
    return pd.DataFrame(one_per_density[rng.integers(4)], channel_names(n_channels), names)
