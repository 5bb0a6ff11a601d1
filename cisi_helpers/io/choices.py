"""What a user can say about the columns of a cell table."""

from collections.abc import Sequence
from dataclasses import dataclass

ROLES = ("image", "subject", "condition", "cell_type", "compartment")
Names = str | Sequence[str] | None


@dataclass(frozen=True)
class Choices:
    """What the user said about a table. :func:`read_cells` explains each field."""

    markers: Names = None
    image: Names = None
    subject: Names = None
    condition: Names = None
    cell_type: Names = None
    compartment: Names = None
    position: Names = None
    unit: str | None = None
    pixel_size: float | None = None
    layer: str | None = None
    cell_part: str | None = None

    def names(self, role: str) -> list[str] | None:
        """The columns named for a role: None to look for them, and empty for none at all."""
        given = getattr(self, role)
        if isinstance(given, str):
            return [given]
        return None if given is None else list(given)
