"""Checks of cells, images, barcodes, dictionaries and composites, shared by every decoder."""

import inspect
import re
from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from anndata import AnnData
from numpy.typing import ArrayLike

from cisi_helpers.checks import dense_table, require_numbers
from cisi_helpers.errors import InputError, listing
from cisi_helpers.names import (
    TOTAL_HISTONE,
    match_names,
    name_key,
    require_distinct,
    select_columns,
)

type Cells = pd.DataFrame | AnnData | ArrayLike
type Image = Mapping[Any, np.ndarray]  # from a channel's name to its (Y, X) array

MIN_CELLS = 50

# Channels that no antibody stands behind. DNAM-1 and DNA-PKcs are proteins.
_DNA = (
    r"(ds)?dna(?![\W_]?(pk|pol|lig|topo|meth|dam))|iridium|intercalator|dapi|ho?e?chst|draq|sytox?"
    r"|ir\W?19[13](d[id])?|19[13]\W?ir"
)
_WORDS = (
    rf"{_DNA}|cisplatin|ruthenium|background|bckg|bkg|autofluorescence|blank[a-z]?|empty[a-z]?"
    r"|unused"
)
_GASES_AND_SALTS = r"arar|ar|xe|i|cs|ba|hg|pb|ru"
_NOT_ANTIBODY = re.compile(
    rf"(?<![a-z])({_WORDS})(?![a-z])"
    r"|^(nucle(i|us|ar)([\W_]?stain)?|af|bg)[\W_]?\d{0,2}$"
    rf"|^(\(?(\d{{2,3}}({_GASES_AND_SALTS})|({_GASES_AND_SALTS})\d{{2,3}})(d[id])?\)?[\W_]*)+$",
    re.IGNORECASE,
)
_MIBI_ELEMENTS = {"C", "Na", "Si", "P", "Ca", "Fe", "Ta", "Au"}


class Estimator:
    """scikit-learn's estimator protocol, without the import that slows ``cisi decode``."""

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The constructor's arguments, by name."""
        return {name: getattr(self, name) for name in inspect.signature(type(self)).parameters}

    def set_params(self, **params: Any) -> Self:
        """Change some of the constructor's arguments."""
        if unknown := params.keys() - self.get_params().keys():
            raise InputError(f"{type(self).__name__} has no parameter {listing(unknown)}.")
        vars(self).update(params)
        return self

    def __sklearn_tags__(self) -> Any:
        from sklearn.base import BaseEstimator

        return BaseEstimator().__sklearn_tags__()

    def _require_fitted(self) -> None:
        if not any(name.endswith("_") for name in vars(self)):
            from sklearn.exceptions import NotFittedError

            raise NotFittedError(f"Call fit before using this {type(self).__name__}.")


class Training(NamedTuple):
    """Training cells that passed the checks, and how many negative values were set to zero."""

    cells: pd.DataFrame
    n_clipped: int


def barcodable[Table: (pd.DataFrame, AnnData)](
    cells: Table, keep: Iterable[Hashable] = ()
) -> tuple[Table, list[str]]:
    """Leave out background and blank channels, and the nuclear stains: DNA and histone H3.

    Cells are segmented on a nuclear stain, so it must keep a channel of its own.

    Parameters
    ----------
    cells : AnnData or DataFrame, cells x markers
    keep : names
        Markers that stay, whatever they are called.

    Returns
    -------
    cells : AnnData or DataFrame
        The other markers.
    left_out : list of str

    Examples
    --------
    >>> import pandas as pd
    >>> from cisi_helpers.sensing import barcodable
    >>> barcodable(pd.DataFrame(columns=["CD3", "DNA1", "DNAM-1", "Blank 2", "80ArAr"]))[1]
    ['DNA1', 'Blank 2', '80ArAr']
    """
    names = cells.var_names if isinstance(cells, AnnData) else cells.columns
    kept = set(map(name_key, keep))
    elements = _MIBI_ELEMENTS if len(_MIBI_ELEMENTS.intersection(names)) > 2 else set()
    left_out = [
        name
        for name in names
        if (_NOT_ANTIBODY.search(str(name)) or TOTAL_HISTONE.search(str(name)) or name in elements)
        and name_key(name) not in kept
    ]
    if not left_out:
        return cells, []
    if len(left_out) == len(names):
        raise InputError(f"There are only nuclear, background or blank channels: {listing(names)}.")
    if isinstance(cells, AnnData):
        return cells[:, ~names.isin(left_out)].copy(), left_out
    return cells.drop(columns=left_out), left_out


def is_dna_stain(name: Hashable) -> bool:
    """Whether a channel without an antibody is named like a stain of DNA."""
    return bool(_NOT_ANTIBODY.search(str(name)) and re.search(f"(?i){_DNA}|nucle", str(name)))


def _numbers(table: Cells, where: str, names: Iterable[Hashable] | None = None) -> pd.DataFrame:
    """The named columns of any table, or all of them, as finite floats."""
    if isinstance(table, AnnData):
        table = dense_table(table)
    if np.ndim(table) != 2:
        raise InputError(f"Give {where} as a table with rows and columns.")
    frame = pd.DataFrame(table)
    frame = select_columns(frame, frame.columns if names is None else names, where).infer_objects()
    require_numbers(frame, where)
    return pd.DataFrame(frame.to_numpy(np.float64), frame.index, frame.columns)


def _refuse(frame: pd.DataFrame, culprits: ArrayLike, problem: str, fix: str) -> None:
    if np.any(culprits):
        raise InputError(f"{problem}: {listing(frame.columns[np.asarray(culprits)])}. {fix}")


def check_training(
    training: Cells, proteins: Iterable[Hashable] | None = None, min_cells: int = MIN_CELLS
) -> Training:
    """Return training cells as non-negative floats, or raise an ``InputError`` that says why not.

    Parameters
    ----------
    training : DataFrame, AnnData or array, cells x proteins
    proteins : names, optional
        Take only these, in this order and spelling.
    min_cells : int
        The fewest cells to accept. There must also be as many cells as proteins.

    Returns
    -------
    Training
        ``cells``, and ``n_clipped``: the negative values that were set to zero.
    """
    frame = _numbers(training, "the training cells", proteins)
    if frame.shape[1] == 0:
        raise InputError("The training cells have no proteins.")
    if len(frame) < (needed := max(min_cells, frame.shape[1])):
        raise InputError(
            f"Too few training cells: {len(frame)} for {frame.shape[1]} proteins. "
            f"Give at least {needed}, and better some thousands, with cells as rows."
        )
    values, fix = frame.to_numpy(), "Leave them out, or add cells that express them."
    _refuse(frame, ~values.any(axis=0), "These proteins are zero in every training cell", fix)
    n_clipped = int(np.count_nonzero(values < 0))
    if n_clipped:
        # Compensation may leave a dim marker roughly centred, but not exactly, nor most markers.
        balance = values.mean(axis=0) / np.abs(values).mean(axis=0)
        _refuse(
            frame,
            (np.abs(balance) < 3e-4) | (balance < (0.25 if np.median(balance) < 0.25 else -0.5)),
            "These proteins of the training cells look z-scored, centred or log-transformed",
            "Channels add up raw intensities, so give the values before any transformation.",
        )
        frame = frame.clip(lower=0)
    return Training(frame, n_clipped)


def check_cells(cells: Cells, proteins: Iterable[Hashable]) -> pd.DataFrame:
    """Return the named proteins of any number of cells as floats, with negative values as zero."""
    return _numbers(cells, "the cells", proteins).clip(lower=0)


def check_barcodes(barcodes: pd.DataFrame) -> pd.DataFrame:
    """Return barcodes (channels x proteins) as floats, or raise an ``InputError``."""
    if not isinstance(barcodes, pd.DataFrame) or barcodes.empty:
        raise InputError("Give the barcodes as a DataFrame of channels (rows) by proteins.")
    require_distinct(barcodes.index, "the barcodes' channels")
    frame = _numbers(barcodes, "the barcodes")
    _refuse(frame, (frame < 0).any(), "These barcodes have negative entries", "Use shares of 1.")
    _refuse(frame, ~frame.any(), "These proteins are in no channel", "Give each a barcode.")
    _refuse(frame.T, ~frame.any(axis=1), "These channels hold no protein", "Leave them out.")
    return frame


def check_dictionary(dictionary: pd.DataFrame, proteins: Collection[Hashable]) -> pd.DataFrame:
    """Return a dictionary as modules x proteins, whichever way round it was given."""
    if not isinstance(dictionary, pd.DataFrame) or dictionary.empty:
        raise InputError("Give the dictionary as a DataFrame with the proteins' names on one axis.")
    keys = set(map(name_key, proteins))
    in_rows, in_columns = (len(keys & set(map(name_key, axis))) for axis in dictionary.axes)
    modules = dictionary.T if in_rows > in_columns else dictionary
    frame = _numbers(modules, "the dictionary", proteins)
    _refuse(frame, (frame < 0).any(), "The dictionary is negative for", "Modules are amounts.")
    return frame


def check_composites(composites: Cells, channels: Iterable[Hashable]) -> pd.DataFrame:
    """Return the named channels as non-negative floats, or raise an ``InputError``.

    Other columns are ignored. Slightly negative values, as background subtraction leaves, become
    zero. A channel with many is refused, since that is the mark of z-scores and logarithms.
    """
    if not isinstance(composites, pd.DataFrame | AnnData):
        raise InputError("Give the composites as a DataFrame: channels are matched by name.")
    frame = _numbers(composites, "the composites", channels)
    values = frame.to_numpy()
    if not (values < 0).any():
        return frame
    positive = values.sum(axis=0, where=values > 0)
    negative = -values.sum(axis=0, where=values < 0)
    # In a handful of cells one channel may be empty, so the typical channel sets the scale.
    scale = positive if len(values) >= MIN_CELLS else np.maximum(positive, positive.mean())
    _refuse(
        frame,
        negative > 0.1 * scale,
        "These composite channels are too often negative, like z-scored or log values",
        "Decode raw intensities, before any transformation or compensation between cells.",
    )
    return frame.clip(lower=0)


def as_images(training: object) -> list[Image]:
    """One image or several as a list, which is empty for a table of cells."""
    images: Any = training if isinstance(training, list | tuple) else [training]
    if all(isinstance(i, Mapping) and np.ndim(next(iter(i.values()), 0)) > 1 for i in images):
        return list(images)
    return []


def check_image(
    image: Image, names: Iterable[Hashable], where: str = "the image"
) -> list[np.ndarray]:
    """Return the named channels of an image, without copying or reading them."""
    if not isinstance(image, Mapping):
        raise InputError(f"Give {where} as a mapping from channel names to (Y, X) arrays.")
    planes = {name: np.asarray(image[name]) for name in match_names(names, image, where)}
    first = next(iter(planes.values()))
    for name, plane in planes.items():
        if plane.ndim != 2 or plane.shape != first.shape or not plane.size:
            raise InputError(
                f"The channels of {where} must be (Y, X) arrays of one shape, and {name!r} has the "
                f"shape {plane.shape}."
            )
        if plane.dtype.kind not in "buif":
            raise InputError(f"Channel {name!r} of {where} does not hold numbers.")
    return list(planes.values())


def check_sparse_problem(
    signals: Cells, dictionary: Cells, most_modules: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return signals and modules as rows of floats with the same columns."""
    if isinstance(signals, pd.DataFrame) and isinstance(dictionary, pd.DataFrame):
        signals = select_columns(signals, dictionary.columns, "the signals")
    rows, modules = _finite_rows(signals, "signals"), _finite_rows(dictionary, "dictionary")
    if modules.shape[1] != rows.shape[1] or len(modules) == 0:
        raise InputError(
            f"The signals have {rows.shape[1]} columns, so the dictionary needs the shape "
            f"(modules, {rows.shape[1]}), not {modules.shape}."
        )
    if len(modules) > most_modules:
        raise InputError(f"Too many modules: {len(modules):,}. The limit is {most_modules:,}.")
    return rows, modules


def _finite_rows(table: Cells, name: str) -> np.ndarray:
    if np.iscomplexobj(table):
        raise InputError(f"Give the {name} as real numbers, with imaginary parts as more columns.")
    rows = np.asarray(table, np.float64)
    if rows.ndim != 2 or rows.shape[1] == 0:
        raise InputError(f"The {name} must have rows and columns, not the shape {rows.shape}.")
    if not np.isfinite(np.einsum("ij,ij", rows, rows)):
        culprits = listing(np.flatnonzero(~np.isfinite(np.einsum("ij,ij->i", rows, rows))))
        raise InputError(f"Rows {culprits} of the {name} hold NaN or infinite values.")
    return rows


def with_effort(count: int, effort: float) -> int:
    """A number of steps or trials times the effort, and at least 1."""
    if not 0 < effort <= 100:
        raise InputError(f"The effort must be above 0 and at most 100, not {effort}.")
    return max(1, round(count * effort))
