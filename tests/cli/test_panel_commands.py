import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from anndata import AnnData

from cisi_helpers.datasets import published_barcodes, simulate_imc_cells, training_cells
from cisi_helpers.errors import InputError
from cisi_helpers.io import read_cells, read_panel, read_table, write_cells, write_panel
from cisi_helpers.sensing import costain, protein_correlations
from cisi_helpers.sensing.neural import training
from cisi_helpers.sensing.neural.decoder import DEFAULT_STEPS

# Written once by the first release, from simulated cells. Never write it again.
STORED = Path(__file__).parent / "panel_version_1"
MARKERS = ["CD3", "CD20", "CD68", "SMA", "MPO", "CD31"]


@pytest.fixture(scope="module")
def cells():
    return simulate_imc_cells(1500, random_state=1)[:, MARKERS].copy()


@pytest.fixture
def slide(cells):
    truth, composites = costain(cells.to_df(), read_panel(STORED).mixing, "shot noise", 0)
    notes = {"image": cells.obs["image"], "x": np.arange(1500.0), "y": 2.0, "batch": 7}
    return truth, composites.assign(**notes).rename_axis("cell_id")


def decode(cisi, tmp_path, table, *options, panel=STORED):
    table.to_csv(tmp_path / "slide.csv")
    return cisi(
        "decode", tmp_path / "slide.csv", "--panel", panel, "--out", tmp_path / "out.csv", *options
    )


@pytest.mark.parametrize(("method", "least_r"), [("learned", 0.9), ("lasso", 0.7)])
def test_a_version_1_panel_decodes_and_keeps_the_rest(cisi, tmp_path, slide, method, least_r):
    truth, table = slide
    dna = np.arange(len(table)) % 7 + 0.5
    by_metal = table.rename(columns=read_panel(STORED).metals + "Di").assign(DNA=dna).iloc[:, ::-1]
    outcome = decode(cisi, tmp_path, by_metal.reset_index().set_index("DNA"), "--method", method)
    assert outcome.status == 0
    assert "position: x, y" in outcome.output
    decoded = read_cells(tmp_path / "out.csv")
    assert list(decoded.var_names) == [*MARKERS, "DNA"]
    assert protein_correlations(truth, decoded.to_df()).mean() > least_r
    assert (decoded.to_df()["DNA"] == dna).all()
    assert np.array_equal(decoded.obsm["spatial"], table[["x", "y"]])
    assert (decoded.obs["batch"] == 7).all()
    assert "Warning" not in outcome.output


def test_a_dead_channel_is_reported_and_not_taken_for_missing(cisi, tmp_path, slide):
    outcome = decode(cisi, tmp_path, slide[1].assign(CISI_2=0.0))
    assert outcome.status == 0 and "empty channel ('CISI_2')" in outcome.output


def test_edited_conjugates_are_kept_and_adapting_can_be_turned_off(cisi, tmp_path, slide):
    (tmp_path / "conjugates.csv").write_text("lot numbers")
    assert decode(cisi, tmp_path, slide[1]).status == 1
    assert decode(cisi, tmp_path, slide[1], "--no-adapt").status == 0
    assert (tmp_path / "conjugates.csv").read_text() == "lot numbers"
    planned = read_panel(STORED).decoder.predict(slide[1])
    np.testing.assert_allclose(read_cells(tmp_path / "out.csv").X, planned, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("suffix", ["csv", "h5ad"])
def test_unfamiliar_cells_stay_unlabelled(cisi, tmp_path, cells, suffix):
    marked = np.arange(cells.n_obs) % 3 == 0
    table = AnnData(cells.to_df(), pd.DataFrame({"unfamiliar": marked}, cells.obs_names))
    write_cells(table, path := tmp_path / f"cells.{suffix}")
    (tmp_path / "gates.csv").write_text("cell_type,marker,above,below\nT,CD3,0.4,\nB,CD20,0.4,\n")
    cisi("annotate", path, "--gates", tmp_path / "gates.csv", "--out", tmp_path / "typed.csv")
    types = read_cells(tmp_path / "typed.csv").obs["cell_type"]
    assert set(types[marked]) == {"unlabelled"} and {"B", "T"} <= set(types[~marked])


def test_intervals_enclose_the_estimate(cisi, tmp_path, slide):
    decode(cisi, tmp_path, slide[1], "--interval", 0.9)
    decoded = read_cells(tmp_path / "out.csv")
    assert (decoded.layers["low"] <= decoded.X).all()
    assert (decoded.layers["high"] > decoded.X).mean() > 0.9


@pytest.mark.parametrize(
    "spoil",
    [
        lambda y: y.assign(CISI_2=np.nan),
        lambda y: y.assign(CISI_2=np.inf),
        lambda y: (y - y.mean()) / y.std(),
        lambda y: np.log(y + 0.01),
        lambda y: np.log1p(100 * y),
        lambda y: y.drop(columns="CISI_2"),
    ],
    ids=["NaN", "infinite", "z-scored", "log", "log1p", "missing"],
)
def test_unusable_composites_are_named_and_results_survive(cisi, tmp_path, slide, spoil):
    decode(cisi, tmp_path, slide[1][:40])
    earlier = (tmp_path / "out.csv").read_text()
    outcome = decode(cisi, tmp_path, spoil(slide[1].filter(like="CISI")))
    assert outcome.status == 1
    assert "CISI_2" in outcome.output.partition("Error")[2]
    assert (tmp_path / "out.csv").read_text() == earlier


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("decoder.safetensors", lambda content: content[:-9], "damaged"),
        ("A.csv", lambda content: content.replace(b"0.5", b"0.7"), "has been changed"),
        ("panel.json", lambda content: json.dumps({"version": 3}).encode(), "Upgrade"),
        ("panel.json", lambda content: content[:50], "panel.json"),
    ],
)
def test_a_spoilt_panel_is_refused(cisi, tmp_path, slide, name, change, message):
    panel = shutil.copytree(STORED, tmp_path / "panel")
    (panel / name).write_bytes(change((panel / name).read_bytes()))
    outcome = decode(cisi, tmp_path, slide[1], panel=panel)
    assert (outcome.status, message in outcome.output) == (1, True)


def test_an_edited_result_is_not_replaced(cisi, tmp_path, slide):
    assert [decode(cisi, tmp_path, slide[1][:40]).status for _ in range(2)] == [0, 0]
    (tmp_path / "out.csv").write_text("my notes")
    outcome = decode(cisi, tmp_path, slide[1][:40])
    assert "has been edited" in outcome.output and "Read " not in outcome.output
    assert (tmp_path / "out.csv").read_text() == "my notes"


def test_decoding_loads_no_heavy_library(tmp_path, slide):
    slide[1].to_csv(tmp_path / "slide.csv")
    code = f"""
import atexit, sys
from cisi_helpers.cli.main import main
atexit.register(lambda: print(*sys.modules))
main(["decode", "slide.csv", "--panel", {str(STORED)!r}, "--out", "out.h5ad"])
"""
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True).split()
    assert not {"jax", "numba", "sklearn", "scipy.stats", "seaborn"} & set(loaded)


def with_stains(cells):
    rng = np.random.default_rng(0)
    stains = {name: rng.gamma(9, size=cells.n_obs) for name in ("DNA1", "DNA2", "BCKG190")}
    return AnnData(cells.to_df().assign(**stains), cells.obs)


@pytest.mark.parametrize(
    ("options", "barcoded"),
    [([], MARKERS), (["--markers", ",".join([*MARKERS[:5], "DNA1"])], [*MARKERS[:5], "DNA1"])],
)
def test_dna_is_barcoded_only_if_named(cisi, tmp_path, cells, options, barcoded):
    write_cells(with_stains(cells), tmp_path / "cells.h5ad")
    common = "--channels", 4, "--effort", 0.002, "--out", tmp_path / "panel"
    outcome = cisi("design", tmp_path / "cells.h5ad", *common, *options)
    assert list(read_panel(tmp_path / "panel").barcodes) == barcoded
    said = "Left out as nuclear, background or blank: 'DNA1', 'DNA2', 'BCKG190'"
    assert (said in outcome.output) == (not options)
    assert (said in (tmp_path / "panel/README.txt").read_text()) == (not options)


def test_barcodes_are_replaced_only_when_asked(cisi, tmp_path, cells):
    out, earlier = tmp_path / "panel", read_panel(STORED)
    write_panel(earlier, out)
    write_cells(cells, tmp_path / "cells.h5ad")
    command = "design", tmp_path / "cells.h5ad", "--channels", 4, "--effort", 0.002, "--out", out
    outcome = cisi(*command)
    assert outcome.status == 1 and "--replace" in outcome.output and "Read " not in outcome.output
    assert read_panel(out).barcodes.equals(earlier.barcodes)
    assert cisi(*command, "--replace").status == 0
    assert read_panel(out).metals is None
    outcome = cisi("calibrate", "absent.csv", "--panel", STORED, "--out", out)
    assert "--replace" in outcome.output

    (out / "labelling_sheet.csv").write_text("lot numbers")
    outcome = cisi(*command, "--replace")
    assert "'labelling_sheet.csv' has been edited" in outcome.output
    assert (out / "labelling_sheet.csv").read_text() == "lot numbers"


def test_write_panel_guards_barcodes_and_metals(tmp_path):
    panel = read_panel(STORED)
    write_panel(panel, tmp_path)
    write_panel(replace(panel, notes=["The same conjugates"]), tmp_path)
    for change in ({"metals": None}, {"barcodes": panel.barcodes.set_axis(MARKERS[::-1], axis=1)}):
        with pytest.raises(InputError, match="already be conjugated"):
            write_panel(replace(panel, **change), tmp_path)
    assert read_panel(tmp_path).notes == ["The same conjugates"]
    write_panel(replace(panel, metals=None), tmp_path, replace=True)
    assert read_panel(tmp_path).metals is None


def test_design(cisi, tmp_path, cells):
    write_cells(cells, tmp_path / "cells.parquet")
    metals = ["Nd142", "Nd143", "Nd144", "Sm152", "Er166"]
    pd.DataFrame(np.eye(5) + 0.03 * np.eye(5, k=1), metals, metals).to_csv(tmp_path / "spill.csv")
    outcome = cisi(
        "design", tmp_path / "cells.parquet", "--channels", 4, "--out", tmp_path / "panel",
        "--uncompressed", "sma", "--weights", "CD3=2", "--spillover", tmp_path / "spill.csv",
        "--effort", 0.05,
    )  # fmt: skip
    assert outcome.status == 0
    panel, sheet = (
        read_panel(tmp_path / "panel"),
        read_table(tmp_path / "panel/labelling_sheet.csv"),
    )
    assert panel.uncompressed == {"CISI_4": "SMA"}
    assert (sheet.groupby("antibody")["share of the antibody"].sum() == 1).all()
    assert set(sheet["metal"]) == set(panel.metals) < set(metals)
    assert (panel.mixing - panel.barcodes).max(axis=None) in (
        pytest.approx(0.015),
        pytest.approx(0.03),
    )
    assert panel.accuracy["clean"].mean() > 0.6


def test_channel_counts_are_compared_with_the_given_effort(cisi, tmp_path, cells, monkeypatch):
    steps, train = [], training.train
    monkeypatch.setattr(training, "train", lambda *job: steps.append(job[4]) or train(*job))
    write_cells(cells, tmp_path / "cells.h5ad")
    options = "--channels", 4, "--compare", "6,4", "--effort", 0.02, "--out", tmp_path / "panel"
    assert cisi("design", tmp_path / "cells.h5ad", *options).status == 0
    assert max(steps) == 0.02 * DEFAULT_STEPS
    sweep = read_table(tmp_path / "panel" / "accuracy_by_channels.csv").set_index("channels")
    assert sweep.at[4, "mean r"] < sweep.at[6, "mean r"] == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--compare", "4,7"], "fewer than 7"),
        (["--compare", "4", "--channels", 2], "at least 3 channels"),
        (["--seed", 2**32], "--seed"),
    ],
)
def test_design_refuses_before_it_searches(cisi, tmp_path, cells, monkeypatch, options, message):
    monkeypatch.delattr("cisi_helpers.sensing.design.search.cell_surrogate")
    write_cells(cells, tmp_path / "cells.h5ad")
    outcome = cisi("design", tmp_path / "cells.h5ad", "--out", tmp_path / "panel", *options)
    assert outcome.status > 0
    assert message in outcome.output


def test_the_published_panel_by_name(cisi, tmp_path, real_data, monkeypatch):
    monkeypatch.setenv("CISI_DATA", str(real_data("cisi-imc").parent))
    monkeypatch.setenv("CISI_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("cisi_helpers.sensing.panel.making.DEFAULT_STEPS", 10)
    truth, composites = costain(training_cells().to_df(), published_barcodes(), "clean")
    assert decode(cisi, tmp_path, composites, "--method", "lasso", panel="published").status == 0
    assert protein_correlations(truth, read_cells(tmp_path / "out.csv").to_df()).mean() > 0.88


def test_design_never_replaces_a_users_folder(cisi, tmp_path):
    (tmp_path / "A.csv").write_text("mine")
    assert "A.csv" in cisi("design", "absent.csv", "--out", tmp_path).output
    assert (tmp_path / "A.csv").read_text() == "mine"


def test_calibration_repairs_a_slide_with_uneven_conjugates(cisi, tmp_path, cells):
    real = read_panel(STORED).mixing * np.random.default_rng(3).lognormal(0, 0.8, (4, 6))
    truth, composites = costain(cells.to_df(), real, "shot noise", 0)
    composites.join(truth.add_prefix("GT_")).to_csv(tmp_path / "costained.csv")
    arguments = ("calibrate", tmp_path / "costained.csv", "--panel", STORED, "--effort", 0.1)
    assert cisi(*arguments, "--out", tmp_path / "panel").status == 0
    calibrated = read_panel(tmp_path / "panel")
    np.testing.assert_allclose(calibrated.mixing, real, rtol=0.1, atol=0.04)
    before, after = calibrated.accuracy.mean()
    assert 1 - after < 0.6 * (1 - before)
    assert "replace the input" in cisi(*arguments, "--out", STORED).output


def test_three_isotopes_fit_seven_proteins_into_three_channels(cisi, tmp_path):
    write_cells(simulate_imc_cells(600)[:, [*MARKERS, "CD4"]].copy(), tmp_path / "cells.h5ad")
    words = ["design", tmp_path / "cells.h5ad", "--channels", 3, "--out", tmp_path / "panel"]
    assert "raise --max-per-protein" in cisi(*words).output
    assert cisi(*words, "--max-per-protein", 3, "--effort", 0.01).status == 0
    isotopes = (read_panel(tmp_path / "panel").barcodes > 0).sum()
    assert sorted(isotopes) == [1, 1, 1, 2, 2, 2, 3]
