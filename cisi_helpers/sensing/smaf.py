"""Sparse module activity factorisation (SMAF): learn the modules that cells are made of."""

from typing import Literal, Self

import numba
import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from cisi_helpers.checks import require_count
from cisi_helpers.errors import InputError
from cisi_helpers.parallel import Progress, chunks, in_threads
from cisi_helpers.sensing.coding import Coder, error_budgets, squared_norms
from cisi_helpers.sensing.validation import Cells, check_cells, check_training

_NMF_CELLS = 4000
# While modules compete, the iteration magnifies differences in the last bit until they change the
# dictionary. Rounding each step makes a seed give one result in any unit and on any processor.
_DECIMALS = 5
_CELLS_PER_CHUNK = 900


@numba.njit(cache=True, nogil=True)
def _add_products(weights: np.ndarray, cells: np.ndarray, products: np.ndarray) -> int:
    """Add ``weights.T @ [weights, cells]`` to ``products``, and count the non-zero weights."""
    n_modules, total = weights.shape[1], 0
    active = np.empty(n_modules, np.uintp)
    for cell in range(len(cells)):
        n_active = 0
        for module in range(n_modules):
            active[n_active] = module
            n_active += weights[cell, module] != 0
        total += n_active
        for i in range(n_active):
            weight = weights[cell, active[i]]
            for j in range(n_active):
                products[active[i], active[j]] += weight * weights[cell, active[j]]
            for protein in range(cells.shape[1]):
                products[active[i], np.uintp(n_modules + protein)] += weight * cells[cell, protein]
    return total


class _Alternation:
    """The two half-steps on one table. Weights are summed up as they come, and never stored."""

    def __init__(self, cells: np.ndarray, tolerance: float, n_blocks: int | None, k: int | None):
        self.cells, self.k = np.ascontiguousarray(cells), k
        self.energies = squared_norms(self.cells)
        self.budgets = error_budgets(self.energies, tolerance, n_blocks)
        self.protein_energies = squared_norms(self.cells.T)

    def weights(self, coder: Coder, rows: slice) -> np.ndarray:
        if self.k:
            return coder.omp(self.cells[rows], self.energies[rows], self.k)
        return coder.lasso(self.cells[rows], self.energies[rows], self.budgets[rows])

    def solve_weights(self, modules: np.ndarray) -> dict[str, float]:
        coder, (n_modules, n_proteins) = Coder.of(modules), modules.shape

        def solve(rows: slice) -> tuple[np.ndarray, int]:
            products = np.zeros((n_modules, n_modules + n_proteins))
            return products, _add_products(self.weights(coder, rows), self.cells[rows], products)

        parts = in_threads(solve, chunks(len(self.cells), _CELLS_PER_CHUNK))
        products, n_active = map(sum, zip(*parts, strict=True))
        self.gram, self.cross = np.hsplit(products, [n_modules])
        explained = np.sum(modules * (2 * self.cross - self.gram @ modules))
        return {
            "fit": explained / self.energies.sum(),
            "modules": n_modules,
            "proteins per module": np.count_nonzero(modules) / n_modules,
            "modules per cell": n_active / len(self.cells),
        }

    def solve_modules(self, tolerance: float) -> np.ndarray:
        """Code the proteins, with the weights' columns as the dictionary."""
        coder = Coder(self.gram, np.eye(len(self.gram)))
        budgets = error_budgets(self.protein_energies, tolerance, None)
        return _unit_rows(coder.lasso(self.cross.T.copy(), self.protein_energies, budgets).T)


def _unit_rows(modules: np.ndarray) -> np.ndarray:
    modules = modules[modules.any(axis=1)]
    modules = (modules / np.linalg.norm(modules, axis=1, keepdims=True)).round(_DECIMALS)
    modules = np.unique(modules, axis=0)  # rounding error would decide between copies
    return modules / np.linalg.norm(modules, axis=1, keepdims=True)


class SMAF(TransformerMixin, BaseEstimator):
    """Learn a dictionary U and weights W, both sparse, such that the cells are close to W U.

    Each protein is scaled to unit length first. The fit starts from a non-negative matrix
    factorisation, then alternately solves for U and for W, dropping modules that fall empty.

    Parameters
    ----------
    n_modules : int, optional
        Modules to start from: by default 80, or two per protein if that is more.
    module_tolerance : float
        The paper's ``ldaU``: the share of each protein's energy that U may leave unexplained.
        Raising it gives fewer modules, with fewer proteins each.
    weight_tolerance : float
        The paper's ``ldaW``: the same for W and the cells. Raising it gives fewer modules per cell.
    method : "lasso" or "omp"
        How W is found. OMP takes ``k`` in place of ``weight_tolerance`` and ``n_blocks``.
    k : int
        The most modules per cell under OMP.
    n_blocks : int or None
        Blocks of cells that share an error budget; None gives each cell its own.
    n_iterations : int
    random_state : int, Generator or None

    Attributes
    ----------
    components_ : (modules, proteins) array
        Non-negative modules of unit length, in the order of their strongest protein.
    dictionary_ : DataFrame
        The same, with names.
    history_ : DataFrame
        For each iteration: "fit" (the share of energy explained), "modules", "proteins per
        module" and "modules per cell".
    scale_ : (proteins,) array
        The length of each protein in the training cells.
    n_clipped_ : int
        Negative training values that were set to zero.

    Examples
    --------
    >>> amounts = np.random.default_rng(0).exponential(size=(200, 2)) ** 3
    >>> cells = pd.DataFrame(amounts @ [[1, 1, 0], [0, 0, 1]], columns=["CD3", "CD4", "CD20"])
    >>> SMAF(random_state=0).fit(cells).dictionary_.round(1).to_numpy()
    array([[0.7, 0.7, 0. ],
           [0. , 0. , 1. ]])
    """

    def __init__(
        self,
        n_modules: int | None = None,
        *,
        module_tolerance: float = 0.02,
        weight_tolerance: float = 0.02,
        method: Literal["lasso", "omp"] = "lasso",
        k: int = 3,
        n_blocks: int | None = 1,
        n_iterations: int = 100,
        random_state: int | np.random.Generator | None = None,
    ):
        self.n_modules = n_modules
        self.module_tolerance = module_tolerance
        self.weight_tolerance = weight_tolerance
        self.method = method
        self.k = k
        self.n_blocks = n_blocks
        self.n_iterations = n_iterations
        self.random_state = random_state

    def _alternation(self, cells: np.ndarray) -> _Alternation:
        if self.method not in ("lasso", "omp"):
            raise InputError(f"The method must be 'lasso' or 'omp', not {self.method!r}.")
        require_count("k", self.k)
        k = self.k if self.method == "omp" else None
        return _Alternation(cells, self.weight_tolerance, self.n_blocks, k)

    def _start(self, cells: np.ndarray) -> np.ndarray:
        """Factorise a sample by a round of non-negative least squares, with cells as modules."""
        n_modules = max(80, 2 * cells.shape[1]) if self.n_modules is None else self.n_modules
        require_count("n_modules", n_modules)
        rng = np.random.default_rng(self.random_state)
        # Each protein's brightest cell comes first, so that a rare protein cannot be missed.
        order = np.append(cells.argmax(axis=0), rng.permutation(np.flatnonzero(cells.any(axis=1))))
        sample = cells[pd.unique(order[:_NMF_CELLS])]
        exact = _Alternation(sample, 0, None, None)
        exact.solve_weights(_unit_rows(sample[:n_modules]))
        return exact.solve_modules(0)

    def fit(self, training: Cells, y: None = None, progress: Progress = None) -> Self:
        """Learn the modules from a table of cells x proteins, in any unit."""
        require_count("n_iterations", self.n_iterations)
        cells, self.n_clipped_ = check_training(training)
        self.scale_ = np.sqrt(squared_norms(cells.to_numpy().T))
        alternation = self._alternation(cells.to_numpy() / self.scale_)
        alternation.solve_weights(self._start(alternation.cells))
        history = {}
        for iteration in range(1, self.n_iterations + 1):
            modules = alternation.solve_modules(self.module_tolerance)
            history[iteration] = alternation.solve_weights(modules)
            if progress:
                progress(iteration, self.n_iterations)
        self.components_ = modules[np.lexsort((-modules.max(axis=1), modules.argmax(axis=1)))]
        names = pd.RangeIndex(1, len(modules) + 1, name="module")
        self.dictionary_ = pd.DataFrame(self.components_, names, cells.columns)
        self.history_ = pd.DataFrame.from_dict(history, orient="index").rename_axis("iteration")
        return self

    def transform(self, cells: Cells) -> np.ndarray:
        """Return W, cells x modules: ``cells / scale_`` is close to ``W @ components_``."""
        check_is_fitted(self)
        values = check_cells(cells, self.dictionary_.columns).to_numpy()
        alternation, coder = self._alternation(values / self.scale_), Coder.of(self.components_)
        parts = chunks(len(values), _CELLS_PER_CHUNK) or [slice(0)]
        return np.concatenate(in_threads(lambda rows: alternation.weights(coder, rows), parts))
