"""The commands that make panels: ``cisi design`` and ``cisi calibrate``."""

from dataclasses import replace as with_changes
from pathlib import Path
from typing import Annotated, Any

import typer

from cisi_helpers import datasets, io, pipeline, sensing  # their contents load on first use
from cisi_helpers.cli.image_options import (
    ImageOptions,
    channel_list,
    image_options,
    raise_failures,
    refuse_options,
)
from cisi_helpers.cli.options import Columns, SeedOption, column_options, split_names
from cisi_helpers.cli.reports import Report, reported
from cisi_helpers.cli.terminal import progress_bar, read_and_report, tell
from cisi_helpers.errors import InputError, listing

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
    scores = {str(name).capitalize(): r for name, r in accuracy.items()}
    if panel.image_accuracy is not None and panel.conjugates is None:  # calibration scores cells
        scores = {f"Cell tables, {name}": r for name, r in accuracy.items()}
        scores |= {f"Images, {name}": r for name, r in panel.image_accuracy.items()}
    for name, r in scores.items():
        tell(f"{name}: mean r {r.mean():.3f}, worst {r.min():.3f} ({r.idxmin()}).")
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


def _measure(
    images: Path,
    out: Path,
    reading: ImageOptions,
    columns: Columns,
    context: str | None,
    samples: Path | None,
) -> "pipeline.TrainingSet":
    """The cells and pixels of training images."""

    def reworded(message: str) -> str:
        return message.replace("`channels=`", "`channel_names=`")  # here --channels is a count

    refuse_options(columns | {"markers": None}, f"{images} is read as images")
    try:
        settings, study = reading.settings(), reading.study(images)
        choices: dict[str, Any] = {"markers": columns.get("markers"), "samples": samples}
        choices |= {"context": channel_list(context), **reading.workers()}
        with progress_bar("Finding cells") as progress:
            found = pipeline.training_set(study, out, settings, **choices, progress=progress)
    except InputError as error:
        raise InputError(reworded(str(error))) from error
    found.failed = {name: reworded(reason) for name, reason in found.failed.items()}
    for note in found.notes:
        tell(note)
    tell(f"Measured {found.cells.n_obs:,} cells in {len(found.images):,} image(s).")
    tell(f"  markers ({found.cells.n_vars}): {listing(found.cells.var_names, 100)}")
    if found.failed:
        tell(f"  left out, for the reasons given at the end: {listing(found.failed)}")
    if "subject" not in found.cells.obs and len(found.images) > 1:
        tell("  Each image counts as a subject. If some share one, say so with --samples.")
    if found.pixel_size is None:
        tell("  Without --pixel-size, the panel takes every slide to have the scale of these.")
    return found


@reported
@column_options
@image_options
def design(
    cells: Annotated[
        Path,
        typer.Argument(help="A table of training cells, or training images as for cisi cells."),
    ],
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
    max_per_protein: Annotated[
        int, typer.Option(min=1, help="The most isotopes that one antibody is labelled with.")
    ] = 2,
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
    samples: Annotated[
        Path | None, typer.Option(help="A sheet with the columns image and subject.")
    ] = None,
    context_channels: Annotated[
        str | None,
        typer.Option(
            "--context",
            help="Images: channels outside the panel that the decoder may look at, or 'none'.",
            show_default="the nuclear stain",
        ),
    ] = None,
    effort: EffortOption = 1.0,
    seed: SeedOption = 0,
    replace: ReplaceOption = False,
    *,
    report: Report,
    columns: Columns,
    reading: ImageOptions,
) -> None:
    """Design barcodes from training cells or images, and write a panel with its decoders."""
    from cisi_helpers.io.images.finding import holds_images
    from cisi_helpers.io.panels import CHANNEL_SWEEP, panel_folder
    from cisi_helpers.sensing.design.search import require_room

    alone, importance, counts = split_names(uncompressed), _weights(weights), _counts(compare)
    stock, found = _owned(owned), None
    search: dict = {"uncompressed": alone, "weights": importance, "effort": effort}
    search["max_per_protein"] = max_per_protein
    with panel_folder(out, [cells, spillover, barcodes, samples, reading.masks], replace) as draft:
        leaks = None if spillover is None else io.read_matrix(spillover)
        if holds_images(cells):
            found = _measure(cells, out, reading, columns, context_channels, samples)
            table = found.cells
        else:
            columns = reading.table_columns(cells, columns, context=context_channels)
            table = read_and_report(cells, columns)
            if samples:
                io.apply_sample_sheet(table, samples)
        given = None if barcodes is None else io.read_barcodes(barcodes, table.var_names)
        named = [*alone, *importance, *(() if given is None else given.columns)]
        pixels = {} if found is None else found.for_design(named)
        keep = list(table.var_names) if columns.get("markers") else named
        training, left_out = sensing.barcodable(table, keep)
        if left_out:
            tell(
                f"Left out as nuclear, background or blank: {listing(left_out, 100)}. They need no "
                "barcode; to give them one, list all markers in --markers."
            )
        if given is not None and channels not in (None, len(given)):
            raise InputError(f"{barcodes} has {len(given)} channels. Leave out --channels.")
        if channels is None:
            channels = len(alone) + sensing.twofold_channels(max(1, training.n_vars - len(alone)))
        for count in [*counts, channels] if given is None else counts:
            # Now, and not after the first searches.
            require_room(training.n_vars, len(alone), count, max_per_protein)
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
                **pixels,
                random_state=seed,
                progress=progress,
            )
        if found:
            panel = with_changes(panel, hot_pixels=found.hot_pixels)
        io.write_panel(panel, draft)
        if counts:
            io.write_table(sweep.round(3), draft / CHANNEL_SWEEP, index=True)
    report_panel(panel, out)
    report("design", panel, sweep if counts else None)
    if found:
        advice = "To include them, put that right and run the command again with --replace."
        raise_failures(found.failed, "The panel was designed without these:", advice)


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
