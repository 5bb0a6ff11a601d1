"""The book as built from the stored outputs: its files, and its pages in a browser."""

import html
import re
import shutil
import subprocess
import sys
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from urllib.parse import unquote, urlsplit

import nbformat
import numpy as np
import pandas as pd
import pytest
import yaml

from cisi_helpers import datasets, imaging, io, phenotyping, pipeline, sensing, spatial
from cisi_helpers.book import ROOT
from cisi_helpers.book.pages import COLAB_BRANCH, STUDENT_ARCHIVE, WHEEL
from cisi_helpers.book.sources import chapter_paths, has_tag, records, title_of
from cisi_helpers.cli.main import COMMANDS, app

PAGES = [
    path.relative_to(ROOT).with_suffix(".html").as_posix()
    for path in [*chapter_paths(), *ROOT.glob("book/*.md"), *ROOT.glob("book/reference/*.md")]
]
WIDTHS = {"phone": 390, "desktop": 1280}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    out = tmp_path_factory.mktemp("book") / "out"
    app(
        ["book", "--stored", "--repository", "lab/course", "--out", str(out)], standalone_mode=False
    )
    return out / "html"


@pytest.fixture(scope="module")
def pages(site):
    paths = [*site.glob("book/**/*.html"), *site.glob("notebooks/*.html")]
    return {path.relative_to(site).as_posix(): path.read_text(encoding="utf-8") for path in paths}


@pytest.fixture(scope="module")
def stored():
    return {path.stem: nbformat.read(path.with_suffix(".ipynb"), 4) for path in chapter_paths()}


def test_every_page_exists(pages):
    assert set(pages) == set(PAGES)


def test_the_contents_list_the_chapters_in_order():
    parts = yaml.safe_load((ROOT / "_toc.yml").read_text(encoding="utf-8"))["parts"]
    files = [entry.get("file", "") for part in parts for entry in part["chapters"]]
    assert [name for name in files if name.startswith("notebooks/")] == [
        f"notebooks/{path.stem}" for path in chapter_paths()
    ]


def test_links_lead_somewhere_and_nothing_loads_from_the_network(site, pages):
    by_path = {(site / name).resolve(): text for name, text in pages.items()}
    for path, text in by_path.items():
        for tag, address in set(re.findall(r'<(\w+)\s[^>]*?(?:href|src)="([^"]+)"', text)):
            link = urlsplit(html.unescape(address))
            if link.scheme:
                assert tag == "a" or link.scheme == "data", (path.name, address)
                continue
            target = (path.parent / unquote(link.path)).resolve() if link.path else path
            assert target.exists(), (path.name, address)
            if link.fragment and target in by_path:
                assert f'id="{link.fragment}"' in by_path[target], (path.name, address)


def test_each_chapter_has_its_number_figures_solutions_and_ways_to_run(pages, stored):
    for name, notebook in stored.items():
        page, cells = html.unescape(pages[f"notebooks/{name}.html"]), notebook.cells
        assert f"<h1>{int(name[:2])}. {title_of(notebook)}" in page
        n_pictures = len([*records(cells, "alt")]) + sum("![" in cell.source for cell in cells)
        assert len(re.findall(r'<img [^>]*src="../_images/', page)) == n_pictures
        assert page.count("Show the solution") == sum(has_tag(cell, "solution") for cell in cells)
        assert '"../book/running.html"><span class="std std-doc">How to run' in page
        assert 'href="https://github.com/lab/course"' in page
        assert f"mybinder.org/v2/gh/lab/course/HEAD?urlpath=lab/tree/notebooks/{name}.ipynb" in page
        assert f"/github/lab/course/blob/{COLAB_BRANCH}/notebooks/{name}.ipynb" in page


def test_every_claim_is_listed_with_the_disagreements_first(pages, stored):
    page = html.unescape(pages["book/reproduction.html"])
    claims = [c for n in stored.values() for some in records(n.cells, "claims") for c in some]
    claims = [claim for claim in claims if claim.get("of_paper", True)]
    verdicts = re.findall(r'data-verdict="([^"]+)"', page)
    assert sorted(verdicts) == sorted(claim["verdict"] for claim in claims)
    agrees = [verdict in ("reproduced", "holds in simulation") for verdict in verdicts]
    assert agrees == sorted(agrees)
    assert verdicts[0].startswith("differs")
    assert all(claim["what"] in page for claim in claims)
    assert "{count" not in page


def test_every_benchmark_is_shown_under_a_summary(pages):
    source = (ROOT / "book" / "benchmarks.md").read_text(encoding="utf-8")
    included = re.findall(r"\{include\} benchmarks/(\S+)", source)
    assert sorted(included) == sorted(path.name for path in ROOT.glob("book/benchmarks/*.md"))
    summary = pages["book/benchmarks.html"].partition('id="summary"')[2].partition("</table>")[0]
    assert summary.count('<a href="#') == source.count("| {") > 0


def test_every_command_has_an_example_and_its_options(pages):
    source = (ROOT / "book" / "commands.md").read_text(encoding="utf-8")
    page = pages["book/commands.html"]
    for name in COMMANDS:
        assert re.search(f"^cisi {name}", source, re.MULTILINE)
        assert "cisi-options" in page.partition(f'id="cisi-{name}"')[2].partition("</section>")[0]
    for option in ("--cell-part", "--no-forest"):
        assert page.count(option) == 1


def test_every_public_name_is_documented(pages):
    for package in (datasets, imaging, io, phenotyping, pipeline, sensing, spatial):
        for name in package.__all__:
            if callable(getattr(package, name)):
                assert re.search(rf'id="cisi_helpers\.\w+\.{name}"', pages["book/api.html"]), name


def test_a_downloaded_chapter_installs_the_package_before_it_imports_it(site, stored):
    for name, original in stored.items():
        notebook = nbformat.read(site / "_sources" / "notebooks" / f"{name}.ipynb", 4)
        nbformat.validate(notebook)
        install, *code = (cell for cell in notebook.cells if cell.cell_type == "code")
        assert "%pip install https://github.com/lab/course/archive/HEAD.zip" in install.source
        assert code == [cell for cell in original.cells if cell.cell_type == "code"]
        assert not any("](../book/" in cell.source for cell in notebook.cells)


def test_the_student_zip_has_all_to_start_with_and_no_answers(site, stored):
    with zipfile.ZipFile(site / STUDENT_ARCHIVE) as archive:
        assert archive.read("requirements.txt").decode().split() == [f"./{WHEEL}", "jupyterlab"]
        assert archive.read(WHEEL) == (site / WHEEL).read_bytes()
        for path in chapter_paths():
            assert f"({path.stem}.ipynb)" in archive.read("README.md").decode()
            student = nbformat.reads(archive.read(f"{path.stem}.ipynb").decode(), 4)
            nbformat.validate(student)
            install, *code = (cell for cell in student.cells if cell.cell_type == "code")
            assert f"%pip install ./{WHEEL}" in install.source
            ours = [cell for cell in stored[path.stem].cells if cell.cell_type == "code"]
            assert [c.source for c in code if c.source != "# Your answer"] == [
                c.source for c in ours if not has_tag(c, "solution")
            ]
            assert not any(
                cell.get("outputs") or has_tag(cell, "solution") for cell in student.cells
            )


def test_the_sites_wheel_works_away_from_the_checkout_and_packs_itself_again(site, tmp_path):
    with zipfile.ZipFile(site / WHEEL) as wheel:
        wheel.extractall(tmp_path)
        files = {entry.filename: entry.CRC for entry in wheel.infolist()}
    code = (
        "from pathlib import Path; from cisi_helpers.book import ROOT, pages, sources;"
        "assert ROOT == Path('cisi_helpers/_book').resolve(); print(len(sources.chapter_paths()));"
        "pages.write_wheel(Path('again.whl'))"
    )
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path)
    assert int(printed) == len(chapter_paths())
    with zipfile.ZipFile(tmp_path / "again.whl") as again:
        packed = {entry.filename: entry.CRC for entry in again.infolist()}
    assert set(packed) == set(files) >= {"cisi_helpers/py.typed"}
    assert all(packed[name] == files[name] for name in files if not name.endswith("RECORD"))


class QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    no_other_host = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=[no_other_host])


@pytest.fixture
def tab(browser, site):
    """A browser tab on the site. A script's error or a failed request fails the test."""
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(QuietHandler, directory=site)) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        address, faults = f"http://127.0.0.1:{server.server_port}/", []
        page = browser.new_page(base_url=address)
        page.set_default_timeout(120_000)
        page.on("pageerror", lambda error: faults.append(f"{page.url}: {error}"))
        page.on("request", lambda r: r.url.startswith(address) or faults.append(r.url))
        page.on("response", lambda r: r.status < 400 or "favicon" in r.url or faults.append(r.url))
        yield page
        page.close()
        server.shutdown()
    assert not faults


# For each piece of text in outputs, tables and our own blocks: the luminance of it and its ground.
LUMINANCES = """() => {
  const channels = (colour) => colour.match(/[\\d.]+/g).map(Number);
  const linear = (v) => (v <= 10 ? v / 3294 : ((v / 255 + 0.055) / 1.055) ** 2.4);
  const luminance = ([r, g, b]) => 0.2126 * linear(r) + 0.7152 * linear(g) + 0.0722 * linear(b);
  const ground = (node) => {
    const colour = channels(getComputedStyle(node).backgroundColor);
    return (colour[3] ?? 1) > 0.5 ? colour : ground(node.parentElement);
  };
  const blocks = ":is(.cell_output, .bd-article table, .cisi-claim, #cisi-mixer) *";
  return [...document.querySelectorAll(blocks)]
    .filter((node) => !node.matches("style, :disabled, option"))
    .filter((node) => [...node.childNodes].some((c) => c.nodeType === 3 && c.data.trim()))
    .map((node) => [node.textContent.slice(0, 40),
      luminance(channels(getComputedStyle(node).color)), luminance(ground(node))]);
}"""
FIGURE_SCALES = (
    "[...document.querySelectorAll('.cell_output img')].map(i => i.width / i.naturalWidth)"
)


@pytest.mark.parametrize("name", PAGES)
def test_pages_fit_and_are_legible_at_both_widths_light_and_dark(tab, name):
    tab.goto(name)
    tab.evaluate("window.MathJax?.startup?.promise")
    tab.add_style_tag(content="* { transition: none !important }")
    assert not tab.locator("mjx-merror").count()
    for width in WIDTHS.values():
        tab.set_viewport_size({"width": width, "height": 800})
        assert tab.evaluate("document.documentElement.scrollWidth") <= width
        # At 130 dpi, a label of 8 points is then at least 8 px high.
        assert all(scale > 0.56 for scale in tab.evaluate(FIGURE_SCALES))
    for theme in ("light", "dark"):
        tab.emulate_media(color_scheme=theme)
        tab.wait_for_selector(f"html[data-theme={theme}]", state="attached")
        for text, ink, ground in tab.evaluate(LUMINANCES):
            assert (max(ink, ground) + 0.05) / (min(ink, ground) + 0.05) > 3, (theme, text)
            assert (ground < 0.2) == (theme == "dark"), (theme, text)


def test_on_a_phone_a_figure_opens_at_full_size(tab):
    tab.set_viewport_size({"width": WIDTHS["phone"], "height": 800})
    tab.goto(PAGES[0])
    figure = tab.locator(".cell_output img").first
    address = figure.evaluate("image => image.src")
    figure.click(position={"x": 20, "y": 20})
    tab.wait_for_url(address)


@pytest.mark.parametrize("word", ["lasso", "niches", "segment"])
def test_search_finds_the_teaching_text_before_the_reference(tab, word):
    tab.goto(f"search.html?q={word}")
    tab.get_by_text("Search finished").wait_for()
    found = tab.locator("ul.search > li > a").evaluate_all("links => links.map(a => a.pathname)")
    chapters = [i for i, path in enumerate(found) if "/notebooks/" in path]
    reference = [i for i, path in enumerate(found) if "/reference/" in path or "api.html" in path]
    assert max(chapters) < min(reference)


def test_the_mixers_lasso_is_the_packages(tab):
    tab.goto("book/mixer.html")
    data = tab.evaluate("MIXER")
    barcodes, modules = (
        pd.DataFrame(data[k], columns=data["proteins"]) for k in ("barcodes", "modules")
    )
    barcodes.index = list("abcdef")
    rng = np.random.default_rng(0)
    invented = rng.uniform(size=(200, 12)) * (rng.uniform(size=(200, 12)) < 0.4)
    cells = np.vstack(
        [data["single"], *data["typical"].values(), np.eye(12), np.zeros(12), invented]
    )
    composites = pd.DataFrame(cells, columns=data["proteins"]) @ barcodes.T
    for tolerance in (0.002, 0.02, 0.3):
        in_browser = tab.evaluate(
            "([cells, t]) => cells.map(cell => decode(mix(cell), 'lasso', t).proteins)",
            [cells.tolist(), tolerance],
        )
        expected = sensing.LassoDecoder(barcodes, modules, tolerance).predict(composites)
        np.testing.assert_allclose(in_browser, expected, atol=1e-6)


def test_the_mixer_answers_its_controls_when_opened_as_a_file(browser, site):
    page = browser.new_page(offline=True)
    page.goto((site / "book" / "mixer.html").as_uri())
    barcodes = np.array(page.evaluate("MIXER.barcodes"))

    def shown(panel):
        return np.array(page.locator(f"#cisi-mixer .{panel} output").all_inner_texts(), float)

    page.get_by_role("button", name="Empty").click()
    assert not shown("channels").any()
    page.get_by_role("slider").first.fill("1")
    np.testing.assert_allclose(shown("channels"), barcodes[:, 0], atol=0.006)
    page.locator("#cisi-mixer select").select_option("least squares")
    least_squares = np.linalg.pinv(barcodes) @ barcodes[:, 0]
    np.testing.assert_allclose(shown("decoded"), least_squares, atol=0.006)
    page.close()
