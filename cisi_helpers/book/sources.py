"""Find, read and run the book's chapters, leaving their sources untouched."""

import ast
import os
import re
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jupytext
import nbformat
import papermill
from nbformat import NotebookNode

from cisi_helpers.book import QUICK, ROOT
from cisi_helpers.errors import InputError, listing

Parameters = Mapping[str, Any]
Jobs = dict[Path, Parameters]
SOURCES = ("book", "notebooks", "_config.yml", "_toc.yml")
KERNEL = {"name": "python3", "display_name": "Python 3", "language": "python"}
_BORROWED_CELL = re.compile(r"^( *)<<(.+)>>$", re.MULTILINE)


def chapter_paths(wanted: Iterable[str] = ()) -> list[Path]:
    """The source files of the chapters given by number or name, or of all chapters."""
    paths = sorted((ROOT / "notebooks").glob("[0-9][0-9]_*.py"))
    by_label = {
        label: path
        for path in paths
        for label in (path.stem, path.stem[:2], path.stem[:2].lstrip("0"), path.stem[3:])
    }
    wanted = list(wanted)
    if unknown := [label for label in wanted if label not in by_label]:
        choices = listing((path.stem for path in paths), len(paths))
        raise InputError(f"There is no chapter {listing(unknown)}. Choose from {choices}.")
    return sorted({by_label[label] for label in wanted}) or paths


def has_tag(cell: NotebookNode, tag: str) -> bool:
    """Whether a cell carries a tag."""
    return tag in cell.metadata.get("tags", ())


def read_chapter(path: Path) -> NotebookNode:
    """Read a chapter's source as a notebook whose solutions JupyterLab shows collapsed."""
    notebook = jupytext.read(path, fmt="py:percent")
    notebook.metadata = NotebookNode(cisi=notebook.metadata.get("cisi", {}), kernelspec=KERNEL)
    for number, cell in enumerate(notebook.cells):
        cell.id = f"cell-{number}"
        cell.metadata = NotebookNode({"tags": tags} if (tags := cell.metadata.get("tags")) else {})
        if has_tag(cell, "solution"):
            cell.metadata["jupyter"] = {"source_hidden": True, "outputs_hidden": True}
    return notebook


def read_lab_chapter(path: Path) -> NotebookNode:
    """A chapter as a lab's book has it: the text of ``notebooks/lab``, with the chapter's code.

    There, a line ``<<words>>`` stands for the chapter's one code cell that starts with those words.
    A chapter that has no such text is taken as it is.
    """
    notebook = read_chapter(path)
    if not (text := path.parent / "lab" / f"{path.stem}.md").exists():
        return notebook
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]

    def borrow(line: re.Match[str]) -> str:
        found = [cell.source for cell in code if cell.source.startswith(line[2])]
        if len(found) != 1:
            raise ValueError(f"{len(found)} cells of {path.name} start with {line[2]!r}.")
        return textwrap.indent(found[0], line[1])

    title, *cells = jupytext.read(text, fmt="md").cells
    notebook.cells = [title, *(cell for cell in code if has_tag(cell, "parameters")), *cells]
    notebook.metadata.cisi["for_lab"] = True
    for number, cell in enumerate(notebook.cells):
        cell.id, cell.source = f"cell-{number}", _BORROWED_CELL.sub(borrow, cell.source)
    return notebook


def title_of(notebook: NotebookNode) -> str:
    """The heading that a chapter opens with."""
    return str(notebook.cells[0].source.splitlines()[0].lstrip("# "))


def numbered_title(name: str, notebook: NotebookNode) -> str:
    """The title after the number that the chapter's file ``name`` starts with."""
    return f"{int(name[:2])}. {title_of(notebook)}"


def prose(notebook: NotebookNode) -> list[NotebookNode]:
    """A chapter's Markdown cells."""
    return [cell for cell in notebook.cells if cell.cell_type == "markdown"]


def records(cells: Iterable[NotebookNode], key: str) -> Iterator[Any]:
    """What :mod:`cisi_helpers.book.chapter` noted under ``key`` in the outputs of these cells."""
    for cell in cells:
        for output in cell.get("outputs", ()):
            if value := output.get("metadata", {}).get("cisi", {}).get(key):
                yield value


class ChapterError(InputError):
    """A chapter stopped. ``refusal`` is its reason if the input was at fault, and else None."""

    def __init__(self, message: str, refusal: str | None = None) -> None:
        super().__init__(message)
        self.refusal = refusal


def default_parameters(notebook: NotebookNode) -> list[str]:
    """The names that a chapter's ``parameters`` cell sets."""
    (cell,) = (cell for cell in notebook.cells if has_tag(cell, "parameters"))
    nodes = ast.walk(ast.parse(cell.source))
    return [n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)]


def share_parameters(paths: list[Path], given: Parameters, quick: bool = False) -> Jobs:
    """Give each chapter the parameters that it has. One that no chapter has is an error.

    ``quick`` starts from each chapter's quick parameters.
    """
    jobs: Jobs = {}
    names = set()
    for path in paths:
        notebook = read_chapter(path)
        names.update(known := default_parameters(notebook))
        start = notebook.metadata.cisi.get("quick", {}) if quick else {}
        jobs[path] = {**start, **{name: given[name] for name in given if name in known}}
    if unknown := [name for name in given if name not in names]:
        raise InputError(
            f"No chosen chapter has the parameter {listing(unknown)}. "
            f"They have {listing(sorted(names), 40) or 'none'}."
        )
    return jobs


def run_chapter(
    path: Path,
    folder: Path,
    parameters: Parameters | None = None,
    quick: bool = False,
    for_lab: bool = False,
) -> NotebookNode:
    """Run a chapter in the scratch ``folder`` and return it with its outputs.

    ``parameters`` and ``quick`` are as for :func:`share_parameters`. ``for_lab`` runs what
    :func:`read_lab_chapter` reads.
    """
    source = read_lab_chapter(path) if for_lab else read_chapter(path)
    draft = folder / f"{path.stem}.ipynb"
    nbformat.write(source, draft)
    os.environ["JUPYTER_PREFER_ENV_PATH"] = "1"  # our own Python, not a kernel installed elsewhere
    try:
        notebook = papermill.execute_notebook(
            draft,
            None,
            share_parameters([path], parameters or {}, quick)[path],
            kernel_name=KERNEL["name"],
            cwd=folder,
            progress_bar=False,
            extra_arguments=[
                "--log-level=CRITICAL",  # kernels complain as they are shut down
                # Imports and figures make so many objects that collecting them costs a second.
                "--IPKernelApp.exec_lines=import gc; gc.set_threshold(100_000); "
                f"import os; os.environ['{QUICK}'] = '{'1' * quick}'",
            ],
        )
    except papermill.PapermillExecutionError as error:
        lines = "\n".join(f"    {line}" for line in error.source.splitlines())
        raise ChapterError(
            f'Chapter "{title_of(source)}" stopped in code cell {error.exec_count} '
            f"with {error.ename}: {error.evalue}\n{lines}",
            error.evalue if error.ename == InputError.__name__ else None,
        ) from error
    # Leave out the details of this run, such as its times.
    notebook.metadata = source.metadata
    notebook.metadata["language_info"] = {"name": "python", "pygments_lexer": "ipython3"}
    for cell in notebook.cells:
        kept = {key: value for key in ("tags", "jupyter") if (value := cell.metadata.get(key))}
        cell.metadata = NotebookNode(kept)
    return notebook
