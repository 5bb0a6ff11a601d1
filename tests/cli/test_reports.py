import base64
import shlex
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
import tifffile
from anndata import AnnData
from bs4 import BeautifulSoup

from cisi_helpers import datasets, io, plots, sensing
from cisi_helpers.book import reports
from cisi_helpers.book.reports.images import by_image, marker_levels, standing_out
from cisi_helpers.book.reports.page import Page
from cisi_helpers.book.reports.tissue import _slips
from cisi_helpers.spatial.conditions import find_cohort
from cisi_helpers.spatial.label_check import doubtful_labels

STORED = Path(__file__).parent / "panel_version_1"
ODD_NAMES = ["<script>alert(1)</script>", r"$\frac{a}$ & b", "T细胞\x07"]


def read(path):
    return BeautifulSoup(Path(path).read_text("utf-8"), "html.parser")


def concerns(path):
    """What needs a look, which must come straight after the page's title."""
    first = read(path).select_one("body > header:first-child > h1:first-child + aside")
    return [item.text for item in first.select("li")]


@pytest.fixture
def annotate(cisi, tmp_path, monkeypatch):
    """The quickest command with a report, on cells in which every name is odd."""
    monkeypatch.chdir(tmp_path)
    rng, clusters = np.random.default_rng(0), np.arange(90) % 3
    table = pd.DataFrame(5 * np.eye(3)[clusters] + rng.random((90, 3)), columns=ODD_NAMES)
    image = np.repeat(ODD_NAMES[:2], 45)
    table.assign(cluster=clusters, image=image, x=rng.random(90), y=rng.random(90)).to_csv(
        "my cells.csv", index=False
    )
    pd.DataFrame({"cluster": range(3), "cell_type": ODD_NAMES}).to_csv("names.csv", index=False)
    words = ["annotate", "my cells.csv", "--out", "out.csv", "--names", "names.csv"]
    return lambda *options: cisi(*words, *options, report=True)


def test_a_report_stands_alone_keeps_names_as_text_and_says_how_it_was_made(annotate):
    assert annotate("--seed", 3, "--no-forest").status == 0
    page = read("out_report.html")
    assert not page.select("script, link, [href]")
    rows = [[cell.text for cell in row.select("td")] for row in page.select("table > tr")]
    assert {row[0]: (row[1], row[3]) for row in rows} == {name: ("30", name) for name in ODD_NAMES}
    embedded = [image["src"].removeprefix("data:image/svg+xml;base64,") for image in page("img")]
    files = {file.name: file.read_bytes() for file in Path("out_report_figures").glob("*.svg")}
    assert set(map(base64.b64decode, embedded)) == set(files.values())
    assert len(files) == 3
    words = {text.strip() for text in ElementTree.fromstring(files["profiles.svg"]).itertext()}
    assert set(ODD_NAMES[:2]) <= words
    command = "cisi annotate 'my cells.csv' --out out.csv --no-forest --names names.csv --seed 3"
    assert shlex.split(page.pre.text) == shlex.split(command)
    assert "--min-probability 0.5" in page.footer.text
    assert version("cisi-helpers") in page.footer.text


def test_a_rerun_replaces_its_own_report_and_never_an_edited_one(annotate):
    annotate()
    assert annotate("--seed", 1).status == 0
    assert "--seed 1" in read("out_report.html").pre.text
    Path("out_report_figures/map.svg").write_text("mine")
    refused = annotate("--seed", 2)
    assert refused.status == 1
    assert "has been edited" in refused.output
    assert "Read 90 cells" not in refused.output
    assert annotate("--no-report").status == 0
    assert Path("out_report_figures/map.svg").read_text() == "mine"
    assert not Path("out_report.html").exists()  # it was about another result


@pytest.mark.parametrize("broken", [(plots, "category_maps"), (Page, "save")])
def test_a_report_that_fails_leaves_the_result(annotate, monkeypatch, broken):
    monkeypatch.setattr(*broken, lambda *_: 1 / 0)
    with pytest.raises(AssertionError, match="but its report"):  # the fixture's own
        annotate()
    assert io.read_cells("out.csv").obs["cell_type"].nunique() == 3
    if broken[0] is plots:
        assert "ZeroDivisionError" in concerns("out_report.html")[0]
        assert len(read("out_report.html")("img")) == 2
    else:
        assert not list(Path().glob("*report*"))


def test_failed_images_are_named_first(cisi, real_data, tmp_path):
    study, out = tmp_path / "study", tmp_path / "cells.h5ad"
    for file in real_data("imc-spleen/ROIs").glob("*/*.tiff"):
        (study / file.parent.name).mkdir(parents=True, exist_ok=True)
        tifffile.imwrite(study / file.parent.name / file.name, tifffile.imread(file)[:128, :128])
    cisi("cells", study, "--out", out, report=True)
    assert concerns(tmp_path / "cells_report.html") == []

    rng = np.random.default_rng(0)
    for file in study.glob("ROI004/[!D]*"):  # the antibodies, and not the DNA
        tifffile.imwrite(file, rng.poisson(tifffile.imread(file) / 10).astype(np.float32))
    for file in study.glob("ROI010/DNA*"):
        tifffile.imwrite(file, np.zeros((128, 128), np.float32))
    (study / "ROI012/CD3_Er170.tiff").write_bytes(b"cut short")
    assert cisi("cells", study, "--out", out, report=True).status == 1
    damaged, empty, dim = concerns(tmp_path / "cells_report.html")
    assert "'ROI012' failed" in damaged
    assert "'ROI010' may have failed: it has no cells" in empty
    assert "'ROI004' may have failed" in dim
    assert "brightness" in dim


def test_the_scale_bar_allows_for_a_preview_that_skips_pixels(cisi, tmp_path, monkeypatch):
    bars = []
    monkeypatch.setattr(plots.style, "scale_bar", lambda *arguments: bars.append(arguments))
    mask = np.kron(np.arange(1, 325).reshape(18, 18), np.ones((40, 40))).astype(np.uint16)
    for folder in ("images", "masks"):
        (tmp_path / folder).mkdir()
        tifffile.imwrite(tmp_path / folder / "one.tif", mask)
    options = ["--masks", tmp_path / "masks", "--channels", "DAPI", "--out", tmp_path / "c.h5ad"]
    assert cisi("cells", tmp_path / "images", *options, report=True).status == 0
    [(ax, unit, per_step, _)] = bars
    assert (per_step * ax.images[0].get_array().shape[1], unit) == (720, "px")


def test_the_names_of_images_stay_on_the_figure_when_none_stands_out(monkeypatch):
    drawn, names = [], [f"Point23{number:02}_pt2003_20721" for number in range(13)]
    monkeypatch.setattr(Page, "figure", lambda page, name, figure, caption: drawn.append(figure))
    table = pd.DataFrame(1.0, names, list("abcde"))
    assert not reports.draw(by_image, table, pd.Series(dtype=object), "").failure
    drawn[0].draw_without_rendering()
    assert min(name.get_window_extent().y0 for name in drawn[0].axes[-1].get_xticklabels()) >= 0


def test_markers_that_mark_no_cluster_are_named():
    clusters = np.arange(90) % 2
    values = pd.DataFrame({"CD3": 0.0, "CD20": clusters, "CK7": 1.0 - clusters})
    obs = pd.DataFrame({"cluster": clusters.astype(str)}, values.index.astype(str))
    page = reports.draw(reports.cluster, AnnData(obs=obs, uns={"xshift": {"k": 5}}), values)
    assert page.findings[1].startswith("No cluster is high in 'CD3'. ")


def test_an_image_with_few_positive_cells_is_not_dim():
    positive = np.arange(1000) % 200 < np.repeat([100, 100, 100, 2, 100], 200)
    values = 50.0 * positive * np.repeat([1, 1, 1, 1, 0.1], 200)
    obs = pd.DataFrame({"image": np.repeat(list("abcde"), 200)}, np.arange(1000).astype(str))
    levels = marker_levels(AnnData(values[:, None], obs))
    assert np.allclose(levels["0"], [1, 1, 1, 1, 0.1])
    assert list(standing_out(levels.set_axis(["brightness"], axis=1)).index) == ["e"]


@pytest.mark.parametrize(
    ("command", "dead", "expected"),
    [
        ("decode", None, None),
        ("decode", "SMA", "The conjugate of 'SMA' in 'CISI_3' is dead"),
        ("decode", "CD20", "Hardly any cell is positive for 'CD20'"),  # its only conjugate
        ("calibrate", None, None),
        ("calibrate", "CD20", "The conjugate of 'CD20' in 'CISI_3' is dead"),
    ],
)
def test_a_dead_conjugate_is_named_first(cisi, tmp_path, command, dead, expected):
    mixing = io.read_panel(STORED).mixing
    cells = datasets.simulate_imc_cells(1500, random_state=1)[:, mixing.columns]
    mixing.loc["CISI_3", mixing.columns == dead] = 0
    truth, composites = sensing.costain(cells.to_df(), mixing, "shot noise", 0)
    places = {"spatial": np.random.default_rng(0).random((1500, 2))}
    slide = AnnData(composites.join(truth.add_prefix("GT_")), cells.obs, obsm=places)
    io.write_cells(slide, tmp_path / "slide.h5ad")
    out = [tmp_path / "out.h5ad"] if command == "decode" else [tmp_path / "out", "--effort", 0.03]
    cisi(command, tmp_path / "slide.h5ad", "--panel", STORED, "--out", *out, report=True)
    [path] = tmp_path.rglob("*report.html")
    found = [concern.split(",")[0] for concern in concerns(path)]
    assert found[:1] == ([expected] if dead else [])
    drawn = {file.stem for file in tmp_path.rglob("*.svg")}
    assert {"conjugates", "images", "truth", "proteins"} <= drawn


def test_the_design_page_holds_the_bench_sheet_and_names_poor_proteins():
    panel = io.read_panel(STORED)
    sweep = pd.DataFrame({"mean r": [0.8, 0.9], "worst r": [0.6, 0.7], "CD3": [0.6, 0.7]}, [4, 5])
    accuracy = panel.accuracy.clip(lower=0.9)
    page = reports.draw(reports.design, replace(panel, accuracy=accuracy), sweep)
    assert page.concerns == []
    assert [figure["name"] for figure in page.figures] == ["barcodes", "accuracy", "channels"]
    [(_, _, sheet)] = page.tables
    assert sheet[["antibody", "channel", "metal"]].to_numpy().tolist() == [
        [protein, channel, panel.metals[channel]]
        for (protein, channel), share in panel.barcodes.unstack().items()
        if share
    ]
    accuracy.loc["MPO"] = 0.5
    page = reports.draw(reports.design, replace(panel, accuracy=accuracy), None)
    assert page.figures[-1]["title"].startswith("Estimated accuracy")
    [concern] = page.concerns
    assert concern.endswith("'MPO'.")


def test_a_panel_from_images_names_the_proteins_that_need_them():
    panel = io.read_panel(STORED)
    advice = pd.DataFrame(
        {"leave uncompressed": panel.accuracy.index == "MPO"}, panel.accuracy.index
    )
    units = [f"{unit}, conjugate error" for unit in ("squares", "pixels")]
    of_images = pd.DataFrame(0.95, advice.index, units)
    advice = advice.assign(**{"relative brightness": 1.0, "dilution": 1.0})
    page = reports.draw(
        reports.design, replace(panel, advice=advice, image_accuracy=of_images), None
    )
    assert "For 'MPO', decode the images and not a table of their cells." in page.findings


def test_a_mislabelled_donor_is_named_first(cisi, real_data, tmp_path):
    real_data("islets")
    cells = datasets.islet_cells()
    sheet = cells.obs[["image", "subject", "condition"]].drop_duplicates().astype(str)
    counts = pd.crosstab(cells.obs["subject"].astype(str), cells.obs["cell_type"])
    assert doubtful_labels(counts, sheet.groupby("subject")["condition"].first()).empty
    sheet = sheet[sheet["condition"] != "Onset"].groupby("subject").head(3)  # to be quick
    io.write_cells(cells[cells.obs["image"].isin(sheet["image"])].copy(), tmp_path / "cells.h5ad")
    command = ["spatial", tmp_path / "cells.h5ad", "--out", tmp_path / "out", "--niches", 4]
    assert cisi(*command, report=True).status == 0
    assert concerns(tmp_path / "out/report.html") == []
    assert "(4 subjects) against 'Non-diabetic' (4)" in read(tmp_path / "out/report.html").text
    niches = pd.read_csv(tmp_path / "out/niche_composition.csv", index_col=0).idxmax(axis=1)
    drawn = (tmp_path / "out/report_figures/conditions_niches.svg").read_text("utf-8")
    assert all(f">{niche}: {main}" in drawn for niche, main in niches.items())

    sheet.loc[sheet["subject"] == "6089", "condition"] = "Non-diabetic"
    sheet.to_csv(tmp_path / "samples.csv", index=False)
    assert cisi(*command, "--samples", tmp_path / "samples.csv", report=True).status == 0
    [concern] = concerns(tmp_path / "out/report.html")
    assert "'6089' may be mislabelled" in concern
    assert "looks like 'Long-duration'" in concern
    (tmp_path / "out/report.html").write_text("my notes")
    assert "'report.html' has been edited" in cisi(*command).output


def cohort(n, effect, seed):
    """Counts of 12 types in two groups of ``n``, of which the first type differs by ``effect``."""
    rng, labels = np.random.default_rng(seed), pd.Series(["a"] * n + ["b"] * n)
    means = np.geomspace(400, 5, 12) * rng.lognormal(0, 0.4, (2 * n, 12))
    means[n:, 0] /= effect
    return pd.DataFrame(rng.poisson(means)), labels


@pytest.mark.parametrize("n", [5, 30])
def test_swapped_labels_are_found_and_right_ones_are_seldom_doubted(n):
    for effect in (1, 3, 100):
        assert sum(len(doubtful_labels(*cohort(n, effect, seed))) > 0 for seed in range(40)) <= 2
    counts, labels = cohort(n, 100, 0)
    labels[[0, n]] = ["b", "a"]
    found = doubtful_labels(counts, labels).sort_index()
    assert found["likely"].to_dict() == {0: "a", n: "b"}
    assert set(found["cell_type"]) == {0}


@pytest.mark.parametrize("words", [("decode", "--panel", STORED), ("design", "--channels", 4)])
def test_a_mistyped_folder_of_images_is_reported_as_missing(cisi, tmp_path, words):
    result = cisi(*words, tmp_path / "imagse", "--out", tmp_path / "out")
    assert "There is no file or folder" in result.output


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ({}, []),
        ({0: "ill"}, ["Subject 'mouse a' has images under 'ill', 'well', unlike most"]),
        ({0: "wel", 1: "wel"}, ["The condition 'wel' has only one subject"]),
        (dict(enumerate(["well", "ill"] * 6)), []),  # a paired study
    ],
)
def test_a_slip_in_the_sample_sheet_is_named_though_the_tissues_are_alike(typed, expected):
    sheet = pd.DataFrame({"subject": [f"mouse {name}" for name in "aabbccddeeff"]})
    sheet["condition"] = [typed.get(row, "well" if row < 6 else "ill") for row in sheet.index]
    cohort = find_cohort(AnnData(obs=sheet.rename(index=str)), None, "condition")
    assert [slip.split(". ")[0] for slip in _slips(cohort.samples)] == expected
