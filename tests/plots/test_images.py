import io

import numpy as np
import pandas as pd

from cisi_helpers.plots.tissue import image_panels, overlay, painted_cells

MASK = np.array([[0, 2, 2], [7, 7, 40]])


def test_values_are_painted_by_label():
    figure = painted_cells(MASK, {"$a^$": pd.Series([5.0, 3.0], ["40", "2"])}, "Title")
    painted = figure.axes[0].images[0].get_array().filled(-1)
    assert painted.tolist() == [[-1, 3, 3], [-1, -1, 5]]
    figure.savefig(io.BytesIO())


def test_outlines_follow_the_borders_and_a_flat_image_is_drawn():
    flat = np.ones(MASK.shape)
    figure = image_panels({"a": flat, "b": overlay(flat, MASK)}, "Title", {"b": MASK}, 0.5)
    assert not figure.axes[0].lines
    sides = figure.axes[1].lines[0].get_xydata().reshape(-1, 3, 2)[:, :2].tolist()
    assert len(sides) == 5
    assert [[0.5, -0.5], [0.5, 0.5]] in sides
    figure.savefig(io.BytesIO())
