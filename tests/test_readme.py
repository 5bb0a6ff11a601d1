"""The README repeats the benchmarks' headline figures, and must repeat them rightly."""

import re
from itertools import zip_longest
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# The start of each row of the README's table, and the rows of the benchmarks that it quotes.
SOURCES = {
    "Mean r on held-out tissues": ("decoding", "Clean: mean r"),
    "On another lab": ("decoding", "Another lab: mean r", "Adapted, another lab: mean r"),
    "With designed barcodes": ("barcode_design", "8 channels, clean", "6 channels, clean"),
    "Decoded images": (
        "decoded_images",
        "Breast, 16 from 6, ideal: cells",
        "Breast, 22 from 5, ideal: cells",
    ),
    "Sparse coding": ("solver", "8 channels x 21 modules: `sparse_code`"),
    "Segmentation": ("imaging", "F1 on the real tile, right half"),
    "X-shift": ("clustering", "Against the published types: macro F1"),
    "Contact graph": ("spatial", "Graph and 1,000 permutations"),
}


def rows(text):
    """Each row of the Markdown tables by its first cell, with the numbers of its other cells."""
    cells = (line.strip("| ").split(" | ") for line in text.splitlines() if line.startswith("| "))
    return {first: [re.findall(r"\d+(?:\.\d+)*", c) for c in rest] for first, *rest in cells}


def starting(table, start):
    (numbers,) = (numbers for first, numbers in table.items() if first.startswith(start))
    return numbers


README = (ROOT / "README.md").read_text(encoding="utf-8")
HEADLINES = rows(
    README.partition("## Headline figures")[2].partition("\n## ")[0].partition("---|\n")[2]
)


def test_every_headline_has_a_source():
    assert len(HEADLINES) == len(SOURCES)


@pytest.mark.parametrize("headline", SOURCES)
def test_a_headline_quotes_its_benchmark(headline):
    topic, *starts = SOURCES[headline]
    measured = rows((ROOT / "book" / "benchmarks" / f"{topic}.md").read_text(encoding="utf-8"))
    ours, beside = zip_longest(*(starting(measured, start) for start in starts), fillvalue=[])
    quoted = starting(HEADLINES, headline)
    assert quoted[0]
    for numbers, sources in zip(quoted, (ours, beside), strict=False):
        assert set(numbers) <= {number for source in sources for number in source}
