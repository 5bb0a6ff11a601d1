"""`cisi design` and `cisi decode` on simulated images, with a briefly trained panel."""

import shutil
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
import tifffile

from cisi_helpers import datasets, imaging, io
from cisi_helpers.cli.main import main
from cisi_helpers.errors import InputError
from cisi_helpers.io.images import pyramid
from cisi_helpers.pipeline import Settings, decode_images, decoding, training, training_set
from tests.pipeline.test_imc import write_mcd

PROTEINS = ["CD3", "CD68", "PanKRT", "SMA", "Ki67"]
SHARES = [[0.5, 0, 1, 0, 0], [0.5, 0.5, 0, 0, 0], [0, 0.5, 0, 1, 0], [0, 0, 0, 0, 1]]
METALS = "Nd142,Sm147,Er166,Yb172"


@pytest.fixture(scope="module")
def fields():
    return datasets.simulate_fields(6, (144, 176))


@pytest.fixture(scope="module")
def write(save):
    def write_image(path, image, pixel_size=1.0):
        pixels = np.array(list(image.values()))
        return save(path, pixels, image, (pixel_size,) * (pixels.ndim - 1) if pixel_size else ())

    return write_image


@pytest.fixture(scope="module")
def project(tmp_path_factory, fields, write):
    """Four training images of two patients, the masks of all fields, and the panel."""
    folder = tmp_path_factory.mktemp("project")
    (folder / "masks").mkdir()
    for name, field in zip("cdefab", fields, strict=True):
        tifffile.imwrite(folder / f"masks/{name}.tif", field.mask)
        if name not in "ab":
            write(folder / f"training/{name}.ome.tif", field.image)
    (folder / "samples.csv").write_text("image,patient\nc,1\nd,1\ne,2\nf,2\n")
    pd.DataFrame(SHARES, [f"CISI_{n}" for n in "1234"], PROTEINS).to_csv(folder / "A.csv")
    words = ["design", folder / "training", "--out", folder / "panel"]
    words += ["--samples", folder / "samples.csv", "--markers", ",".join(PROTEINS)]
    words += ["--metals", METALS, "--barcodes", folder / "A.csv", "--effort", 0.01, "--no-report"]
    with pytest.raises(SystemExit, match="0"):
        main(list(map(str, words)))
    return folder


@pytest.fixture(scope="module")
def panel(project):
    return io.read_panel(project / "panel")


@pytest.fixture(scope="module")
def composites(fields, panel):
    """Two fields that the panel has not seen, with each ion sent to one of its channels."""
    rng, images = np.random.default_rng(0), {}
    for name, field in zip("ab", fields[4:], strict=True):
        ions = sum(rng.multinomial(field.image[p], shares) for p, shares in panel.barcodes.items())
        channels = dict(zip(panel.barcodes.index, np.float32(ions).transpose(2, 0, 1), strict=True))
        images[name] = channels | {"HH3": np.float32(field.image["HH3"])}
    return images


@pytest.fixture
def decode(tmp_path, project, panel, write):
    """Decode some images with the true masks, and by default without adapting."""

    def run(images, chosen=panel, pixel_size=1.0, adapt=False, context=None, **settings):
        for name, image in images.items():
            write(tmp_path / f"slide/{name}.ome.tif", image, pixel_size)
        settings = Settings(**{"masks": project / "masks"} | settings)
        folders = tmp_path / "slide", chosen, tmp_path / "out"
        return decode_images(*folders, settings, adapt=adapt, context=context)

    return run


def read(path):
    (image,) = io.find_images(path).images
    return dict(zip(image.channels, image.read().squeeze(), strict=True))


def assert_decoded(path, expected):
    found = read(path)
    for protein in PROTEINS:
        np.testing.assert_allclose(found[protein], expected[protein], rtol=0.01, atol=1e-3)


def test_the_panel_records_its_training_images(panel, project):
    assert list(panel.barcodes) == PROTEINS
    assert (list(panel.image_decoder.context), panel.image_decoder.pixel_size) == (["HH3"], 1)
    assert "subjects" in " ".join(panel.notes)
    assert not list(project.glob("*.unfinished"))


def test_the_command_writes_proteins_and_their_cells(
    cisi, tmp_path, project, panel, fields, composites, write
):
    for name, image in composites.items():
        by_metal = {panel.metals.get(c, c) + "Di" * (c != "HH3"): image[c] for c in reversed(image)}
        write(tmp_path / f"slide/{name}.ome.tif", by_metal | {"CD3": image["HH3"] + 0.1})
    (tmp_path / "slide/broken.tif").write_bytes(b"II*\0")
    out = tmp_path / "out"
    words = "decode", tmp_path / "slide", "--panel", project / "panel", "--out", out
    outcome = cisi(*words, report=True)
    assert "broken.tif" in (out / "report.html").read_text(encoding="utf-8")
    assert outcome.status == 1 and "broken.tif" in outcome.output

    cells, decoded = io.read_cells(out / "cells.h5ad"), read(out / "a.ome.tif")
    assert list(decoded) == list(cells.var_names) == [*PROTEINS, "HH3", "GT_CD3"]
    assert list(cells.var_names[~cells.var["decoded"]]) == ["Ki67", "HH3", "GT_CD3"]
    assert np.array_equal(decoded["GT_CD3"], composites["a"]["HH3"] + 0.1)
    assert io.find_images(out / "a.ome.tif").images[0].pixel_size == (1, 1)
    assert set(cells.obs["panel_fit"]) == {"fits"} and cells.obs["unfamiliar"].mean() < 0.2
    assert len(pd.read_csv(out / "conjugates.csv")) == np.count_nonzero(panel.barcodes)
    assert "broken.tif" in cells.uns["left_out"]

    mask, ours = tifffile.imread(out / "cells_masks/a.tiff"), cells[cells.obs["image"] == "a"]
    measured = imaging.quantify(np.array(list(decoded.values())), mask)
    np.testing.assert_allclose(ours.X, measured.X, rtol=1e-5)
    truth = imaging.quantify(np.array([fields[4].image[p] for p in PROTEINS]), mask).X
    assert min(np.corrcoef(truth[:, k], ours.X[:, k])[0, 1] for k in range(5)) > 0.8


def test_tiles_leave_no_seams(decode, panel, composites):
    odd = {channel: plane[:130, :163] for channel, plane in composites["a"].items()}
    result = decode({"a": odd}, pixel_size=0.9, masks=None, tile_size=80)
    assert_decoded(result.images["a"], panel.image_decoder.predict(odd))
    assert not (result.masks.parent / "conjugates.csv").exists()


def test_each_level_of_the_pyramid_halves_the_one_before(decode, composites, monkeypatch):
    monkeypatch.setattr(pyramid, "TILE", 16)
    image = composites["a"] | {"α <&> β": composites["a"]["HH3"]}
    with tifffile.TiffFile(decode({"a": image}, tile_size=112).images["a"]) as tiff:
        levels = [level.asarray() for level in tiff.series[0].levels]
        channels = ElementTree.fromstring(tiff.ome_metadata).findall(".//{*}Channel")
    assert [channel.get("Name") for channel in channels] == [*PROTEINS, "HH3", "α <&> β"]
    assert levels[-1].shape == (7, 9, 11)
    for depth, level in enumerate(levels):
        blocks = levels[0].reshape(7, 144 >> depth, 2**depth, 176 >> depth, 2**depth)
        np.testing.assert_allclose(level, blocks.mean(axis=(2, 4)), rtol=0.02, atol=1e-3)


def test_a_stack_is_decoded_plane_by_plane(decode, tmp_path, panel, fields, composites):
    stack = {c: np.array([plane, plane, plane, 2 * plane]) for c, plane in composites["a"].items()}
    np.save(tmp_path / "mask.npy", np.array([fields[4].mask] * 4))
    result = decode({"a": stack}, masks=tmp_path / "mask.npy")
    assert result.cells.obsm["spatial"].shape[1] == 3
    expected = panel.image_decoder.predict({c: planes[3] for c, planes in stack.items()})["CD3"]
    np.testing.assert_allclose(read(result.images["a"])["CD3"][3], expected, rtol=0.01, atol=1e-3)


def test_an_mcd_is_read_by_its_metals(tmp_path, panel, composites):
    metals = [f"{metal[:2]}({metal[2:]})" for metal in [*panel.metals, "Yb176"]]
    pixels, labels = np.array(list(composites["a"].values())), ["CD45_mix", "b", "c", "d", "HH3"]
    path = write_mcd(tmp_path / "run.mcd", [(pixels, pixels[0].size)], metals, labels)
    result = decode_images(path, panel, tmp_path / "out", adapt=False)
    filtered = {channel: imaging.clip_hot_pixels(p) for channel, p in composites["a"].items()}
    assert_decoded(result.images["run_001"], panel.image_decoder.predict(filtered))


def test_a_codex_run_is_stitched_and_loses_its_blanks(tmp_path, panel):
    raw = datasets.simulate_acquisition((1, 2), (1, 96, 112), overlap=0.25)
    datasets.write_codex_folder(raw, tmp_path / "run")
    renamed = dict(zip(["B220", "CD4", "CD8a", "CD3"], panel.barcodes.index, strict=True))
    names = [renamed.get(name, name) for cycle in raw.channel_names for name in cycle]
    study = io.find_images(tmp_path / "run", channels=names, pixel_size=1.0)
    options = {"context": ["DRAQ5"], "adapt": False, "raw": True}
    result = decode_images(study, panel, tmp_path / "out", Settings(tile_size=112), **options)
    decoded = read(*result.images.values())
    assert list(decoded) == [*PROTEINS, "DRAQ5", "CD45", "F4/80"]
    assert decoded["CD3"].shape == tifffile.imread(next(result.masks.iterdir())).shape
    assert decoded["CD3"].shape[1] > 190
    by_pixel, by_cell = result.cells.to_df()["CD45"], result.composites.to_df()["CD45"]
    np.testing.assert_allclose(by_pixel, by_cell, rtol=0.05)


def test_a_tiny_image_without_cells_is_decoded_too(decode, panel, composites):
    tiny = {
        channel: plane[:5, :9] * (channel != "HH3") for channel, plane in composites["a"].items()
    }
    result = decode({"a": composites["a"], "tiny": tiny}, masks=None)
    assert not result.failed and result.cells.uns["images"].loc["tiny", "n_cells"] == 0
    assert_decoded(result.images["tiny"], panel.image_decoder.predict(tiny))


def test_swapped_channels_are_swapped_back(decode, composites):
    one, other = "CISI_1", "CISI_4"
    right = decode(composites, adapt=True).cells.to_df()
    swapped = {n: image | {one: image[other], other: image[one]} for n, image in composites.items()}
    cells = decode(swapped, adapt=True).cells
    assert set(cells.obs["panel_fit"]) == {"swapped channels"}
    assert cells.to_df().corrwith(right).min() > 0.999


def test_another_unit_comes_out_in_that_unit(decode, composites):
    right = decode(composites, adapt=True).cells.to_df()
    brighter = {n: {c: 100 * plane for c, plane in i.items()} for n, i in composites.items()}
    found = decode(brighter, adapt=True).cells.to_df()
    assert found.corrwith(right).min() > 0.95
    np.testing.assert_allclose(found.mean(), 100 * right.mean(), rtol=0.25)


@pytest.mark.parametrize("transform", [np.positive, np.arcsinh])
def test_only_whole_numbers_are_known_to_be_raw(tmp_path, composites, write, transform):
    path = write(tmp_path / "a.ome.tif", {c: transform(p) for c, p in composites["a"].items()})
    (image,) = io.find_images(path).images
    assert decoding._is_untransformed(image, np.array([170, 3])) == (transform is np.positive)


def test_a_missing_pixel_outside_the_cells_fails_its_image_alone(decode, fields, composites):
    damaged = composites["a"]["CISI_1"].copy()
    damaged[*np.argwhere(fields[4].mask == 0)[0]] = np.nan
    result = decode(composites | {"a": composites["a"] | {"CISI_1": damaged}})
    assert result.failed == {"a": "There are missing or infinite pixels in 'CISI_1'."}
    assert list(result.images) == list(result.cells.obs["image"].cat.categories) == ["b"]
    assert [mask.name for mask in result.masks.iterdir()] == ["b.tiff"]


def test_an_interrupted_run_resumes_unless_the_decoder_differs(
    tmp_path, project, panel, composites, write, monkeypatch
):
    image, calls, store = write(tmp_path / "a.ome.tif", composites["a"]), [], decoding._store_tile
    arguments = image, panel, tmp_path / "out", Settings(masks=project / "masks", tile_size=96)
    monkeypatch.setattr(decoding, "_store_tile", lambda *given: calls.append(store(*given)))
    with monkeypatch.context() as patch:
        patch.setattr(pyramid, "write_pyramid", lambda *_: 1 / 0)
        for adapt in (False, True):
            with pytest.raises(ZeroDivisionError):
                decode_images(*arguments, adapt=adapt)
    assert len(calls) == 8 and not (tmp_path / "out").exists()
    result = decode_images(*arguments)
    assert len(calls) == 8 and not (tmp_path / "out.unfinished").exists()
    assert_decoded(result.images["a"], result.panel.image_decoder.predict(composites["a"]))


def test_dask_workers_decode_as_threads_do(tmp_path, project, panel, composites, write):
    from distributed import LocalCluster

    image, settings = write(tmp_path / "a.ome.tif", composites["a"]), Settings(tile_size=96)
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp"}
    with LocalCluster(n_workers=1, processes=False, **options) as cluster:
        address = cluster.scheduler_address
        result = decode_images(image, panel, tmp_path / "out", settings, scheduler=address)
    assert_decoded(result.images["a"], result.panel.image_decoder.predict(composites["a"]))


def test_hot_pixels_are_treated_as_in_training(decode, tmp_path, panel, fields, composites, write):
    raw = {"CD3_Er170": fields[0].image["CD3"].copy(), "DNA1_Ir191": fields[0].image["HH3"]}
    raw["CD3_Er170"][70, 70] = 5000
    found = training_set(write(tmp_path / "raw.ome.tif", raw), tmp_path / "panel")
    assert found.context == ["DNA1_Ir191"] and found.images["raw"]["CD3_Er170"].max() < 500

    hot = composites["a"] | {"CISI_1": composites["a"]["CISI_1"].copy()}
    hot["CISI_1"][70, 70] = 5000
    result = decode({"a": hot}, replace(panel, hot_pixels=found.hot_pixels))
    filtered = {channel: imaging.clip_hot_pixels(plane) for channel, plane in hot.items()}
    assert_decoded(result.images["a"], panel.image_decoder.predict(filtered))


def test_composites_are_never_segmented_on(decode, panel, composites):
    label = f"CD45_CD3_{panel.metals['CISI_1']}"
    image = {label if c == "CISI_1" else c: plane for c, plane in composites["a"].items()}
    assert "Nuclei: 'HH3'. Membranes: none." in decode({"a": image}, masks=None).notes
    with pytest.raises(InputError, match="not segmented on composites"):
        decode({}, masks=None, membrane=[label])


def test_a_context_of_another_name_must_be_named(decode, panel, composites):
    image = {"Histone" if c == "HH3" else c: plane for c, plane in composites["a"].items()}
    with pytest.raises(InputError, match=r"missing: 'HH3'.*`context=`"):
        decode({"a": image})
    result = decode({}, context=["Histone"])
    assert_decoded(result.images["a"], panel.image_decoder.predict(composites["a"]))


@pytest.mark.parametrize(
    ("image", "options", "message"),
    [
        ("lacking", [], "missing: 'CISI_2 or"),
        ("unscaled", [], "Pass --pixel-size"),
        ("sound", ["--pixel-size", 0.5], "learnt from pixels of 1 µm"),
        ("oblong", [], "must be square"),
        ("dark", ["--cell-diameter", 8], "No cell was found"),
        ("sound", ["--panel", Path(__file__).parents[1] / "cli/panel_version_1"], "only cells"),
        ("sound", ["--interval", 0.9, "--run", "image"], "leave out --interval, --run"),
        ("sound", ["--context", "1,2"], "must name 1 channel"),
        ("sound", ["--context", "CISI_1"], "two of the panel's channels"),
    ],
)
def test_what_cannot_be_decoded_is_named(
    cisi, tmp_path, project, composites, save, image, options, message
):
    planes = composites["a"].copy()
    if image == "lacking":
        del planes["CISI_2"]
    scale = {"unscaled": (), "oblong": (1, 2)}.get(image, (1, 1))
    pixels = np.array(list(planes.values())) * (image != "dark")
    path, out = save(tmp_path / "a.ome.tif", pixels, planes, scale), tmp_path / "out"
    outcome = cisi("decode", path, "--panel", project / "panel", "--out", out, *options)
    assert outcome.status == 1 and message in outcome.output
    assert [path.name for path in tmp_path.iterdir()] == ["a.ome.tif"]


def test_a_steinbock_project_with_intensities_stays_a_table(cisi, tmp_path, project, composites):
    shutil.copytree(project / "training", tmp_path / "steinbock/img")
    table = pd.DataFrame({c: plane[::8, ::8].ravel() + 1 for c, plane in composites["a"].items()})
    io.write_table(
        table.rename_axis("Object"), tmp_path / "steinbock/intensities/a.csv", index=True
    )
    words = ["decode", tmp_path / "steinbock", "--panel", project / "panel", "--no-adapt", "--raw"]
    assert cisi(*words, "--out", tmp_path / "proteins.csv").status == 0
    assert io.read_cells(tmp_path / "proteins.csv").n_obs == len(table)
    outcome = cisi(*words, "--out", tmp_path / "out", "--segment")
    assert "is a cell table, so leave out --segment. For its images" in outcome.output


def test_large_training_images_give_crops_where_the_cells_are(tmp_path, fields, write, monkeypatch):
    monkeypatch.setattr(training, "_MOST_PIXELS", 3 * 32 * 32 + 100)
    monkeypatch.setattr(training, "_CROP", 32)
    rows, columns = np.indices(fields[0].mask.shape, np.uint16)
    np.save(tmp_path / "mask.npy", fields[0].mask * (rows >= 96) * (columns < 64))
    image = write(tmp_path / "a.ome.tif", {"row": rows, "column": columns}, 0.5)
    found = training_set(image, tmp_path / "panel", Settings(masks=tmp_path / "mask.npy"))
    crops = found.images["a"]
    assert found.context == [] and crops["row"].shape == (96, 32)
    assert crops["row"].min() >= 96 and crops["column"].max() < 64
    assert (np.diff(crops["row"].reshape(3, 32, 32), axis=1) == 1).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--markers", "CD3,CD99"], "'CD99'"),
        (["--markers", "CD3,CD4,HH3"], "choose another --context"),
        (["--uncompressed", "hh3"], "choose another --context"),
        (["--markers", "none"], "no protein to barcode"),
        (["--context", "DAPI"], "'DAPI'"),
        (["--subject", "patient"], "leave out --subject"),
        (["--compensate"], "Leave out --compensate"),
        (["--channel-names", "DNA,CD3"], "--channel-names names 2"),
    ],
)
def test_a_mistake_in_a_design_is_named(cisi, tmp_path, project, options, message):
    words = ["design", project / "training/c.ome.tif", "--masks", project / "masks"]
    outcome = cisi(*words, "--out", tmp_path / "panel", *options)
    assert outcome.status == 1 and message in outcome.output
    assert not list(tmp_path.iterdir())


def test_every_marker_that_is_named_gets_a_barcode(cisi, tmp_path, project, fields, write):
    image = fields[0].image
    write(tmp_path / "c.ome.tif", image | {"DNA1": image["HH3"], "Ba138": image["CD68"]})
    words = ["design", tmp_path / "c.ome.tif", "--masks", project / "masks", "--effort", 0.01]
    words += ["--markers", "CD3,SMA,HH3,Ba138", "--channels", 3, "--out", tmp_path / "panel"]
    assert cisi(*words).status == 0
    assert set(io.read_panel(tmp_path / "panel").barcodes) == {"CD3", "SMA", "HH3", "Ba138"}


def test_training_images_must_share_a_scale(tmp_path, fields, write):
    for size in (0.5, 1.0):
        write(tmp_path / f"images/{size}.ome.tif", fields[0].image, size)
    with pytest.raises(InputError, match="images of one scale"):
        training_set(tmp_path / "images", tmp_path / "panel")
