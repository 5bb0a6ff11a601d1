"""The estimate of accuracy by number of channels.

The report of `cisi design` extends a panel's promise to other numbers of channels by
a rule of thumb, which the manual's page on reports gives. Here the panel has half as
many channels as proteins, and its estimates stand beside the promises of panels that were really
designed with fewer and with more. All are mean r with conjugate error, at half the default effort.
The rule was chosen on the first three tables. The independent check is the cells that `segment`
finds in every fourth field of the breast images.
"""

from collections.abc import Iterator

import numpy as np
from anndata import AnnData, concat

from benchmarks.measuring import Row
from cisi_helpers.datasets import breast_field_names, breast_fields, training_cells, two_spleens
from cisi_helpers.imaging import quantify, segment
from cisi_helpers.sensing import design_panel
from cisi_helpers.sensing.evaluation import estimate_by_channels

HEADINGS = ("Panel", "Estimated", "Designed")


def breast_cells() -> AnnData:
    tables = {}
    for field in breast_fields(fields=breast_field_names()[::4]):
        mask = segment(field.image.pop("HH3"), voxel_size=field.pixel_size)
        planes = np.array(list(field.image.values()))
        tables[field.name] = quantify(planes, mask, channel_names=list(field.image))
    return concat(tables, label="image", index_unique="/")


def measure() -> Iterator[Row]:
    imc = training_cells()
    for name, (cells, chosen, others) in {
        "CISI-IMC": (imc, 8, (6, 12)),
        "Spleens": (two_spleens(), 15, (11, 23)),
        "CISI-IMC, 16 times dimmer": (AnnData(imc.to_df() / 16, imc.obs), 8, (6, 12)),
        "Breast": (breast_cells(), 12, (9, 18)),
    }.items():
        panels = {count: design_panel(cells, count, effort=0.5) for count in (chosen, *others)}
        r = {count: panel.accuracy["conjugate error"].mean() for count, panel in panels.items()}
        panel, clean = panels[chosen], panels[chosen].accuracy["clean"].mean()
        curve = estimate_by_channels(panel.training, panel.barcodes, clean, r[chosen])
        for count in others:
            what = f"{name}: {count} channels, from {r[chosen]:.3f} with {chosen}"
            yield Row(what, f"{curve[count]:.3f}", f"{r[count]:.3f}")
