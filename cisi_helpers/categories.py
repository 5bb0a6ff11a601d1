"""Labels, such as cell types and conditions, as people and spreadsheets write them."""

import unicodedata

import pandas as pd

UNLABELLED = "unlabelled"


def label_text(value: object) -> str:
    """A value as text, in which the number 3.0 is "3" and an accent has one encoding."""
    text = str(int(value) if isinstance(value, float) and value.is_integer() else value)
    return unicodedata.normalize("NFC", text)


def as_labels(column: pd.Series) -> pd.Series:
    """Make a column categorical text."""
    labels = column.astype("category")
    texts = {value: label_text(value) for value in labels.cat.categories}
    return labels.map(texts, "ignore").astype("category")


def clean_labels(labels: pd.Series, unify: bool = False) -> pd.Series:
    """Labels as trimmed text, with blanks missing.

    With ``unify``, labels that differ only in letter case or spaces take their first spelling.
    """
    texts = {label: label_text(label).strip() or None for label in labels.dropna().unique()}
    if unify:
        first: dict[str, str] = {}
        texts = {
            old: new and first.setdefault(" ".join(new.casefold().split()), new)
            for old, new in texts.items()
        }
    return labels.astype(object).map(texts).astype(object)
