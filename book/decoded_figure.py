"""Copy the opening picture from the outputs of chapter 18: ``python book/decoded_figure.py``."""

import base64
from pathlib import Path

import nbformat

BOOK = Path(__file__).parent
notebook = nbformat.read(BOOK.parent / "notebooks" / "18_decoding_images.ipynb", 4)
figures = [output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", ())]
(picture,) = (figure for figure in figures if "decoded from" in figure.get("text/plain", "")[:50])
(BOOK / "_static" / "decoded.png").write_bytes(base64.b64decode(picture["image/png"]))
