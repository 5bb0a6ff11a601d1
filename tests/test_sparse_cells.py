"""scanpy often keeps ``X`` as a sparse matrix. Such cells give the same results as dense ones."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from scipy import sparse

from cisi_helpers import io, sensing

PANEL = io.read_panel(Path(__file__).parent / "cli" / "panel_version_1")


def written(suffix):
    def write_and_read(cells, folder):
        io.write_cells(cells, folder / f"cells.{suffix}")
        return io.read_cells(folder / f"cells.{suffix}").to_df()

    return write_and_read


def moved_to_obs(cells, folder):
    cells.write_h5ad(folder / "theirs.h5ad")
    chosen = io.read_cells(folder / "theirs.h5ad", markers=list(PANEL.barcodes.index))
    chosen.write_h5ad(folder / "ours.h5ad")
    return chosen.obs


USES = {
    "composites": lambda cells, _: PANEL.composites(cells),
    "decode": lambda cells, _: PANEL.decode(cells).to_df(),
    "calibrate": lambda cells, _: sensing.calibrate_panel(PANEL, cells, effort=0.01).mixing,
    "csv": written("csv"),
    "parquet": written("parquet"),
    "other columns": moved_to_obs,
}


@pytest.mark.parametrize("use", USES)
def test_the_storage_of_x_changes_nothing(use, tmp_path):
    proteins = PANEL.training.sample(600, replace=True, random_state=0, ignore_index=True)
    truth, composites = sensing.costain(proteins, PANEL.barcodes, "shot noise", 0)
    table = composites.join(truth.add_prefix("GT_")).rename(index=str)
    results = []
    for storage in (np.asarray, sparse.csr_matrix):
        (folder := tmp_path / storage.__name__).mkdir()
        values = storage(table.to_numpy())
        cells = AnnData(values, table[[]], table.T[[]], layers={"counts": values.copy()})
        results.append(USES[use](cells, folder))
    pd.testing.assert_frame_equal(*results)
