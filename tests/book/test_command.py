"""``cisi book``, on a copy of the book whose chapters are tiny."""

import ast
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from cisi_helpers import io
from cisi_helpers.book import build, sources
from cisi_helpers.book.pages import WHEEL

HEADER = """# %% [markdown]
# # {title}
#
# See [the second](02_positions.ipynb) and [r](../book/glossary.md#mean-r).

# %% tags=["parameters"]
{parameters}

# %%
from cisi_helpers.book import chapter
"""
CHAPTERS = {
    "01_markers": (
        'data = "cisi-imc"\ndivisor = 1',
        "cells = chapter.load(data)\n\n# %%\nchapter.say(f'{cells.var_names[0]}: {6 // divisor}')"
        "\n\n# %% [markdown]\n# ## Takeaways\n#\n# Six divides.\n#\n# ## Exercises",
    ),
    "02_positions": (
        'data = "simulated-imc"',
        "chapter.require('spatial' in chapter.load(data).obsm, 'cell positions')",
    ),
    "04_columns": (
        'data = "simulated-imc"',
        "cells = chapter.load(data)\n"
        "chapter.require(False, f'{list(cells.var_names)} and {sorted(cells.obs.columns)}')",
    ),
    "03_chemistry": ("cycles = 3", "chapter.data_note('Simulated: cycles')"),
}
FOR_LAB = """# Your markers

They have an [r](../book/glossary.md#mean-r).

```python
<<from cisi_helpers.book>>
if True:
    <<chapter.say>>
chapter.finding(f"{cells.var_names[0]} has a precision of {float('nan'):.2f}.")
```
"""


@pytest.fixture(autouse=True)
def tiny_book(tmp_path, monkeypatch):
    root = tmp_path / "sources"
    shutil.copytree(sources.ROOT / "book" / "_static", root / "book" / "_static")
    shutil.copy(sources.ROOT / "_config.yml", root)
    (root / "book" / "glossary.md").write_text(
        "# Glossary\n\n```{glossary}\n\nMean r\n  A score, unlike {term}`PALS`.\n\n"
        "PALS\n  A zone.\n```\n"
    )
    (root / "book" / "running.md").write_text("# Running\n")
    (root / "book" / "commands.md").write_text("# Commands\n")
    (root / "_toc.yml").write_text(
        "{format: jb-book, root: book/glossary, "
        "chapters: [{file: notebooks/01_markers}, {file: notebooks/02_positions}, "
        "{file: book/running}]}"
    )
    (root / "notebooks").mkdir()
    for name, (parameters, code) in CHAPTERS.items():
        text = HEADER.format(title=name[3:].capitalize(), parameters=parameters) + code
        (root / "notebooks" / f"{name}.py").write_text(text)
    (root / "notebooks" / "lab").mkdir()
    (root / "notebooks" / "lab" / "01_markers.md").write_text(FOR_LAB)
    monkeypatch.setattr(sources, "ROOT", root)
    monkeypatch.delenv("CISI_DATA", raising=False)
    monkeypatch.setenv("CISI_CACHE", str(tmp_path / "empty"))
    monkeypatch.chdir(tmp_path)
    return root


def test_offline_it_says_so_and_a_later_failure_keeps_the_book(cisi, tiny_book, tmp_path):
    outcome = cisi("book", "--chapter", "1", "--chapter", "positions", "--set", "divisor=2")
    assert outcome.status == 0, outcome.output
    assert '"1. Markers" ran on other data' in outcome.output
    page = tmp_path / "_build" / "html" / "notebooks" / "01_markers.html"
    text = page.read_text(encoding="utf-8")
    assert "could not be downloaded" in text
    assert ": 3</p>" in text
    assert "glossary.html#term-Mean-r" in text
    assert "mybinder" not in text
    download = page.parents[1] / "_sources" / "notebooks" / "01_markers.ipynb"
    assert f"%pip install ./{WHEEL}" in download.read_text(encoding="utf-8")
    assert not list(tiny_book.rglob("*.ipynb"))

    failure = cisi("book", "--chapter", "1", "--chapter", "3", "--set", "divisor=0")
    assert failure.status == 1
    assert 'Chapter "Markers" stopped in code cell 4 with ZeroDivisionError' in failure.output
    assert page.read_text(encoding="utf-8") == text

    page.write_text(text + "My notes", encoding="utf-8")
    refusal = cisi("book", "--chapter", "1")
    assert refusal.status == 1
    assert "01_markers.html" in refusal.output
    assert "Ran" not in refusal.output
    assert page.read_text(encoding="utf-8").endswith("My notes")


def test_a_labs_book_has_the_chapters_that_fit_and_its_names_stay_text(cisi, tmp_path):
    name = "{{x}} & `it's` $a$"
    (tmp_path / f"{name}.csv").write_text("<i>CD3</i>,CD4\n1.5,2.5\n0.5,1.5\n")
    outcome = cisi("book", "--data", f"{name}.csv")
    assert outcome.status == 0, outcome.output
    assert 'Left out "2. Positions". It needs cell positions.' in outcome.output
    assert 'Left out "3. Chemistry"' in outcome.output
    built = tmp_path / f"{name}-book" / "html"
    assert [path.name for path in built.glob("notebooks/*.html")] == ["01_markers.html"]
    page = (built / "notebooks/01_markers.html").read_text("utf-8")
    assert "&lt;i&gt;CD3&lt;/i&gt;: 6" in page
    assert ".csv (2 cells)" in page
    assert "1. Your markers" in page
    assert not re.search("Takeaways|Exercises|Quick run|divisor", page)
    glossary = (built / "book" / "glossary.html").read_text("utf-8")
    assert "A score, unlike PALS." in glossary
    assert "A zone" not in glossary
    front = (built / "book" / "yours.html").read_text("utf-8")
    assert "{{x}} &amp; `it&#39;s` $a$.csv" in front
    assert "It needs cell positions." in front
    assert "&lt;i&gt;CD3&lt;/i&gt; has a precision of undefined." in front
    assert "Chemistry" not in front


def test_a_quick_book_takes_samples_and_clusters_and_draws_no_conclusions(
    cisi, tiny_book, tmp_path
):
    lab = tiny_book / "notebooks" / "lab" / "01_markers.md"
    lab.write_text(FOR_LAB.replace("if True", "if 'cell_type' in cells.obs"))
    levels = np.random.default_rng(0).normal(np.repeat(10 * np.eye(3), 100, axis=0)).clip(0)
    table = pd.DataFrame(levels, columns=["CD3", "CD20", "CD68"])
    table.assign(image=["a", "b", "c"] * 100).to_csv("cells.csv", index=False)
    Path("samples.csv").write_text("image,subject,condition\na,p,<i>\nb,q,<i>\nc,r,sham\n")
    options = ["--data", "cells.csv", "--samples", "samples.csv", "--chapter", 1, "--quick"]
    outcome = cisi("book", *options)
    assert outcome.status == 0, outcome.output

    obs = io.read_cells(tmp_path / "cells-book" / "cells.h5ad").obs
    assert obs["cell_type"].str[10:].tolist() == [
        f"({name}+)" for name in table.columns.repeat(100)
    ]
    assert obs["subject"].tolist() == ["p", "q", "r"] * 100
    front, page = (
        (tmp_path / "cells-book" / "html" / name).read_text("utf-8")
        for name in ("book/yours.html", "notebooks/01_markers.html")
    )
    assert "its 3 X-shift clusters" in front
    assert "None of them applies at the bench" in front
    assert "<td>&lt;i&gt;</td><td>200</td><td>2</td><td>2</td>" in front
    assert "X-shift clusters stand in for cell types" in page
    for text in (front, page):
        assert "Quick run: draw no conclusions" in text
        assert not re.search("precision|CD3: 6", text)


def test_the_columns_that_a_user_chose_are_those_that_a_chapter_gets(cisi, tmp_path):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.gamma(2, size=(40, 3)), columns=["CD3", "CD4", "Area"])
    table.assign(Group=["a", "b"] * 20, Patient=["p", "q"] * 20).to_csv("cells.csv", index=False)

    def seen_by_chapter(*options):
        output = cisi("book", "--data", "cells.csv", "--chapter", 4, *options).output
        return map(ast.literal_eval, re.search(r"It needs (.+) and (.+)\.", output).groups())

    markers, columns = seen_by_chapter()
    assert markers == ["CD3", "CD4"]
    assert {"condition", "subject"} <= set(columns)
    markers, columns = seen_by_chapter("--condition", "none", "--markers", "CD4,Area")
    assert markers == ["CD4", "Area"]
    assert "condition" not in columns
    assert "subject" in columns


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--set", "divsor=2"], "'divsor'"),
        (["--set", "divisor"], "NAME=VALUE"),
        (["--set", "data=nine"], "'nine-spleens'"),
        (["--chapter", "9"], "no chapter '9'"),
        (["--stored", "--quick"], "--stored"),
        (["--markers", "CD3"], "--data"),
        (["--samples", "samples.csv"], "--data"),
        (["--data", "absent.csv"], "absent.csv"),
        (["--out", "sources"], "is not on record"),
        (["--repository", "https://example.org/a/b"], "--repository takes"),
    ],
)
def test_mistakes_are_refused_before_anything_runs(cisi, arguments, message):
    outcome = cisi("book", *arguments)
    assert outcome.status == 1
    assert message in outcome.output


@pytest.mark.parametrize(
    "address",
    [
        "lab/my.book",
        "https://github.com/lab/my.book/",
        "git@github.com:lab/my.book.git",
        "https://name:word@github.com/lab/my.book.git",
    ],
)
def test_a_repository_is_known_by_any_of_its_addresses(address):
    assert build.repository_url(address) == "https://github.com/lab/my.book"


@pytest.mark.skipif(not shutil.which("git"), reason="git is not on PATH")
def test_a_clone_knows_its_repository_only_if_that_is_on_github(tiny_book):
    assert build.origin() is None
    subprocess.run(["git", "init", "-q", tiny_book], check=True)
    for address, known in [("../elsewhere/book", False), ("git@github.com:lab/book.git", True)]:
        subprocess.run(["git", "config", "remote.origin.url", address], cwd=tiny_book, check=True)
        assert build.origin() == (address if known else None)
