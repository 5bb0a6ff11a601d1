"""Run the chapters and turn them into a web site.

Chapters are written with ``chapter``. ``sources`` reads and runs them, and ``build`` makes the
book, with ``lab`` if it is about a lab's table. While Sphinx builds it, ``pages`` adds the
generated parts and the downloads.
"""

import re
from pathlib import Path

import jinja2

PACKAGE = Path(__file__).parents[1]
# The folder of the book's sources: inside an installed wheel, or else the checkout.
ROOT = PACKAGE / "_book" if (PACKAGE / "_book").is_dir() else PACKAGE.parent
# Each value is escaped and kept on one line, since a blank line would end its block of HTML.
TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(ROOT / "book" / "_templates"),
    autoescape=True,
    finalize=lambda value: " ".join(str(value).split()),
    trim_blocks=True,
    undefined=jinja2.StrictUndefined,
)
QUICK = "CISI_QUICK"  # the environment variable that tells a chapter that its run is a quick one


def without_nan(prose: str) -> str:
    """Put a word where Python wrote "nan" for a figure that could not be computed."""
    return re.sub(r"(?<![\w-])[+-]?nan\b(?!-)%?", "undefined", prose)


def from_template(name: str, **values: object) -> str:
    """Fill in a text of ``book/_templates``."""
    return TEMPLATES.get_template(f"{name}.jinja").render(values)
