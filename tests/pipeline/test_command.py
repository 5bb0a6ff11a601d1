import numpy as np
import pandas as pd
import pytest
import tifffile

from cisi_helpers.datasets import published_barcodes, training_cells
from cisi_helpers.errors import InputError
from cisi_helpers.io import read_cells
from cisi_helpers.pipeline import Settings, cells_from_images, run
from cisi_helpers.sensing import compress


@pytest.mark.parametrize("suffix", ["h5ad", "csv"])
def test_the_table_and_the_masks_describe_the_same_cells(suffix, cisi, images, tissue, tmp_path):
    outcome = cisi("cells", images, "--out", tmp_path / f"cells.{suffix}", report=True)
    assert outcome.status == 0
    assert "Nuclei: 'DRAQ5'. Membranes: 'CD45'." in outcome.output
    cells = read_cells(tmp_path / f"cells.{suffix}")
    assert [*cells.var_names, "blank"] == tissue.channel_names
    assert cells.obs["blank"].mean() > 0
    assert cells.uns["spatial_unit"] == "µm"
    for name in "abc":
        mask = tifffile.imread(tmp_path / "cells_masks" / f"{name}.tiff")
        obs = cells.obs[cells.obs["image"] == name]
        assert mask.dtype == np.uint32
        assert len(obs) > 20
        np.testing.assert_array_equal(np.bincount(mask.ravel())[obs["label"]], obs["area"])
    assert {path.name for path in tmp_path.glob("[!.]*")} == {
        "cells_report.html",
        "cells_report_figures",
        "images",
        "cells_masks",
        f"cells.{suffix}",
    }


def test_cluster_accepts_the_table(cisi, tissue, save, tmp_path):
    save(tmp_path / "a.tif", np.tile(tissue.image, (2, 2)), tissue.channel_names)
    assert cisi("cells", tmp_path / "a.tif", "--out", tmp_path / "cells.csv").status == 0
    assert cisi("cluster", tmp_path / "cells.csv", "--out", tmp_path / "types.h5ad").status == 0
    assert len(read_cells(tmp_path / "types.h5ad")) == len(read_cells(tmp_path / "cells.csv"))


def test_decode_accepts_the_table(cisi, tissue, save, real_data, tmp_path):
    real_data("cisi-imc")
    proteins = training_cells().to_df().iloc[: tissue.mask.max() + 1]
    composites = compress(proteins, published_barcodes())
    painted = np.moveaxis(composites.to_numpy(np.float32)[tissue.mask], -1, 0)
    save(tmp_path / "a.tif", np.vstack([painted, tissue.image[:1]]), [*composites, "DNA1"])
    assert cisi("cells", tmp_path / "a.tif", "--out", tmp_path / "cells.h5ad").status == 0
    options = ("--panel", "published", "--method", "lasso", "--out", tmp_path / "proteins.h5ad")
    assert cisi("decode", tmp_path / "cells.h5ad", *options).status == 0
    cells, decoded = (read_cells(tmp_path / name) for name in ("cells.h5ad", "proteins.h5ad"))
    assert set(decoded.var_names) == {*proteins, "DNA1"}
    np.testing.assert_array_equal(decoded.obsm["spatial"], cells.obsm["spatial"])


def test_channels_in_another_order_or_spelling_are_matched_by_name(cisi, tissue, save, tmp_path):
    save(tmp_path / "in" / "a.tif", tissue.image[:3], ["DAPI", "HLA-DR", "CD3"])
    save(tmp_path / "in" / "b.tif", tissue.image[[2, 0, 1]], ["cd3", "dapi", "HLA DR"])
    save(tmp_path / "in" / "c.tif", tissue.image[:3], ["DAPI", "HLA-DR", "CD4"])
    outcome = cisi("cells", tmp_path / "in", "--out", tmp_path / "cells.h5ad")
    assert outcome.status == 1
    assert "'c': Only one of it and 'a' has 'CD4', 'CD3'" in outcome.output
    cells = read_cells(tmp_path / "cells.h5ad")
    np.testing.assert_array_equal(*(cells.X[cells.obs["image"] == name] for name in "ab"))


def test_a_modified_histone_is_not_the_nuclear_stain(cisi, tissue, save, tmp_path):
    save(tmp_path / "a.tif", tissue.image[[2, 0]], ["Phospho-Histone H3", "Histone H3"])
    outcome = cisi("cells", tmp_path / "a.tif", "--out", tmp_path / "cells.h5ad")
    assert "Nuclei: 'Histone H3'." in outcome.output


@pytest.mark.parametrize("damage", ["cut", "garbage", "nan"])
def test_a_damaged_image_is_named_and_the_rest_finish(damage, cisi, images, tissue, save, tmp_path):
    path, out = images / "b.ome.tif", tmp_path / "cells.h5ad"
    good = path.read_bytes()
    path.write_bytes(good[: len(good) // 2] if damage == "cut" else b"not a TIFF")
    if damage == "nan":
        pixels = tissue.image.astype(np.float32)
        pixels[3, 50:70] = np.nan
        save(path, pixels, tissue.channel_names)
    outcome = cisi("cells", images, "--out", out)
    assert outcome.status == 1
    assert "lacks these:\n'b" in outcome.output
    assert set(read_cells(out).obs["image"]) == {"a", "c"}
    path.write_bytes(good)
    outcome = cisi("cells", images, "--out", out)
    assert outcome.status == 0
    assert "Resumed" in outcome.output
    assert set(read_cells(out).obs["image"]) == {"a", "b", "c"}


def test_an_image_without_cells_is_named(cisi, images, tissue, save, tmp_path):
    noise = np.random.default_rng(0).poisson(20, (8, 90, 90)).astype(np.uint16)
    save(images / "glass.tif", noise, tissue.channel_names)
    outcome = cisi("cells", images, "--out", tmp_path / "cells.h5ad", "--compensate")
    assert outcome.status == 0
    assert "'glass': No cell was found" in outcome.output


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--nuclei", "Hoechst"], "'Hoechst'"),
        (["--channels", "A,B,C,D,E,F,G,H"], "--nuclei"),
        (["--channels", "A,B"], "8 channels"),
        (["--channels", "absent.txt"], "absent.txt"),
        (["--axes", "ZCYX"], "--axes"),
        (["--cell-diameter", "0.1"], "--cell-diameter"),
        (["--pixel-size", "nan"], "--pixel-size"),
        (["--hot-pixels", "yes"], "--hot-pixels"),
        (["--deconvolve", "1,2,3"], "--deconvolve"),
        (["--masks", "absent"], "absent"),
        (["--grid", "7"], "--grid"),
        (["--threads", "0"], "--threads"),
    ],
)
def test_a_mistake_is_named_and_results_survive(options, message, cisi, images, tmp_path):
    (tmp_path / "cells.csv").write_text("earlier")
    outcome = cisi("cells", images, "--out", tmp_path / "cells.csv", *options)
    assert outcome.status == 1
    assert message in outcome.output
    assert (tmp_path / "cells.csv").read_text() == "earlier"
    assert not (tmp_path / "cells_masks").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda mask: mask[1:], "(Z, Y, X)"),
        (lambda mask: np.uint8(255) * (mask % 7 == 1), "same value"),
        (lambda mask: mask / 7, "whole numbers"),
    ],
)
def test_an_unfit_mask_is_refused(change, message, cisi, tissue, save, tmp_path):
    save(tmp_path / "a.tif", tissue.image, tissue.channel_names)
    tifffile.imwrite(tmp_path / "a_mask.tif", change(tissue.mask))
    outcome = cisi("cells", tmp_path, "--masks", tmp_path, "--out", tmp_path / "cells.csv")
    assert outcome.status == 1
    assert message in outcome.output


def test_a_users_own_files_are_never_replaced(cisi, images, tmp_path):
    pd.DataFrame({"name": list("ABCDEFGH")}).to_csv(images / "markers.csv")
    assert "would replace" in cisi("cells", images, "--out", images / "markers.csv").output
    for folder in ("cells.csv.unfinished", "cells_masks"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "a.tiff").write_text("drawn by hand")
        assert folder in cisi("cells", images, "--out", tmp_path / "cells.csv").output
        assert (tmp_path / folder / "a.tiff").read_text() == "drawn by hand"


def test_our_own_masks_can_be_measured_again(cisi, images, tmp_path):
    out = tmp_path / "cells.h5ad"
    cisi("cells", images, "--out", out)
    first = read_cells(out)
    assert cisi("cells", images, "--out", out, "--masks", tmp_path / "cells_masks").status == 0
    pd.testing.assert_frame_equal(read_cells(out).to_df(), first.to_df())


@pytest.mark.parametrize("change", ["corrected", "added", "table"])
def test_a_users_corrections_stop_the_run_before_any_work(
    change, cisi, images, tmp_path, monkeypatch
):
    out, masks = tmp_path / "cells.csv", tmp_path / "cells_masks"
    assert cisi("cells", images, "--out", out).status == 0
    mask = tifffile.imread(masks / "a.tiff")
    path = {"corrected": masks / "a.tiff", "added": masks / "a_fixed.tiff", "table": out}[change]
    if change == "table":
        out.write_text(out.read_text() + "\n")
    else:
        tifffile.imwrite(path, np.where(mask == 1, 0, mask))
    theirs = path.read_bytes()
    with monkeypatch.context() as patch:
        patch.delattr(run, "workspace")
        outcome = cisi("cells", images, "--out", out)
    assert outcome.status == 1
    assert path.name in outcome.output
    if change == "corrected":
        assert f"--masks {masks}" in outcome.output
        assert cisi("cells", images, "--out", out, "--masks", masks).status == 0
        assert "a_1" not in read_cells(out).obs_names
    assert path.read_bytes() == theirs


def test_a_mask_that_is_corrected_during_a_run_survives(images, tmp_path):
    out, mask = tmp_path / "cells.csv", tmp_path / "cells_masks" / "a.tiff"
    cells_from_images(images, out)
    table = out.read_bytes()
    with pytest.raises(InputError, match="has been edited"):
        cells_from_images(
            images, out, Settings(membrane=[]), progress=lambda *_: mask.write_text("corrected")
        )
    assert (mask.read_text(), out.read_bytes()) == ("corrected", table)


@pytest.mark.parametrize("tile_size", [48, 1024])
@pytest.mark.parametrize(
    ("renumber", "message"),
    [
        (lambda labels: ((labels - 1) % 255 + 1).astype(np.uint8), "400 separate cells share 255"),
        (lambda labels: (labels - 1) % 200 + 1, "400 separate cells share 200"),
        (lambda labels: np.where(labels == 400, 1, labels), "have the label '1'"),
    ],
)
def test_cells_that_share_a_label_are_refused(renumber, message, tile_size, cisi, save, tmp_path):
    y, x = np.indices((160, 160))
    mask = renumber(y // 8 * 20 + x // 8 + 1) * (np.hypot(y % 8 - 3.5, x % 8 - 3.5) < 3)
    tifffile.imwrite(tmp_path / "labels.tif", mask)
    path = save(tmp_path / "a.tif", np.ones((1, 160, 160), np.uint8), ["CD3"])
    options = ("--masks", tmp_path / "labels.tif", "--tile-size", tile_size)
    outcome = cisi("cells", path, "--out", tmp_path / "cells.csv", *options)
    assert outcome.status == 1
    assert message in outcome.output


def test_a_long_cell_and_a_stray_pixel_are_no_shared_labels(cisi, tissue, save, tmp_path):
    mask = tissue.mask.copy()
    mask[50:53] = 5000
    mask[-1, -1] = mask[:20, :20].max()
    tifffile.imwrite(tmp_path / "labels.tif", mask)
    path = save(tmp_path / "a.tif", tissue.image[:1], ["CD3"])
    options = ("--masks", tmp_path / "labels.tif", "--tile-size", 48)
    assert cisi("cells", path, "--out", tmp_path / "cells.csv", *options).status == 0
