"""Commands.

Wall-clock time and peak memory of each command with its default settings, start-up included, once
its routines have been compiled. The cells are simulated, have 16 markers, and are read from and
written to h5ad. Ours include a report, and `cisi decode` adapts; 0.2.0 did neither.
`cisi cells` stands with the image steps above. The images are simulated fields of 512 x 512
pixels, with 14 proteins for 6 channels. Their panel is designed with `--effort 0.1`, which shows
how the cost grows with the images, as the length of training does not depend on them.
"""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import tifffile
from anndata import AnnData

from benchmarks.measuring import BASELINE, CISI, Row, cost, run_measured
from cisi_helpers.datasets import simulate_fields, simulate_imc_cells
from cisi_helpers.io import read_panel, write_cells
from cisi_helpers.sensing import costain

HEADINGS = ("Command", "Ours", "Release 0.2.0")


def _costs(n_cells: int, folder: Path, baseline: bool) -> dict[str, str]:
    cells = simulate_imc_cells(n_cells, images_per_tissue=n_cells // 10_000, random_state=5)
    table, slide, panel = folder / "cells.h5ad", folder / "slide.h5ad", folder / "panel"
    write_cells(cells, table)
    costs = {"design": cost(CISI, "design", table, "--out", panel, baseline=baseline)}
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
        costs[name] = cost(CISI, name, *arguments, "--out", folder / out, baseline=baseline)
    return costs


def _write_images(folder: Path, images: list[dict[str, np.ndarray]], n_images: int) -> Path:
    folder.mkdir()
    for number in range(n_images):
        image = images[number % len(images)]
        scale = {"PhysicalSizeX": 1.0, "PhysicalSizeY": 1.0}
        metadata = {"axes": "CYX", "Channel": {"Name": list(image)}, **scale}
        pixels = np.array(list(image.values()), np.uint16)
        tifffile.imwrite(folder / f"{number}.ome.tif", pixels, metadata=metadata)
    return folder


def _image_costs(images: list[dict], n_images: int, folder: Path) -> dict[str, str]:
    training, panel = _write_images(folder / "training", images, n_images), folder / "panel"
    design = cost(CISI, "design", training, "--channels", 6, "--effort", 0.1, "--out", panel)
    barcodes, rng, mixed = read_panel(panel).barcodes, np.random.default_rng(0), []
    for image in images:
        ions = sum(rng.multinomial(image[name], shares) for name, shares in barcodes.items())
        channels = dict(zip(barcodes.index, np.moveaxis(ions, 2, 0), strict=True))
        mixed.append(channels | {"HH3": image["HH3"]})
    slides = _write_images(folder / "slides", mixed, n_images)
    decode = cost(CISI, "decode", slides, "--panel", panel, "--out", folder / "decoded")
    return {"design --effort 0.1": design, "decode": decode}


def measure() -> Iterator[Row]:
    sides = (False, True) if BASELINE else (False,)
    for words in ("--help", "data"):
        best = (min(run_measured([CISI, words], side)[0] for _ in range(5)) for side in sides)
        yield Row(f"`cisi {words}`", *(f"{seconds:.2f} s" for seconds in best))
    for n_cells in (20_000, 200_000):
        costs = []
        for side in sides:
            with tempfile.TemporaryDirectory() as folder:
                costs.append(_costs(n_cells, Path(folder), side))
        for name in costs[0]:
            yield Row(f"`cisi {name}`, {n_cells:,} cells", *(each[name] for each in costs))
    images = [field.image for field in simulate_fields(4, (512, 512))]
    for n_images in (4, 40):
        with tempfile.TemporaryDirectory() as folder:
            for name, ours in _image_costs(images, n_images, Path(folder)).items():
                yield Row(f"`cisi {name}`, {n_images} images", ours, *["cannot"] * bool(BASELINE))
