"""Decide which columns of a cell table are what."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

from cisi_helpers.categories import as_labels
from cisi_helpers.errors import InputError, listing
from cisi_helpers.io import layouts
from cisi_helpers.io.layouts import Layout, Position, matches
from cisi_helpers.io.values import NUMBER_LIKE
from cisi_helpers.names import match_names

_SAMPLED_ROWS = 2000


def called(pattern: str, names: Iterable[str]) -> list[str]:
    """The names that fit a pattern of :mod:`layouts`."""
    return [name for name in names if matches(pattern, name)]


def recognize(names: Sequence[str]) -> Layout:
    """The first layout whose telltale columns are all there."""
    return next(
        layout
        for layout in layouts.LAYOUTS
        if all(called(pattern, names) for pattern in layout.signature)
    )


def named(wanted: Iterable[str], names: Iterable[str], where: str) -> list[str]:
    """The columns that the user named. An exact spelling settles between "Image" and "image"."""
    names = list(names)
    return [name if name in names else str(match_names([name], names, where)[0]) for name in wanted]


def _determines(fine: pd.Series, coarse: pd.Series) -> bool:
    """Whether cells that agree in ``fine`` always agree in ``coarse``."""
    groups, values = (pd.factorize(c, use_na_sentinel=False)[0] for c in (fine, coarse))
    last = np.zeros(len(groups), values.dtype)
    last[groups] = values
    return bool((last[groups] == values).all())


def _ambiguous(candidates: Iterable[str], role: str, where: str) -> InputError:
    return InputError(
        f"In {where}, the {role.replace('_', ' ')} could be in any of {listing(candidates)}. "
        f"Choose with --{role.replace('_', '-')} (in Python, {role}=)."
    )


def role_columns(obs: pd.DataFrame, role: str, layout: Layout, where: str) -> list[str]:
    """The column that plays a role, if any. Images may need two: a sample and a number in it."""
    if role in obs.columns and (layout is layouts.OURS or role != "image"):
        return [role] if obs[role].notna().any() else []
    tiers = [layout.roles[role]] if role in layout.roles else []
    found = [called(pattern, obs.columns) for pattern in (*tiers, *layouts.ROLES[role])]
    if role in ("image", "compartment"):
        regions = called(layouts.REGION, obs.columns)
        found.append([name for name in regions if _is_numbered(obs[name]) == (role == "image")])
    found = [kept for tier in found if (kept := [n for n in tier if obs[n].notna().any()])]
    if role == "cell_type":  # a score or a probability is not a label
        found = [kept for tier in found if (kept := [n for n in tier if _is_label(obs[n])])]
    if not found:
        return []
    first, *rivals = [role] if role in found[0] else found[0]
    for rival in rivals:
        if not (_determines(obs[first], obs[rival]) and _determines(obs[rival], obs[first])):
            raise _ambiguous(found[0], role, where)
    if role != "image":
        return [first]
    # "ROI 1" of one sample is not "ROI 1" of the next.
    wider = [name for tier in found[1:] for name in tier]
    wider += called(layouts.ROLES["subject"][0], obs.columns)
    for name in wider:
        if not _determines(obs[first], obs[name]) and obs[name].notna().all():
            return [name] if _determines(obs[name], obs[first]) else [name, first]
    return [first]


def _is_numbered(column: pd.Series) -> bool:
    return all(re.search(r"\d", str(label)) for label in column.dropna().unique())


def _is_label(column: pd.Series) -> bool:
    return column.dtype.kind != "f" or bool((column.dropna() % 1 == 0).all())


def labels(obs: pd.DataFrame, names: Sequence[str]) -> pd.Series:
    """One or more columns as a single categorical label."""
    if len(names) == 1:
        return as_labels(obs[names[0]])
    first, *rest = (as_labels(obs[name]).astype(object) for name in names)
    return first.str.cat(rest, sep="/").astype("category")


def numbers(column: pd.Series, where: str) -> np.ndarray:
    """A column as floats, or an error that points at its first value that is not a number."""
    converted = column
    if not pd.api.types.is_numeric_dtype(column):
        converted = pd.to_numeric(column.astype(object), errors="coerce")
        wrong = column.notna() & converted.isna()
        if wrong.any():
            odd = wrong & ~column.astype(str).str.match(NUMBER_LIKE)
            row = int((odd if odd.any() else wrong).to_numpy().argmax())
            raise InputError(
                f"Column {column.name!r} of {where} should hold numbers, but row {row + 1} below "
                f"the header has {column.iloc[row]!r}. Correct it or delete that row."
            )
    return converted.to_numpy(np.float32 if column.dtype == np.float32 else float, na_value=np.nan)


def _complete_sets(position: Position, names: Sequence[str]) -> list[list[list[str]]]:
    """Each way to fill the axes, pairing an x column with the y column that is spelt like it."""
    found = [[called(p, names) for p in axis] for axis in (position.x, position.y, position.z)]
    has_z = bool(found[2]) and all(found[2])
    if not all(found[0] + found[1]):
        return []
    sets = []
    for choice in range(len(found[0][0])):
        axes = found if has_z and choice < len(found[2][0]) else found[:2]
        if all(choice < len(columns) for axis in axes for columns in axis):
            sets.append([[sorted(columns)[choice] for columns in axis] for axis in axes])
    return sets


def position_columns(
    obs: pd.DataFrame, layout: Layout, where: str
) -> tuple[list[list[str]], str | None]:
    """The columns of each axis, and their unit. No columns if the cells have no positions."""
    for tier in (*((position,) for position in layout.positions), *layouts.POSITIONS):
        sets = [(axes, p.unit) for p in tier for axes in _complete_sets(p, list(obs.columns))]
        if not sets:
            continue
        xs = [axes[0][0] for axes, _ in sets]
        if layout is not layouts.OURS and not all(obs[x].equals(obs[xs[0]]) for x in xs):
            raise _ambiguous((f"{a[0][0]},{a[1][0]}" for a, _ in sets), "position", where)
        return sets[0]
    return [], None


def mostly_numbers(column: pd.Series) -> bool:
    """Whether a column is meant to hold measurements, though a few fields may be wrong."""
    if pd.api.types.is_bool_dtype(column) or isinstance(column.dtype, pd.CategoricalDtype):
        return False
    if pd.api.types.is_numeric_dtype(column):
        return True
    sample = column.iloc[:: 1 + len(column) // _SAMPLED_ROWS].dropna().astype(str)
    if sample.str.fullmatch(r"\d+").all():  # codes with leading zeros
        return False
    return bool(sample.str.match(NUMBER_LIKE).mean() >= 0.5)


def _patterned_markers(
    names: Sequence[str], layout: Layout, cell_part: str | None, where: str
) -> list[tuple[str, str]]:
    measured: dict[str, list[tuple[str, str]]] = defaultdict(list)
    for name in names:
        hits = (re.fullmatch(pattern, name, re.IGNORECASE) for pattern in layout.markers)
        if hit := next(filter(None, hits), None):
            part = (hit.groupdict().get("part") or "cell").capitalize()
            measured[hit["marker"].strip()].append((part, name))
    wanted = (cell_part or "cell").capitalize()
    markers = []
    for marker, columns in measured.items():
        if matches(layouts.NEVER_MARKERS, marker):
            continue
        chosen = [name for part, name in columns if part == wanted]
        if cell_part and not chosen:
            raise InputError(
                f"{where} has no {cell_part} intensity for {marker!r}. "
                f"Choose --cell-part from {listing(part.lower() for part, _ in columns)}."
            )
        if chosen or len(columns) == 1:
            markers += [(marker, name) for name in chosen or [columns[0][1]]]
        else:
            markers += [(f"{marker} {part}", name) for part, name in columns]
    return markers


def marker_columns(
    frame: pd.DataFrame, layout: Layout, taken: set[str], cell_part: str | None, where: str
) -> list[tuple[str, str]]:
    """Pairs of a marker and its column."""
    names = [name for name in frame.columns if name not in taken]
    if layout is layouts.OURS:
        names = names[names.index(called(layout.signature[0], names)[0]) + 1 :]
    pairs = _patterned_markers(names, layout, cell_part, where) or [
        (name, name) for name in names if not matches(layouts.NEVER_MARKERS, name)
    ]
    return [(marker, name) for marker, name in pairs if mostly_numbers(frame[name])]
