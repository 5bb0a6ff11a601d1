"""Decide which columns of a cell table are what, by the patterns in ``layouts.py``."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from difflib import get_close_matches
from itertools import chain
from typing import NamedTuple

import numpy as np
import pandas as pd

from cisi_helpers.errors import InputError, listing
from cisi_helpers.io.tables import layouts
from cisi_helpers.io.tables.files import NUMBER_LIKE
from cisi_helpers.io.tables.layouts import Layout, Position, called, matches, with_word, words
from cisi_helpers.names import as_labels, match_names, name_key

_SAMPLED_ROWS = 2000
_FEWEST_TO_JUDGE = 6  # fewer cells may be alike by chance
_MOST_LABELS = 200


def recognize(names: Sequence[str]) -> Layout:
    """The first layout whose telltale columns are all there."""
    return next(it for it in layouts.LAYOUTS if all(called(sign, names) for sign in it.signature))


def named(wanted: Iterable[str], names: Iterable[str]) -> list[str]:
    """The columns that the user named. An exact spelling settles between "Image" and "image"."""
    wanted, names = list(wanted), list(names)
    others = iter(match_names([name for name in wanted if name not in names], names, "the table"))
    return [name if name in names else str(next(others)) for name in wanted]


def _ambiguous(candidates: Iterable[str], role: str) -> InputError:
    what = role.replace("_", " ")
    return InputError(f"The {what} could be any of {listing(candidates)}. Choose with `{role}=`.")


# What a column holds


def numbers(column: pd.Series) -> np.ndarray:
    """A column as floats, or an error that points at its first value that is not a number."""
    converted = column
    if not pd.api.types.is_numeric_dtype(column):
        converted = pd.to_numeric(column.astype(object), errors="coerce")
        if (wrong := column.notna() & converted.isna()).any():
            # Text is a likelier culprit than a number with a decimal comma.
            row = np.lexsort([column.astype(str).str.match(NUMBER_LIKE), ~wrong])[0]
            raise InputError(
                f"Column {column.name!r} should hold numbers, but row {row + 1} below the header "
                f"has {column.iloc[row]!r}. Correct it or delete that row."
            )
    return converted.to_numpy(np.float32 if column.dtype == np.float32 else float, na_value=np.nan)


def _sample(column: pd.Series) -> pd.Series:
    return pd.Series(column.array[:: 1 + len(column) // _SAMPLED_ROWS]).dropna()


def mostly_numbers(column: pd.Series) -> bool:
    """Whether a column is meant to hold measurements, though a few fields may be wrong."""
    if pd.api.types.is_bool_dtype(column) or isinstance(column.dtype, pd.CategoricalDtype):
        return False
    if pd.api.types.is_numeric_dtype(column):
        return column.notna().any()
    sample = _sample(column).astype(object).map(str).astype(str)
    is_code = sample.str.fullmatch(r"\d+").all()  # kept as text for its leading zeros
    return not is_code and sample.str.match(NUMBER_LIKE).mean() >= 0.5


def _has_fractions(column: pd.Series) -> bool:
    parts = (column.to_numpy()[:_SAMPLED_ROWS], column.to_numpy())
    return column.dtype.kind == "f" and any((part > np.floor(part)).any() for part in parts)


def _determines(fine: pd.Series, coarse: pd.Series) -> bool:
    """Whether cells that agree in ``fine`` always agree in ``coarse``."""
    return coarse.groupby(fine, observed=True, dropna=False).nunique(dropna=False).max() <= 1


def _all_match(pattern: str, column: pd.Series) -> bool:
    return all(re.search(pattern, str(label)) for label in column.dropna().unique())


def labels(obs: pd.DataFrame, names: Sequence[str]) -> pd.Series:
    """One or more columns as a single categorical label, such as "patient 3/ROI 1"."""
    if len(names) == 1:
        return as_labels(obs[names[0]])
    parts = pd.DataFrame({name: as_labels(obs[name]) for name in names})
    codes = parts.groupby(list(parts), observed=True, dropna=False, sort=False).ngroup().to_numpy()
    firsts = parts.iloc[np.unique(codes, return_index=True)[1]].to_numpy(object)
    joined = ["/".join(row[pd.notna(row)]) or None for row in firsts]
    return pd.Series(pd.Categorical(joined)[codes], obs.index)


# Images, subjects, conditions, cell types and compartments


def _can_play(role: str, column: pd.Series) -> bool:
    name = str(column.name)
    if column.isna().all():
        return False
    if matches(layouts.REGION, name):
        return _all_match(r"\d", column) == (role == "image")
    if matches("roi", name):  # QuPath's is the shape of the cell's outline
        return not _all_match(layouts.QUPATH_SHAPE, column)
    if matches("(spot|point).*", name):  # a core or a field, unless it is the id of a cell
        return len(column) <= _MOST_LABELS or not column.is_unique
    if matches("parent", name):  # where older QuPath names the TMA core
        return _all_match(r"^[A-Z]{1,2}-\d+$", column)
    return role != "cell_type" or not _has_fractions(column)  # a probability is not a label


def role_columns(obs: pd.DataFrame, role: str, layout: Layout) -> list[str]:
    """The columns that play a role, if any. Images may need two: a sample and a number in it."""
    if role in obs.columns and (layout is layouts.OURS or role != "image"):
        return [role] if obs[role].notna().any() else []
    last = {"image": (layouts.REGION, "parent"), "compartment": (layouts.REGION,)}.get(role, ())
    tiers = [
        kept
        for pattern in (*layout.roles.get(role, ()), *layouts.ROLES[role], *last)
        if (kept := [name for name in called(pattern, obs) if _can_play(role, obs[name])])
    ]
    if not tiers:
        schemes = called(layouts.PHENOTYPE_SCHEME, obs) if role == "cell_type" else []
        return [name for name in schemes if _can_play(role, obs[name])]
    best, *rivals = [role] if role in tiers[0] else tiers[0]
    for rival in rivals:
        nested = _determines(obs[rival], obs[best]), _determines(obs[best], obs[rival])
        if not (any if role == "image" else all)(nested):
            raise _ambiguous(tiers[0], role)
        best = best if nested[1] else rival
    others = [*chain(*tiers[1:]), *called(layouts.ROLES["subject"][0], obs)]
    return _keep_images_apart(obs, best, others) if role == "image" else [best]


def _keep_images_apart(obs: pd.DataFrame, best: str, others: list[str]) -> list[str]:
    """Add the columns that split an image: "ROI 1" of one sample is not "ROI 1" of the next."""
    sources, image = [best], obs[best]
    for name in dict.fromkeys(others):
        column = obs[name]
        if name == best or _determines(image, column):
            continue
        if matches(layouts.FIELD, name) and not _all_match(r"\d", column):
            continue  # regions drawn within the image, such as "tumour"
        is_core = matches(f"{layouts.CORE}|parent", name)  # stray cells lie in no core
        if column.notna().all() or is_core:
            whole = column.notna().all() and _determines(column, image)
            is_within = is_core or matches(layouts.FIELD, name)
            sources = [name] if whole else [*sources, name] if is_within else [name, *sources]
            image = labels(obs, sources)
    return sources


# Positions


def _axes(x: str, position: Position, names: list[str]) -> list[list[str]]:
    """The columns of each axis that has them, spelt as much like the column ``x`` as can be."""
    axes, edges = [], list(filter(None, (position.pattern, position.far_edge)))
    for axis in position.axes:
        like = x.replace("x", axis).replace("X", axis.upper())
        if not all(found := [called(edge.replace("@", axis), names) for edge in edges]):
            break
        axes.append([get_close_matches(like, each, cutoff=0)[0] for each in found])
    return axes


def position_columns(obs: pd.DataFrame, layout: Layout) -> tuple[list[list[str]], str | None]:
    """The columns of each axis, and their unit. No columns if the cells have no positions."""
    implied = next((unit for sign, unit in layout.units.items() if called(sign, obs)), None)
    for tier in (*((position,) for position in layout.positions), *layouts.POSITIONS):
        sets = {
            x: (axes, position.unit or implied)
            for position in tier
            for x in called(position.pattern.replace("@", position.axes[0]), obs)
            if len(axes := _axes(x, position, list(obs))) > 1 and obs[x].notna().any()
        }
        if len(sets) > 1 and "Y" not in obs:
            sets.pop("X", None)  # R's row numbers
        if sets:
            first, *rivals = sets
            if not all(obs[x].equals(obs[first]) for x in rivals):
                raise _ambiguous((f"{x},{axes[1][0]}" for x, (axes, _) in sets.items()), "position")
            return sets[first]
    return [], None


# Markers


class Marker(NamedTuple):
    """A marker, one column of its family, and what the rest of that column's name says."""

    name: str
    column: str
    affixes: str = ""
    tag: str = ""
    part: str = "cell"
    statistic: int = 0  # its place in layouts.STATISTICS
    is_intensity: bool = False
    blend: tuple[str, ...] = ()  # the cytoplasm to add to this nucleus, and the areas of both


def cell_part_of(name: str) -> str | None:
    """The part of the cell that a name speaks of."""
    parts = reversed(layouts.PARTS.items())  # "cell nucleus" is the nucleus
    return next((part for part, pattern in parts if matches(with_word(pattern), name)), None)


def never_markers(names: Sequence[str]) -> set[str]:
    """The names of identifiers, coordinates, shapes, blanks and earlier results."""
    never = set(called(layouts.NEVER_MARKERS, names))
    if called("pc 1", names) and called("pc 2", names):  # alone, either is a convertase
        never |= set(called(r"pc \d+", names))
    return never


def _parsed(columns: Iterable[str], pattern: str) -> Iterator[Marker]:
    """Take apart each name that fits the pattern."""
    for column in columns:
        if hit := re.fullmatch(pattern, column, re.IGNORECASE | re.DOTALL):
            groups = defaultdict(str, hit.groupdict(""))
            name = (hit["marker"] + groups["suffix"]).strip()
            affixes = words(f"{column[: hit.start('marker')]} {column[hit.end('marker') :]}")
            ranks = [
                at for at, s in enumerate(layouts.STATISTICS) if matches(with_word(s), affixes)
            ]
            part, rank = cell_part_of(affixes) or "cell", max(ranks, default=0)
            is_histocat = affixes == "cell" and column.lower().startswith("cell")
            says_so = ranks or is_histocat or matches(with_word("intensity|(cell )?mask"), affixes)
            yield Marker(name, column, affixes, groups["tag"], part, rank, bool(says_so))


def _members(names: Sequence[str], layout: Layout) -> list[Marker]:
    """The layout's intensities, or else all that may be markers, read as families."""
    fits: dict[str, Marker] = {}
    for pattern in layout.intensities:
        for member in _parsed(names, pattern):
            fits.setdefault(member.column, member._replace(is_intensity=True))
    never = never_markers([member.name for member in fits.values()])
    if members := [member for member in fits.values() if member.name not in never]:
        return members
    never = never_markers(names)
    members = list(_parsed((name for name in names if name not in never), layouts.FAMILY))
    affixes, stems = Counter(m.affixes for m in members), Counter(m.name for m in members)
    for at, member in enumerate(members):
        if affixes[member.affixes] == stems[member.name] == 1:  # no other column bears it out
            members[at] = Marker(member.column, member.column)
    never = never_markers([member.name for member in members])
    return [member for member in members if member.name not in never]


def markers_by_name(
    names: Sequence[str], layout: Layout, cell_part: str | None, areas: Sequence[str] = ()
) -> list[Marker]:
    """One marker for each family of numeric columns: its mean over the cell, or the next best.

    ``areas`` are the columns by which to weigh nucleus and cytoplasm.
    """
    members, spread = _members(names, layout), len(layouts.STATISTICS) - 1
    if any(m.affixes and m.statistic < spread for m in members):
        members = [m for m in members if m.statistic < spread]
    families: dict[tuple[str, str], dict[str, Marker]] = defaultdict(dict)
    for member in sorted(members, key=lambda member: member.statistic):
        families[member.name, member.tag].setdefault(member.part, member)
    stains = Counter(name_key(name) for name, _ in families)
    certain = {member.name for member in members if member.is_intensity}
    parts, markers = {member.part for member in members}, []
    for (name, tag), by_part in families.items():
        if len(areas) == 2 and {"nucleus", "cytoplasm"} <= set(by_part):
            blend = (by_part["cytoplasm"].column, *areas)
            by_part.setdefault("cell", by_part["nucleus"]._replace(blend=blend))
        is_bare = cell_part in parts and not any(member.affixes for member in by_part.values())
        if cell_part and cell_part not in by_part and not is_bare:
            raise InputError(
                f"There is no {cell_part} intensity for {name!r}. "
                f"Leave out `cell_part=`, or choose from {listing(by_part)}."
            )
        marker = next(by_part[part] for part in (cell_part, *layouts.PARTS) if part in by_part)
        if tag and stains[name_key(name)] > 1:  # DAPI is imaged in every cycle
            name = f"{name} {tag}"
        elif name.isdigit():  # scikit-image's "intensity_mean-0"
            name = marker.column
        markers.append(marker._replace(name=name, is_intensity=marker.name in certain))
    return sorted(markers, key=lambda marker: names.index(marker.column))


def doubtful_markers(
    markers: list[Marker], frame: pd.DataFrame, image: pd.Series | None, expected: list[str]
) -> dict[Marker, str]:
    """The markers whose values show them to be something else, each with the reason.

    A column that is ``expected``, or named as an intensity or a channel, is never in doubt, as a
    dead channel is a finding. Nor are the columns of a table that holds only calls of 0 and 1.
    """
    among_means = 2 * sum(_has_fractions(frame[m.column]) for m in markers) >= len(markers)
    among_intensities = 2 * sum(m.is_intensity for m in markers) > len(markers)
    n_images = 0 if image is None else image.nunique()
    needed = set(map(name_key, expected))

    def doubt(marker: Marker) -> str | None:
        name, column = marker.name, frame[marker.column]
        if marker.is_intensity or name_key(name) in needed or matches(layouts.CHANNEL, name):
            return None
        is_antigen = matches(layouts.ANTIGEN, name) and name[-1] not in "+-"
        if among_intensities and not is_antigen:
            return "not named like the intensities"
        if len(column) < _FEWEST_TO_JUDGE:
            return None
        few = _sample(column).nunique() <= max(_MOST_LABELS, n_images)  # spares a look at all rows
        n_values = column.nunique() if few else len(column)
        if n_values == 1:
            return "constant"
        if is_antigen:
            return None
        if n_values <= n_images <= len(column) / _FEWEST_TO_JUDGE and _determines(image, column):
            return "constant in each image"
        if column.dtype.kind not in "iuf" or _has_fractions(column):
            return None
        if among_means and column.is_monotonic_increasing and column.is_unique:
            return "row numbers"
        if n_values == 2 or (among_means and n_values <= min(_MOST_LABELS, len(column) / 2)):
            return "labels"
        return None

    doubts = {marker: reason for marker in markers if (reason := doubt(marker))}
    only_calls = len(markers) > 1 and list(doubts.values()) == ["labels"] * len(markers)
    return {} if only_calls else doubts
