import json

import numpy as np
import pandas as pd
import pytest
import tifffile
from anndata import AnnData, read_h5ad
from scipy import sparse

from cisi_helpers.book.sources import chapter_paths, read_chapter, run_chapter
from cisi_helpers.datasets import (
    costaining_experiment,
    evaluation_cells,
    published_barcodes,
    simulate_imc_cells,
    simulate_outlines,
)
from cisi_helpers.errors import InputError
from cisi_helpers.sensing import LassoDecoder, costain, decoding_scores


@pytest.fixture
def evaluation_file(real_data, tmp_path):
    """Simulated cells in the layout of the authors' evaluation file."""
    real_data("cisi-imc/A.csv")
    cells = simulate_imc_cells(900, 3, 1)
    truth, composites = costain(cells.to_df(), published_barcodes(), "shot noise", 0)
    table = pd.concat([truth.add_prefix("GT_").iloc[:, ::-1], composites], axis=1).assign(DNA1=9.0)
    obs = {
        "sample_id": cells.obs["image"],
        "ObjectNumber": np.arange(900) % 300 + 1.0,
        "core_id": cells.obs["subject"],
    }
    var = pd.DataFrame({"channel_type": 16 * ["GT"] + 8 * ["CISI"] + ["DNA"]}, table.columns)
    AnnData(table.to_numpy(), pd.DataFrame(obs), var).write_h5ad(tmp_path / "evaluation.h5ad")
    return tmp_path / "evaluation.h5ad"


def test_measured_composites_are_taken_as_they_are(evaluation_file):
    cells = evaluation_cells(evaluation_file)
    assert cells.n_vars == 24
    assert cells.obs["subject"].nunique() == 3
    experiment = costaining_experiment(cells)
    assert experiment.measured
    assert np.array_equal(experiment.composites, cells.X[:, 16:])
    assert experiment.truth["CD3"].equals(cells.to_df()["GT_CD3"])
    lasso = experiment.fit(LassoDecoder(experiment.barcodes, experiment.dictionary))
    assert decoding_scores(experiment.truth, lasso.predict(experiment.composites))["mean r"] > 0.8


@pytest.mark.filterwarnings("ignore:.*names are not unique")
@pytest.mark.parametrize("storage", [np.asarray, sparse.csr_matrix, sparse.csc_array])
def test_extra_channels_order_and_storage_change_nothing(evaluation_file, storage):
    clean = costaining_experiment(evaluation_cells(evaluation_file))
    table = read_h5ad(evaluation_file).to_df().assign(CD3=1.0, Xe131=np.nan, GT_CD45=2.0)
    table = pd.concat([table, table[["DNA1"]]], axis=1).sample(frac=1, axis=1, random_state=0)
    obs = pd.DataFrame(index=(np.arange(len(table)) % 300).astype(str))  # ids restart in each image
    cells = AnnData(storage(table.to_numpy()), obs, pd.DataFrame(index=table.columns))
    messy = costaining_experiment(cells)
    assert messy.measured
    np.testing.assert_array_equal(messy.truth, clean.truth)
    decoded = [
        each.fit(LassoDecoder(each.barcodes, each.dictionary)).predict(each.composites)
        for each in (messy, clean)
    ]
    np.testing.assert_allclose(*decoded)
    assert costaining_experiment(cells, max_cells=30).composites.shape == (30, 8)


def test_a_missing_channel_is_named(evaluation_file):
    cells = evaluation_cells(evaluation_file)
    for name in ("CISI_5", "GT_CD4"):
        with pytest.raises(InputError, match=f"Missing from .*'{name}'"):
            costaining_experiment(cells[:, cells.var_names != name])


def test_chapter_5_paints_measured_composites_on_a_mask(evaluation_file, tmp_path):
    tifffile.imwrite(tmp_path / "mask.tif", simulate_outlines(pd.DataFrame(np.eye(300, 2))))
    parameters = {
        "data": str(evaluation_file),
        "mask": str(tmp_path / "mask.tif"),
        "mask_image": "tissue 1, image 1",
        "mask_labels": "ObjectNumber",
    }
    [path] = chapter_paths(["05"])
    small = dict(read_chapter(path).metadata.cisi.quick)  # a quick run would hide the titles
    notebook = run_chapter(path, tmp_path, small | parameters)
    outputs = json.dumps([cell.get("outputs") for cell in notebook.cells])
    assert "Measured channels follow" in outputs and "on your outlines" in outputs


def test_no_virtual_cell_is_decoded_by_a_model_that_saw_its_subject():
    cells = simulate_imc_cells(1600)
    cells.X = 1000 * cells.X - 20
    experiment = costaining_experiment(cells)
    assert not experiment.measured
    assert "negative values" in experiment.description
    assert experiment.truth.mean().max() < 2
    subject = cells.obs["subject"]
    for training, rows in experiment.folds:
        assert not set(subject[training.index]) & set(subject[experiment.truth.index[rows]])
    lasso = experiment.fit(LassoDecoder(experiment.barcodes))
    assert decoding_scores(experiment.truth, lasso.predict(experiment.composites))["mean r"] > 0.7


def test_every_cell_gets_an_outline():
    mask = simulate_outlines(simulate_imc_cells(200).to_df())
    assert np.unique(mask).tolist() == list(range(201))
