"""A report: findings, what needs a look, figures and tables, as one HTML file."""

import base64
import io
import re
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.figure import Figure

from cisi_helpers.book import from_template
from cisi_helpers.plots import style

_MOST_OF_A_KIND, _MOST_ROWS = 4, 300
# Text stays text, which a drawing program can edit. The salt makes a rerun give the same file.
_SVG = {"svg.fonttype": "none", "svg.hashsalt": "cisi", "savefig.dpi": 130}
_NOT_IN_XML = re.compile(rb"[\x00-\x08\x0b\x0c\x0e-\x1f]")


@dataclass
class Page:
    """All text is escaped when the page is saved, so a user's names stay text."""

    title: str = "Report"
    failure: str = ""  # why the page is incomplete
    findings: list[str] = field(default_factory=list)
    concerns: list[str] = field(default_factory=list)
    figures: list[dict[str, str]] = field(default_factory=list)
    tables: list[tuple[str, str, pd.DataFrame]] = field(default_factory=list)

    def flag(self, concerns: Iterable[str]) -> None:
        """Add concerns of one kind, but not so many that other kinds leave the first screen."""
        found = list(concerns)
        self.concerns += found[:_MOST_OF_A_KIND]
        if len(found) > _MOST_OF_A_KIND:
            self.concerns[-1] += f" There are {len(found) - _MOST_OF_A_KIND:,} more like this."

    def figure(self, name: str, figure: Figure, caption: str = "") -> None:
        """Add a finished figure, whose file will be ``name``.svg."""
        style.fit_labels(figure)
        figure.savefig(svg := io.BytesIO(), format="svg", metadata={"Date": None})
        encoded = base64.b64encode(_NOT_IN_XML.sub(b"", svg.getvalue())).decode()
        title = figure.get_suptitle()
        self.figures.append({"name": name, "title": title, "caption": caption, "encoded": encoded})

    def table(self, title: str, table: pd.DataFrame, caption: str = "") -> None:
        """Add a table, without its index."""
        if len(table) > _MOST_ROWS:
            caption += f" These are the first {_MOST_ROWS} of {len(table):,} rows."
        self.tables.append((title, caption, table[:_MOST_ROWS].astype(object).map(_in_print)))

    def save(self, path: Path, figures: Path, result: str, command: str, settings: dict) -> None:
        """Write the page, and each figure into a folder as well."""
        figures.mkdir(exist_ok=True)
        for figure in self.figures:
            (figures / f"{figure['name']}.svg").write_bytes(base64.b64decode(figure["encoded"]))
        origin = {"command": command, "settings": settings, "version": version("cisi-helpers")}
        text = from_template("report.html", page=self, result=result, folder=figures.name, **origin)
        path.write_text(text, encoding="utf-8", errors="replace")


def counted(n: int, noun: str) -> str:
    """Such as "1 image" or "1,200 images"."""
    return f"{n:,} {noun}{'' if n == 1 else 's'}"


def has_positions(cells: AnnData) -> bool:
    """Whether the cells can be put on a map."""
    return "spatial" in cells.obsm and bool(np.isfinite(cells.obsm["spatial"]).all())


def _in_print(value: Any) -> str:
    if pd.isna(value):
        return "–"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int | float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return str(value)


def draw(fill: Callable[..., None], *results: Any) -> Page:
    """Call ``fill(page, *results)``. If it fails, the page keeps what it has and says so."""
    page = Page()
    plt.switch_backend("agg")  # a command opens no windows
    # Matplotlib warns of letters that its own font lacks, but here the browser draws them.
    with plt.style.context(["default", _SVG]), warnings.catch_warnings(action="ignore"):
        try:
            fill(page, *results)
        except Exception as error:
            page.failure = f"The result is complete, but its report is not: {error!r}"
            page.concerns.append(page.failure)
        finally:
            plt.close("all")
    return page
