"""The ``cisi`` command. Each command imports its libraries when it runs, so help is instant."""

import atexit
import gc
import sys
from collections.abc import Callable

import typer

from cisi_helpers.cli import book, cell_types, cells, decoding, outlines, panels, spatial
from cisi_helpers.cli.terminal import tell
from cisi_helpers.errors import InputError

COMMANDS: dict[str, Callable[..., None]] = {
    "book": book.book,
    "data": book.data,
    "design": panels.design,
    "calibrate": panels.calibrate,
    "decode": decoding.decode,
    "cells": cells.command,
    "cluster": cell_types.cluster,
    "annotate": cell_types.annotate,
    "spatial": spatial.command,
    "outlines": outlines.command,
}

app = typer.Typer(
    help="Compressed sensing and tissue architecture for multiplexed imaging.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for _name, _command in COMMANDS.items():
    app.command(_name)(_command)


def main(arguments: list[str] | None = None) -> None:
    """Run a command, and turn a user's mistake into one message and exit status 1."""
    gc.set_threshold(100_000)  # or collecting takes a seventh of the time of the imports
    atexit.register(gc.freeze)  # and a last collection would only delay the exit
    try:
        app(arguments, prog_name="cisi")
    except (InputError, OSError) as error:
        tell(f"Error: {error}")
        sys.exit(1)
