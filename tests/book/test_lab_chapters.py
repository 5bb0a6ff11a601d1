"""The chapters as a lab's book has them. They run in this process, on a small simulated study."""

import ast
import re

import matplotlib.pyplot as plt
import numpy as np
import pytest

from cisi_helpers import io
from cisi_helpers.book import ROOT, chapter, lab, without_nan
from cisi_helpers.book.pages import with_terms
from cisi_helpers.book.sources import (
    chapter_paths,
    default_parameters,
    has_tag,
    prose,
    read_chapter,
    read_lab_chapter,
)
from cisi_helpers.datasets import simulate_cohort
from cisi_helpers.errors import InputError

PATHS = [path for path in chapter_paths() if "data" in default_parameters(read_chapter(path))]
OF_THE_LECTURE = re.compile(
    r"Exercise|Takeaway|\*\*Time|\bpapers?\b|authors|spleen|MRL|BALB|donor|FOXP3|\bnan\b", re.I
)
every_chapter = pytest.mark.parametrize("path", PATHS, ids=lambda path: path.stem)


@pytest.fixture(scope="module")
def study():
    cells = simulate_cohort(["control"] * 2 + ["late"] * 2, n_cells=2600)[:, :8].copy()
    cells.obs = cells.obs[["cell_type", "image", "subject"]].assign(
        condition=np.where(cells.obs["stage"] == "control", "sham", "treated")
    )
    cells.X *= np.geomspace(0.1, 10, 8, dtype=np.float32)
    return cells


@pytest.fixture
def page(monkeypatch):
    """All text that a chapter shows, with its records and its figures' titles."""
    shown = []

    def display(bundle, raw, metadata):
        shown.append({"text": bundle["text/plain"], **metadata.get("cisi", {})})

    def show():
        shown.extend({"text": plt.figure(n).get_suptitle()} for n in plt.get_fignums())
        plt.close("all")

    monkeypatch.setattr(chapter, "display", display)
    monkeypatch.setattr(chapter, "_set_up", lambda: None)
    monkeypatch.setattr(plt, "show", show)
    return shown


@pytest.fixture
def run(tmp_path, page):
    def run(path, cells, **parameters):
        io.write_cells(cells, table := tmp_path / "lab.h5ad")
        notebook, names = read_lab_chapter(path), {}
        for cell in notebook.cells:
            if cell.cell_type == "code":
                exec(cell.source, names)
                plt.show()
            if has_tag(cell, "parameters"):
                names |= notebook.metadata.cisi["quick"] | parameters | {"data": str(table)}
        return " ".join(each["finding"] for each in page if "finding" in each)

    return run


def numbered(number):
    return chapter_paths([str(number)])[0]


@every_chapter
def test_its_text_is_no_lecture(path):
    notebook = read_lab_chapter(path)
    text = "\n".join(cell.source for cell in prose(notebook))
    assert not OF_THE_LECTURE.findall(text)
    assert not re.search(r"(?m)^#.*\d", text), "a heading has a figure that may not fit the data"
    glossary = (ROOT / "book" / "glossary.md").read_text(encoding="utf-8")
    terms = re.findall(r"\{term\}`[^`<]*<(.+?)>`", with_terms(text, glossary))
    assert [term for term in terms if f"\n{term}\n" not in glossary] == []
    for cell in notebook.cells:
        if cell.cell_type == "code":
            assert "chapter.compare" not in ast.unparse(ast.parse(cell.source))


@every_chapter
def test_it_runs_and_has_a_finding_about_the_labs_cells(path, run, page, study):
    assert re.search(r"\d", run(path, study))
    assert not OF_THE_LECTURE.findall(" ".join(each["text"] for each in page))
    assert "undefined" not in " ".join(each["text"] for each in page)
    is_rescaled = "rescaled to the same brightness" in page[0]["data"]
    assert is_rescaled == (int(path.stem[:2]) in (1, 2, 3, 5, 6, 7, 16, 17))


def test_the_comparison_names_what_was_planted_and_tests_only_subjects(run, page, study):
    planted = r"B220\(\+\) DN T cells from 0\.\d\d% to \d\d\.\d\d%"
    assert re.search(f"treated against sham .*{planted}", run(numbered(14), study))
    page.clear()
    unknown = study.copy()
    del unknown.obs["subject"]
    findings = run(numbered(14), unknown, reference="treated")
    assert findings.startswith("sham against treated")
    assert "Nothing is tested" in findings
    assert "q <" not in findings


def test_held_out_subjects_are_counted_for_each_condition(run, study):
    assert "placed rightly: 2 of 2 in sham, 2 of 2 in treated" in run(numbered(14), study)


@pytest.fixture
def with_a_rare_marker(study):
    """Ion counts of sparse tissue: all markers are 1 in their positive cells, and 0 elsewhere."""
    cells = study.copy()
    shares = [0.008, *[0.2] * 7]
    cells.X = (np.random.default_rng(0).random(cells.shape) < shares).astype(np.float32)
    return cells


def test_the_zeros_of_a_rare_marker_are_not_its_positive_cells(run, with_a_rare_marker):
    findings = run(numbered(4), with_a_rare_marker, max_values=100_000)
    assert 1 <= float(re.search(r"are ([\d.]+) times as bright", findings)[1]) < 1.6


def test_a_marker_too_dim_to_titrate_is_named(run, study):
    faint = study.copy()
    faint.X /= np.sqrt((faint.X.clip(0) ** 2).mean(axis=0))
    faint.X[:, 3] /= 40
    assert f": {faint.var_names[3]} would need up to 40 times" in run(numbered(7), faint)


def test_a_lab_can_ask_how_two_types_mix(run, page, study):
    run(numbered(12), study, mixed_types=["CD4(+) T cells", "CD8(+) T cells"])
    assert any(each["text"].startswith("Local log odds") for each in page)


def test_results_do_not_depend_on_a_markers_unit_except_as_stained(run, page, study):
    even = study.copy()
    even.X /= np.sqrt((even.X.clip(0) ** 2).mean(axis=0))
    figures = []
    for cells in (study, even):
        figures.append(np.array(re.findall(r"\b0\.\d\d", run(numbered(4), cells)), float))
        page.clear()
    (stained, _, rescaled), (even_stained, _, even_rescaled) = figures
    assert rescaled == pytest.approx(even_rescaled, abs=0.02)
    assert rescaled == pytest.approx(even_stained, abs=0.03)
    assert stained < rescaled - 0.05


def test_rescaling_evens_the_markers_and_still_refuses_z_scores(page, study, tmp_path):
    io.write_cells(study, table := tmp_path / "lab.h5ad")
    cells = chapter.load_proteins(str(table))
    np.testing.assert_allclose((cells.X**2).mean(axis=0), 1, rtol=1e-3)
    np.testing.assert_allclose(cells.to_df() * cells.var["brightness"], study.X.clip(0), rtol=1e-4)
    cells.X = (cells.X - cells.X.mean(axis=0)) / cells.X.std(axis=0)
    io.write_cells(cells, table)
    with pytest.raises(InputError, match="z-scored"):
        chapter.load_proteins(str(table))


def test_a_cell_with_a_gap_gets_no_cluster(study):
    cells = study[:600].copy()
    cells.X[5, 2] = np.nan
    assert np.flatnonzero(lab.named_clusters(cells).isna()).tolist() == [5]


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        ("precision is nan.", "precision is undefined."),
        ("by +nan, or nan% of them", "by undefined, or undefined of them"),
        ("Nanog, nanobody, Hu-nan, nan-2", "Nanog, nanobody, Hu-nan, nan-2"),
    ],
)
def test_prose_has_no_nan(written, shown):
    assert without_nan(written) == shown
