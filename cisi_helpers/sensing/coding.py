"""Sparse coding: explain each signal by a few modules of a dictionary."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from cisi_helpers.checks import require_count
from cisi_helpers.errors import InputError, listing
from cisi_helpers.names import select_columns
from cisi_helpers.parallel import Progress, chunks, in_threads
from cisi_helpers.sensing import pursuit
from cisi_helpers.sensing.lanes import PLACE_BITS, WIDTH

MOST_MODULES = 2**PLACE_BITS
# Barcodes often allow several equally good solutions. Costs that differ in the ninth digit choose
# between them, where rounding error would choose differently in each unit and on each processor.
_COSTS = 1 + 1e-9 * np.random.default_rng(0).random(MOST_MODULES)


def _padded(rows: np.ndarray) -> np.ndarray:
    padded = np.zeros((len(rows), WIDTH * -(-rows.shape[1] // WIDTH)))
    padded[:, : rows.shape[1]] = rows
    return padded


def squared_norms(rows: np.ndarray) -> np.ndarray:
    """The energy of each row."""
    return np.einsum("ij,ij->i", rows, rows)


class Coder:
    """A dictionary, prepared for the compiled solvers. Its methods check nothing.

    ``gram`` holds the products of the modules with each other, and ``signals @ projector`` their
    products with the signals. The solvers return ``weights @ basis``, by default the weights.
    Signals are C-contiguous floats.
    """

    def __init__(self, gram: np.ndarray, projector: np.ndarray, basis: np.ndarray | None = None):
        lengths = np.sqrt(gram.diagonal())
        inverse = np.divide(1, lengths, out=np.zeros(len(gram)), where=lengths > 0)
        overlaps = gram * inverse * inverse[:, None]
        np.fill_diagonal(overlaps, 0)
        basis = np.eye(len(gram)) if basis is None else basis
        self.rank, self.n_outputs = min(projector.shape), basis.shape[1]
        self.rows_per_chunk = max(64, 2**20 // (len(gram) * self.rank))
        self._arrays = (
            _padded(projector * inverse),
            _padded(overlaps),
            _padded(_COSTS[None, : len(gram)] * inverse * lengths.max()),
            _padded(basis * inverse[:, None]),
        )

    @classmethod
    def of(cls, dictionary: np.ndarray, basis: np.ndarray | None = None) -> "Coder":
        """Prepare a dictionary whose rows are modules."""
        if len(dictionary) > MOST_MODULES:
            raise InputError(
                f"Too many modules: {len(dictionary):,}. The limit is {MOST_MODULES:,}."
            )
        return cls(dictionary @ dictionary.T, dictionary.T, basis)

    def _scratch(self) -> tuple[np.ndarray, np.ndarray]:
        width = max(array.shape[1] for array in self._arrays)
        return pursuit.workspace(self.rank, width), np.zeros(self.rank, np.intp)

    def lasso(
        self,
        signals: np.ndarray,
        energies: np.ndarray,
        budgets: np.ndarray,
        out: np.ndarray | None = None,
    ) -> np.ndarray:
        """Solve the lasso on this thread. ``energies`` are the signals' squared norms."""
        out = np.empty((len(signals), self.n_outputs)) if out is None else out
        problem = (signals, energies, budgets, *self._arrays, self.rank)
        if not pursuit.lasso(*problem, *self._scratch(), out):
            raise InputError("The lasso found no solution. Remove modules that are near copies.")
        return out

    def omp(self, signals: np.ndarray, energies: np.ndarray, most: int) -> np.ndarray:
        """Run orthogonal matching pursuit on this thread."""
        out = np.empty((len(signals), self.n_outputs))
        problem = (signals, energies, *self._arrays, min(most, self.rank))
        pursuit.matching_pursuit(*problem, *self._scratch(), out)
        return out

    def threaded_lasso(
        self,
        signals: np.ndarray,
        energies: np.ndarray,
        budgets: np.ndarray,
        progress: Progress = None,
    ) -> np.ndarray:
        """Solve the lasso on all threads."""
        out = np.empty((len(signals), self.n_outputs))
        in_threads(
            lambda rows: self.lasso(signals[rows], energies[rows], budgets[rows], out[rows]),
            chunks(len(signals), self.rows_per_chunk),
            progress,
        )
        return out


def error_budgets(energies: np.ndarray, tolerance: float, n_blocks: int | None) -> np.ndarray:
    """The squared error that each signal is allowed.

    Parameters
    ----------
    energies : (n,) array
        The signals' squared norms.
    tolerance : float
        The share of the energy that may stay unexplained, from 0 to below 1.
    n_blocks : int or None
        None takes each signal's own energy. A number sorts the signals by energy into so many
        equal blocks, and takes the mean energy of each block, as the paper does. The strongest
        signals that are left over form further blocks.
    """
    if not 0 <= tolerance < 1:
        raise InputError(f"A tolerance is a share, from 0 to below 1, not {tolerance!r}.")
    if n_blocks is not None:
        require_count("n_blocks", n_blocks)
    if n_blocks is None or n_blocks >= len(energies):
        return tolerance * energies
    order = np.argsort(energies)
    starts = np.arange(0, len(energies), len(energies) // n_blocks)
    sizes = np.diff(starts, append=len(energies))
    ranked = energies[order]
    means = np.repeat(np.add.reduceat(ranked, starts) / sizes, sizes)
    # Equal signals on both sides of an edge share a budget, so the order of rows does not matter.
    first_equal = np.maximum.accumulate(np.arange(len(ranked)) * (np.diff(ranked, prepend=0) > 0))
    budgets = np.empty_like(energies)
    budgets[order] = tolerance * means[first_equal]
    return budgets


def _checked_rows(table: ArrayLike, name: str) -> tuple[np.ndarray, np.ndarray]:
    rows = np.require(table, np.float64, ["C", "W", "E"])
    if rows.ndim != 2 or rows.shape[1] == 0:
        raise InputError(f"The {name} must have rows and columns, not the shape {rows.shape}.")
    energies = squared_norms(rows)
    if not np.isfinite(energies).all():
        culprits = listing(np.flatnonzero(~np.isfinite(energies)))
        raise InputError(f"Rows {culprits} of the {name} hold NaN or infinite values.")
    return rows, energies


def _problem(signals: ArrayLike, dictionary: ArrayLike) -> tuple[Coder, np.ndarray, np.ndarray]:
    if isinstance(signals, pd.DataFrame) and isinstance(dictionary, pd.DataFrame):
        signals = select_columns(signals, dictionary.columns, "the signals")
    rows, energies = _checked_rows(signals, "signals")
    modules, _ = _checked_rows(dictionary, "dictionary")
    if modules.shape[1] != rows.shape[1] or len(modules) == 0:
        raise InputError(
            f"The signals have {rows.shape[1]} columns, so the dictionary needs the shape "
            f"(modules, {rows.shape[1]}), not {modules.shape}."
        )
    return Coder.of(modules), rows, energies


def sparse_code(signals: ArrayLike, dictionary: ArrayLike, max_error: ArrayLike) -> np.ndarray:
    """Find the non-negative weights with the smallest sum that explain each signal well enough.

    This is the error-constrained, non-negative lasso, solved exactly. Where no weights meet the
    budget, the result is the closest non-negative fit. A signal's weights depend neither on the
    other signals nor on the number of threads.

    Parameters
    ----------
    signals : (n, m) array
    dictionary : (d, m) array
        One module per row, of any length; at most 4,096. Two DataFrames are matched by name.
    max_error : float or (n,) array
        The budget for the squared norm of ``signals - weights @ dictionary``, per signal. Raising
        it gives fewer and smaller weights.

    Returns
    -------
    weights : (n, d) array

    Examples
    --------
    >>> sparse_code([[3.0, 3.0]], [[1, 0], [0, 1], [1, 1]], max_error=0.5).round(2)
    array([[0. , 0. , 2.5]])
    """
    coder, rows, energies = _problem(signals, dictionary)
    budgets = np.asarray(max_error, np.float64)
    if budgets.shape not in ((), energies.shape) or not (budgets >= 0).all():
        raise InputError(f"max_error must be one number or {len(rows)}, and not negative or NaN.")
    return coder.threaded_lasso(rows, energies, np.full(len(rows), budgets))


def omp(signals: ArrayLike, dictionary: ArrayLike, k: int) -> np.ndarray:
    """Fit each signal with at most ``k`` modules, by orthogonal matching pursuit.

    Modules are chosen greedily and refitted by least squares, so weights can be negative.

    Parameters
    ----------
    signals : (n, m) array
    dictionary : (d, m) array
    k : int
        Raising it gives a closer and less sparse fit.

    Returns
    -------
    weights : (n, d) array

    Examples
    --------
    >>> omp([[3.0, 2.0]], [[1, 0], [0, 1], [1, 1]], k=1).round(2)
    array([[0. , 0. , 2.5]])
    """
    require_count("k", k)
    coder, rows, energies = _problem(signals, dictionary)
    parts = in_threads(
        lambda part: coder.omp(rows[part], energies[part], k),
        chunks(len(rows), coder.rows_per_chunk) or [slice(0)],
    )
    return np.concatenate(parts)
