"""The chapters' default route: the authors' evaluation file, here from a server on loopback."""

import hashlib
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from scipy import sparse

from cisi_helpers.book.sources import chapter_paths, records, run_chapter
from cisi_helpers.datasets import published_barcodes, simulate_imc_cells
from cisi_helpers.sensing import costain

POINT_AT_OUR_SERVER = """
from cisi_helpers.datasets.real import downloads as _downloads
_files = _downloads.DOWNLOADS["cisi-imc-evaluation"].files
_files["cisi-imc/evaluation_sce_demo.h5ad"] = {url!r}
_downloads.CHECKSUMS["cisi-imc/evaluation_sce_demo.h5ad"] = {checksum!r}
"""


def write_untidy_evaluation(path):
    """Simulated cells in the authors' layout: sparse, shuffled, with other types of channel."""
    cells = simulate_imc_cells(900, 3, 1)
    truth, composites = costain(cells.to_df(), published_barcodes(), "shot noise", 0)
    table = pd.concat([truth.add_prefix("GT_"), composites], axis=1)
    table = table.assign(DNA1=9.0, ArAr80=np.nan, CD3=1.0, GT_CD45=2.0)
    kinds = 16 * ["GT"] + 8 * ["CISI"] + ["DNA", None, "segmentation", "GT"]
    var = pd.DataFrame({"channel_type": pd.Categorical(kinds)}, table.columns)
    obs = cells.obs[["image", "subject"]].set_axis(["sample_id", "core_id"], axis=1)
    whole = AnnData(sparse.csr_matrix(table), obs.assign(ObjectNumber=np.arange(900) % 300), var)
    rng = np.random.default_rng(0)
    whole[rng.permutation(900), rng.permutation(28)].copy().write_h5ad(path)


@pytest.fixture
def serve(real_data, tmp_path, monkeypatch):
    """Offer the file, and make the chapters' kernels ask for ``name`` in place of the real one."""
    monkeypatch.setenv("CISI_DATA", str(real_data("cisi-imc").parent))
    monkeypatch.setenv("CISI_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    write_untidy_evaluation(tmp_path / "evaluation.h5ad")
    content = (tmp_path / "evaluation.h5ad").read_bytes()
    checksum = "git-blob:" + hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()
    monkeypatch.delenv("CISI_OFFLINE")
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

        def point_at(name):
            startup = tmp_path / "ipython" / "profile_default" / "startup"
            startup.mkdir(parents=True)
            url = f"http://127.0.0.1:{server.server_port}/{name}"
            (startup / "server.py").write_text(
                POINT_AT_OUR_SERVER.format(url=url, checksum=checksum)
            )

        yield point_at
        server.shutdown()


@pytest.mark.parametrize("number", ["05", "06"])
def test_a_chapter_downloads_and_decodes_the_measured_composites(number, serve, tmp_path):
    serve("evaluation.h5ad")
    notebook = run_chapter(*chapter_paths([number]), tmp_path, quick=True)
    assert "measured on the instrument" in next(records(notebook.cells, "data"))
    assert not list(records(notebook.cells, "in_place_of"))
    (claims,) = records(notebook.cells, "claims")
    assert not any(claim["simulated"] for claim in claims)
    if number == "05":  # channels that were matched wrongly would not decode
        assert claims[0]["verdict"] == "reproduced"


def test_a_failed_download_is_stated_at_the_top_of_the_page(serve, tmp_path):
    serve("gone.h5ad")
    notebook = run_chapter(*chapter_paths(["05"]), tmp_path, quick=True)
    assert "holds no measured composites" in next(records(notebook.cells, "data"))
    (claims,) = records(notebook.cells, "claims")
    assert "reproduced" not in {claim["verdict"] for claim in claims}
