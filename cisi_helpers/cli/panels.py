"""The commands on panels: ``cisi design``, ``cisi calibrate`` and ``cisi decode``."""

from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from cisi_helpers import datasets, io, sensing  # their contents load on first use
from cisi_helpers.cli.options import CellsArgument, Columns, SeedOption, column_options, split_names
from cisi_helpers.cli.reports import Report, reported
from cisi_helpers.cli.terminal import progress_bar, read_and_report, tell
from cisi_helpers.errors import InputError, listing
from cisi_helpers.io.atomic import result_file

if TYPE_CHECKING:
    import pandas as pd
    from anndata import AnnData

PanelOption = Annotated[
    str, typer.Option(help="A panel folder, or 'published' for the paper's panel.")
]
PanelOutOption = Annotated[Path, typer.Option(help="The panel folder to write.")]
ReplaceOption = Annotated[
    bool,
    typer.Option("--replace", help="Discard the barcodes of an earlier, unedited panel at --out."),
]
EffortOption = Annotated[
    float, typer.Option(help="A factor on the time spent fitting; 0.1 is enough for a trial.")
]
_MOST_WARNINGS = 20


def open_panel(name: str) -> "sensing.Panel":
    """Open a panel by its folder or its name. A folder of that name comes first."""
    if name.lower() in ("published", "cisi-imc") and not (Path(name) / "panel.json").exists():
        with progress_bar("Preparing the published panel") as progress:
            panel = datasets.published_panel(progress)
            progress(1, 1)
        return panel

    return io.read_panel(name)


def expected_columns(panel: "sensing.Panel") -> list[str]:
    """The panel's channels and ground truth, which are markers even if they hold only zeros."""
    channels = [name for channel in panel.barcodes.index for name in panel.names_of(channel)]
    proteins = panel.barcodes.columns
    return [*channels, *(f"{name}Di" for name in channels), *proteins, *("GT_" + proteins)]


def report_panel(panel: "sensing.Panel", folder: Path) -> None:
    """Say how accurate a new panel is, and where it went."""
    accuracy, advice = panel.accuracy, panel.advice
    assert advice is not None  # only a stored panel can lack it
    table = accuracy.join(advice[["precision", "recall"]])
    tell(table.rename_axis(None).to_string(float_format="{:.3f}".format))
    for name, r in accuracy.items():
        worst = f"{r.min():.3f} ({r.idxmin()})"
        tell(f"{str(name).capitalize()}: mean r {r.mean():.3f}, worst {worst}.")
    if len(changed := advice.index[advice["dilution"] != 1]):
        now, then = advice[["r", "r after dilution"]].mean()
        tell(
            f"The labelling sheet changes the concentration of {listing(changed, 100)}. "
            f"Expect the mean r to go from {now:.3f} to {then:.3f}."
        )
    if "leave uncompressed" in advice and len(poor := advice.index[advice["leave uncompressed"]]):
        tell(
            f"If they matter, give these a channel each with --uncompressed: {listing(poor, 100)}."
        )
    tell("\n".join(panel.notes))
    n_channels, n_proteins = panel.barcodes.shape
    tell(f"Wrote a panel of {n_proteins} proteins in {n_channels} channels to {folder}.")


def _weights(text: str) -> dict[str, float]:
    try:
        pairs = [item.rsplit("=", 1) for item in split_names(text)]
        return {name.strip(): float(weight) for name, weight in pairs}
    except ValueError:
        raise InputError(f"Write --weights like FOXP3=3,CD4=2, not {text!r}.") from None


def _owned(text: str) -> dict[str, list[str]]:
    owned: dict[str, list[str]] = {}
    for item in split_names(text):
        antibody, _, metal = map(str.strip, item.rpartition("="))
        if not (antibody and metal):
            raise InputError(f"Write --owned like CD3=Er170,CD4=Gd156, not {text!r}.")
        owned.setdefault(antibody, []).append(metal)
    return owned


def _counts(text: str) -> list[int]:
    if not all(item.isdecimal() for item in split_names(text)):
        raise InputError(f"Write --compare like 6,7,8, not {text!r}.")
    return [int(item) for item in split_names(text)]


@reported
@column_options
def design(
    cells: CellsArgument,
    out: PanelOutOption,
    channels: Annotated[
        int | None,
        typer.Option(
            help="How many channels, uncompressed ones included.", show_default="half the markers"
        ),
    ] = None,
    uncompressed: Annotated[
        str, typer.Option(help="Markers that keep a channel each: CD3,FOXP3.")
    ] = "",
    weights: Annotated[
        str, typer.Option(help="Markers that matter more than 1: FOXP3=3,CD4=2.")
    ] = "",
    metals: Annotated[str, typer.Option(help="The free metals: Nd142,Nd143,Sm147.")] = "",
    owned: Annotated[
        str, typer.Option(help="Conjugates to keep if that costs little: CD3=Er170,CD4=Gd156.")
    ] = "",
    spillover: Annotated[
        Path | None,
        typer.Option(help="A table of the share of each metal (rows) seen in each channel."),
    ] = None,
    barcodes: Annotated[
        Path | None, typer.Option(help="Use these finished barcodes, in either orientation.")
    ] = None,
    compare: Annotated[
        str, typer.Option(help="Also show the accuracy of these channel counts: 6,8,10.")
    ] = "",
    effort: EffortOption = 1.0,
    seed: SeedOption = 0,
    replace: ReplaceOption = False,
    *,
    report: Report,
    columns: Columns,
) -> None:
    """Design barcodes from training cells, and write a panel folder with decoders and accuracy."""
    from cisi_helpers.io.panels import CHANNEL_SWEEP, panel_folder
    from cisi_helpers.sensing.design.search import require_room

    alone, importance, counts = split_names(uncompressed), _weights(weights), _counts(compare)
    stock = _owned(owned)
    search: dict = {"uncompressed": alone, "weights": importance, "effort": effort}
    with panel_folder(out, [cells, spillover, barcodes], replace) as draft:
        table = read_and_report(cells, columns)
        leaks = None if spillover is None else io.read_matrix(spillover)
        given = None if barcodes is None else io.read_barcodes(barcodes, table.var_names)
        named = [*alone, *importance, *(() if given is None else given.columns)]
        keep = list(table.var_names) if columns.get("markers") else named
        training, left_out = sensing.barcodable(table, keep)
        if left_out:
            tell(
                f"Left out as DNA, background or blank: {listing(left_out, 100)}. They need no "
                "barcode; to give them one, list all markers in --markers."
            )
        if given is not None and channels not in (None, len(given)):
            raise InputError(f"{barcodes} has {len(given)} channels. Leave out --channels.")
        if channels is None:
            channels = len(alone) + sensing.twofold_channels(max(1, training.n_vars - len(alone)))
        for count in [*counts, channels] if given is None else counts:
            require_room(training.n_vars, len(alone), count)  # now, not after the first searches
        if counts:
            with progress_bar("Comparing channel counts") as progress:
                sweep = sensing.accuracy_by_channels(
                    training, counts, **search, random_state=seed, progress=progress
                )
            sweep.insert(0, "worst r", sweep.min(axis=1))
            sweep.insert(0, "mean r", sweep.iloc[:, 1:].mean(axis=1))
            tell(sweep.iloc[:, :2].to_string(float_format="{:.3f}".format))
        with progress_bar("Designing the panel") as progress:
            panel = sensing.design_panel(
                table,
                channels if given is None else given,
                keep=keep,
                metals=split_names(metals) or None,
                spillover=leaks,
                owned=stock,
                **search,
                random_state=seed,
                progress=progress,
            )
        io.write_panel(panel, draft)
        if counts:
            io.write_table(sweep.round(3), draft / CHANNEL_SWEEP, index=True)
    report_panel(panel, out)
    report("design", panel, sweep if counts else None)


@reported
@column_options
def calibrate(
    costained: Annotated[
        Path,
        typer.Argument(
            help="Cells with the composite channels, and GT_<protein> for each protein."
        ),
    ],
    panel: PanelOption,
    out: PanelOutOption,
    effort: EffortOption = 1.0,
    seed: SeedOption = 0,
    replace: ReplaceOption = False,
    *,
    report: Report,
    columns: Columns,
) -> None:
    """Fit the real mixing from a co-stained slide, and write a panel with refitted decoders."""
    from cisi_helpers.io.panels import panel_folder

    designed = open_panel(panel)
    with panel_folder(out, [costained, panel], replace, designed) as draft:
        cells = read_and_report(costained, columns, expected_columns(designed))
        with progress_bar("Calibrating") as progress:
            calibrated = sensing.calibrate_panel(
                designed, cells, effort=effort, random_state=seed, progress=progress
            )
        io.write_panel(calibrated, draft)
    before, after = calibrated.accuracy.mean()
    report_panel(calibrated, out)
    if after < before - 0.005:
        tell(f"Calibration made decoding worse on this slide. Keep using {panel}.")
    report("calibrate", calibrated, cells, seed)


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


def _report(verdicts: "pd.DataFrame", conjugates: "pd.DataFrame | None") -> None:
    from cisi_helpers.sensing.panel.fit_check import ALL_IMAGES, FITS, SWAPPED, TOO_FEW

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
            tell(f"  {row.protein} in {row.channel} is {row.verdict} in {row.run}; decoded around.")


@reported
@column_options
def decode(
    composites: Annotated[Path, typer.Argument(help="A cell table with the panel's channels.")],
    panel: PanelOption,
    out: Annotated[Path, typer.Option(help="The h5ad, CSV or Parquet file to write.")],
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
    *,
    report: Report,
    columns: Columns,
) -> None:
    """Adapt the panel to the slide, check each image, and decode the channels into proteins."""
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
                part = decoder.decode(part, method.lower(), interval, progress)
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
        decoded.uns["panel_fit"], conjugates = pd.concat(checks), None
        if sheet_draft:
            conjugates = decoded.uns["conjugates"] = pd.concat(tables, ignore_index=True)
            io.write_table(conjugates, sheet_draft)
        io.write_cells(decoded, draft)
    _report(pd.concat(checks), conjugates)
    if "unfamiliar" in decoded.obs:
        tell(f"{decoded.obs['unfamiliar'].mean():.1%} of the cells are marked 'unfamiliar'.")
    if passed := list(decoded.var_names[~decoded.var["decoded"]]):
        tell(f"Passed through: {listing(passed, 30)}.")
    tell(f"Wrote {decoded.n_vars} markers of {decoded.n_obs:,} cells to {out}.")
    report("decode", chosen, cells, decoded)
