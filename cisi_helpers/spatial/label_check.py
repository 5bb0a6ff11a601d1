"""Find samples whose cell types contradict the condition that they are filed under."""

from itertools import combinations

import numpy as np
import pandas as pd
from scipy.special import stdtr

_RARE = 0.002  # added to each share, as a type that rare may be missed by chance
_LEAST_SD = 0.25  # of a log share between subjects; a few may agree better only by luck
_ALPHA = 0.05
_MOST_TO_SWAP, _MOST_MOVES = 24, 5


def _p_values(logs: np.ndarray, sides: np.ndarray) -> np.ndarray:
    """Student's test of samples x types, for each row of splits x samples (0 or 1)."""
    n, ones = len(logs), sides.sum(axis=1, keepdims=True)
    centred = logs - logs.mean(axis=0)
    between = (sides @ centred) ** 2 * n / (ones * (n - ones))
    variance = np.maximum(((centred**2).sum(axis=0) - between) / (n - 2), _LEAST_SD**2)
    return np.maximum(2 * stdtr(n - 2, -np.sqrt(between / variance)), 1e-300)


def _better_split(logs: np.ndarray, side: np.ndarray) -> tuple[float, np.ndarray, int] | None:
    """The p-value, moved samples and telling type of a split that beats the given one by far."""
    moves = list(np.eye(len(side), dtype=bool))
    if len(side) <= _MOST_TO_SWAP:  # in a larger study, each half of a swap shows by itself
        moves += [a | b for a, b in combinations(moves, 2) if side[a | b].sum() == 1]
    moves = [move for move in moves if 2 <= (side ^ move).sum() <= len(side) - 2]
    if not moves or side.all() or not side.any():
        return None
    given, p = np.split(_p_values(logs, np.array([side, *(side ^ np.array(moves))], float)), [1])
    move, kind = np.unravel_index(p.argmin(), p.shape)
    if p.min() * len(moves) > _ALPHA * min(given.min(), 1 / p.shape[1]):
        return None
    return p.min(), np.flatnonzero(moves[move]), int(kind)


def doubtful_labels(counts: pd.DataFrame, conditions: pd.Series) -> pd.DataFrame:
    """Find samples that, filed under another condition, would set the two far better apart.

    A sample is moved, or two are swapped. That counts if some cell type's p-value, after
    Bonferroni's correction for all moves, is 20 times below the best one before, and under 0.05
    when also corrected for all types. So the conditions must differ clearly, in three samples each.

    Parameters
    ----------
    counts : DataFrame, samples x cell types
    conditions : Series
        Of each sample, in the same order.

    Returns
    -------
    DataFrame
        A row per doubtful sample: its ``given`` and ``likely`` condition, the ``cell_type`` that
        tells, its ``share`` of that, and the others' mean ``share_given`` and ``share_likely``.
    """
    shares = counts.to_numpy() / counts.to_numpy().sum(axis=1, keepdims=True)
    labels, logs, found = conditions.to_numpy(object).copy(), np.log(shares + _RARE), {}
    for _ in range(_MOST_MOVES):
        splits = []
        for pair in combinations(pd.unique(labels), 2):
            rows = np.flatnonzero(np.isin(labels, pair))
            if split := _better_split(logs[rows], labels[rows] == pair[1]):
                splits.append((split[0], rows[split[1]], split[2]))
        if not splits:
            break
        _, moved, kind = min(splits, key=lambda split: split[0])
        means = pd.Series(shares[:, kind]).drop(moved).groupby(np.delete(labels, moved)).mean()
        for row in moved:
            given = labels[row]  # of three conditions, the third may fit better still
            likely = (
                (np.log(means.drop(given, errors="ignore") + _RARE) - logs[row, kind])
                .abs()
                .idxmin()
            )
            numbers = shares[row, kind], means.get(given, np.nan), means[likely]
            found[counts.index[row]] = given, likely, counts.columns[kind], *numbers
            labels[row] = likely
    columns = ["given", "likely", "cell_type", "share", "share_given", "share_likely"]
    return pd.DataFrame(list(found.values()), list(found), columns)
