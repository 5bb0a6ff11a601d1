"""The Sphinx extension that adds the generated parts of the pages, and the files to download."""

import base64
import hashlib
import re
import zipfile
from collections import defaultdict
from collections.abc import Container, Mapping
from functools import cache
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

import jupytext
import nbformat
from docutils.nodes import make_id
from nbformat import NotebookNode, v4
from sphinx.application import Sphinx
from sphinx.util.logging import getLogger

from cisi_helpers.book import PACKAGE, ROOT, TEMPLATES, from_template, sources, without_nan
from cisi_helpers.book.sources import numbered_title, prose, records, title_of

Chapters = Mapping[str, NotebookNode]
COLAB_BRANCH = "colab"  # where the workflow puts the chapters that install the package
FRONT_PAGE = "book/yours"  # of a lab's book
STUDENT_ARCHIVE = "student-notebooks.zip"
_INSTALLED = distribution("cisi-helpers")
_RELEASE = f"cisi_helpers-{_INSTALLED.version}"
WHEEL = f"{_RELEASE}-py3-none-any.whl"

_LINK_TO_PAGE = re.compile(r"\[([^\[\]]+)\]\((?!https?:)([^)#]+\.(?:ipynb|md))[^)]*\)")
_PICTURE = re.compile(r"(?<=\]\()\.\./(book/_static/\w+\.png)")
_GLOSSARY_LINK = re.compile(r"\[([^\[\]]+)\]\((?:\.\./)*(?:book/)?glossary\.md#([^)]+)\)")
_TERM_ROLE = re.compile(r"\{term\}`(?:[^`<]*<)?([^`>]+)>?`")
_GLOSSARY_ENTRY = re.compile(r"(?<=\n\n)((?:\S.*\n)+)(?:  .*\n)+")
_HEADLINE = re.compile(r"^\| (.+) \| \{(\w+): (.+)\} \|$", re.MULTILINE)


def _linking_only_to(present: Container[str], markdown: str) -> str:
    """Turn links into plain words, unless their page's name is among those ``present``."""
    return _LINK_TO_PAGE.sub(
        lambda link: link[0] if Path(link[2]).stem in present else link[1], markdown
    )


def chapter_page(name: str, notebook: NotebookNode) -> NotebookNode:
    """A chapter with its number, a link on running it, alt texts and folded cells."""
    page = nbformat.from_dict(notebook)
    for_lab = notebook.metadata.get("cisi", {}).get("for_lab")
    how_to = "" if for_lab else "[How to run this chapter](../book/running.md) · "
    page.cells[0].source = (
        f"# {numbered_title(name, notebook)}\n\n{how_to}"
        f'<a href="../_sources/notebooks/{name}.ipynb" download>Download the notebook</a>\n\n'
    ) + page.cells[0].source.partition("\n")[2]
    for cell in page.cells:
        if cell.cell_type == "code":
            _fold(cell)
            if for_lab:  # its code is in the download
                cell.metadata.tags = ["remove-input", "remove-stdout"]
            for output in cell.outputs:
                if output.output_type == "stream":
                    output.text = without_nan(output.text)
                elif table := output.get("data", {}).get("text/html"):
                    output.data["text/html"] = table.replace("<td>NaN</td>", "<td>–</td>")
    return page


def without_conclusions(notebook: NotebookNode) -> NotebookNode:
    """A chapter after a quick run: with a notice, and without its claims and takeaways."""
    copy = nbformat.from_dict(notebook)
    sections: list[list[NotebookNode]] = [[]]
    for cell in copy.cells[1:]:
        if cell.cell_type != "markdown":
            sections[-1].append(cell)
            continue
        rest, *starts = re.split(r"(?m)^(?=## )", cell.source)
        sections[-1] += [v4.new_markdown_cell(rest)] if rest else []
        sections += [[v4.new_markdown_cell(text)] for text in starts]
    copy.cells[1:] = [v4.new_markdown_cell(from_template("quick.html"))]
    for cells in filter(None, sections):
        if not (cells[0].source.startswith("## Takeaways") or any(records(cells, "claims"))):
            copy.cells += cells
    copy.metadata.cisi["is_quick"] = True
    return copy


def _fold(cell: NotebookNode) -> None:
    """Word the button of a cell that its tags fold, and give its figure an alt text."""
    tags, alt = cell.metadata.setdefault("tags", []), ". ".join(records([cell], "alt"))
    what = "the code for the figure" if alt else "the code"
    if "solution" in tags:
        tags.append("hide-cell")
        what = "the solution"
    elif "check" in tags:
        tags.append("remove-output")  # it judged the folded solution, not the stub in view
    elif "injected-parameters" in tags:
        tags.append("hide-input")
        what = "the parameters of this run"
    cell.metadata.mystnb = {"code_prompt_show": f"Show {what}", "code_prompt_hide": f"Hide {what}"}
    if alt:
        cell.metadata.mystnb["image"] = {"alt": alt}


def _slug(term: str) -> str:
    return re.sub(r"\W+", "-", term.lower()).strip("-")


def with_terms(markdown: str, glossary: str) -> str:
    """Turn links such as ``glossary.md#mean-r`` into terms. Sphinx reports the unknown ones."""
    entries = _GLOSSARY_ENTRY.findall(glossary)
    terms = {_slug(term): term for entry in entries for term in entry.splitlines()}

    def role(link: re.Match[str]) -> str:
        words = re.sub(r"[`*]", "", link[1])
        return f"{{term}}`{words} <{terms.get(_slug(link[2]), link[2])}>`"

    return _GLOSSARY_LINK.sub(role, markdown)


def _terms_used(chapters: Chapters, glossary: str) -> dict[str, set[str]]:
    used = {}
    for name, notebook in chapters.items():
        text = with_terms("\n".join(cell.source for cell in prose(notebook)), glossary)
        used[name] = {_slug(term) for term in _TERM_ROLE.findall(text)}
    return used


def _is_in(entry: re.Match[str], terms: set[str]) -> bool:
    return not terms.isdisjoint(map(_slug, entry[1].splitlines()))


def with_links_back(glossary: str, chapters: Chapters) -> str:
    """End each entry of the glossary with the chapters that link to it."""
    used = _terms_used(chapters, glossary)

    def entry(match: re.Match[str]) -> str:
        links = [
            f'[{int(name[:2])}](../notebooks/{name}.ipynb "{title_of(chapters[name])}")'
            for name in chapters
            if _is_in(match, used[name])
        ]
        word = "chapters" if len(links) > 1 else "chapter"
        return match[0] + (f"  *See {word} {', '.join(links)}.*\n" if links else "")

    return _GLOSSARY_ENTRY.sub(entry, glossary)


def glossary_for(chapters: Chapters, glossary: str) -> str:
    """A glossary of only the terms that these chapters link to."""
    entries = _GLOSSARY_ENTRY.finditer(glossary)
    used = _terms_used(chapters, glossary).values()
    kept = [entry[0] for entry in entries if any(_is_in(entry, terms) for terms in used)]
    text = re.sub(r"\{term\}`([^`<]+?)(?: <[^`]*)?`", r"\1", "\n".join(kept))
    return f"# Glossary\n\n```{{glossary}}\n:sorted:\n\n{text}```\n"


def _claims(chapters: Chapters) -> dict[str, list[dict[str, Any]]]:
    """The papers' claims by verdict, each with its evidence and the data that it rests on."""
    by_verdict = defaultdict(list)
    for name, notebook in chapters.items():
        data = " ".join(note.rstrip(".") + "." for note in records(notebook.cells, "data"))
        about = {"title": numbered_title(name, notebook), "data": data}
        for claim in next(records(notebook.cells, "claims"), ()):
            if claim["of_paper"]:
                address = f"../notebooks/{name}.html#{make_id(claim['section'])}"
                by_verdict[claim["verdict"]].append({**claim, **about, "address": address})
    return by_verdict


def with_headlines(page: str, sections: Path) -> str:
    """Replace each ``{topic: words}`` by the row of that topic's table that starts with them."""

    def row(match: re.Match[str]) -> str:
        question, topic, words = match.groups()
        heading, *lines = (sections / f"{topic}.md").read_text(encoding="utf-8").splitlines()
        for line in lines:
            if line.startswith(f"| {words}"):
                return f'| <a href="#{make_id(heading)}">{question}</a> {line}'
        getLogger(__name__).warning(f"benchmarks.md: no row of {topic}.md starts with {words!r}")
        return match[0]

    return _HEADLINE.sub(row, page)


# What a reader takes from the site: the package as a wheel, single chapters, the student zip


def write_wheel(path: Path) -> None:
    """Pack the running package and the book's sources as a wheel.

    A build tool could not do it: an installed package has no project folder to build from.
    """
    files = {}
    book = {ROOT / name: Path("_book", name) for name in sources.SOURCES}
    for source, place in ({PACKAGE: Path()} | book).items():
        for file in sorted(source.rglob("*")) if source.is_dir() else [source]:
            inside = file.relative_to(source)
            is_litter = any(part.startswith(".") or part == "__pycache__" for part in inside.parts)
            if file.is_file() and not is_litter:  # of editors and caches
                files[("cisi_helpers" / place / inside).as_posix()] = file.read_bytes()
    for name in ("METADATA", "WHEEL", "entry_points.txt", "licenses/LICENSE"):
        files[f"{_RELEASE}.dist-info/{name}"] = (_INSTALLED.read_text(name) or "").encode()
    record = f"{_RELEASE}.dist-info/RECORD"
    lines = [f"{record},,\n"]
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as wheel:
        for name, content in files.items():
            digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=")
            lines.append(f"{name},sha256={digest.decode()},{len(content)}\n")
            wheel.writestr(name, content)
        wheel.writestr(record, "".join(lines))


def _standalone(notebook: NotebookNode, chapters: Chapters, repository: str | None) -> NotebookNode:
    """A chapter that installs the package, and links to no page but the other ``chapters``."""

    def embedded(picture: re.Match[str]) -> str:
        return (
            "data:image/png;base64," + base64.b64encode((ROOT / picture[1]).read_bytes()).decode()
        )

    copy = nbformat.from_dict(notebook)
    for cell in prose(copy):
        cell.source = _PICTURE.sub(embedded, _linking_only_to(chapters, cell.source))
    install = from_template("install.md", repository=repository, wheel=WHEEL)
    copy.cells[1:1] = jupytext.reads(install, "md").cells
    return copy


def without_answers(notebook: NotebookNode) -> NotebookNode:
    """A chapter without outputs or solutions. An exercise that has no stub gets an empty cell."""
    copy = nbformat.from_dict(notebook)
    cells, copy.cells = copy.cells, []
    for cell in cells:
        if not sources.has_tag(cell, "solution"):
            if cell.cell_type == "code":
                cell.update(outputs=[], execution_count=None)
            copy.cells.append(cell)
        elif copy.cells[-1].cell_type == "markdown":
            copy.cells.append(v4.new_code_cell("# Your answer", id=cell.id))
    return copy


def _write_handouts(app: Sphinx, error: Exception | None) -> None:
    """Write the wheel, the chapters behind the download buttons, and the student zip."""
    if error:
        return
    site, chapters = Path(app.outdir), _chapters(app)
    repository = app.config.html_theme_options.get("repository_url")
    write_wheel(site / WHEEL)
    for name, notebook in chapters.items():
        download = site / "_sources" / "notebooks" / f"{name}.ipynb"
        nbformat.write(_standalone(notebook, chapters, repository), download)
    if FRONT_PAGE in app.env.found_docs:  # a lab has no students
        return
    titles = {name: numbered_title(name, notebook) for name, notebook in chapters.items()}
    readme = from_template("student-readme.md", titles=titles, repository=repository)
    with zipfile.ZipFile(site / STUDENT_ARCHIVE, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, notebook in chapters.items():
            for_students = without_answers(_standalone(notebook, chapters, None))
            archive.writestr(f"{name}.ipynb", nbformat.writes(for_students))
        archive.writestr("README.md", readme)
        archive.writestr("requirements.txt", f"./{WHEEL}\njupyterlab\n")
        archive.write(site / WHEEL, WHEEL, zipfile.ZIP_STORED)


# The hooks into Sphinx


@cache
def _chapters(app: Sphinx) -> Chapters:
    paths = (Path(app.env.doc2path(page)) for page in sorted(app.env.found_docs))
    return {path.stem: nbformat.read(path, 4) for path in paths if path.suffix == ".ipynb"}


def _rewrite_source(app: Sphinx, page: str, source: list[str]) -> None:
    book, name, chapters = Path(app.srcdir, "book"), Path(page).name, _chapters(app)

    def linked(markdown: str) -> str:
        if FRONT_PAGE in app.env.found_docs:  # a lab's book lacks most pages
            markdown = _linking_only_to({Path(each).name for each in app.env.found_docs}, markdown)
        return with_terms(markdown, (book / "glossary.md").read_text("utf-8"))

    if name in chapters:
        notebook = chapter_page(name, chapters[name])
        for cell in prose(notebook):
            cell.source = linked(cell.source)
        source[0] = nbformat.writes(notebook)
    elif name == "glossary":
        source[0] = with_links_back(linked(source[0]), chapters)
    elif name == "reproduction":
        quick = [int(key[:2]) for key, each in chapters.items() if "is_quick" in each.metadata.cisi]
        source[0] = TEMPLATES.from_string(source[0]).render(claims=_claims(chapters), quick=quick)
    elif name == "benchmarks":
        source[0] = with_headlines(source[0], book / "benchmarks")
    elif page != FRONT_PAGE:
        source[0] = linked(source[0]).replace("cisi_helpers-VERSION-py3-none-any.whl", WHEEL)


def _point_colab_at_its_branch(app: Sphinx, page: str, template: str, context: Any, _: Any) -> None:
    """Colab opens one notebook without its repository, so it needs a copy that installs."""
    for group in context.get("header_buttons", ()):
        for button in group.get("buttons", ()):
            if button.get("text") == "Colab":
                button["url"] = button["url"].replace("/blob/HEAD/", f"/blob/{COLAB_BRANCH}/")


def _skip_tuple_fields(app: Sphinx, what: str, name: str, member: object, *_: Any) -> bool | None:
    """A named tuple's fields have no description but their number."""
    return True if str(member.__doc__).startswith("Alias for field") else None


def setup(app: Sphinx) -> dict[str, Any]:
    """Register the extension."""
    app.connect("source-read", _rewrite_source)
    app.connect("html-page-context", _point_colab_at_its_branch, priority=600)
    app.connect("build-finished", _write_handouts)
    app.connect("autodoc-skip-member", _skip_tuple_fields)
    return {"parallel_read_safe": True}
