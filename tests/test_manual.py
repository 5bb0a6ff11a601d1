"""The manual's examples run as they are written, on small simulated files of the names they use.

A page's examples run in order, in one folder. Commands train briefly. Those that build books,
download or need a cluster have tests of their own, and are only parsed. A block that follows a
"not run" comment is left out.
"""

import re
import shlex
import shutil
from functools import cache
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tifffile
from anndata import AnnData
from typer.main import get_command

from cisi_helpers import datasets, io, phenotyping, sensing
from cisi_helpers.cli.main import app

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"(<!-- not run.*?-->\n)?^( *)```(\w+)\n(.*?)^\2```", re.MULTILINE | re.DOTALL)
METALS = "Nd142 Nd143 Nd145 Sm147 Sm152 Gd156 Dy162 Er166 Er168 Yb172 Yb174".split()  # noqa: SIM905


def examples(page):
    """Each Python block, and each `cisi` command as a list of arguments."""
    for left_out, _, language, text in BLOCK.findall(page.read_text(encoding="utf-8")):
        if not left_out and language == "python":
            yield text
        elif not left_out and language in ("bash", "sh", "console"):
            lines = (
                shlex.split(line, comments=True) for line in text.replace("\\\n", "").split("\n")
            )
            yield from (words[1:] for words in lines if words[:1] == ["cisi"])


PAGES = [
    page
    for page in [ROOT / "README.md", *sorted((ROOT / "book").rglob("*.md"))]
    if any(examples(page))
]


@cache
def study():
    """Eight subjects in two conditions, with the paper's 16 markers, positions and types."""
    cells = datasets.simulate_imc_cells(8000, images_per_tissue=1)
    cells.obs["cell_type"] = cells.obs["cell_type"].cat.rename_categories({"B": "B cells"})
    treated = cells.obs["subject"].cat.codes % 2
    cells.obs["condition"] = np.where(treated, "treated", "healthy")
    return cells


def write_cells(name):
    table = study().copy()
    table.obs["Patient"], table.obs["my_types"] = table.obs["subject"], table.obs["cell_type"]
    dna = np.random.default_rng(0).gamma(9, size=(table.n_obs, 2))
    markers = table.to_df().assign(DNA1=dna[:, 0], DNA2=dna[:, 1])
    io.write_cells(AnnData(markers, table.obs, obsm=table.obsm), name)


def write_slide(name, panel):
    mixing = io.read_panel(panel).mixing
    truth, composites = sensing.costain(study()[::8].to_df(), mixing, "shot noise", 0)
    io.write_cells(AnnData(composites.join(truth.add_prefix("GT_"))), name)


def write_images(name):
    Path(name).mkdir()
    for seed in range(4):
        tissue = datasets.simulate_tissue((160, 160), random_state=seed)
        metadata = {"axes": "CYX", "Channel": {"Name": list(tissue.channel_names)}}
        tifffile.imwrite(f"{name}/roi_{seed}.ome.tif", tissue.image, metadata=metadata)


def write_fields(name, panel=None):
    """Single-protein images of four subjects or, given a panel, composites of two more."""
    Path(name).mkdir()
    fields = datasets.simulate_fields(6, (128, 128))
    for field in fields[4:] if panel else fields[:4]:
        image, rng = field.image, np.random.default_rng(0)
        if panel:
            barcodes = io.read_panel(panel).barcodes
            ions = sum(rng.multinomial(image[protein], barcodes[protein]) for protein in barcodes)
            image = dict(zip(barcodes.index, ions.transpose(2, 0, 1), strict=True))
            image["HH3"] = field.image["HH3"]
        scale = {"PhysicalSizeX": 1.0, "PhysicalSizeY": 1.0}
        metadata = {"axes": "CYX", "Channel": {"Name": list(image)}, **scale}
        pixels = np.uint16(list(image.values()))
        tifffile.imwrite(f"{name}/{field.name}.ome.tif", pixels, metadata=metadata)
    if not panel:
        sheet = pd.DataFrame(
            [(one.name, one.subject) for one in fields], None, ["image", "subject"]
        )
        io.write_table(sheet, "subjects.csv")


def write_masks(name):
    Path(name).mkdir()
    for seed in range(4):
        mask = datasets.simulate_tissue((160, 160), random_state=seed).mask
        tifffile.imwrite(f"{name}/roi_{seed}_cp_masks.tif", mask)


def write_mcd(name, project):
    """The instrument's test run has no iridium, so its panel says which channel shows nuclei."""
    shutil.copy(next(project.rglob("*.mcd")), name)
    shutil.copy(project / "panel.csv", "panel.csv")


def write_samples(name, table):
    images = io.read_cells(table).obs["image"].unique()
    condition = np.resize(["healthy", "tumour"], len(images))
    io.write_table(pd.DataFrame({"image": images, "subject": images, "condition": condition}), name)


def furnish(words, real_data):
    """Make the inputs that an example names, unless an earlier example has written them."""
    after = dict(pairwise(words))
    makers = {
        r"(cells|training|reference|measurements|typed)\.\w+": write_cells,
        r"(composites|costained)\.\w+": lambda name: write_slide(name, after["--panel"]),
        r"(images|slides)/": write_images,
        r"training_images/": write_fields,
        r"composite_images/": lambda name: write_fields(name, after["--panel"]),
        r"cellpose/": write_masks,
        r"codex_run/": lambda name: datasets.write_codex_folder(
            datasets.simulate_acquisition(), name
        ),
        r"samples\.csv": lambda name: write_samples(name, words[1]),
        r"gates\.csv": lambda name: io.write_table(phenotyping.paper_gates(), name),
        r"spillover\.csv": pd.DataFrame(np.eye(11) + 0.02 * np.eye(11, k=1), METALS, METALS).to_csv,
        r"stack\.tif": lambda name: tifffile.imwrite(
            name, datasets.simulate_tissue((160, 160)).image[:2]
        ),
        r"names\.txt": lambda name: Path(name).write_text("DNA\nCD45\n"),
        r"run\.mcd": lambda name: write_mcd(name, real_data("steinbock")),
        r"steinbock_project/": lambda name: shutil.copytree(real_data("steinbock"), name),
    }
    for word in words:
        for pattern, make in makers.items():
            if (
                re.fullmatch(pattern, word)
                and word != after.get("--out")
                and not Path(word).exists()
            ):
                make(word)
    if sheet := after.get("--names"):
        names = pd.read_csv(sheet)
        names.assign(cell_type=np.resize(["T", "B"], len(names))).to_csv(sheet, index=False)


def variables():
    """What the Python examples say that the reader already has."""
    cells = study()[::8].to_df()
    channels = sensing.compress(cells, sensing.random_barcodes(cells.columns, 8, random_state=0))
    return {"training": cells, "expression": cells, "new_cells": cells, "composites": channels}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_examples_run(page, cisi, real_data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = variables()
    for example in examples(page):
        if isinstance(example, str):
            furnish(re.findall(r'read_\w+\("(.+?)"', example), real_data)
            exec(example, namespace)
        elif example[0] in ("book", "data") or "--scheduler" in example:
            get_command(app).commands[example[0]].make_context("cisi", example[1:])
        else:
            furnish(example, real_data)
            effort = ["--effort", 0.02] * (example[0] in ("design", "calibrate"))
            outcome = cisi(*example, *effort, report=True)
            assert outcome.status == 0, f"cisi {shlex.join(example)}\n{outcome.output}"
            assert Path(example[example.index("--out") + 1]).exists()
