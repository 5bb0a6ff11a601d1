"""The pages' sources and generated parts, without a build."""

import doctest
import inspect
import re

import pytest
from nbformat import v4

from cisi_helpers import datasets, imaging, io, phenotyping, pipeline, sensing, spatial
from cisi_helpers.book import ROOT, pages
from cisi_helpers.book.pages import without_answers
from cisi_helpers.book.sources import chapter_paths, prose, read_chapter

GLOSSARY = """# Glossary

```{glossary}
:sorted:

Mean r
Average r
  A score.

MRL/lpr
  A strain,
  of mice.
```
"""


def made_up(*cells):
    return v4.new_notebook(cells=[v4.new_markdown_cell("# Title"), *cells])


def tagged(source, *tags):
    return v4.new_code_cell(source, metadata={"tags": list(tags)})


def test_only_tags_fold_a_cell():
    cells = tagged("figure = compute()"), tagged("draw()", "hide-input"), tagged("42", "solution")
    page = pages.chapter_page("07_made_up", made_up(*cells))
    assert page.cells[0].source.startswith("# 7. Title\n")
    assert [cell.source for cell in page.cells[1:]] == [cell.source for cell in cells]
    tags = [cell.metadata.tags for cell in page.cells[1:]]
    assert tags == [[], ["hide-input"], ["solution", "hide-cell"]]


def test_a_page_shows_no_nan():
    cell = tagged("score()")
    cell.outputs = [
        v4.new_output("stream", text="The precision is nan"),
        v4.new_output("display_data", {"text/html": "<td>NaN</td>"}),
    ]
    printed, table = pages.chapter_page("07_made_up", made_up(cell)).cells[1].outputs
    assert (printed.text, table.data["text/html"]) == ("The precision is undefined", "<td>–</td>")


def test_students_get_one_place_for_each_answer():
    with_stub = tagged("x = ...", "exercise"), tagged("x = 1", "solution"), tagged("x", "check")
    without = v4.new_markdown_cell("Explore."), tagged("2", "solution"), tagged("3", "solution")
    sources = [cell.source for cell in without_answers(made_up(*with_stub, *without)).cells]
    assert sources == ["# Title", "x = ...", "x", "Explore.", "# Your answer"]


def test_the_glossary_links_back_to_the_chapters_that_link_to_it():
    texts = {
        "01_a": "[mice](../book/glossary.md#mrl-lpr)",
        "02_b": "Mean r, without a link",
        "12_c": "{term}`MRL/lpr` and [a\nscore](../book/glossary.md#average-r)",
    }
    assert pages.with_terms(texts["01_a"], GLOSSARY) == "{term}`mice <MRL/lpr>`"
    chapters = {name: made_up(v4.new_markdown_cell(text)) for name, text in texts.items()}
    score, strain = pages.with_links_back(GLOSSARY, chapters).split("MRL/lpr")
    assert re.findall(r"notebooks/(\w+)", score) == ["12_c"]
    assert re.findall(r"notebooks/(\w+)", strain) == ["01_a", "12_c"]


@pytest.mark.parametrize("path", chapter_paths(), ids=lambda path: path.stem)
def test_a_chapter_links_to_terms_that_the_glossary_has(path):
    glossary = (ROOT / "book" / "glossary.md").read_text(encoding="utf-8")
    text = pages.with_terms("\n".join(cell.source for cell in prose(read_chapter(path))), glossary)
    terms = re.findall(r"\{term\}`[^`<]*<(.+?)>`", text)
    assert terms
    assert [term for term in terms if f"\n{term}\n" not in glossary] == []
    assert "glossary.md#" not in text


def test_the_summary_takes_its_figures_from_the_sections(tmp_path):
    (tmp_path / "solver.md").write_text("## The lasso\n\n| Slow | 9 s | |\n| Fast, 2 | 1 s | 8 s |")
    summary = pages.with_headlines("| How fast? | {solver: Fast} |", tmp_path)
    assert summary == '| <a href="#the-lasso">How fast?</a> | Fast, 2 | 1 s | 8 s |'


def test_every_session_of_the_teaching_guide_adds_up():
    stated = {
        path.stem: int(re.search(r"\*\*Time:\*\* about (\d+) min", path.read_text("utf-8"))[1])
        for path in chapter_paths()
    }

    def minutes_of_chapters(text):
        return sum(stated[name] for name in re.findall(r"notebooks/(\w+)\.ipynb", text))

    guide = (ROOT / "book" / "teaching.md").read_text(encoding="utf-8")
    plans = re.findall(r"sessions of (\d+) minutes.*?\n\n((?:\|[^\n]+\n)+)", guide, re.DOTALL)
    assert len(plans) == 2
    for length, table in plans:
        for row in table.splitlines()[2:]:
            _, in_class, minutes, *at_home = row.strip("|").split("|")
            talk, notebook, discussion = map(int, minutes.split("+"))
            assert talk + notebook + discussion == int(length), row
            assert notebook == minutes_of_chapters(in_class), row
            assert min(talk, discussion) >= 10, row
            for homework in filter(minutes_of_chapters, at_home):
                assert f"({minutes_of_chapters(homework)} min)" in homework, row


def api_examples():
    """The docstrings with examples that the page of the Python interface shows."""
    for package in (datasets, imaging, io, phenotyping, pipeline, sensing, spatial):
        for name in package.__all__:
            if callable(member := getattr(package, name)):
                methods = vars(member) if inspect.isclass(member) else {}
                public = {f"{name}.{m}": getattr(member, m) for m in methods if m[0] != "_"}
                for label, each in {name: member, **public}.items():
                    if ">>>" in (each.__doc__ or ""):
                        yield pytest.param(each.__doc__, id=f"{package.__name__[13:]}.{label}")


@pytest.mark.parametrize("docstring", list(api_examples()))
def test_an_example_runs_when_pasted(docstring, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = doctest.DocTestParser().get_doctest(docstring, {}, "example", None, 0)
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    assert runner.run(example).failed == 0
