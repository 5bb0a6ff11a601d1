"""The reports of ``cisi design``, ``cisi calibrate`` and ``cisi decode``."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.figure import Figure

from cisi_helpers import plots, sensing
from cisi_helpers.book.reports import images
from cisi_helpers.book.reports.page import Page, has_positions
from cisi_helpers.errors import listing
from cisi_helpers.names import name_key
from cisi_helpers.plots import style
from cisi_helpers.sensing.splitting import subsample
from cisi_helpers.spatial import obs_columns

if TYPE_CHECKING:
    from cisi_helpers.pipeline import Outcome

_POOR_R, _MOST_UNFAMILIAR = 0.7, 0.1
_SCORED_CELLS, _MOST_PROTEINS = 20_000, 36
_VERDICTS = {"sound": plots.BLUE, "weak": plots.ORANGE, "dead": plots.RED, "unknown": plots.GREY}


def _summary(r: pd.Series) -> str:
    return f"mean r {r.mean():.3f}, worst {r.min():.3f} ({r.idxmin()})"


def _accuracy(page: Page, accuracy: pd.DataFrame, title: str, caption: str) -> None:
    ranked = accuracy.sort_values(accuracy.columns[-1], ascending=False)
    groups = {str(name): ranked[[name]] for name in ranked}
    page.figure("accuracy", plots.dot_rows(groups, title, "Pearson's r with the truth"), caption)


def _flag_poor(page: Page, r: pd.Series) -> None:
    if len(poor := r.index[r < _POOR_R]):
        page.concerns.append(f"These decode poorly, with r under {_POOR_R}: {listing(poor, 12)}.")


def _bench_sheet(page: Page, panel: "sensing.Panel") -> None:
    sheet = panel.labelling_sheet().replace("", None).dropna(axis=1, how="all")
    sheet = sheet.drop(
        columns=["relative brightness", "dilution", "r after dilution"], errors="ignore"
    )
    advice = (
        "Make one conjugate for each row. Titrate an antibody's conjugates to give their shares of "
        "the signal that it gave on the training slides, and then follow the column 'titration'."
    )
    page.table("Bench sheet", sheet.assign(made="☐", titrated="☐"), advice)


def design(page: Page, panel: "sensing.Panel", sweep: pd.DataFrame | None) -> None:
    """Barcodes, accuracy by protein and by number of channels, and the bench sheet."""
    page.title, barcodes, r = "Panel design", panel.barcodes, panel.accuracy.iloc[:, -1]
    page.findings.append(
        f"{barcodes.shape[1]} proteins share {len(barcodes)} channels, which takes "
        f"{np.count_nonzero(barcodes)} conjugates. On a simulated slide with uneven conjugates, "
        f"expect {_summary(r)}."
    )
    if (pixels := getattr(panel, "image_accuracy", None)) is not None:
        scores = "; ".join(f"{name}: {_summary(pixels[name])}" for name in pixels)
        page.findings.append(f"Decoding images, from simulated composites. {scores}.")
    page.findings.append(" ".join(panel.notes))
    advice = panel.advice
    if advice is not None and len(poor := advice.index[advice["leave uncompressed"]]):
        page.concerns.append(
            f"Compression costs these much: {listing(poor, 12)}. If they matter, give them a "
            "channel each with `uncompressed=`."
        )
    _flag_poor(page, r)
    if sweep is None:
        page.findings.append("To see other numbers of channels here, add `compare=6,8,10`.")

    names = barcodes.index if panel.metals is None else barcodes.index + ", " + panel.metals
    shares = barcodes.where(barcodes > 0).set_axis(names).rename_axis(index=None, columns=None)
    figure = plots.heatmap(shares, "Barcodes", label="Share of the antibody", decimals=2)
    page.figure("barcodes", figure, "Each coloured square is one conjugate.")
    simulated = "Composites are simulated from the training data."
    _accuracy(page, panel.accuracy, f"Accuracy to expect from cell means: {_summary(r)}", simulated)
    if pixels is not None:
        groups = {str(name): pixels[[name]] for name in pixels}
        figure = plots.dot_rows(groups, "Accuracy to expect from decoded images", "Pearson's r")
        page.figure("image_accuracy", figure, simulated)
    if sweep is not None:
        figure, ax = plots.subplots("Accuracy by number of channels", height=2.8)
        ax.plot(sweep.index, sweep.iloc[:, 2:], color=plots.LIGHT_GREY, lw=0.6)
        ax.legend(ax.plot(sweep.index, sweep.iloc[:, :2], "o-"), sweep.columns[:2])
        ax.set(xlabel="Channels", ylabel="Pearson's r", xticks=sweep.index)
        page.figure("channels", figure, f"Each grey line is a protein. {simulated}")
    _bench_sheet(page, panel)


def _flag_conjugates(page: Page, conjugates: pd.DataFrame) -> None:
    several = "run" in conjugates and conjugates["run"].nunique() > 1
    for verdict in ("dead", "weak"):
        page.flag(
            f"The conjugate of {row['protein']!r} in {row['channel']!r} is {verdict}"
            + (f" in run {row['run']!r}" if several else "")
            + f", at {row['strength']:.0%} of its planned strength. "
            + ("Make it again." if verdict == "dead" else "Check its labelling and amount.")
            for _, row in conjugates[conjugates["verdict"] == verdict].iterrows()
        )
    tally = ", ".join(f"{n} {name}" for name, n in conjugates["verdict"].value_counts().items())
    page.findings.append(f"Conjugates: {tally}.")


def _draw_conjugates(page: Page, conjugates: pd.DataFrame) -> None:
    x, names = pd.factorize(conjugates["protein"] + ", " + conjugates["channel"])
    figure, ax = plots.subplots("Planned (grey) and found strength of each conjugate", height=3.6)
    ax.bar(range(len(names)), 1, color="#E6E6E6")
    colours = conjugates["verdict"].map(_VERDICTS)
    ax.scatter(x, conjugates["strength"], c=list(colours), zorder=3, clip_on=False)
    ax.set(ylabel="Strength", xlim=(-0.6, len(names) - 0.4))
    style.label_categories(ax.xaxis, names)
    plots.colour_key(figure, {name: c for name, c in _VERDICTS.items() if c in set(colours)})
    caption = "Strength is against the antibody's strongest conjugate. Without a dot it is unknown."
    page.figure("conjugates", figure, caption)


def _judge_images(page: Page, channels: AnnData, verdicts: pd.DataFrame) -> pd.DataFrame:
    """Flag composites that do not fit. Returns each image's brightness, verdict and oddity."""
    from cisi_helpers.sensing.panel.fit_check import ALL_IMAGES, CONJUGATE, FITS, TOO_FEW

    told = verdicts["verdict"] + (" (" + verdicts["detail"] + ")").replace(" ()", "")
    is_run, is_fault = (
        told.index == ALL_IMAGES,
        ~verdicts["verdict"].isin([FITS, TOO_FEW, CONJUGATE]),
    )
    page.flag(
        f"The composites of a whole run do not fit the panel: {x}." for x in told[is_run & is_fault]
    )
    own = told[is_fault & ~told.isin(told[is_run])]
    page.flag(f"Image {name!r} does not fit the panel: {what}." for name, what in own.items())
    table = images.marker_levels(channels).median(axis=1).to_frame("brightness")
    odd = images.standing_out(table)
    page.flag(
        f"Image {name!r} may have failed: it has {what}."
        for name, what in odd.items()
        if not any(repr(name) in concern for concern in page.concerns)
    )
    table["verdict"] = told.groupby(level=0).agg(lambda each: "; ".join(each.unique()))
    return table.assign(**{"needs a look": table.index.isin([*odd.index, *own.index])})


def _draw_images(page: Page, table: pd.DataFrame) -> None:
    if len(table) > 1:
        unit = "Brightness is that of the median channel, against the median image."
        odd = table.index[table["needs a look"]]
        images.by_image(page, table[["brightness"]], odd, "Brightness of the composites", unit)
        ranked = table.sort_values("needs a look", ascending=False, kind="stable")
        page.table("Verdict on each image", ranked.rename_axis("image").reset_index(), unit)


def _channels(panel: "sensing.Panel", cells: AnnData) -> AnnData:
    table = panel.composites(cells)
    return AnnData(table.to_numpy(), cells.obs.filter(["image"]), table.T[[]])


def _pairs(decoded: AnnData) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The true and decoded values of some cells, for the proteins that were also measured."""
    values = decoded[:: 1 + decoded.n_obs // _SCORED_CELLS].to_df()
    spelling = {name_key(name): name for name in values}
    proteins = decoded.var_names[decoded.var["decoded"]]
    known = {p: spelling[key] for p in proteins if (key := name_key(f"GT_{p}")) in spelling}
    truth = values[list(known.values())].set_axis(list(known), axis=1).dropna()
    return truth, values.loc[truth.index, list(known)]


def _against_truth(truth: pd.DataFrame, decoded: pd.DataFrame, title: str) -> Figure:
    r = sensing.protein_correlations(truth, decoded).sort_values()[:_MOST_PROTEINS]
    columns = 4 if len(r) <= 8 else 6
    names = [f"{plots.shorten(name, 10 if columns > 4 else 18)}, {r[name]:.2f}" for name in r.index]
    figure, axes = plots.grid(title, names, columns, style.PAGE_WIDTH / columns + 0.1)
    for ax, protein in zip(axes, r.index, strict=True):
        x, y = (table[protein].clip(lower=0) for table in (truth, decoded))
        x, y = (np.sqrt(side / (side.quantile(0.999) or 1)).clip(upper=1) for side in (x, y))
        counts = np.histogram2d(y, x, 48, [(0, 1)] * 2)[0]
        ax.imshow(np.log(counts), origin="lower", interpolation="none")
        ax.set(xticks=[], yticks=[])
    figure.supxlabel("Measured with an ordinary antibody", fontsize=10)
    figure.supylabel("Decoded", fontsize=10)
    return figure


def _draw_truth(page: Page, truth: pd.DataFrame, decoded: pd.DataFrame, which: str) -> None:
    figure = _against_truth(truth, decoded, "Truth against decoded, with Pearson's r")
    scale = "Axes are square roots, each from 0 to the brightest cells; yellow means many cells."
    page.figure("truth", figure, f"{len(truth):,} {which}, the worst protein first. {scale}")


def calibrate(page: Page, panel: "sensing.Panel", cells: AnnData, seed: int) -> None:
    """Conjugates, accuracy before and after, the images' verdicts, and the new bench sheet."""
    from cisi_helpers.sensing.panel.making import _MOST_CELLS

    page.title, (before, after) = "Calibration", (r for _, r in panel.accuracy.items())
    assert panel.conjugates is not None
    page.findings.append(
        f"On held-out cells: {_summary(after)}. Before, it was {_summary(before)}."
    )
    _flag_conjugates(page, panel.conjugates)
    page.findings.append(" ".join(panel.notes))
    if after.mean() < before.mean() - 0.005:
        page.concerns.append("Calibration made decoding worse here. Keep using the earlier panel.")
    _flag_poor(page, after)
    table = _judge_images(
        page, _channels(panel, cells), panel.check(subsample(cells, _SCORED_CELLS))
    )
    _draw_conjugates(page, panel.conjugates)
    _accuracy(page, panel.accuracy, "Accuracy before and after", "Measured on held-out cells.")
    split = sensing.split_cells(
        cells, max_cells=_MOST_CELLS, random_state=seed
    )  # as calibration did
    decoded = panel.decode(subsample(split.held_out, _SCORED_CELLS))
    if (pairs := _pairs(decoded))[0].size:
        _draw_truth(page, *pairs, "held-out cells")
    _draw_images(page, table)
    _paint(page, cells, panel)
    _bench_sheet(page, panel)


def _paint(page: Page, cells: AnnData, panel: "sensing.Panel | None" = None) -> None:
    """Paint the proteins of the largest image. With a ``panel``, its cells are decoded first."""
    if not has_positions(cells):
        return
    name, rows = max(obs_columns.groups(obs_columns.images(cells)), key=lambda pair: len(pair[1]))
    points = obs_columns.positions(cells)[rows, :2]
    central = np.abs(points - np.median(points, axis=0)).max(axis=1).argsort()[:_SCORED_CELLS]
    part = cells[rows[central]] if panel is None else panel.decode(cells[rows[central]])
    values = part.to_df().loc[:, part.var["decoded"]].iloc[:, :_MOST_PROTEINS]
    figure = plots.marker_maps(part, values, f"Decoded proteins in {plots.shorten(name)}")
    page.figure("proteins", figure, f"{len(central):,} cells. Each protein has its own scale.")


def _pictures(page: Page, name: str, path: Path, proteins: pd.Index, window: np.ndarray) -> None:
    from cisi_helpers.io.images.tiff import tiff_images

    image, (top, left, side) = tiff_images(path)[0], window
    top, left = max(0, top - side // 2), max(0, left - side // 2)
    shown = [protein for protein in proteins if protein in image.channels][:_MOST_PROTEINS]
    box = slice(top, top + 2 * side), slice(left, left + 2 * side)
    planes = image.read([image.channels.index(protein) for protein in shown], box)[:, 0]
    title, scale = f"Decoded proteins in {plots.shorten(name)}", image.pixel_size
    figure = plots.image_panels(
        dict(zip(shown, planes, strict=True)), title, None, scale and scale[1]
    )
    page.figure("proteins", figure, "The middle of the image. Each protein has its own scale.")


def decode(
    page: Page,
    panel: "sensing.Panel",
    composites: AnnData,
    decoded: AnnData,
    outcome: "Outcome | None" = None,
    files: Mapping[str, Path] | None = None,
) -> None:
    """Conjugates, verdicts, truth and proteins. Decoded images come with the last two arguments."""
    page.title, proteins = "Decoding", panel.barcodes.columns
    page.findings.append(
        f"Decoded {len(proteins)} proteins from {len(panel.barcodes)} channels in "
        f"{decoded.n_obs:,} cells."
    )
    if (conjugates := decoded.uns.get("conjugates")) is not None:
        _flag_conjugates(page, conjugates)
    odd = pd.Series() if outcome is None else images.check_images(page, outcome)[1]
    table = _judge_images(page, _channels(panel, composites), decoded.uns["panel_fit"])
    if "unfamiliar" in decoded.obs:
        share = decoded.obs["unfamiliar"].mean()
        words = f"{share:.1%} of the cells are unlike all training cells, and marked 'unfamiliar'."
        (page.concerns if share > _MOST_UNFAMILIAR else page.findings).append(words)
    truth, found = _pairs(decoded)
    if truth.size:
        r = sensing.protein_correlations(truth, found)
        page.findings.append(
            f"Against the {len(r)} proteins that were also measured: {_summary(r)}."
        )
        _flag_poor(page, r)
    if outcome is not None and files:
        counts = outcome.cells.uns["images"]["n_cells"]
        name = counts.where(~counts.index.isin(odd.index), -1)[list(files)].idxmax()
        _pictures(page, name, files[name], proteins, outcome.previews[name]["window"])
    else:
        _paint(page, decoded)
    if conjugates is not None:
        _draw_conjugates(page, conjugates)
    _draw_images(page, table)
    if truth.size:
        _draw_truth(page, truth, found, "cells")
    if outcome is not None:
        images.outlines(page, outcome, odd.index)
