"""What a lab's book says of its table as a whole: its size, and its clusters if it has no types."""

import numpy as np
import pandas as pd
from anndata import AnnData

from cisi_helpers import phenotyping
from cisi_helpers.errors import InputError
from cisi_helpers.spatial import obs_columns


def overview(cells: AnnData) -> pd.DataFrame:
    """The numbers of subjects, images and cells, for each condition and in all."""
    units = {"Subjects": ("subject", obs_columns.subjects), "Images": ("image", obs_columns.images)}
    table = pd.DataFrame({"Cells": np.arange(cells.n_obs)})
    for name, (column, read) in units.items():
        if column in cells.obs and cells.obs[column].notna().all():
            table[name] = read(cells)
    in_all = table.nunique().to_frame("All").T
    if "condition" not in cells.obs:
        return in_all
    by_condition = table.groupby(obs_columns.column(cells, "condition"), observed=True).nunique()
    return pd.concat([by_condition, in_all])


def named_clusters(
    cells: AnnData, k: int | None = None, max_cells: int = 200_000, seed: int = 0
) -> pd.Series:
    """Each cell's X-shift cluster, named after its high markers, as in "cluster 2 (CD3+ CD4+)".

    The numbers are those of ``cisi cluster``. A cell with a missing value has no cluster.
    """
    expression = cells.to_df()[np.isfinite(cells.X).all(axis=1)]
    if cells.n_vars < 2 or len(expression) < 200:
        raise InputError("It needs at least 2 markers and 200 cells.")
    model = phenotyping.XShift(k, max_cells=max_cells, random_state=seed)
    clusters = pd.Series(model.fit_predict(expression), expression.index)
    high = phenotyping.cluster_sheet(expression, clusters)["high markers"]
    names = {-1: "no signal"}
    for number, markers in high.drop(-1, errors="ignore").items():
        marks = " ".join(f"{marker}+" for marker in markers.split(", ")[:2] if marker)
        names[number] = f"cluster {number} ({marks or 'no high marker'})"
    return clusters.astype("category").cat.rename_categories(names).reindex(cells.obs_names)
