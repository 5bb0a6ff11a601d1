"""Make a book: copy its sources to a scratch folder, run chapters there, and build the HTML."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import joblib
import nbformat
import yaml
from anndata import AnnData
from nbformat import NotebookNode

from cisi_helpers.book import from_template, lab, pages, sources
from cisi_helpers.book.pages import FRONT_PAGE, WHEEL, Chapters
from cisi_helpers.book.sources import ChapterError, Jobs, default_parameters, run_chapter
from cisi_helpers.errors import InputError
from cisi_helpers.io import write_cells

Tell = Callable[[str], None]
_TISSUE, _COMPRESSION = "Your tissue", "Compressing your panel"  # the parts of a lab's book
_GITHUB = re.compile(r"(?:.*[/@]github\.com[:/])?(\w[\w-]*/[\w.-]+?)(?:\.git)?/?")


def repository_url(address: str) -> str:
    """The web address of a GitHub repository, from its OWNER/NAME or any address of it."""
    if not (match := _GITHUB.fullmatch(address)):
        raise InputError("`repository=` takes a repository on GitHub, as OWNER/NAME.")
    return f"https://github.com/{match[1]}"


def origin() -> str | None:
    """The GitHub repository that this checkout was cloned from, if there is one."""
    if not ((sources.ROOT / ".git").exists() and shutil.which("git")):
        return None
    command = ["git", "config", "remote.origin.url"]
    address = subprocess.run(command, cwd=sources.ROOT, capture_output=True, text=True).stdout
    return address.strip() if re.search(r"[/@]github\.com[:/]", address) else None


@contextmanager
def _staged(out: Path, tell: Tell) -> Iterator[Path]:
    """Yield a copy of the sources to prepare. Then build it into ``out / "html"``."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for name in sources.SOURCES:
            if (sources.ROOT / name).is_dir():
                shutil.copytree(sources.ROOT / name, folder / name, copy_function=shutil.copyfile)
            else:
                shutil.copyfile(sources.ROOT / name, folder / name)
        (folder / "run").mkdir()
        yield folder
        tell("Building the pages.")
        entry = "from jupyter_book.cli.main import main; main()"
        build = subprocess.run(
            [sys.executable, "-c", entry, "build", "--warningiserror", "--keep-going", "-q", "."],
            cwd=folder,
            env={**os.environ, "PYTHONUTF8": "1", "NO_COLOR": "1"},
            capture_output=True,
            encoding="utf-8",
        )
        if build.returncode:
            report = build.stderr.partition("Traceback (most recent call last)")[0] or build.stderr
            raise InputError(f"The pages could not be built:\n{report.strip()}")
        shutil.move(folder / "_build" / "html", out / "html")


def _keep(notebook: NotebookNode, name: str, folder: Path, tell: Tell, quick: bool) -> None:
    title = sources.numbered_title(name, notebook)
    tell(f'Ran "{title}".')
    for missing in sorted(set(sources.records(notebook.cells, "in_place_of"))):
        tell(f'"{title}" ran on other data, because {missing} could not be downloaded.')
    notebook = pages.without_conclusions(notebook) if quick else notebook
    nbformat.write(notebook, folder / "notebooks" / f"{name}.ipynb")


def make_book(
    out: Path,
    jobs: Jobs,
    command_help: Mapping[str, str],
    repository: str | None,
    tell: Tell,
    quick: bool = False,
) -> None:
    """Build the whole book in ``out / "html"``.

    The chapters in ``jobs`` run, and the others keep their stored outputs. ``command_help`` has
    the Markdown for each named comment in the page of commands. ``tell`` reports the progress.
    With ``quick``, the chapters that run say so and draw no conclusions.
    """
    with _staged(out, tell) as folder:
        page = folder / "book" / "commands.md"
        for name, markdown in command_help.items():
            page.write_text(page.read_text("utf-8").replace(f"<!-- {name} -->", markdown), "utf-8")
        if repository:  # give the pages their repository, Binder and Colab buttons
            settings = folder / "_config.yml"
            config = yaml.safe_load(settings.read_bytes())
            config["sphinx"]["config"]["html_theme_options"] |= {
                "repository_url": repository_url(repository),
                "repository_branch": "HEAD",
                "use_repository_button": True,
                "launch_buttons": {
                    "notebook_interface": "jupyterlab",
                    "binderhub_url": "https://mybinder.org",
                    "colab_url": "https://colab.research.google.com",
                },
            }
            settings.write_text(yaml.safe_dump(config), encoding="utf-8")
        # Two at a time, as most of a chapter's work keeps only one core busy.
        n_jobs = 2 if min(len(jobs), joblib.cpu_count()) > 1 else 1
        notebooks = joblib.Parallel(n_jobs, return_as="generator", batch_size=1)(
            joblib.delayed(run_chapter)(path, folder / "run", jobs[path], quick) for path in jobs
        )
        for notebook, path in zip(notebooks, jobs, strict=True):
            _keep(notebook, path.stem, folder, tell, quick)


def _add_clusters(cells: AnnData, jobs: Jobs, tell: Tell) -> int:
    """Let clusters stand in for missing cell types, if a chapter wants them. Say how many."""
    code = " ".join(cell.source for path in jobs for cell in sources.read_lab_chapter(path).cells)
    has_types = "cell_type" in cells.obs and cells.obs["cell_type"].nunique() > 1
    if has_types or not re.search("cell_type|load_tissue", code):
        return 0
    # The settings of the chapter on clusters, or else the seed of any other.
    given = {name: job[name] for job in jobs.values() for name in job if name == "seed"}
    given |= next((job for path, job in jobs.items() if path.stem == "11_xshift"), {})
    try:
        cells.obs["cell_type"] = clusters = lab.named_clusters(cells, **given)
    except InputError as error:
        tell(f"There are no cell types, and X-shift cannot supply them. {error}")
        return 0
    cells.uns["types_are_clusters"] = True
    tell(f"There are no cell types, so {clusters.nunique()} X-shift clusters stand in for them.")
    return int(clusters.nunique())


def make_own_book(
    out: Path, jobs: Jobs, cells: AnnData, file_name: str, tell: Tell, quick: bool = False
) -> None:
    """Build a lab's book in ``out / "html"``, from those chapters that fit its ``cells``.

    They run one at a time, since each holds the whole table in memory. That table is kept in
    ``out``, with the clusters that it may have gained.
    """
    table, ran, left_out = f"{Path(file_name).stem}.h5ad", {}, {}
    parts: dict[str, list[dict[str, Any]]] = {_TISSUE: [], _COMPRESSION: []}
    with _staged(out, tell) as folder:
        n_clusters = _add_clusters(cells, jobs, tell)
        cells.uns["copy_of"] = file_name  # for the chapters' data notes
        write_cells(cells, folder / "run" / table)
        for path, given in jobs.items():
            source = sources.read_lab_chapter(path)
            title = sources.numbered_title(path.stem, source)
            if "data" not in default_parameters(source):
                tell(f'Left out "{title}". It does not run on a cell table.')
                continue
            try:
                notebook = run_chapter(path, folder / "run", {**given, "data": table}, quick, True)
            except ChapterError as error:
                if not error.refusal:
                    raise
                left_out[title] = error.refusal
                tell(f'Left out "{title}". {error.refusal}')
                continue
            _keep(notebook, path.stem, folder, tell, quick)
            ran[path.stem], findings = notebook, list(sources.records(notebook.cells, "finding"))
            entry = {"file": f"notebooks/{path.stem}", "title": title, "findings": findings}
            parts[_TISSUE if int(path.stem[:2]) in range(11, 16) else _COMPRESSION].append(entry)
        if not ran:
            raise InputError(f"No chapter fits {file_name}, for the reasons above.")
        shutil.move(folder / "run" / table, out / table)
        parts = {name: chapters for name, chapters in parts.items() if chapters}
        about = {"file_name": file_name, "n_markers": cells.n_vars, "n_clusters": n_clusters}
        about |= {"overview": lab.overview(cells), "left_out": left_out, "quick": quick}
        front = from_template("yours.md", **about, parts=parts, table=table, wheel=WHEEL)
        _arrange(folder, front, parts | {"Terms": [{"file": "book/glossary"}]}, ran)


def _arrange(folder: Path, front: str, parts: Mapping[str, list[dict]], ran: Chapters) -> None:
    """Give a lab's book its first page, its contents, its title and its glossary."""
    glossary, settings = folder / "book" / "glossary.md", folder / "_config.yml"
    config = yaml.safe_load(settings.read_bytes()) | {"title": "Your results", "author": ""}
    config["sphinx"]["config"]["html_show_copyright"] = False
    listed = [
        {"caption": name, "chapters": [{"file": each["file"]} for each in chapters]}
        for name, chapters in parts.items()
    ]
    contents = {"format": "jb-book", "root": FRONT_PAGE, "parts": listed}
    for path, text in {
        folder / f"{FRONT_PAGE}.md": front,
        folder / "_toc.yml": yaml.safe_dump(contents),
        settings: yaml.safe_dump(config),
        glossary: pages.glossary_for(ran, glossary.read_text("utf-8")),
    }.items():
        path.write_text(text, encoding="utf-8")
