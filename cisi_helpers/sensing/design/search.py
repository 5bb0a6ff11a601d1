"""Search for the barcodes that suit the learned decoders, by simulated annealing."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from cisi_helpers.checks import require_count
from cisi_helpers.errors import InputError, listing
from cisi_helpers.names import TOTAL_HISTONE, as_list, match_names, require_distinct, select_columns
from cisi_helpers.parallel import Progress, in_threads, one_blas_thread, stage
from cisi_helpers.sensing.barcodes import channel_names, fewest_channels, random_barcodes
from cisi_helpers.sensing.design.metals import Owned, owned_conjugates, reusing_metals
from cisi_helpers.sensing.design.surrogate import (
    Surrogate,
    cell_surrogate,
    patch_surrogate,
    squared_errors,
)
from cisi_helpers.sensing.neural.decoder import require_panel_size
from cisi_helpers.sensing.neural.image_decoder import audition
from cisi_helpers.sensing.neural.pixels import PixelSimulator
from cisi_helpers.sensing.validation import (
    Cells,
    Image,
    as_images,
    barcodable,
    check_barcodes,
    check_training,
    is_dna_stain,
)

_N_CHAINS, _N_STAGES = 4, 20
_MOST_TRIALS, _MOST_WORK = 40_000, 20_000_000  # work is trials x channels x proteins
_HOTTEST, _COLDEST = 0.03, 0.002  # for up to 16 proteins
# A second isotope or an owned conjugate is worth this much of one protein's variance: 0.02 in r.
_WORTH = 0.04
# With equal shares, AB + CD looks like AC + BD. For images, one channel may get a larger portion.
_LARGER_PORTION, _UNEVEN = 2, 0.7  # and the share of trials that has one
# For images the surrogate is rough, so there are more chains, and a short training chooses.
_N_AUDITIONED, _TRIALS_PER_STEP, _FEWEST_STEPS = 8, 125, 150
# A trial is scored on a few cells first, and dropped if it is worse than the margin allows.
_FIRST_SHARE, _MARGINS = 3 / 16, np.array([0.02, 0])


def default_trials(n_channels: int, n_proteins: int) -> int:
    """How many barcode matrices a search tries. Each costs more in a larger panel."""
    return min(_MOST_TRIALS, _MOST_WORK // max(1, n_channels * n_proteins))


def design_barcodes(
    training: Cells | Sequence[Image],
    n_channels: int = 8,
    *,
    max_per_protein: int = 2,
    context: Iterable[str] | None = None,
    keep: Iterable[str] = (),
    uncompressed: Iterable[Hashable] = (),
    weights: Mapping[Hashable, float] | None = None,
    owned: Owned = None,
    crosstalk: pd.DataFrame | None = None,
    n_trials: int | None = None,
    random_state: int | np.random.Generator | None = 0,
    progress: Progress = None,
) -> pd.DataFrame:
    """Find barcodes from which :class:`LearnedDecoder` or :class:`ImageDecoder` decodes best.

    The search lowers the proteins' errors, with most weight on the worst. All barcodes differ, and
    no channel is empty. An antibody that shares channels gets several isotopes, so that a failed
    conjugate shows, unless a single isotope decodes clearly better.

    Parameters
    ----------
    training : DataFrame or AnnData, cells x proteins; or a list of images
        Tissue like that to be imaged, stained at the concentrations to be used. Every column of
        cells gets a barcode; :func:`barcodable` drops those that are not antibodies. Images map
        names to (Y, X) arrays. They give barcodes for pixels, in which proteins share channels if
        they lie in different places or have different shapes. One isotope of such a barcode may
        get a double share.
    n_channels : int
        All channels, those of uncompressed markers included. More give a higher accuracy.
    max_per_protein : int
        The most isotopes on one antibody, up to 4. With 3, five channels hold 25 proteins.
    context : names, optional
        Channels of the images that get no barcode and that the decoder will see. By default those
        that are named like a stain of DNA, or else histone H3.
    keep : names
        Channels of the images that get a barcode, though named like DNA, background or a blank.
    uncompressed : names
        Markers that each keep a channel to themselves. They take the last channels, in this order,
        and help to decode the others.
    weights : mapping from name to number, optional
        How much a protein's accuracy matters; the others have 1. Raising one trades the other
        proteins' accuracy for its own.
    owned : mapping from antibody to a metal or a list of metals, optional
        Conjugates that exist already. Each is kept unless that costs much accuracy. Give
        :func:`assign_metals` the same mapping, to put those metals on the right channels.
    crosstalk : DataFrame, channels x channels, optional
        The share of each row's isotope that is counted in each column's channel, with 1 on the
        diagonal. Its rows name the channels. The result holds what to conjugate; the decoder needs
        what is measured, ``crosstalk.T @ barcodes``.
    n_trials : int, optional
        Barcode matrices to try. Time grows in proportion, and the gain levels off. The default is
        40,000, and fewer for panels above about 30 proteins, where each trial costs more.
    random_state : int, Generator or None

    Returns
    -------
    DataFrame
        Channels x proteins. Each column sums to 1.

    Examples
    --------
    >>> from cisi_helpers.datasets import simulate_imc_cells
    >>> from cisi_helpers.sensing import design_barcodes
    >>> barcodes = design_barcodes(simulate_imc_cells(500), 8, uncompressed=["FOXP3"], n_trials=80)
    >>> barcodes["FOXP3"].tolist()
    [0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 1.0]
    """
    uncompressed, rng = as_list(uncompressed), np.random.default_rng(random_state)
    if images := as_images(training):
        named = [*as_list(keep), *uncompressed, *(weights or ())]
        proteins, context = _channels(images, context, named)
        simulator = PixelSimulator(images, list(proteins), context, rng)
        fit_surrogate = partial(patch_surrogate, simulator, n_channels)
    else:
        proteins = (table := check_training(training).cells).columns
        fit_surrogate = partial(cell_surrogate, table.to_numpy(), n_channels, rng)
    alone = _positions(uncompressed, proteins)
    require_room(len(proteins), len(alone), n_channels, max_per_protein)
    if n_trials is None:
        n_trials = default_trials(n_channels, len(proteins))
    require_count("n_trials", n_trials)
    free = np.setdiff1d(np.arange(len(proteins)), alone)
    n_shared = n_channels - len(alone)
    importance = _importance(weights, proteins)
    leaks = _leaks(crosstalk, n_channels)
    stock = owned_conjugates(owned, proteins).to_numpy()
    if owned and crosstalk is not None:
        raise InputError("`owned=` chooses the channels' metals, and `crosstalk=` fixes them.")
    if n_channels == len(proteins):
        direct = np.eye(n_channels)[np.concatenate([free, alone])]
        return pd.DataFrame(direct, leaks.index, proteins)

    n_steps = n_trials // _TRIALS_PER_STEP
    auditioned = bool(images) and n_steps >= _FEWEST_STEPS
    with one_blas_thread():
        search = Search(
            fit_surrogate(), free, n_shared, max_per_protein, importance, leaks.values, stock
        )
        starts = []
        for _ in range(_N_AUDITIONED if auditioned else _N_CHAINS):
            drawn = random_barcodes(
                free, n_shared, max_per_protein=max_per_protein, random_state=rng
            ).to_numpy()
            portions = np.zeros((len(proteins), n_channels), np.int8)
            portions[free, :n_shared] = drawn.T > 0
            portions[alone, np.arange(n_shared, n_channels)] = 1
            starts.append(search.score(portions))
        ends = _cool(search, starts, n_trials, rng, stage(progress, 0, 70) if images else progress)
    if auditioned:
        seed = int(rng.integers(2**32))
        for i, end in enumerate(ends):
            errors = audition(simulator, leaks.values @ _shares(end.portions), n_steps, seed)
            ends[i] = end._replace(cost=np.log(importance @ errors) + end.penalty)
    if images and progress:
        progress(100, 100)
    best = min(ends, key=lambda end: end.cost)
    return pd.DataFrame(_shares(best.portions), leaks.index, proteins)


def _channels(
    images: Sequence[Image], context: Iterable[str] | None, keep: list[Hashable]
) -> tuple[pd.Index, list]:
    """The proteins of the first image, and its context: by default, its nuclear stain."""
    histones = [name for name in images[0] if TOTAL_HISTONE.search(str(name))]
    if context is None:
        dna = [name for name in images[0] if is_dna_stain(name) and name not in keep]
        context = dna or [name for name in histones if name not in keep]
    seen = match_names(as_list(context), images[0], "the training images")
    names = pd.DataFrame(columns=[name for name in images[0] if name not in seen])
    return barcodable(names, [*keep, *histones])[0].columns, seen


def _shares(portions: np.ndarray) -> np.ndarray:
    """Channels x proteins, with columns that sum to 1."""
    return portions.T / portions.sum(axis=1)


class Trial(NamedTuple):
    """Barcodes as proteins x channels of whole portions, and their errors."""

    cost: float  # the logarithm of the error, plus the penalty
    penalty: float
    portions: np.ndarray
    errors: np.ndarray  # parts of the test cells x proteins


@dataclass(frozen=True)
class Search:
    """One design problem. The last channels belong to the proteins that are not ``free``."""

    model: Surrogate
    free: np.ndarray  # the proteins whose barcodes are sought
    n_shared: int  # the channels that they share
    most: int  # of those channels in one barcode
    weights: np.ndarray
    crosstalk: np.ndarray  # receiving x sending channels
    stock: np.ndarray  # proteins x metals, of the conjugates that are owned
    worth: float = 0.0  # of an owned conjugate, in cost
    avoid_lone: bool = False  # whether a lone isotope in a shared channel costs as much
    # A cold chain tries the same few hundred neighbours again and again.
    known: dict[tuple[bytes, int], np.ndarray] = field(default_factory=dict)

    def penalty(self, portions: np.ndarray) -> float:
        """Count against lone isotopes in shared channels, and for owned conjugates."""
        used = portions > 0
        lone = (used.sum(axis=1) == 1) & used[:, used.sum(axis=0) > 1].any(axis=1)
        reused = reusing_metals(portions.T, self.stock)[1] if self.stock.size else 0
        return self.worth * (self.avoid_lone * lone.sum() - reused)

    def score(
        self, portions: np.ndarray, current: Trial | None = None, slack: float = 0.0
    ) -> Trial:
        """Score barcodes, or return the current ones as soon as these are well behind."""
        energies, first = self.model.energies, int(_FIRST_SHARE * self.model.cells.shape[1])
        power = self.model.power
        weights, limits = self.weights / energies, np.full(2, np.inf)
        penalty = self.penalty(portions)
        if current is not None:
            slack += current.penalty - penalty
            weights = weights * (current.errors.sum(axis=0) / energies) ** (power - 1)
            limits = (current.errors @ weights).cumsum() * (1 + slack + _MARGINS)
        errors = np.zeros((2, len(portions)))
        for part, cells in enumerate(np.s_[:first, first:]):
            if (key := (portions.tobytes(), part)) not in self.known:
                mixing = self.crosstalk @ _shares(portions)
                self.known[key] = squared_errors(self.model, mixing, cells)
            errors[part] = self.known[key]
            if current is not None and (errors @ weights).sum() > limits[part]:
                return current
        error = np.log(self.weights @ (errors.sum(axis=0) / energies) ** power) / power
        return Trial(error + penalty, penalty, portions, errors)

    def _neighbour(self, portions: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Give a protein another barcode. If that is taken, its owner gets the old one."""
        while True:
            which, other, first, second, kind = rng.random(5)
            protein = self.free[int(which * len(self.free))]
            wanted, own = np.zeros_like(portions[protein]), np.flatnonzero(portions[protein])
            if kind < 0.25:
                wanted = portions[self.free[int(other * len(self.free))]]
            elif self.model.patches and kind < 0.45:  # the same channels, in other shares
                wanted[own] = 1
            else:
                # Of one channel for each possible isotope, the last is replaced, or the first too.
                turned = [(slot + int(self.most * first)) % self.most for slot in range(self.most)]
                slots = own.take(turned, mode="clip")
                if kind >= 0.8:
                    slots[0] = first * self.n_shared
                slots[-1] = second * self.n_shared
                wanted[slots] = 1
            if self.model.patches and kind >= 0.25 and wanted.sum() > 1 and other < _UNEVEN:
                wanted[rng.choice(np.flatnonzero(wanted))] = _LARGER_PORTION
            if (wanted == portions[protein]).all():
                continue
            moved = portions.copy()
            moved[((portions > 0) == (wanted > 0)).all(axis=1)] = portions[protein]
            moved[protein] = wanted
            if moved.any(axis=0).all():
                return moved

    def anneal(self, start: Trial, temperatures: np.ndarray, rng: np.random.Generator) -> Trial:
        """Try one change at each temperature: the typical rise in log cost that is accepted."""
        current = start
        for slack in rng.exponential(temperatures):
            trial = self.score(self._neighbour(current.portions, rng), current, slack)
            if trial.cost < current.cost + slack:
                current = trial
        return current


def _cool(
    search: Search, chains: list[Trial], n_trials: int, rng: np.random.Generator, progress: Progress
) -> list[Trial]:
    """Anneal several chains side by side, and return their ends."""
    per_stage = -(-n_trials // (len(chains) * _N_STAGES))
    rngs = rng.spawn(len(chains))
    schedule = np.geomspace(_HOTTEST, _COLDEST, _N_STAGES * per_stage).reshape(_N_STAGES, -1)
    schedule *= min(1, 16 / len(search.free))  # one barcode of many changes the cost less
    for done, temperatures in enumerate(schedule, 1):
        error = min(np.exp(chain.cost - chain.penalty) for chain in chains)
        worth = _WORTH / len(search.free) / error
        # Chains that avoid lone isotopes from the start settle on worse barcodes.
        search = replace(search, worth=worth, avoid_lone=done >= _N_STAGES // 2)
        chains = [search.score(chain.portions) for chain in chains]
        jobs = [(search, chain, temperatures, own) for chain, own in zip(chains, rngs, strict=True)]
        chains = in_threads(lambda job: Search.anneal(*job), jobs)
        if progress:
            progress(done, _N_STAGES)
    return chains


def _positions(names: Iterable[Hashable], proteins: pd.Index) -> np.ndarray:
    names = list(names)
    require_distinct(names, "the chosen markers")
    return proteins.get_indexer(match_names(names, proteins, "the training cells"))


def require_room(n_proteins: int, n_alone: int, n_channels: int, max_per_protein: int = 2) -> None:
    """Refuse a number of channels that does not suit the proteins, ``n_alone`` uncompressed."""
    require_count("The number of channels", n_channels)
    require_panel_size(n_proteins, n_channels)
    n_free = n_proteins - n_alone
    if n_channels > n_proteins:
        raise InputError(
            f"{n_proteins} proteins need no more than {n_proteins} channels, where "
            f"each is measured directly. Ask for fewer than {n_channels}."
        )
    if n_channels < (needed := n_alone + (n_free and fewest_channels(n_free, max_per_protein))):
        raise InputError(
            f"{n_channels} channels are too few for {n_free} compressed and {n_alone} uncompressed "
            f"markers. Use at least {needed} channels, or raise `max_per_protein=`."
        )


def _importance(weights: Mapping[Hashable, float] | None, proteins: pd.Index) -> np.ndarray:
    given = pd.to_numeric(pd.Series(weights, dtype=object), errors="coerce")
    if len(wrong := given.index[~given.between(0, np.inf, "left")]):
        raise InputError(f"Weights must be numbers of 0 or more, unlike those of {listing(wrong)}.")
    importance = np.ones(len(proteins))
    importance[_positions(given.index, proteins)] = given
    if not importance.any():
        raise InputError("Give at least one protein a weight above 0.")
    return importance / importance.sum()


def _leaks(crosstalk: pd.DataFrame | None, n_channels: int) -> pd.DataFrame:
    """Receiving x sending channels."""
    if crosstalk is None:
        return pd.DataFrame(np.eye(n_channels), channel_names(n_channels))
    if not isinstance(crosstalk, pd.DataFrame) or len(crosstalk) != n_channels:
        raise InputError(
            f"Give the crosstalk as a DataFrame with a row for each of the {n_channels} channels."
        )
    square = select_columns(crosstalk, crosstalk.index, "the crosstalk's columns")
    shares = square.apply(pd.to_numeric, errors="coerce")
    wrong = ~((shares >= 0) & (shares <= 1)).all(axis=1) | (np.diag(shares) < 0.5)
    if wrong.any():
        raise InputError(
            f"Crosstalk must be shares from 0 to 1, with about 1 on the diagonal, unlike the rows "
            f"{listing(shares.index[wrong])}."
        )
    return check_barcodes(shares.T)
