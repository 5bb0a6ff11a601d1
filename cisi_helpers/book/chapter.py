"""What chapters are written with: their data, computed prose, checks of answers, and claims.

All text is escaped, so the names in a user's file stay text.
"""

import base64
import html
import inspect
import io
import os
import runpy
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from anndata import AnnData
from IPython import get_ipython
from IPython.display import display
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

from cisi_helpers import datasets, sensing
from cisi_helpers.book import QUICK, ROOT, from_template, without_nan
from cisi_helpers.datasets.named_tables import CATALOG, load_cells
from cisi_helpers.errors import DataUnavailableError, InputError
from cisi_helpers.io import read_cells
from cisi_helpers.plots import style
from cisi_helpers.spatial import obs_columns

_DPI = 130
_TITRATED = ("cisi-imc", "cisi-imc-evaluation", "simulated-imc")
_RESCALED = (
    "Negative values are set to zero, and all markers are rescaled to the same brightness, so the "
    "results apply at the bench only once the antibodies are titrated"
)


# How a chapter starts: it loads its data, says what they are, and states what it needs


def data_note(description: str, credit: str = "", in_place_of: str | None = None) -> None:
    """Open a chapter: set up its display, and say which data it runs on.

    Start ``description`` with "Measured" or "Simulated". ``in_place_of`` names the data set that
    could not be downloaded, if these data stand in.
    """
    _set_up()
    text = f"{description}." + (f" Credit: {credit}." if credit else "")
    if in_place_of:
        text += f' These data stand in for "{in_place_of}", which could not be downloaded.'
    markup = f'<p class="cisi-data"><strong>Data.</strong> {html.escape(text)}</p>'
    _put(markup, f"Data. {text}", data=description, in_place_of=in_place_of)


def _read(data: str) -> tuple[AnnData, str | None]:
    """A file, a named table or its first stand-in that is at hand, and the table that was not."""
    if data not in CATALOG:
        cells = read_cells(data)
        cells.uns["data"] = "own"
        cells.uns.setdefault("copy_of", Path(data).name)
        return cells, None
    try:
        cells = load_cells(data)
    except DataUnavailableError:
        if (stand_in := CATALOG[data].stand_in) is None:
            raise
        cells, also_missing = _read(stand_in)
        return cells, also_missing or data
    cells.uns["data"] = data
    return cells, None


def _describe(cells: AnnData, in_place_of: str | None, *sentences: str) -> None:
    entry = CATALOG.get(cells.uns["data"])
    source = entry.description if entry else f"Your own cells from {cells.uns['copy_of']}"
    if "types_are_clusters" in cells.uns:
        sentences = (*sentences, "X-shift clusters stand in for cell types")
    parts = [f"{source} ({cells.n_obs:,} cells)", *(part.rstrip(".") for part in sentences if part)]
    data_note(". ".join(parts), entry.credit if entry else "", in_place_of)


def load(data: str, also: str = "") -> AnnData:
    """Load a table by its name in the catalog or from a file, and put the data note on the page.

    ``also`` is a further sentence for the note, such as what the chapter simulates.
    ``uns["data"]`` of the result is the catalog name that was loaded, or "own" for a file.
    """
    cells, in_place_of = _read(data)
    _describe(cells, in_place_of, also)
    return cells


def require(condition: object, need: str) -> None:
    """Stop unless the data meet a need. A lab's book then leaves the chapter out."""
    if not condition:
        raise InputError(f"It needs {need}.")


def load_tissue(data: str, also: str = "") -> AnnData:
    """As :func:`load`, for cells with positions and types. Each gets an image and a type."""
    cells = load(data, also)
    require("spatial" in cells.obsm, "cell positions")
    require("cell_type" in cells.obs, "cell types")
    cells.obs["image"] = obs_columns.images(cells)
    cells.obs["cell_type"] = obs_columns.cell_types(cells)
    require(cells.obs["cell_type"].nunique() > 1, "at least two cell types")
    return cells


def _read_proteins(data: str) -> tuple[AnnData, str | None, str]:
    """As :func:`_read`, with the channels that can be barcoded and a sentence on the others."""
    cells, in_place_of = _read(data)
    # A lab that named its markers means all of them.
    cells, left_out = sensing.barcodable(cells, cells.uns.get("named_markers", ()))
    require(cells.n_vars >= 4 and cells.n_obs >= 400, "at least 4 markers and 400 cells")
    note = f"Left out as nuclear, background or blank channels: {', '.join(left_out)}"
    return cells, in_place_of, note if left_out else ""


def load_proteins(
    data: str, also: str = "Composites are simulated from them", rescale: bool = True
) -> AnnData:
    """As :func:`load`, for compressed sensing: without nuclear, background and blank channels.

    With ``rescale``, markers that were not titrated for shared channels are each divided by their
    root mean square, which is kept as ``var["brightness"]``.
    """
    cells, in_place_of, left_out = _read_proteins(data)
    if rescale := rescale and cells.uns["data"] not in _TITRATED:
        # The check comes first, since clipping would hide that a table is z-scored.
        sample = sensing.check_training(sensing.subsample(cells, 100_000).to_df().fillna(0)).cells
        cells.var["brightness"] = brightness = np.sqrt((sample**2).mean()).to_numpy(np.float32)
        cells.X = np.maximum(cells.X, 0) / brightness
    _describe(cells, in_place_of, also, _RESCALED * rescale, left_out)
    return cells


def load_experiment(
    data: str, slide: "sensing.Slide", max_cells: int, seed: int = 0
) -> "datasets.Experiment":
    """As :func:`load_proteins`, for a co-stained slide: the table's own, or a virtual ``slide``."""
    cells, in_place_of, left_out = _read_proteins(data)
    experiment = datasets.costaining_experiment(cells, slide, max_cells, seed)
    composites = (
        "The composites were measured on the instrument"
        if experiment.measured
        else "This page holds no measured composites: all of them are simulated from these cells"
    )
    is_rescaled = not experiment.measured and cells.uns["data"] not in _TITRATED
    _describe(cells, in_place_of, composites, _RESCALED * is_rescaled, left_out)
    say(experiment.description)
    return experiment


def is_spleen(cells: AnnData) -> bool:
    """Whether these are the book's spleens, whose cell types a chapter may speak of by name."""
    return "spleens" in cells.uns["data"]


# What goes on the page


def _set_up() -> None:
    """Make this notebook's ordinary figures and DataFrames look like the book's."""
    style.use_style()
    pd.set_option("display.precision", 3)
    pd.set_option("display.max_columns", None)
    pd.set_option("display.max_colwidth", None)
    if shell := get_ipython():
        shell.enable_matplotlib("inline")  # whatever MPLBACKEND says
        shell.display_formatter.ipython_display_formatter.for_type(Figure, _display_figure)
        as_html = shell.display_formatter.formatters["text/html"]
        as_html.for_type(pd.DataFrame, lambda table: _without_maths(table._repr_html_()))


def _without_maths(markup: str) -> str:
    """Keep MathJax away, so that a name between dollar signs stays text."""
    return f'<div class="cisi-output tex2jax_ignore mathjax_ignore">{markup}</div>'


def _put(markup: str, plain: str, **record: Any) -> None:
    """Put HTML on the page, and note ``record`` in the output for the book's generated parts."""
    metadata = {"cisi": record} if record else {}
    display({"text/html": _without_maths(markup), "text/plain": plain}, raw=True, metadata=metadata)


def say(text: str) -> None:
    """Show a paragraph of plain prose whose figures were computed, unless the run is quick."""
    if not os.environ.get(QUICK):
        _put(f"<p>{html.escape(without_nan(text))}</p>", without_nan(text))


def finding(text: str) -> None:
    """As :func:`say`, for a result that the first page of a lab's book repeats."""
    text = without_nan(text)
    if not os.environ.get(QUICK):
        _put(f'<p class="cisi-finding">{html.escape(text)}</p>', text, finding=text)


def _alt_text(figure: Figure) -> str:
    """The figure's message, its panels' titles and what its axes show."""
    parts = [figure.get_suptitle(), *(ax.get_title() for ax in figure.axes)]
    for ax in figure.axes:
        parts.append(" by ".join(filter(None, (ax.get_ylabel(), ax.get_xlabel()))))
    return ". ".join(" ".join(part.split()) for part in dict.fromkeys(parts) if part)


def _display_figure(figure: Figure) -> None:
    """Show a figure as a small picture with alternative text. Jupyter calls this for every one."""
    for title in (*figure.texts, *(ax.title for ax in figure.axes)):
        title.set_text(without_nan(title.get_text()))
    if os.environ.get(QUICK):  # a figure's title is its conclusion
        figure.suptitle("Quick run: not a result")
    style.fit_labels(figure)
    alt = _alt_text(figure)
    figure.set_dpi(_DPI)
    canvas, packed = FigureCanvasAgg(figure), io.BytesIO()
    canvas.draw()  # savefig would draw twice
    drawn = Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
    # A palette makes stored notebooks a third of the size.
    drawn.quantize(256, Image.Quantize.MAXCOVERAGE).save(packed, format="png")
    png = base64.b64encode(packed.getvalue()).decode()
    bundle = {"image/png": png, "text/plain": f"Figure: {alt}"}
    display(bundle, raw=True, metadata={"image/png": {"alt": alt}, "cisi": {"alt": alt}})
    plt.close(figure)  # or the end of the cell would show it again


def show(numbers: pd.DataFrame | pd.Series, decimals: int = 2) -> None:
    """As ``plt.show()``, with all the numbers that the figure draws folded beneath it."""
    table = pd.DataFrame(numbers)
    if isinstance(table.columns, pd.RangeIndex) and table.columns.name is None:
        raise ValueError("Name the Series, or the columns, of the numbers under a figure.")
    plt.show()
    is_numbered = isinstance(table.index, pd.RangeIndex) and table.index.name is None
    markup = table.to_html(
        border=0,
        index=not is_numbered,
        na_rep="–",
        float_format=lambda value: f"{value:z,.{decimals}f}",
    )
    _put(f"<details><summary>Numbers in the figure</summary>{markup}</details>", "[table]")


def _judge(answer: Any, expected: Any, tolerance: float) -> tuple[str, str]:
    """Whether an answer is "right", "wrong" or "unanswered", and what to tell the student."""
    given, wanted = np.asarray(answer, object), np.asarray(expected)
    if any(value is None or value is ... for value in given.flat):
        return "unanswered", "Not answered yet."
    if given.shape != wanted.shape:
        return "wrong", f"Not yet: your answer has the shape {given.shape}, not {wanted.shape}."
    if wanted.dtype.kind not in "iuf":
        agrees = given == wanted
    else:
        numbers = pd.to_numeric(given.ravel(), errors="coerce").reshape(given.shape)
        agrees = np.isclose(numbers, wanted, rtol=tolerance, atol=1e-8, equal_nan=False)
    if np.all(agrees):
        return "right", "Right."
    if wanted.size == 1:
        return "wrong", f"Not yet: {given.item()} is not the answer."
    return "wrong", f"Not yet: {np.sum(~agrees):,} of your {wanted.size:,} values differ."


def check(answer: Any, expected: Any, tolerance: float = 1e-6) -> None:
    """Tell a student whether the answer to an exercise is right, without giving it away.

    Answers are numbers, words or arrays of them, and ``tolerance`` is relative. One that is or
    holds None or ``...`` has not been given yet.
    """
    outcome, message = _judge(answer, expected, tolerance)
    _put(f'<p class="cisi-check">{html.escape(message)}</p>', message, check=outcome)


# Our results beside the papers'. Each chapter's claims and rules are in book/claims.


@dataclass(frozen=True, kw_only=True)
class Claim:
    """One statement of a paper, or of the chapter itself, beside our result.

    Attributes
    ----------
    what
        A sentence that can be read outside its chapter.
    where
        "CISI-IMC" or "CODEX" and the place in that paper. Leave it out for the chapter's own claim.
    paper
        The paper's figure or finding, if it adds to ``what``.
    ours
        Our result, or why there is none.
    rule
        In words, what our result must meet.
    agrees
        That rule, computed. None if the claim cannot be checked.
    section
        The heading under which the chapter shows the evidence.
    simulated
        Whether the result rests on a simulation where the paper measured.
    main
        The chapter's main claim, which the tests require to hold.
    """

    what: str
    where: str = "This book"
    paper: str = ""
    ours: str
    rule: str = ""
    agrees: bool | None
    section: str
    simulated: bool = False
    main: bool = False

    @property
    def of_paper(self) -> bool:
        """Whether one of the papers makes this claim."""
        return self.where.startswith(("CISI-IMC", "CODEX"))

    def verdict(self, on_papers_data: bool) -> str:
        """Whether the claim is reproduced, in the words of the reproduction table."""
        if self.agrees is None:
            return "could not be checked"
        if self.simulated:
            return "holds in simulation" if self.agrees else "differs in simulation"
        if not self.of_paper:
            return "holds" if self.agrees else "does not hold"
        if not on_papers_data:
            return "other data"
        return "reproduced" if self.agrees else "differs"


def compare(name: str, results: Mapping[str, Any], cells: AnnData | None = None) -> None:
    """Judge a chapter's claims, show them, and record them for the reproduction table.

    Parameters
    ----------
    name
        The file in ``book/claims``, without ".py". Its function ``claims`` returns a list of
        :class:`Claim`.
    results
        The chapter's ``globals()``. That function gets those that its parameters name.
    cells
        The table that the chapter loaded, if any. Only the papers' own data reproduce a claim.
    """
    source = None if cells is None else cells.uns["data"]
    if source == "own":
        say("This chapter's claims are about the book's data, so they are not judged on yours.")
        return
    on_papers_data = source is None or CATALOG[source].description.startswith("Measured")
    judge = runpy.run_path(str(ROOT / "book" / "claims" / f"{name}.py"))["claims"]
    claims = judge(**{key: results[key] for key in inspect.signature(judge).parameters})
    records = []
    for claim in claims:
        # Rules are computed with NumPy, whose truth values a notebook cannot store.
        flags = {key: getattr(claim, key) for key in ("agrees", "simulated", "main", "of_paper")}
        flags = {key: None if flag is None else bool(flag) for key, flag in flags.items()}
        words = {"ours": without_nan(claim.ours), "verdict": claim.verdict(on_papers_data)}
        records.append(asdict(claim) | flags | words)
    plain = "\n".join(f"{each['what']}: {each['ours']} ({each['verdict']})" for each in records)
    _put(from_template("claims.html", claims=records), plain, claims=records)
