import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from matplotlib.colors import to_hex

from cisi_helpers.datasets import simulate_cohort
from cisi_helpers.errors import InputError
from cisi_helpers.plots import dot_rows, style, tissue


@pytest.fixture(scope="module")
def cells():
    return simulate_cohort(["control", "late"], n_cells=400, markers=False)


def test_each_cell_is_painted_at_its_position_in_its_colour(cells):
    picture = tissue.tissue_map(cells, "compartment", "Map").axes[0].images[0]
    left, right, bottom, top = picture.get_extent()
    pixels = picture.get_array()
    scale = np.array(pixels.shape[1::-1]) / [right - left, bottom - top]
    column, row = ((cells.obsm["spatial"][:400] - [left, top]) * scale).astype(int).T
    colours = style.category_colours(cells.obs["compartment"])
    painted = [to_hex(pixel / 255).upper() for pixel in pixels[row, column]]
    assert painted == [colours[name] for name in cells.obs["compartment"][:400]]


def test_numbers_get_a_colour_scale_and_a_lone_cell_is_drawn(cells):
    figure = tissue.tissue_map(cells[:401], np.linspace(0, 1, 401), "Map", label="Score")
    assert figure.axes[-1].get_ylabel() == "Score"
    assert figure.axes[1].images[0].get_array().max() == 1
    with pytest.raises(InputError, match="'elsewhere'"):
        tissue.tissue_map(cells, "cell_type", "Map", images=["elsewhere"])


def test_a_map_of_many_images_draws_twelve_from_all_conditions_and_subjects():
    number = np.arange(1000) // 10
    names = {"image": number, "subject": number // 10, "condition": number >= 80}
    obs = pd.DataFrame(names, np.arange(1000).astype(str)).astype(str)
    many = AnnData(obs=obs, obsm={"spatial": np.random.default_rng(0).random((1000, 2))})
    chosen = np.array(tissue.example_images(many), int)
    assert (chosen >= 80).sum() == 6
    assert len(set(chosen // 10)) == 6 + 2
    figure = tissue.tissue_map(many, "subject", "Map")
    assert figure.get_suptitle() == "Map (12 of 100 images)"
    assert len(figure.axes) == 12


def test_each_category_is_shown_where_it_is_commonest_even_if_it_is_one_cell(cells):
    marked = cells.copy()
    marked.obs["kind"] = np.where(np.arange(cells.n_obs) == 500, "rare", "usual")
    rare, usual = tissue.category_maps(marked, "kind", "Maps").axes
    assert rare.get_title() == f"rare\n{cells.obs['image'].iloc[500]}"
    shares = [(ax.images[0].get_array()[..., 0] == 0).mean() for ax in (rare, usual)]
    assert 0 < shares[0] < 0.01 < 0.3 < shares[1]


def test_dots_keep_their_values_rows_and_groups():
    a = pd.DataFrame({"m1": [1.0, 2], "m2": [3.0, 0]}, ["B", "T"])
    ax = dot_rows({"a": a, "b": 10 * a[["m1"]]}, "Title", "%", {("b", "T"): "q"}, ["m2"], 0.1).axes[
        0
    ]
    drawn = [line.get_xydata().round().tolist() for line in ax.lines]
    assert drawn == [[[1, 0], [3, 0], [2, 1], [0, 1]], [[10, 0], [20, 1]]]
    assert ax.collections[0].get_offsets()[:, 0].tolist() == [3, 0]
    assert ax.texts[0].get_position()[1] == ax.lines[1].get_ydata()[1]


def test_long_titles_of_maps_do_not_collide_and_keep_the_whole_condition():
    images = [f"Point23{number:02}_pt2003_20721_NORMAL_DUCT" for number in np.arange(600) // 50]
    obs = pd.DataFrame({"image": images, "condition": "Long-duration"}, np.arange(600).astype(str))
    many = AnnData(obs=obs, obsm={"spatial": np.random.default_rng(0).random((600, 2))})
    figure = tissue.tissue_map(many, "condition", "Map")
    figure.draw_without_rendering()
    boxes = [ax.title.get_window_extent() for ax in figure.axes]
    assert all(box.count_overlaps(boxes) == 1 for box in boxes)
    assert {ax.get_title().split("\n")[1] for ax in figure.axes} == {"Long-duration"}


def test_equal_dots_do_not_hide_one_another():
    [line] = dot_rows({"a": pd.DataFrame(0.0, ["B"], list("xyz"))}, "Title", "%").axes[0].lines
    assert len(set(line.get_ydata())) == 3
