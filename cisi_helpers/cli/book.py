"""The commands for readers: ``cisi book`` and ``cisi data``."""

import ast
from pathlib import Path
from typing import Annotated, Any

import typer

from cisi_helpers import io, spatial  # their contents load on first use
from cisi_helpers.cli.options import COLUMNS_HEADING, Columns, column_options
from cisi_helpers.cli.terminal import progress_bar, read_and_report, tell
from cisi_helpers.errors import DataUnavailableError, InputError
from cisi_helpers.io.atomic import result_folder


def _parameter(setting: str) -> tuple[str, Any]:
    name, equals, text = (part.strip() for part in setting.partition("="))
    if not equals:
        raise InputError(f"--set takes NAME=VALUE, not {setting!r}.")
    try:
        return name, ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return name, text


def _command_help(context: typer.Context) -> dict[str, str]:
    """For the page of commands: each one's options, and those that name columns."""
    import pandas as pd

    def table(options: list[Any]) -> str:
        rows = [option.get_help_record(context) for option in options]
        frame = pd.DataFrame(rows, columns=["Option", "Meaning"])
        return frame.to_html(index=False, border=0, justify="left", classes="table cisi-options")

    group: Any = context.find_root().command
    parts: dict[str, str] = {}
    for name, command in group.commands.items():
        columns = [each for each in command.params if each.rich_help_panel == COLUMNS_HEADING]
        text = table([each for each in command.params if each not in columns])
        if columns:
            text += "\n\nIt also takes the [options that name columns](#options-that-name-columns)."
            parts.setdefault("options that name columns", table(columns))
        parts[f"options of {name}"] = text
    return parts


@column_options
def book(
    context: typer.Context,
    columns: Columns,
    data: Annotated[
        Path | None, typer.Option(help="Your own cell table. Runs the chapters that fit it.")
    ] = None,
    samples: Annotated[
        Path | None,
        typer.Option(
            help="With --data: a sample sheet with the columns image, subject, condition."
        ),
    ] = None,
    reference: Annotated[
        str | None, typer.Option(help="The condition that the others are compared with.")
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(help="The folder to write: _build, or with --data the file's name + '-book'."),
    ] = None,
    stored: Annotated[
        bool, typer.Option("--stored", help="Run nothing, and build from the stored outputs.")
    ] = False,
    quick: Annotated[
        bool, typer.Option("--quick", help="Only show that it runs; its pages draw no conclusions.")
    ] = False,
    chapter: Annotated[
        list[str] | None, typer.Option(help="Run only this chapter, by number. Repeatable.")
    ] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", help="A chapter's parameter, as NAME=VALUE. Repeatable."),
    ] = None,
    repository: Annotated[
        str | None,
        typer.Option(
            help="OWNER/NAME on GitHub, for the repository, Binder and Colab buttons.",
            show_default="the checkout's origin",
        ),
    ] = None,
) -> None:
    """Run the chapters and build the book as a web site."""
    from cisi_helpers.book.build import make_book, make_own_book, origin
    from cisi_helpers.book.sources import chapter_paths, share_parameters
    from cisi_helpers.datasets.named_tables import require_known

    if stored and (data or quick or chapter or settings or reference):
        raise InputError("--stored runs no chapter, so it goes only with --out and --repository.")
    if (columns or samples) and not data:
        raise InputError("--samples and the options that name columns need --data.")
    if data and repository:
        raise InputError("No repository holds a book of your own data. Leave out --repository.")
    parameters = dict(map(_parameter, settings or ()))
    if reference is not None:
        parameters["reference"] = reference
    if "data" in parameters:
        if data:
            raise InputError("Give either --data or --set data=NAME.")
        require_known(parameters["data"])
    jobs = {} if stored else share_parameters(chapter_paths(chapter or ()), parameters, quick)
    out = out or Path(f"{data.resolve().stem}-book" if data else "_build")
    with result_folder(out, [data, samples]) as draft:
        if data:
            cells, name = read_and_report(data, columns), data.resolve().name
            for role in io.apply_sample_sheet(cells, samples) if samples else ():
                tell(f"  {role}: from {samples} ({cells.obs[role].nunique():,} different)")
            if "reference" in parameters:  # a misspelt one would only cost its chapters
                if "condition" not in cells.obs:
                    raise InputError("--reference needs conditions. Give them with --samples.")
                spatial.images_by_condition(cells, str(parameters["reference"]))
            if columns.get("markers"):  # chapters then keep even a DNA channel
                cells.uns["named_markers"] = list(cells.var_names)
            make_own_book(draft, jobs, cells, name, tell, quick)
        else:
            make_book(draft, jobs, _command_help(context), repository or origin(), tell, quick)
    tell(f"The book is ready. Open {out / 'html' / 'index.html'}")


def data(
    names: Annotated[list[str] | None, typer.Argument(help="Data sets to download.")] = None,
    download: Annotated[
        bool, typer.Option("--download", help="Download all that the book uses by default.")
    ] = False,
) -> None:
    """List the real data sets, or download them ahead of a class."""
    from cisi_helpers.datasets.real.downloads import DOWNLOADS, cache_folder, fetch, local_copy

    usual = [name for name, entry in DOWNLOADS.items() if entry.in_default_book and download]
    failures = []
    for name in dict.fromkeys([*(names or ()), *usual]):
        try:
            with progress_bar(name) as progress:
                fetch(name)
                progress(1, 1)
        except DataUnavailableError as error:
            failures.append(str(error))
    for name, entry in DOWNLOADS.items():
        ready = all(map(local_copy, entry.files))
        typer.echo(f"{name} ({'ready' if ready else 'not downloaded'})")
        typer.echo(f"    {entry.description}.\n    Credit: {entry.credit}.")
    tell(f"Downloads are kept in {cache_folder()}.")
    if failures:
        raise DataUnavailableError("\n".join(failures))
