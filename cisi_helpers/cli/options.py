"""The options that several commands share."""

import functools
from collections.abc import Callable, Iterable
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any

import typer

Columns = dict[str, Any]
CellsArgument = Annotated[
    Path, typer.Argument(help="A cell table: h5ad, CSV, Excel, Parquet, FCS or a steinbock folder.")
]
SeedOption = Annotated[
    int, typer.Option(min=0, max=2**32 - 1, help="The same seed gives the same result.")
]

COLUMNS_HEADING = "Columns are found by name unless given; 'none' means no such column"
_LISTS = {
    "markers": "The markers to read, separated by commas.",
    "image": "The column that names each cell's image.",
    "subject": "The column of the patient, animal or tissue.",
    "condition": "The column of the condition.",
    "cell_type": "The column of the cell type.",
    "compartment": "The column of the anatomical compartment.",
    "position": "The coordinate columns, as X,Y or X,Y,Z.",
}
_VALUES = {
    "unit": (str, "The unit of the positions: px, um, nm or mm."),
    "pixel_size": (float, "Micrometres per pixel, to convert the positions."),
    "layer": (str, "The layer to read in place of X, or 'raw'."),
    "cell_part": (str, "If several are measured: cell, nucleus, cytoplasm or membrane."),
}


def split_names(text: str) -> list[str]:
    """The names in an option such as ``CD3, CD4``."""
    return [name.strip() for name in text.split(",") if name.strip()]


def under(heading: str, explanation: str, *flags: str) -> Any:
    """An option that the help lists under a heading."""
    return typer.Option(*flags, help=explanation, rich_help_panel=heading)


def replace_parameter(
    command: Callable[..., None], name: str, added: Iterable[Parameter]
) -> Callable[..., None]:
    """Show Typer other parameters in place of the one that a decorator fills in."""
    parameters = [p for p in signature(command).parameters.values() if p.name != name] + [*added]
    command.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {p.name: p.annotation for p in parameters}
    return command


def column_options(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the options that name columns. It receives them together as ``columns``."""
    own = signature(command).parameters
    described = {name: (str, text) for name, text in _LISTS.items()} | _VALUES
    added = {}
    for name, (kind, text) in described.items():
        if name not in own:
            option = Annotated[kind | None, under(COLUMNS_HEADING, text)]  # type: ignore[valid-type]
            added[name] = Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=option)

    @functools.wraps(command)
    def with_columns(**arguments: Any) -> None:
        columns = {name: value for name in added if (value := arguments.pop(name)) is not None}
        for name in columns.keys() & _LISTS:
            columns[name] = [] if columns[name].lower() == "none" else split_names(columns[name])
        command(**arguments, columns=columns)

    return replace_parameter(with_columns, "columns", added.values())
