"""``cisi decode``: composite cells or images to proteins."""

from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from cisi_helpers import io, pipeline, sensing  # their contents load on first use
from cisi_helpers.cli.image_options import (
    ImageOptions,
    channel_list,
    image_options,
    raise_failures,
    refuse_options,
)
from cisi_helpers.cli.options import Columns, column_options
from cisi_helpers.cli.panels import PanelOption, expected_columns, open_panel
from cisi_helpers.cli.reports import Report, reported
from cisi_helpers.cli.terminal import progress_bar, read_and_report, tell
from cisi_helpers.errors import InputError, listing
from cisi_helpers.io.atomic import result_file

if TYPE_CHECKING:
    import pandas as pd
    from anndata import AnnData

_MOST_WARNINGS = 20


def _runs(cells: "AnnData", column: str | None, name: str) -> dict[str, Any]:
    """The rows of each staining run."""
    from cisi_helpers.names import match_names

    if column is None:
        return {name: slice(None)}
    labels = cells.obs[match_names([column], cells.obs, "the cells' columns (see --run)")[0]]
    if labels.isna().any():
        raise InputError(f"{labels.isna().sum():,} cells have no staining run in {column!r}.")
    return {str(run): rows for run, rows in labels.groupby(labels, observed=True).indices.items()}


def _tally(table: "pd.DataFrame") -> str:
    return ", ".join(f"{name} {count:,}" for name, count in table["verdict"].value_counts().items())


def _tell_findings(decoded: "AnnData") -> None:
    from cisi_helpers.sensing.panel.fit_check import ALL_IMAGES, FITS, SWAPPED, TOO_FEW

    verdicts, conjugates = decoded.uns["panel_fit"], decoded.uns.get("conjugates")
    # A fault of a whole run is told once, and not again for each of its images.
    whole = verdicts.index == ALL_IMAGES
    keys = verdicts[["run", "verdict", "detail"]].apply(tuple, axis=1)
    faulty = ~verdicts["verdict"].isin([FITS, TOO_FEW]) & (whole | ~keys.isin(keys[whole]))
    for image, row in verdicts[faulty].head(_MOST_WARNINGS).iterrows():
        fault = row["verdict"] + (f" ({row['detail']})" if row["detail"] else "")
        tell(f"Warning: the composites of {image} in {row['run']} do not fit the panel: {fault}.")
        if conjugates is not None and (image, row["verdict"]) == (ALL_IMAGES, SWAPPED):
            tell("They were swapped back for decoding. Check the channels' names.")
    images = verdicts if whole.all() else verdicts[~whole]
    tell(f"Images checked against the panel (see the column 'panel_fit'): {_tally(images)}.")
    if conjugates is not None:
        tell(f"Conjugates after adapting (see conjugates.csv): {_tally(conjugates)}.")
        for row in conjugates.query("verdict in ('dead', 'weak')")[:_MOST_WARNINGS].itertuples():
            tell(f"  {row.protein} in {row.channel} is {row.verdict} in {row.run}.")
    if "unfamiliar" in decoded.obs:
        tell(f"{decoded.obs['unfamiliar'].mean():.1%} of the cells are marked 'unfamiliar'.")
    if passed := list(decoded.var_names[~decoded.var["decoded"]]):
        tell(f"Passed through: {listing(passed, 30)}.")


@reported
@column_options
@image_options
def decode(
    composites: Annotated[
        Path,
        typer.Argument(help="A cell table with the panel's channels, or images as for cisi cells."),
    ],
    panel: PanelOption,
    out: Annotated[
        Path, typer.Option(help="The h5ad, CSV or Parquet file to write. For images, a folder.")
    ],
    method: Annotated[str, typer.Option(help="'learned', or the paper's 'lasso'.")] = "learned",
    interval: Annotated[
        float | None,
        typer.Option(help="Add bounds that cover this share of true values, such as 0.9."),
    ] = None,
    raw: Annotated[
        bool, typer.Option("--raw", help="Decode values that look transformed or too dim.")
    ] = False,
    adapt: Annotated[
        bool, typer.Option(help="Fit the conjugates to each staining run; write conjugates.csv.")
    ] = True,
    run: Annotated[
        str | None, typer.Option(help="The column of staining runs. By default there is one run.")
    ] = None,
    context_channels: Annotated[
        str | None,
        typer.Option("--context", help="Images: the panel's context, if it has other names here."),
    ] = None,
    *,
    report: Report,
    columns: Columns,
    reading: ImageOptions,
) -> None:
    """Adapt the panel to the slide, check each image, and decode the channels into proteins."""
    from cisi_helpers.io.images.finding import holds_images

    if not holds_images(composites):
        columns = reading.table_columns(composites, columns, context=context_channels)
        chosen, cells, decoded = _decode_cells(
            composites, panel, out, columns, method.lower(), interval, raw, adapt, run
        )
        _tell_findings(decoded)
        tell(f"Wrote {decoded.n_vars} markers of {decoded.n_obs:,} cells to {out}.")
        report("decode", chosen, cells, decoded)
        return

    refuse_options(
        columns | {"method": method.lower() != "learned", "interval": interval, "run": run},
        f"{composites} is read as images",
        " To decode only their cells, measure them with `cisi cells` first.",
    )
    settings, study = reading.settings(), reading.study(composites)
    study.inputs += Path(panel).glob("*")
    options: dict[str, Any] = reading.workers() | {"adapt": adapt, "raw": raw}
    options["context"] = channel_list(context_channels)
    chosen = open_panel(panel)
    with progress_bar("Decoding images") as progress:
        outcome = pipeline.decode_images(study, chosen, out, settings, **options, progress=progress)
    for note in outcome.notes:
        tell(note)
    _tell_findings(decoded := outcome.cells)
    tell(
        f"Wrote {len(outcome.images):,} image(s) of {decoded.n_vars} markers to {out}, and their "
        f"{decoded.n_obs:,} cells to cells.h5ad there."
    )
    report("decode", chosen, outcome.composites, decoded, outcome, outcome.images)
    advice = "Put that right and run the command again: the others' cells are not found anew."
    raise_failures(outcome.failed, "These were not decoded, or only in part:", advice)


def _decode_cells(
    composites: Path,
    panel: str,
    out: Path,
    columns: Columns,
    method: str,
    interval: float | None,
    raw: bool,
    adapt: bool,
    run: str | None,
) -> tuple["sensing.Panel", "AnnData", "AnnData"]:
    """Decode a table run by run, and write it. Return the panel, the composites and the result."""
    import pandas as pd

    inputs, sheet = [composites, *Path(panel).glob("*")], out.with_name("conjugates.csv")
    io.check_output(out, inputs)
    if adapt and out.name.lower() == sheet.name:
        raise InputError(f"{sheet} is where the conjugates go. Choose another --out.")
    with (
        result_file(sheet, inputs) if adapt else nullcontext() as sheet_draft,
        result_file(out, inputs) as draft,
    ):
        chosen = open_panel(panel)
        cells = read_and_report(composites, columns, expected_columns(chosen))
        runs, checks, tables = _runs(cells, run, composites.name), [], []
        # Several runs each fill in their rows of a table that the panel has laid out.
        decoded = chosen.decode(cells, "learned", interval) if len(runs) > 1 else cells
        marks = []
        for name, rows in runs.items():
            part = cells if len(runs) == 1 else cells[rows]
            with progress_bar(f"Fitting {name}") as progress:
                adapted, verdicts = chosen.adapt_and_check(part, raw, progress)
            decoder = adapted if adapt else chosen
            with progress_bar("Decoding") as progress:
                part = decoder.decode(part, method, interval, progress)
            images, fit = part.obs.get("image"), verdicts["verdict"]
            part.obs["panel_fit"] = fit.iloc[0] if images is None else images.astype(str).map(fit)
            if len(runs) == 1:
                decoded = part
            else:
                decoded.X[rows] = part.X
                for side in ("low", "high") if interval else ():
                    decoded.layers[side][rows] = part.layers[side]
                marks.append(part.obs.filter(["unfamiliar", "panel_fit"]).set_axis(rows))
            checks.append(verdicts.assign(run=name))
            assert adapted.conjugates is not None
            tables.append(adapted.conjugates.assign(run=name))
        for column, values in pd.concat(marks).sort_index().items() if marks else ():
            decoded.obs[column] = values.to_numpy()
        decoded.uns["panel_fit"] = pd.concat(checks)
        decoded.uns.pop("conjugates", None)  # of an earlier decoding
        if sheet_draft:
            conjugates = decoded.uns["conjugates"] = pd.concat(tables, ignore_index=True)
            io.write_table(conjugates, sheet_draft)
        io.write_cells(decoded, draft)
    return chosen, cells, decoded
