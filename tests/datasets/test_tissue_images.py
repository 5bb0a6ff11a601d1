import functools
import threading
from dataclasses import replace
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import tifffile
from scipy.ndimage import gaussian_filter
from skimage.segmentation import find_boundaries

from cisi_helpers import datasets
from cisi_helpers.datasets.real.downloads import DOWNLOADS
from cisi_helpers.errors import InputError


def test_only_the_chosen_fields_and_channels_are_downloaded(real_data, tmp_path, monkeypatch):
    originals, field = real_data("dcis"), datasets.breast_field_names()[3]
    monkeypatch.delenv("CISI_OFFLINE")
    monkeypatch.delenv("CISI_DATA", raising=False)
    monkeypatch.setenv("CISI_CACHE", str(tmp_path))
    handler = functools.partial(SimpleHTTPRequestHandler, directory=originals.parent)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        entry = DOWNLOADS["dcis"]
        urls = {path: f"http://127.0.0.1:{server.server_port}/{path}" for path in entry.files}
        monkeypatch.setitem(DOWNLOADS, "dcis", replace(entry, files=urls))
        [found] = datasets.breast_fields(["HH3", "Ki-67"], field)
        server.shutdown()
    assert {path.name for path in tmp_path.rglob("*.*")} == {"HH3.tif", "Ki67.tif"}
    assert (found.name, found.subject, list(found.image)) == (field, "pt1046", ["HH3", "Ki-67"])
    counts = tifffile.imread(originals / field / "HH3.tif")
    np.testing.assert_array_equal(found.image["HH3"], counts.reshape(512, 2, 512, 2).sum((1, 3)))


def test_the_breast_fields_are_of_52_patients(real_data):
    real_data("dcis")
    fields = datasets.breast_fields([])
    assert (len(fields), len({field.subject for field in fields})) == (58, 52)


def test_the_spleen_masks_lie_on_the_nuclei(real_data):
    real_data("imc-spleen")
    for field in datasets.spleen_fields("DNA1"):
        dna, cells = field.image["DNA1"], (field.mask > 0) & ~find_boundaries(field.mask)
        detail = dna - gaussian_filter(dna.astype(float), 3)
        shifted = [detail[np.roll(cells, shift, (0, 1))].mean() for shift in [(2, 0), (0, 2)]]
        assert detail[cells].mean() > max(*shifted, 0)
        assert field.mask.max() == len(np.unique(field.mask)) - 1


def test_an_unknown_name_is_refused_before_any_download():
    with pytest.raises(InputError, match=r"channels of dcis: 'CD99'.*'CD3'"):
        datasets.breast_fields("CD99")
    with pytest.raises(InputError, match=r"fields of imc-spleen: 'ROI001'.*'ROI002'"):
        datasets.spleen_fields(fields="ROI001")


def test_simulated_fields_repeat_and_put_proteins_in_their_places():
    [field], [again] = datasets.simulate_fields(1), datasets.simulate_fields(1)
    np.testing.assert_array_equal(field.image["COLI"], again.image["COLI"])
    in_nuclei = field.image["HH3"] > 8
    shares = {name: plane[in_nuclei].sum() / plane.sum() for name, plane in field.image.items()}
    assert shares["Ki67"] > 1.5 * max(in_nuclei.mean(), shares["CD3"], shares["COLI"])
    labels = field.mask.ravel()
    means = {
        n: np.bincount(labels, p.ravel()) / np.bincount(labels).clip(1)
        for n, p in field.image.items()
    }
    assert 0 < np.mean(means["FOXP3"] > 0.5) < 0.05 < np.mean(means["CD3"] > 0.5)
    assert means["CD3"][means["FOXP3"] > 0.5].mean() > 2 * means["CD3"].mean()
