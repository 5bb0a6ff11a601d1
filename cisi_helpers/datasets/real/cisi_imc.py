"""The CISI-IMC authors' cells, barcodes and dictionary."""

from pathlib import Path

import numpy as np
import pandas as pd
from anndata import AnnData, read_h5ad

from cisi_helpers.checks import dense_table
from cisi_helpers.datasets.real.downloads import fetch


def _in_our_layout(cells: AnnData, subject: str) -> AnnData:
    obs = {"image": cells.obs["sample_id"], "subject": cells.obs[subject]}
    table = pd.DataFrame(obs).astype(str).astype("category")
    table["object"] = cells.obs["ObjectNumber"].astype(int)
    return AnnData(
        np.asarray(dense_table(cells), float), obs=table, var=pd.DataFrame(index=cells.var_names)
    )


def training_cells() -> AnnData:
    """The authors' 6,775 training cells x 16 proteins, in mean ion counts per pixel.

    ``obs["subject"]`` holds the 9 tissues and ``obs["image"]`` the 40 images. Proteins stand in
    the order of the published barcodes. There are no positions.
    """
    cells = read_h5ad(fetch("cisi-imc")["training_sce_demo.h5ad"])
    return _in_our_layout(cells[:, published_barcodes().columns], subject="tissue")


def published_barcodes() -> pd.DataFrame:
    """The paper's barcodes A: 8 channels x 16 proteins."""
    return pd.read_csv(fetch("cisi-imc")["A.csv"], index_col=0).astype(float)


def published_dictionary() -> pd.DataFrame:
    """The paper's dictionary U: 16 proteins x 21 modules."""
    return pd.read_csv(fetch("cisi-imc")["U.csv"], index_col=0).astype(float)


def evaluation_cells(path: str | Path | None = None) -> AnnData:
    """The authors' 16,140 co-stained cells, or those of another file of the same layout.

    The markers are the measured composites ``CISI_1`` to ``CISI_8`` and the ground truth
    ``GT_<protein>``; other channels are left out. ``obs["subject"]`` holds the tissue cores.
    """
    cells = read_h5ad(path or fetch("cisi-imc-evaluation")["evaluation_sce_demo.h5ad"])
    return _in_our_layout(cells[:, cells.var["channel_type"].isin(["CISI", "GT"])], "core_id")
