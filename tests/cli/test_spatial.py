import json
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest

from cisi_helpers.io import read_cells, read_table
from cisi_helpers.io.atomic import result_folder
from cisi_helpers.parallel import n_threads
from cisi_helpers.spatial import interactions

SHEET = "image,subject,condition\n" + "".join(
    f"roi_{i},m{i // 2},{'tumour' if i >= 6 else 'healthy'}\n" for i in range(12)
)


@pytest.fixture
def cells(tmp_path):
    rng = np.random.default_rng(0)
    image = np.arange(3600) % 12
    is_tumour = rng.random(3600) < np.where(image >= 6, 0.6, 0.1)
    table = pd.DataFrame(rng.random((3600, 3)) * 100, columns=["x", "y", "CD3"])
    table["image"] = [f"roi_{i}" for i in image]
    table["cell_type"] = np.where(is_tumour, "=SUM(A1)", rng.choice(["T/NK", "niche"], 3600))
    table["Zone"] = np.where(table["x"] < 50, "left", "right")
    table.to_csv(tmp_path / "cells.csv", index=False)
    return tmp_path / "cells.csv"


@pytest.fixture
def run(cisi, cells, tmp_path):
    def with_sheet(sheet, *options):
        (tmp_path / "sheet.csv").write_text(sheet)
        where = "--out", tmp_path / "out", "--samples", tmp_path / "sheet.csv"
        return cisi("spatial", cells, *where, "--niches", 5, *options)

    return with_sheet


def test_it_writes_interactions_niches_and_the_comparison(run, cells, tmp_path):
    outcome = run(SHEET, "--niche-markers")
    assert outcome.status == 0
    assert "3 against 3 subjects" in outcome.output
    out = tmp_path / "out"
    written, expected = read_table(out / "interactions.csv"), interactions(read_cells(cells))
    assert list(written) == list(expected)
    np.testing.assert_allclose(written["p_value"], expected["p_value"])
    assert '"=SUM' not in (out / "interactions.csv").read_text()
    assert read_table(out / "niches.csv")["niche"].nunique() == 5
    assert len(read_table(out / "niche_effects.csv")) == 6
    changes = read_table(out / "conditions_abundance.csv").set_index("cell_type")
    assert changes.loc["=SUM(A1)", "change"] == pytest.approx(np.log(6), abs=0.3)
    assert changes.loc["=SUM(A1)", "q_value"] < 0.05
    assert json.loads((out / "spatial_settings.json").read_text())["reference"] == "healthy"


def test_a_messy_sheet_gives_the_same_result(run, tmp_path):
    run(SHEET)
    clean = (tmp_path / "out" / "conditions_odds.csv").read_text()
    rows = SHEET.splitlines()[1:]
    rows[1] = "ROI 1.ome.tiff,M0, Healthy"
    messy = "Our study\n\nImage,Mouse,Group\n" + "\n\n".join([*rows, rows[0], "other,m9,"])
    assert run(messy.replace(",", ";")).status == 0
    assert (tmp_path / "out" / "conditions_odds.csv").read_text() == clean


@pytest.mark.parametrize(
    ("sheet", "options", "message"),
    [
        (SHEET.replace("roi_3,", "roi_33,"), [], "image 'roi_3'. Its rows for 'roi_33' match no"),
        (SHEET.replace("image,", "notes,"), [], "has no column of images"),
        ("image,subject,condition\n", [], "It has 0 rows"),
        (SHEET + "roi_3,m1,tumour\n", [], "disagree about the image 'roi_3'"),
        (SHEET.replace("roi_3,m1", "roi_3,"), [], "empty for the image 'roi_3'"),
        ("a,b\n1,2\n", [], "needs the columns"),
        (SHEET, ["--reference", "sham"], "'sham'"),
        (SHEET, ["--within", "layer"], "'layer'"),
        (SHEET, ["--cell-type", "none"], "--cell-type"),
        (SHEET, ["--max-length", "1e-9"], "No two cells touch"),
    ],
)
def test_a_mistake_is_named_and_earlier_results_survive(run, tmp_path, sheet, options, message):
    with result_folder(tmp_path / "out") as folder:
        (folder / "interactions.csv").write_text("earlier")
    outcome = run(sheet, *options)
    assert outcome.status == 1
    assert message in outcome.output
    assert (tmp_path / "out" / "interactions.csv").read_text() == "earlier"


@pytest.mark.parametrize("made_by_us", [False, True])
def test_a_users_own_table_is_never_replaced(run, tmp_path, made_by_us):
    run(SHEET) if made_by_us else (tmp_path / "out").mkdir()
    (tmp_path / "out" / "niches.csv").write_text("mine")
    outcome = run(SHEET)
    assert outcome.status == 1
    assert "niches.csv" in outcome.output
    assert "contacts" not in outcome.output
    assert (tmp_path / "out" / "niches.csv").read_text() == "mine"


def test_mice_numbered_in_each_group_all_count(run):
    groups = [("WT", n) for n in range(1, 5)] + [("KO", n) for n in range(1, 9)]
    rows = "".join(f"roi_{i},{n},{name}\n" for i, (name, n) in enumerate(groups))
    outcome = run("image,mouse,genotype\n" + rows)
    assert "8 against 4 subjects (two groups)" in " ".join(outcome.output.split())


def test_the_cores_of_a_tissue_microarray_are_judged_apart(cisi, tmp_path):
    rng, core = np.random.default_rng(0), np.arange(600) // 300
    points = rng.random((600, 2)) * 200 + 1000 * core[:, None]
    table = pd.DataFrame(points, columns=["Centroid X µm", "Centroid Y µm"])
    table["Image"], table["TMA core"] = "tma.qptiff", np.array(["A-1", "A-2"])[core]
    table["Classification"] = np.where(rng.random(600) < 0.15 + 0.7 * core, "B cell", "T cell")
    table.to_csv(tmp_path / "tma.csv", index=False)
    assert cisi("spatial", tmp_path / "tma.csv", "--out", tmp_path / "out").status == 0
    pairs = read_table(tmp_path / "out" / "interactions.csv")
    assert pairs["image"].nunique() == 2
    assert pairs["q_value"].min() > 0.05


def test_images_are_not_taken_for_subjects(run, tmp_path):
    sheet = "\n".join(",".join(row.split(",")[::2]) for row in SHEET.splitlines())
    assert "subjects are unknown" in run(sheet).output
    assert read_table(tmp_path / "out" / "conditions_contacts.csv")["p_value"].isna().all()


def test_options_reach_the_analysis_and_no_stale_table_stays(cisi, run, cells, tmp_path):
    run(SHEET)
    options = "--within", "zone", "--permutations", 19, "--graph", "gabriel", "--niches", 0
    assert cisi("spatial", cells, "--out", tmp_path / "out", *options).status == 0
    assert {path.stem for path in (tmp_path / "out").glob("*.csv")} == {"graph", "interactions"}
    assert read_table(tmp_path / "out" / "interactions.csv")["p_value"].min() >= 0.1
    assert read_table(tmp_path / "out" / "graph.csv")["edges"].max() < 2.2 * 300


def test_the_cells_are_written_with_graph_niches_subjects_and_conditions(run, cells, tmp_path):
    table = pd.read_csv(cells).assign(niche="mine")
    table.loc[:9, "cell_type"] = None
    table.to_csv(cells, index=False)
    assert run(SHEET).status == 0
    written = anndata.read_h5ad(tmp_path / "out" / "cells.h5ad")
    edges = read_table(tmp_path / "out" / "graph.csv")["edges"].sum()
    assert written.obsp["spatial_connectivities"].nnz == 2 * edges
    niches = read_table(tmp_path / "out" / "niches.csv", text=True)
    for name in ("niche", "image", "cell_type"):
        assert list(written.obs[name]) == list(niches[name])
    assert set(written.obs["previous_niche"]) == {"mine"}
    roi_7 = written.obs[written.obs["image"] == "roi_7"]
    assert (set(roi_7["subject"]), set(roi_7["condition"])) == ({"m3"}, {"tumour"})
    np.testing.assert_allclose(written.to_df()["CD3"], table["CD3"])


def test_columns_that_h5ad_cannot_hold_as_they_are_do_not_stop_it(cisi, cells, tmp_path):
    table = pd.read_csv(cells)
    odd = {"_index": "a", ".": "b", "outline": [[1, 2]] * len(table), "geometry": b"\xff\0"}
    table.assign(**odd, area=table["x"].astype("Float64")).to_parquet(tmp_path / "odd.parquet")
    assert cisi("spatial", tmp_path / "odd.parquet", "--out", tmp_path / "out").status == 0
    obs = anndata.read_h5ad(tmp_path / "out" / "cells.h5ad").obs
    assert obs.iloc[0][["_index_in_file", "outline"]].tolist() == ["a", "[1 2]"]
    np.testing.assert_array_equal(obs["area"], table["x"])


def test_the_name_of_a_file_does_not_become_a_folder(cisi, cells, tmp_path):
    outcome = cisi("spatial", cells, "--out", tmp_path / "x.h5ad")
    assert outcome.status == 1
    assert "Name a folder" in outcome.output
    assert not (tmp_path / "x.h5ad").exists()


@pytest.mark.filterwarnings("ignore")
def test_the_manuals_way_into_scanpy_and_squidpy(cisi, cells, tmp_path, monkeypatch):
    pytest.importorskip("squidpy")
    threads = n_threads()
    monkeypatch.chdir(tmp_path)
    cisi("spatial", cells, "--niches", 5, "--out", "architecture")
    page = (Path(__file__).parents[2] / "book/reference/other-tools.md").read_text("utf-8")
    exec(page.split("```python\n")[1].split("```")[0], namespace := {})
    assert n_threads() == threads
    types = namespace["cells"].obs["cell_type"].cat.categories
    counted = pd.DataFrame(
        namespace["cells"].uns["cell_type_nhood_enrichment"]["count"], types, types
    )
    ours = (
        read_table("architecture/interactions.csv").groupby(["type_a", "type_b"])["contacts"].sum()
    )
    for (a, b), contacts in ours.items():
        assert counted.loc[a, b] == contacts * (2 if a == b else 1)
