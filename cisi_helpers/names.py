"""Names of markers and columns, and labels such as cell types, however they were typed."""

import re
import unicodedata
from collections import Counter
from collections.abc import Hashable, Iterable
from typing import Any

import pandas as pd

from cisi_helpers.errors import InputError, listing

_GAP = r"[\s_.\-–]+"
UNLABELLED = "unlabelled"

HISTONE = re.compile(r"histone[\W_]?h3|(?<![a-z])hh3(?![a-z])", re.I)
# Histone H3 is in every nucleus. Its modified forms, such as pHH3, mark only some cells.
_MODIFIED = r"phos|cit|acet|meth|(?<![a-z])p[\W_]?h|h3[\W_]*p?(k|s|ser)\d"
TOTAL_HISTONE = re.compile(rf"^(?!.*({_MODIFIED})).*({HISTONE.pattern})", re.I)


def as_list(names: str | Iterable[Any]) -> list[Any]:
    """One name or several, as a list. A lone name must not fall apart into its letters."""
    return [names] if isinstance(names, str) else list(names)


def name_key(name: object) -> str:
    """Reduce a name to what identifies it, so that ``Ki-67``, ``ki 67`` and ``KI67`` agree.

    A separator between two digits counts, because ``CD3.1`` is not ``CD31``.
    """
    text = unicodedata.normalize("NFC", str(name)).strip().casefold()
    return re.sub(rf"(?<=\d)({_GAP})(?=\d)|{_GAP}(?=\w)", lambda gap: "_" if gap[1] else "", text)


def require_distinct(names: Iterable[Hashable], where: str) -> None:
    """Refuse names that stand more than once in ``where``, in any spelling."""
    names = list(names)
    counts = Counter(map(name_key, names))
    if repeated := [name for name in names if counts[name_key(name)] > 1]:
        raise InputError(f"Names are repeated in {where}: {listing(repeated)}. Keep one of each.")


def match_names(
    wanted: Iterable[Hashable], available: Iterable[Hashable], where: str
) -> list[Hashable]:
    """Return the spelling that ``where`` uses for each wanted name, in the wanted order."""
    keys, available = [(name, name_key(name)) for name in wanted], list(available)
    spelling = {name_key(name): name for name in available}
    if missing := [name for name, key in keys if key not in spelling]:
        raise InputError(
            f"Missing from {where}: {listing(missing)}. Found there: {listing(available, 30)}."
        )
    needed = {key for _, key in keys}
    require_distinct((name for name in available if name_key(name) in needed), where)
    return [spelling[key] for _, key in keys]


def select_columns(table: pd.DataFrame, wanted: Iterable[Hashable], where: str) -> pd.DataFrame:
    """Take the wanted columns of ``table``, in the wanted order and spelling."""
    wanted = list(wanted)
    return table[match_names(wanted, table.columns, where)].set_axis(wanted, axis=1)


def label_text(value: object) -> str:
    """A value as text, in which the number 3.0 is "3" and an accent has one encoding."""
    text = str(int(value) if isinstance(value, float) and value.is_integer() else value)
    return unicodedata.normalize("NFC", text)


def _texts(labels: Iterable[Hashable]) -> dict[Hashable, str]:
    """The text of each label. "1.0" is "1" among whole numbers, but not beside "1.1"."""
    texts = {label: label_text(label) for label in labels}
    if all(re.fullmatch(r"\s*(-?\d+([.,]0{1,2})?)?\s*", text) for text in texts.values()):
        return {label: re.sub(r"[.,]0+", "", text) for label, text in texts.items()}
    return texts


def as_labels(column: pd.Series) -> pd.Series:
    """Make a column categorical text."""
    labels = column.astype("category")
    return labels.map(_texts(labels.cat.categories), "ignore").astype("category")


def clean_labels(labels: pd.Series, unify: bool = False) -> pd.Series:
    """Labels as trimmed text, with blanks missing.

    With ``unify``, labels that differ only in letter case or spaces take their first spelling.
    """
    texts = {old: new.strip() or None for old, new in _texts(labels.dropna().unique()).items()}
    first: dict[str, str] = {}
    for old, new in texts.items():
        if unify and new:
            texts[old] = first.setdefault(" ".join(new.casefold().split()), new)
    return labels.astype(object).map(texts).astype(object)
