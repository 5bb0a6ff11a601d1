"""Every chapter: its pair, its shape, its stored outputs, and a quick run on embedded data."""

import ast
import re

import jupytext
import nbformat
import pytest

from cisi_helpers.book.pages import without_conclusions
from cisi_helpers.book.sources import (
    chapter_paths,
    default_parameters,
    has_tag,
    read_chapter,
    records,
    run_chapter,
)
from cisi_helpers.datasets.named_tables import OPTIONAL
from tests.stored_outputs import failed_main_claims

pytestmark = pytest.mark.parametrize("path", chapter_paths(), ids=lambda path: path.stem)

TAGS = {"parameters", "hide-input", "exercise", "solution", "check", "drift"}
COMPUTING = re.compile(r"cisi_helpers\.(sensing|imaging|phenotyping|spatial)|sklearn|scipy|jax")


def stored(path):
    return nbformat.read(path.with_suffix(".ipynb"), 4)


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def prose(notebook):
    return "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "markdown")


def nodes(cells, kind):
    trees = (ast.parse(cell.source) for cell in cells)
    return [node for tree in trees for node in ast.walk(tree) if isinstance(node, kind)]


def stray_outputs(notebook):
    """Warnings, and the names of objects that a last line left on the page."""
    return [
        output
        for cell in code_cells(notebook)
        for output in cell.outputs
        if output.get("name") == "stderr"
        or re.match(r"\[?(<\w|Text\(|np\.)", output.get("data", {}).get("text/plain", ""))
    ]


def test_the_pair_is_in_sync(path):
    def inputs(notebook):
        cells = [(cell.cell_type, cell.source, cell.metadata) for cell in notebook.cells]
        return notebook.metadata.cisi, cells

    assert inputs(stored(path)) == inputs(read_chapter(path)), "run `make outputs`"


def test_it_is_a_lesson(path):
    text = prose(read_chapter(path))
    for part in ("**Time:**", "You will learn", "## Takeaways", "## Exercises", "## References"):
        assert part in text
    assert len(set(re.findall(r"\]\(\.\./book/glossary\.md#([\w-]+)\)", text))) >= 3


def test_its_cells_are_short(path):
    lengths = [len(cell.source.splitlines()) for cell in code_cells(read_chapter(path))]
    assert max(lengths) <= 30
    assert sum(length < 10 for length in lengths) > len(lengths) / 2


def test_no_computation_is_folded(path):
    cells = code_cells(read_chapter(path))
    assert {tag for cell in cells for tag in cell.metadata.get("tags", ())} <= TAGS
    folded = [cell for cell in cells if has_tag(cell, "hide-input")]
    shown = [cell for cell in cells if not has_tag(cell, "hide-input")]
    methods = {node.name for node in nodes(shown, ast.FunctionDef)} | {
        name.asname or name.name
        for node in nodes(cells, ast.ImportFrom)
        for name in node.names
        if COMPUTING.match(f"{node.module}.{name.name}")
    }
    for call in (ast.unparse(node.func) for node in nodes(folded, ast.Call)):
        assert call.split(".")[0] not in methods, f"{call} is folded"
        assert not re.search(r"\.(fit|predict)\w*$", call), f"{call} is folded"


def test_all_chance_follows_the_seed(path):
    notebook = read_chapter(path)
    code = "\n".join(cell.source for cell in code_cells(notebook))
    assert not re.findall(r"(?:random_state=|seed=|default_rng\()(?:\d+|None|\))", code)
    if re.search("random_state|default_rng", code):
        assert "seed" in default_parameters(notebook)


def test_exercises_have_a_hint_a_solution_and_a_check(path):
    cells = read_chapter(path).cells
    starts = [i for i, cell in enumerate(cells) if "**Exercise " in cell.source]
    kinds = [re.search(r"\*\*Exercise \d \((\w+)\)\.\*\*", cells[i].source)[1] for i in starts]
    assert {"derive", "implement"} <= set(kinds) <= {"derive", "implement", "explore"}
    for kind, start, end in zip(kinds, starts, [*starts[1:], None], strict=True):
        tags = [tag for cell in cells[start:end] for tag in cell.metadata.get("tags", ())]
        assert "solution" in tags
        if kind != "explore":
            assert "<summary>Hint</summary>" in cells[start].source
            assert tags.index("exercise") < tags.index("solution") < tags.index("check")


def test_its_claims_have_rules_and_evidence_and_the_main_one_holds(path):
    notebook = stored(path)
    (claims,) = records(notebook.cells, "claims")
    headings = re.findall(r"(?m)^#{2,3} (.*)", prose(notebook))
    assert "Claim(" not in path.read_text(encoding="utf-8"), "claims belong in book/claims"
    for claim in claims:
        assert claim["section"] in headings
        assert claim["rule"] or claim["agrees"] is None
    assert any(claim["main"] for claim in claims)
    assert failed_main_claims(notebook.cells) == []


def test_its_quick_page_says_so_and_loses_only_its_conclusions(path):
    notebook = stored(path)
    quick = without_conclusions(notebook)
    nbformat.validate(quick)
    assert "Quick run" in quick.cells[1].source
    assert not any(records(quick.cells, "claims"))
    before, after = (set(re.findall(r"(?m)^## (.*)", prose(each))) for each in (notebook, quick))
    assert "Takeaways" in before - after
    assert len(before - after) == 2


def test_the_stored_outputs_are_small_clean_and_from_the_intended_data(path):
    notebook = stored(path)
    assert path.with_suffix(".ipynb").stat().st_size < 1.5e6
    assert stray_outputs(notebook) == []
    assert re.match("Measured|Simulated", next(records(notebook.cells, "data")))
    assert set(records(notebook.cells, "in_place_of")) <= OPTIONAL
    assert set(records(notebook.cells, "check")) == {"right"}
    outputs = [output for cell in code_cells(notebook) for output in cell.outputs]
    figures = [output for output in outputs if "image/png" in output.get("data", {})]
    assert all(figure.metadata["cisi"]["alt"] for figure in figures)


def test_it_runs_on_embedded_data_with_and_without_the_solutions(path, tmp_path, monkeypatch):
    monkeypatch.delenv("CISI_DATA", raising=False)
    monkeypatch.setenv("CISI_CACHE", str(tmp_path / "empty"))
    # One run serves for both: first a student's copy, and then the solutions and their checks.
    chapter = jupytext.read(path, fmt="py:percent")
    answers = [c for c in chapter.cells if has_tag(c, "solution") or has_tag(c, "check")]
    chapter.cells = [cell for cell in chapter.cells if not has_tag(cell, "solution")] + answers
    jupytext.write(chapter, tmp_path / path.name, fmt="py:percent")

    notebook = run_chapter(tmp_path / path.name, tmp_path, quick=True)
    assert stray_outputs(notebook) == []
    assert any(records(notebook.cells, "alt")), "no figure was drawn"
    assert all(alt.startswith("Quick run") for alt in records(notebook.cells, "alt"))
    assert set(records(notebook.cells[: -len(answers)], "check")) == {"unanswered"}
    assert set(records(notebook.cells[-len(answers) :], "check")) == {"right"}
