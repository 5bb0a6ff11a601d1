"""Messages, progress bars and the report on a table, which all go to standard error."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from cisi_helpers import io  # its contents load on first use
from cisi_helpers.cli.options import Columns
from cisi_helpers.errors import listing

if TYPE_CHECKING:
    from anndata import AnnData

# Parameters whose option is not simply their name with hyphens.
_OPTIONS = {"n_threads": "threads", "n_iterations": "iterations", "psf": "deconvolve"}


def _as_option(match: re.Match[str]) -> str:
    option = "--" + _OPTIONS.get(match[1], match[1]).replace("_", "-")
    return option if match[2] in ("", "True") else f"{option} {match[2]}"


def with_flags(message: str) -> str:
    """Turn the package's `pixel_size=0.5` into --pixel-size 0.5."""
    return re.sub(r"`([a-z_]+)=([^`]*)`", _as_option, message)


def tell(message: str) -> None:
    """Print a message as plain text, with options in place of parameters."""
    typer.echo(with_flags(message), err=True)


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[int, int], None]]:
    """Yield the ``progress(done, total)`` callback that slow functions accept."""
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress, TimeElapsedColumn

    columns = (*Progress.get_default_columns()[:-1], TimeElapsedColumn())
    with Progress(*columns, console=Console(stderr=True)) as bar:
        task = bar.add_task(escape(label), total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def read_and_report(path: Path, columns: Columns, expected: Iterable[str] = ()) -> "AnnData":
    """Read a cell table, and say which columns were taken as what.

    ``expected`` names markers that the command needs, which are kept even if they are constant.
    """
    import numpy as np

    cells = io.read_cells(path, **columns, expected=list(expected))
    record = dict(cells.uns["columns_read"])
    tell(f"Read {cells.n_obs:,} cells from {path} ({record.pop('layout')} layout).")
    tell(f"  markers ({cells.n_vars}): {listing(cells.var_names, 100) or 'none'}")
    if origin := record.pop("markers", None):
        tell(f"    from {origin}")
    for role, source in record.items():
        if role == "position" and "spatial" in cells.obsm:
            source += f" ({cells.uns.get('spatial_unit', 'unit unknown')})"
        elif role in cells.obs:
            source += f" ({cells.obs[role].nunique():,} different)"
        tell(f"  {role.replace('_', ' ')}: {source}")
    if others := [name for name in cells.obs if name not in {*record, *record.values()}]:
        tell(f"  other columns: {listing(others, 12)}")
    if (gaps := ~np.isfinite(cells.X.sum(axis=0))).any():
        tell(f"  with missing or infinite values: {listing(cells.var_names[gaps])}")
    if cells.n_obs > 1 and (flat := cells.X.min(axis=0) == cells.X.max(axis=0)).any():
        tell(f"  with one value in all cells: {listing(cells.var_names[flat])}")
    return cells
