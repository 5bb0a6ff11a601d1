"""The factor by which users shorten or lengthen searches and training."""

from cisi_helpers.errors import InputError


def with_effort(count: int, effort: float) -> int:
    """A number of steps or trials times the effort, and at least 1."""
    if not 0 < effort <= 100:
        raise InputError(f"The effort must be above 0 and at most 100, not {effort}.")
    return max(1, round(count * effort))
