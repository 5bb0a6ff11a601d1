"""Tell what each channel is for from its name."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from cisi_helpers.errors import InputError, listing
from cisi_helpers.io.images.base import Acquisition
from cisi_helpers.io.images.channels import DNA, HISTONE, NUCLEAR_DYE
from cisi_helpers.io.images.codex import CodexRegion
from cisi_helpers.names import match_names, name_key
from cisi_helpers.pipeline.settings import Settings

_MEMBRANE = re.compile(r"membrane|na.?k.?atpase|^wga|icsk", re.I)
_LEUKOCYTE_MEMBRANE = re.compile(r"(^|[\W_])cd45($|[\W_])(?!r)", re.I)
_BLANK = re.compile(r"blank(?![a-z]{2})", re.I)
_EMPTY = re.compile(r"empty(?![a-z]{2})", re.I)


class Stains(NamedTuple):
    """The channels to segment on."""

    nuclei: list[int]
    membrane: list[int]


def choose_stains(image: Acquisition, settings: Settings) -> Stains:
    """The channels that the user names, or else the files recommend, or else we recognise."""

    def called(pattern: re.Pattern[str]) -> list[int]:
        return [place for place, name in enumerate(image.channels) if pattern.search(name)]

    def pick(chosen: Sequence[str] | None, stated: Sequence[str], guess: list[int]) -> list[int]:
        if chosen is None and not stated:
            return guess
        names = [chosen] if isinstance(chosen, str) else stated if chosen is None else chosen
        return [_place(str(name), image) for name in names]

    # Counts from two iridium isotopes add up. A dye that is imaged in every cycle is needed once.
    dna = called(DNA)[: 2 if image.raw_ion_counts else 1]
    only = [0] if len(image.channels) == 1 else []
    guess = called(NUCLEAR_DYE)[:1] or dna or called(HISTONE)[:1] or only
    if not (nuclei := pick(settings.nuclei, image.nuclei, guess)):
        raise InputError(
            f"No channel is named like a nuclear stain: {listing(image.channels, 60)}. "
            "Pass its name or number as --nuclei, or pass --masks."
        )
    guess = called(_MEMBRANE) or called(_LEUKOCYTE_MEMBRANE)[:1]
    return Stains(nuclei, pick(settings.membrane, image.membrane, guess))


def _place(name: str, image: Acquisition) -> int:
    is_name = name_key(name) in map(name_key, image.channels)
    if not is_name and name.isdecimal() and 1 <= int(name) <= len(image.channels):
        return int(name) - 1
    return image.channels.index(str(match_names([name], image.channels, "the channels")[0]))


class Roles(NamedTuple):
    """The channels of the cell table: its markers, and those that only tell of quality."""

    markers: list[int]
    blanks: list[int]
    nuclear_repeats: list[int]


def channel_roles(image: Acquisition) -> Roles:
    """In a CODEX run, set apart the blanks and the later copies of the nuclear stain."""
    if not isinstance(image, CodexRegion):
        return Roles(list(range(len(image.channels))), [], [])
    used = {place: name for place, name in enumerate(image.channels) if not _EMPTY.match(name)}
    blanks = [place for place, name in used.items() if _BLANK.match(name)]
    nuclear = [place for place, name in used.items() if NUCLEAR_DYE.search(name)]
    repeats = [place for place in nuclear[1:] if (place - nuclear[0]) % image.per_cycle == 0]
    return Roles([place for place in used if place not in blanks + repeats], blanks, repeats)


def reference_channel(region: CodexRegion, settings: Settings) -> int:
    """The channel of each cycle, from 0, on which cycles and tiles are aligned."""
    if settings.align_on:
        if not 1 <= settings.align_on <= region.per_cycle:
            raise InputError(f"--align-on must be a channel from 1 to {region.per_cycle}, or 0.")
        return settings.align_on - 1
    if region.reference_channel is not None:
        return region.reference_channel

    def n_stains(dye: int) -> int:
        names = region.channels[dye :: region.per_cycle]
        if any(_BLANK.match(name) or _EMPTY.match(name) for name in names):
            return len(names) + 1
        return len({"" if NUCLEAR_DYE.search(n) else re.sub(r"_\d+$", "", n) for n in names})

    return min(range(region.per_cycle), key=n_stains)
