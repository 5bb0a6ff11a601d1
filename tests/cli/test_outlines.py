import json

import numpy as np
import pandas as pd
import pytest
import tifffile
from anndata import AnnData
from skimage.measure import grid_points_in_poly

from cisi_helpers import datasets, io
from cisi_helpers.io import outlines


def painted(feature, shape):
    """The pixels whose centres lie in a feature."""
    geometry, inside = feature["geometry"], np.zeros(shape, bool)
    parts = geometry["coordinates"]
    for rings in parts if geometry["type"] == "MultiPolygon" else [parts]:
        for ring in rings:
            assert ring[0] == ring[-1]
            inside ^= grid_points_in_poly(shape, np.array(ring)[:, ::-1] - 0.5)
    return inside


def features(path):
    return json.loads(path.read_text(), parse_constant=pytest.fail)["features"]


@pytest.mark.parametrize("seed", range(5))
def test_outlines_enclose_exactly_the_pixels_of_any_mask(seed, tmp_path, monkeypatch):
    """Noise has holes, loose parts and corners that touch, in each plane and across bands."""
    monkeypatch.setattr(outlines, "_BAND", 4)
    labels = np.array([0, 4_000_000_000, 7, 9], np.uint32)
    mask = np.random.default_rng(seed).choice(labels, (2, 14, 19), p=[0.1, 0.7, 0.17, 0.03])
    np.save(tmp_path / "mask.npy", mask)
    cells = AnnData(np.ones((2, 1)), pd.DataFrame({"label": labels[1:3]}, ["a", "b"]))
    outlines.write_outlines(cells, tmp_path / "mask.npy", tmp_path / "out.json", None, {})
    drawn = np.zeros_like(mask)
    for feature in features(tmp_path / "out.json"):
        z = feature["geometry"].get("plane", {"z": 0})["z"]
        drawn[z][painted(feature, (14, 19))] += cells.obs["label"][feature["properties"]["name"]]
    np.testing.assert_array_equal(drawn, np.where(mask == 9, 0, mask))


@pytest.fixture
def study(tmp_path):
    """Two images' masks, and a table in another order that lacks some of their cells."""
    (tmp_path / "masks").mkdir()
    tables = []
    for seed, name in enumerate(["roi 1", "roi 2"]):
        mask = datasets.simulate_tissue((48, 64), random_state=seed).mask
        tifffile.imwrite(tmp_path / "masks" / f"{name}.tiff", mask)
        label, area = np.unique(mask[mask > 0], return_counts=True)
        tables.append(pd.DataFrame({"image": name, "label": label, "area": area}))
    table = pd.concat(tables).sample(frac=0.8, random_state=0).reset_index(drop=True)
    table["cell_type"] = np.resize(['T "γδ"', "B", None], len(table))
    table["niche"] = np.resize([1, 2], len(table))
    values = pd.DataFrame({"CD3": table["area"] / 7, "CD4": np.nan}).rename(index=str)
    io.write_cells(AnnData(values, table.rename(index=str)), tmp_path / "typed.h5ad")
    return tmp_path / "typed.h5ad", "--masks", tmp_path / "masks", "--out", tmp_path / "out"


@pytest.mark.parametrize("classes", [None, "niche"])
def test_each_cell_has_its_own_outline_class_and_values(cisi, study, tmp_path, classes):
    assert cisi("outlines", *study, *["--classes", classes] * bool(classes)).status == 0
    obs, n_found = io.read_cells(study[0]).obs, 0
    for image in ("roi 1", "roi 2"):
        mask = tifffile.imread(tmp_path / "masks" / f"{image}.tiff")
        for feature in features(tmp_path / "out" / f"{image}.geojson"):
            properties, n_found = feature["properties"], n_found + 1
            cell = obs.loc[properties["name"]]
            np.testing.assert_array_equal(painted(feature, mask.shape), mask == cell["label"])
            assert properties["measurements"] == {"CD3": pytest.approx(cell["area"] / 7, 1e-5)}
            name = properties.get("classification", {"name": "nan"})["name"]
            assert name == str(cell[classes or "cell_type"])
    assert n_found == len(obs)


def test_another_runs_mask_and_a_missing_one_are_refused(cisi, study, tmp_path):
    mask = tmp_path / "masks" / "roi 2.tiff"
    tifffile.imwrite(mask, datasets.simulate_tissue((64, 64), random_state=5).mask)
    assert "roi 2.tiff is not the mask" in cisi("outlines", *study).output
    mask.unlink()
    assert "mask named like each of 'roi 2'" in cisi("outlines", *study).output
    assert not (tmp_path / "out").exists()


def test_a_steinbock_project_is_outlined(cisi, real_data, tmp_path):
    project = real_data("steinbock")
    outcome = cisi(
        "outlines", project, "--masks", project / "masks_deepcell", "--out", tmp_path / "out"
    )
    assert outcome.status == 0, outcome.output
    n_found = sum(len(features(path)) for path in (tmp_path / "out").glob("*.geojson"))
    assert n_found == io.read_cells(project).n_obs
