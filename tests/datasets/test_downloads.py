import hashlib
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from cisi_helpers.datasets.real import downloads
from cisi_helpers.datasets.real.downloads import DOWNLOADS, Download, fetch, local_copy
from cisi_helpers.errors import DataUnavailableError

CONTENT = b"hello world\n"
SHA256 = f"sha256:{hashlib.sha256(CONTENT).hexdigest()}"
GIT_BLOB = "git-blob:3b18e512dba79e4c8300dd08aeb37f8e728b8dad"  # as `git hash-object` gives it


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.hits += 1
        self.send_response(404 if self.path == "/absent" else 200)
        self.send_header("Content-Length", str(len(CONTENT)))
        self.end_headers()
        self.wfile.write({"/cut": CONTENT[:5], "/changed": CONTENT.upper()}.get(self.path, CONTENT))

    def log_message(self, *_):
        pass


@pytest.fixture
def offer(tmp_path, monkeypatch):
    """Register the data set "demo" at an address on a loopback server."""
    monkeypatch.delenv("CISI_OFFLINE")
    monkeypatch.setenv("CISI_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("CISI_DATA", str(tmp_path / "data"))
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.hits = 0
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

        def register(route, checksum=SHA256):
            url = f"http://127.0.0.1:{server.server_port}/{route}"
            demo = Download("A demo", "Nobody", {"demo/file.txt": url})
            monkeypatch.setitem(downloads.CHECKSUMS, "demo/file.txt", checksum)
            monkeypatch.setattr(downloads, "DOWNLOADS", {"demo": demo})
            return server

        yield register
        server.shutdown()


@pytest.mark.parametrize("checksum", [SHA256, GIT_BLOB])
def test_a_file_is_downloaded_once_and_again_when_damaged(offer, checksum):
    server = offer("good", checksum)
    path = fetch("demo")["file.txt"]
    assert fetch("demo")["file.txt"].read_bytes() == CONTENT
    assert server.hits == 1
    path.write_bytes(b"damaged")
    assert fetch("demo")["file.txt"].read_bytes() == CONTENT


@pytest.mark.parametrize("route", ["cut", "changed", "absent"])
def test_a_bad_download_is_never_kept(offer, tmp_path, route):
    offer(route)
    with pytest.raises(DataUnavailableError, match=r"demo/file\.txt"):
        fetch("demo")
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_the_data_folder_comes_first_and_offline_means_no_request(offer, tmp_path, monkeypatch):
    server = offer("good")
    monkeypatch.setenv("CISI_OFFLINE", "1")
    with pytest.raises(DataUnavailableError, match="CISI_OFFLINE"):
        fetch("demo")
    copy = tmp_path / "data" / "demo" / "file.txt"
    copy.parent.mkdir(parents=True)
    copy.write_bytes(CONTENT)
    assert fetch("demo") == {"file.txt": copy}
    assert server.hits == 0


def test_the_command_lists_and_downloads(offer, cisi):
    offer("good")
    assert "demo (not downloaded)" in cisi("data").output
    assert "demo (ready)" in cisi("data", "--download").output
    mistake = cisi("data", "dem")
    assert mistake.status == 1
    assert "Choose from 'demo'" in mistake.output


def test_the_command_fails_when_a_download_does(offer, cisi):
    offer("absent")
    assert cisi("data", "demo").status == 1


@pytest.mark.parametrize(
    "name", ["cisi-imc", "control-spleens", "islets", "codex-tile", "dcis", "imc-spleen"]
)
def test_the_checksums_are_those_of_the_real_files(real_data, name):
    for relative in DOWNLOADS[name].files:
        assert real_data(relative).samefile(local_copy(relative))
