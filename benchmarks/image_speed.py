"""Speed of the image decoder.

Default settings, on the 44 training fields of breast tissue (11.5 million pixels), for 16 proteins
in 6 channels. Fitting includes compilation. Large images repeat a held-out field. The peer is the
paper's lasso on smoothed pixels, with our solver, which is faster and far less accurate.
CombPlex needs a GPU, and was not run. Memory is what NumPy holds at most, beside the input and the
result. The processor matters: this one has AVX2 but not AVX-512, and another with 2 cores designed
and fitted in half the time.
"""

import time
import tracemalloc
from collections.abc import Iterator

import numpy as np

from benchmarks.decoded_images import (
    BREAST_16,
    best_lasso,
    by_lasso,
    cells,
    stain,
    titrated,
    with_masks,
)
from benchmarks.measuring import Row, seconds
from cisi_helpers import sensing


def measure() -> Iterator[Row]:
    training, unseen = titrated(BREAST_16)
    images, start = [field.image for field in training], time.perf_counter()
    barcodes = sensing.design_barcodes(images, 6)
    yield Row("`design_barcodes`", f"{time.perf_counter() - start:.0f} s")
    decoder = sensing.ImageDecoder(barcodes, ["nuclei"])
    yield Row("`fit`", f"{seconds(lambda: decoder.fit(images), 1):.0f} s")

    field, lasso = stain(unseen[0].image, barcodes, "another slide"), best_lasso(images, barcodes)
    yield Row("First `predict`, 512 x 512", f"{seconds(lambda: decoder.predict(field), 1):.2f} s")
    known = cells(images[:12], with_masks(training[:12]), barcodes.columns)
    failed, protein = barcodes.copy(), known.loc[:, (barcodes > 0).sum() > 1].mean().idxmax()
    failed.loc[failed[protein].idxmax(), protein] = 0
    found = sensing.FitCheck(barcodes).fit(known).account(sensing.compress(known, failed))
    adapted = found.adapt_images(decoder)
    for repeats in 1, 4, 8:
        image = {name: np.tile(plane, (repeats, repeats)) for name, plane in field.items()}
        size, jobs = 512 * repeats, (decoder.predict, adapted.predict, lambda i: by_lasso(lasso, i))
        ours, with_slide, peer = (
            size**2 / seconds(lambda j=j, i=image: j(i), 2) / 1e6 for j in jobs
        )
        tracemalloc.start()
        result = sum(plane.nbytes for plane in decoder.predict(image).values())
        memory = (tracemalloc.get_traced_memory()[1] - result) / 1e6
        tracemalloc.stop()
        what = f"`predict`, {size:,} x {size:,}: million pixels a second"
        yield Row(
            what,
            f"{ours:.1f} ({with_slide:.1f} around a dead conjugate), in {memory:.0f} MB",
            f"{peer:.1f}",
        )
