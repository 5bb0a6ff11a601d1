"""Commands.

Wall-clock time and peak memory of each command with its default settings, start-up included, once
its routines have been compiled. The cells are simulated, have 16 markers, and are read from and
written to h5ad. `cisi cells` stands with the image steps above.
"""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from anndata import AnnData

from benchmarks.measuring import CISI, Row, cost, run_measured
from cisi_helpers.datasets import simulate_imc_cells
from cisi_helpers.io import write_cells
from cisi_helpers.io.panels import read_panel
from cisi_helpers.sensing import costain

HEADINGS = ("Command", "20,000 cells", "200,000 cells")


def _costs(n_cells: int, folder: Path) -> dict[str, str]:
    cells = simulate_imc_cells(n_cells, images_per_tissue=n_cells // 10_000, random_state=5)
    table, slide, panel = folder / "cells.h5ad", folder / "slide.h5ad", folder / "panel"
    write_cells(cells, table)
    costs = {"design": cost(CISI, "design", table, "--out", panel)}
    truth, composites = costain(cells.to_df(), read_panel(panel).barcodes, "conjugate error", 0)
    channels = pd.concat([composites, truth.add_prefix("GT_")], axis=1).astype(np.float32)
    write_cells(AnnData(channels, obs=cells.obs), slide)
    for name, arguments, out in [
        ("calibrate", [slide, "--panel", panel], "calibrated"),
        ("decode", [slide, "--panel", panel], "decoded.h5ad"),
        ("cluster", [table], "clusters.h5ad"),
        ("annotate", [table], "types.h5ad"),
        ("spatial", [table], "spatial"),
    ]:
        costs[name] = cost(CISI, name, *arguments, "--out", folder / out)
    return costs


def measure() -> Iterator[Row]:
    yield Row("`cisi --help`", f"{min(run_measured([CISI, '--help'])[0] for _ in range(5)):.2f} s")
    yield Row("`cisi data`", cost(CISI, "data"))
    with tempfile.TemporaryDirectory() as one, tempfile.TemporaryDirectory() as other:
        small, large = _costs(20_000, Path(one)), _costs(200_000, Path(other))
    for name in small:
        yield Row(f"`cisi {name}`", small[name], large[name])
