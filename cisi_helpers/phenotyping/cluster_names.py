"""From clusters to cell types, through a table in which someone names each cluster."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from cisi_helpers.categories import UNLABELLED, clean_labels
from cisi_helpers.errors import InputError, listing
from cisi_helpers.names import name_key

_NAME_HEADINGS = ("celltype", "phenotype", "annotation", "name", "label", "type")
_MARKERS_NAMED = 4


def _in_sds(medians: pd.DataFrame, cells: pd.DataFrame) -> pd.DataFrame:
    return ((medians - cells.median()) / cells.std()).fillna(0)


def cluster_profiles(cells: pd.DataFrame, clusters: ArrayLike) -> pd.DataFrame:
    """Clusters x markers: how many SDs each cluster's median lies above that of all cells."""
    return _in_sds(cells.groupby(np.asarray(clusters)).median(), cells)


def cluster_sheet(cells: pd.DataFrame, clusters: pd.Series) -> pd.DataFrame:
    """A table to fill in, with a row per cluster.

    Its columns are ``cluster``, an empty ``cell_type``, the number of ``cells``, the
    ``high markers`` that most set the cluster apart, and each marker's median.
    """
    groups = clusters.to_numpy()
    medians = cells.groupby(groups).median()
    standing = _in_sds(medians, cells)
    high = [
        ", ".join(map(str, row[row > 0.5].nlargest(_MARKERS_NAMED).index))
        for _, row in standing.iterrows()
    ]
    sizes = cells.groupby(groups).size()
    head = {"cluster": medians.index, "cell_type": "", "cells": sizes, "high markers": high}
    return pd.concat([pd.DataFrame(head), medians.add_prefix("median ")], axis=1)


def _heading(table: pd.DataFrame, words: tuple[str, ...], others: pd.Index) -> str:
    """The one column headed by the first of ``words`` that fits, exactly or else in part."""
    keys = {column: name_key(column) for column in others}
    for fits in (str.__eq__, str.__contains__):
        for word in words:
            found = [column for column, key in keys.items() if fits(key, word)]
            if len(found) == 1:
                return found[0]
    raise InputError(
        "The table of names needs one column 'cluster' and one 'cell_type'. "
        f"It has {listing(table.columns)}."
    )


def names_by_cluster(table: pd.DataFrame) -> pd.Series:
    """The cell type of each cluster, from a table as someone typed it. Blank names are missing."""
    others = pd.Index([column for column in table if not str(column).startswith("median ")])
    name_column = _heading(table, _NAME_HEADINGS, others)
    id_column = _heading(table, ("cluster", "id"), others.drop(name_column))
    rows = pd.DataFrame(
        {
            "cluster": clean_labels(table[id_column]),
            "cell_type": clean_labels(table[name_column], unify=True),
        }
    )
    rows = rows.dropna(subset="cluster").drop_duplicates()
    if (twice := rows["cluster"].duplicated()).any():
        raise InputError(f"These clusters have two names: {listing(rows['cluster'][twice])}.")
    return rows.set_index("cluster")["cell_type"]


def _require_same_clustering(clusters: pd.Series, table: pd.DataFrame) -> None:
    if not {"cluster", "cells", "high markers"} <= set(table.columns):
        return
    listed = pd.to_numeric(table["cells"], errors="coerce").set_axis(clean_labels(table["cluster"]))
    found = clusters.value_counts().reindex(listed.index)
    if (other := (found != listed) & listed.notna()).any():
        raise InputError(
            f"The names are for another clustering: clusters {listing(listed.index[other])}"
            " have other sizes here. If you only removed cells, delete the column 'cells'."
        )


def name_clusters(clusters: pd.Series, table: pd.DataFrame) -> pd.Series:
    """Give each cell the name of its cluster.

    Parameters
    ----------
    clusters
        The cluster of each cell.
    table
        Columns ``cluster`` and ``cell_type``, as in :func:`cluster_sheet`. Every cluster needs a
        row. Several may share a name, and one with a blank name is "unlabelled".

    Examples
    --------
    >>> table = pd.DataFrame({"cluster": [0, 1], "cell_type": ["B", None]})
    >>> name_clusters(pd.Series([1, 0]), table).tolist()
    ['unlabelled', 'B']
    """
    clusters, names = clean_labels(clusters), names_by_cluster(table)
    _require_same_clustering(clusters, table)
    if missing := sorted(set(clusters.dropna()) - set(names.index)):
        raise InputError(
            f"The table of names has no row for the clusters {listing(missing)}. "
            "Add them, with a blank name for those that stay unlabelled."
        )
    if names.isna().all():
        raise InputError("No cluster has a name yet. Fill in the column 'cell_type'.")
    return clusters.map(names).fillna(UNLABELLED).astype("category").rename("cell_type")
