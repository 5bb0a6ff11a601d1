"""Give a command its report, and the option that turns it off."""

import functools
import shlex
from collections.abc import Callable
from inspect import Parameter
from pathlib import Path
from typing import Annotated, Any

import typer

from cisi_helpers.cli.options import replace_parameter
from cisi_helpers.cli.terminal import tell, with_flags
from cisi_helpers.io.atomic import (
    added_to,
    check_result,
    companion,
    discard,
    result_file,
    result_folder,
)

Report = Callable[..., None]
_ReportOption = Annotated[bool, typer.Option(help="Write a page of findings and figures.")]


def reported(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command ``report(name, *results)``, to call once its result is safely at ``out``.

    ``name`` is that of a function in :mod:`cisi_helpers.book.reports`, which gets the results.
    """

    @functools.wraps(command)
    def with_report(context: typer.Context, report: bool, **arguments: Any) -> None:
        out = arguments["out"]
        for path, is_folder in _beside(out).items() if report else ():
            check_result(path, folder=is_folder)  # now, not after hours of work

        def write(name: str, *results: Any) -> None:
            try:
                for path in _beside(out):
                    discard(path)  # it describes an earlier result
                if report:
                    _write(out, context, name, results)
            except Exception as error:
                tell(f"Warning: {out} is complete, but its report could not be written: {error}")

        command(**arguments, report=write)

    option = Parameter("report", Parameter.KEYWORD_ONLY, default=True, annotation=_ReportOption)
    context = Parameter("context", Parameter.KEYWORD_ONLY, annotation=typer.Context)
    return replace_parameter(with_report, "report", [option, context])


def _beside(out: Path) -> dict[Path, bool]:
    """The page and the figures that go with a file, and whether each is a folder."""
    if out.is_dir():
        return {}
    return {companion(out, "_report.html"): False, companion(out, "_report_figures"): True}


def _write(out: Path, context: typer.Context, name: str, results: tuple) -> None:
    from cisi_helpers.book import reports

    page = reports.draw(getattr(reports, name), *results)
    page.findings, page.concerns = ([*map(with_flags, x)] for x in (page.findings, page.concerns))
    if page.failure:
        tell(f"Warning: {page.failure}")
    about = (out.resolve().name, *_as_typed(context))
    if out.is_dir():
        path = out / "report.html"
        with added_to(out) as draft:
            page.save(draft / path.name, draft / "report_figures", *about)
    else:
        path, figures = _beside(out)
        with result_file(path) as draft, result_folder(figures) as folder:
            page.save(draft, folder, *about)
    needs = {0: "Nothing needs", 1: "1 thing needs"}.get(
        n := len(page.concerns), f"{n} things need"
    )
    tell(f"{needs} a look in the report, {path}.")


def _as_typed(context: typer.Context) -> tuple[str, dict[str, Any]]:
    """The command that repeats this run, and the value of every option."""
    words, settings = ["cisi", str(context.info_name)], {}
    for parameter in context.command.params:
        value, flag = context.params[str(parameter.name)], parameter.opts[0]
        settings[flag] = value
        if parameter.param_type_name == "argument":
            words.append(str(value))
        elif value != parameter.default and isinstance(value, bool):
            words.append(flag if value else parameter.secondary_opts[0])
        elif value != parameter.default:
            words += [flag, str(value)]
    return shlex.join(words), settings
