"""Measure the named topics (or all) and rewrite their sections of the book's benchmark page."""

import os
import platform
import sys
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

from cisi_helpers.io.atomic import atomic_file

TOPICS = (
    "solver", "decoding", "barcode_design", "promises", "channel_counts",
    "carry_over", "panel_checks", "decoded_images", "image_speed", "preprocessing",
    "imaging", "clustering", "spatial", "false_alarms", "disease_regions", "cell_tables",
    "commands", "chapters",
)  # fmt: skip
SECTIONS = Path(__file__).parents[1] / "book" / "benchmarks"


def write(name: str, text: str) -> None:
    with atomic_file(SECTIONS / f"{name}.md") as draft:
        draft.write_text(text + "\n", encoding="utf-8")


def describe_machine() -> str:
    libraries = ("numpy", "numba", "jax", "scikit-learn", "scikit-image", "spams-bin", "squidpy")
    versions = ", ".join(f"{name} {version(name)}" for name in libraries)
    return (
        f"Measured on {os.cpu_count()} {platform.machine()} cores under {platform.system()}, "
        f"without a GPU, with Python {platform.python_version()}, {versions}."
    )


def write_section(topic: str, machine: str) -> None:
    module = import_module(f"benchmarks.{topic}")
    title, _, method = str(module.__doc__).partition("\n")
    headings = getattr(module, "HEADINGS", ("Figure", "Ours", "Peer"))
    lines = [f"## {title.rstrip('.')}", "", method.strip(), ""]
    lines += [f"| {' | '.join(headings)} |", "|---|---|---|"]
    for row in module.measure():
        lines.append(f"| {row.what} | {row.ours} | {row.peer} |")
        print(lines[-1], flush=True)
    if machine != (SECTIONS / "machine.md").read_text(encoding="utf-8").strip():
        lines += ["", machine]
    write(topic, "\n".join(lines))


if __name__ == "__main__":
    chosen = sys.argv[1:] or TOPICS
    if unknown := set(chosen) - set(TOPICS):
        sys.exit(f"Unknown topic {', '.join(unknown)}. Choose from {', '.join(TOPICS)}.")
    if chosen == TOPICS:  # a partial run must not speak for the other sections
        write("machine", describe_machine())
    for name in chosen:
        write_section(name, describe_machine())
