"""The reports of ``cisi design``, ``cisi calibrate`` and ``cisi decode``."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from anndata import AnnData

from cisi_helpers import plots, sensing
from cisi_helpers.book.reports import images
from cisi_helpers.book.reports.page import Page, counted, has_positions
from cisi_helpers.errors import listing
from cisi_helpers.names import name_key
from cisi_helpers.plots import style
from cisi_helpers.spatial import obs_columns

if TYPE_CHECKING:
    from cisi_helpers.pipeline import Outcome
    from cisi_helpers.sensing import Panel

_POOR_R, _FAILED_R, _MOST_UNFAMILIAR = 0.7, 0.5, 0.1
_TOP = 0.998  # the quantile of a protein's brightest cells
_ABSENT = 0.15  # a share of their level in training
_MOST_DRAWN, _MOST_PROTEINS, _SIDE = 20_000, 36, 240  # cells, proteins and pixels
_VERDICTS = {"sound": plots.BLUE, "weak": plots.ORANGE, "dead": plots.RED, "unknown": plots.GREY}
_SIMULATED = "The composites are simulated from the training data."


def _summary(r: pd.Series) -> str:
    return f"mean r {r.mean():.3f}, worst {r.min():.3f} ({r.idxmin()})"


def _flag_poor(page: Page, r: pd.Series) -> None:
    if len(poor := r.index[r < _POOR_R]):
        page.concerns.append(f"These decode poorly, with r under {_POOR_R}: {listing(poor, 12)}.")


def _accuracy(page: Page, name: str, accuracy: pd.DataFrame, title: str, caption: str) -> None:
    ranked = accuracy.sort_values(accuracy.columns[-1], ascending=False)
    groups = {str(column): ranked[[column]] for column in ranked}
    page.figure(name, plots.dot_rows(groups, title, "Pearson's r with the truth"), caption)


def _bench_sheet(page: Page, panel: "Panel") -> None:
    sheet = panel.labelling_sheet()
    # The column 'titration' has these in words.
    unsaid = ["relative brightness", "dilution", "r after dilution"]
    sheet = sheet.loc[:, (sheet != "").any() & ~sheet.columns.isin(unsaid)]
    advice = (
        "Make one conjugate for each row. Titrate an antibody's conjugates to give their shares of "
        "the signal that it gave on the training slides, and then follow the column 'titration'."
    )
    page.table("Bench sheet", sheet.assign(made="☐", titrated="☐"), advice)


def _by_channels(page: Page, panel: "Panel", sweep: pd.DataFrame | None) -> None:
    from cisi_helpers.sensing.evaluation import estimate_by_channels

    kind = "Estimated accuracy" if sweep is None else "Accuracy"
    figure, ax = plots.subplots(f"{kind} of cell means, by number of channels", height=2.8)
    if sweep is None:
        clean, *_, r = panel.accuracy.mean()
        curve = estimate_by_channels(panel.training, panel.barcodes, clean, r)
        ax.plot(curve, "o--", color=plots.GREY, mfc="white", label="mean r, estimated")
        ax.plot(len(panel.barcodes), r, "o", color=plots.BLUE, label="this panel")
        ax.legend()
        caption = (
            "Only this panel was scored. The other points extend its mean r by a rule of thumb, "
            "which can be a few hundredths off. Single proteins can lose far more."
        )
    else:
        ax.plot(sweep.index, sweep.iloc[:, 2:], color=plots.LIGHT_GREY, lw=0.6)
        ax.legend(ax.plot(sweep.index, sweep.iloc[:, :2], "o-"), sweep.columns[:2])
        caption = "Grey lines are proteins. These are quick designs, so a final one does better."
    ax.set(xlabel="Channels", ylabel="Pearson's r")
    ax.locator_params("x", integer=True, min_n_ticks=1)
    page.figure("channels", figure, f"{caption} {_SIMULATED}")


def design(page: Page, panel: "Panel", sweep: pd.DataFrame | None) -> None:
    """Barcodes, accuracy by protein and by number of channels, and the bench sheet."""
    page.title, barcodes, r = "Panel design", panel.barcodes, panel.accuracy.iloc[:, -1]
    page.findings.append(
        f"{barcodes.shape[1]} proteins share {len(barcodes)} channels, which takes "
        f"{np.count_nonzero(barcodes)} conjugates. On a simulated slide with uneven conjugates, "
        f"decoding cell means gives {_summary(r)}."
    )
    if (pixels := panel.image_accuracy) is not None:
        for unit, size in {"squares": "squares of 8 × 8 pixels", "pixels": "single pixels"}.items():
            scores = _summary(pixels[f"{unit}, conjugate error"])
            page.findings.append(f"Decoding images gives, in {size}, {scores}.")
    hint = "To score other numbers of channels, use `compare=`." if sweep is None else ""
    page.findings.append(" ".join([*panel.notes, hint]))
    if (advice := panel.advice) is not None and advice["leave uncompressed"].any():
        poor = listing(advice.index[advice["leave uncompressed"]], 12)
        if pixels is None:
            page.concerns.append(
                f"These lose much by compression: {poor}. If they matter, give them a channel each "
                "with `uncompressed=`."
            )
        else:
            page.findings.append(f"For {poor}, decode the images and not a table of their cells.")
    _flag_poor(page, r if pixels is None else pixels["squares, conjugate error"])

    names = barcodes.index if panel.metals is None else barcodes.index + ", " + panel.metals
    shares = barcodes.set_axis(names).rename_axis(index=None, columns=None)
    figure = plots.heatmap(shares, "Barcodes", label="Share", limits=(0, 1))
    ax = figure.axes[0]
    ax.images[0].set_cmap("Blues")  # which prints well in grey
    for line, size in zip((ax.axhline, ax.axvline), shares.shape, strict=True):
        for place in range(size + 1):
            line(place - 0.5, color=plots.LIGHT_GREY, lw=0.6, clip_on=False)
    page.figure(
        "barcodes", figure, "Each blue square is a conjugate, with its share of the antibody."
    )
    _accuracy(page, "accuracy", panel.accuracy, "Accuracy to expect from cell means", _SIMULATED)
    if pixels is not None:
        _accuracy(page, "image_accuracy", pixels, "Accuracy to expect from images", _SIMULATED)
    _by_channels(page, panel, sweep)
    _bench_sheet(page, panel)


def _conjugates(page: Page, conjugates: pd.DataFrame) -> None:
    several = "run" in conjugates and conjugates["run"].nunique() > 1
    for verdict, advice in {"dead": "Make it again", "weak": "Check its labelling"}.items():
        page.flag(
            f"The conjugate of {row.protein!r} in {row.channel!r} is {verdict}"
            f"{f' in run {row.run!r}' if several else ''}, at {row.strength:.0%} of its planned "
            f"strength. {advice}."
            for row in conjugates[conjugates["verdict"] == verdict].itertuples()
        )
    tally = ", ".join(f"{n} {name}" for name, n in conjugates["verdict"].value_counts().items())
    unknown = conjugates.loc[conjugates["verdict"] == "unknown", "protein"].unique()
    unjudged = f" This slide cannot judge those of {listing(unknown, 12)}." if len(unknown) else ""
    page.findings.append(f"Conjugates: {tally}.{unjudged}")
    x, names = pd.factorize(
        conjugates["protein"].astype(str) + ", " + conjugates["channel"].astype(str)
    )
    figure, ax = plots.subplots("Planned (grey) and found strength of each conjugate")
    ax.bar(range(len(names)), 1, color="#E6E6E6")
    colours = [_VERDICTS[verdict] for verdict in conjugates["verdict"]]
    ax.scatter(x, conjugates["strength"], s=50, c=colours, zorder=3, clip_on=False)
    for place in set(x) - set(x[conjugates["strength"].notna()]):
        ax.text(place, 0.5, "?", color=plots.GREY, ha="center")
    ax.set(ylabel="Strength", xlim=(-0.6, len(names) - 0.4))
    style.label_categories(ax.xaxis, names)
    plots.colour_key(figure, {name: c for name, c in _VERDICTS.items() if c in colours})
    caption = "Strength is against the antibody's strongest conjugate."
    page.figure("conjugates", figure, caption)


def _measure_images(
    panel: "Panel", composites: AnnData, decoded: AnnData
) -> tuple[pd.DataFrame, pd.Series]:
    """Each image's brightness and agreement with any truth, and the faults that this shows."""
    channels = composites[:, panel.channel_columns(composites.var_names)]
    table = images.marker_levels(channels).median(axis=1).to_frame("brightness")
    truth, found = _pairs(decoded := decoded[:: 1 + decoded.n_obs // (10 * _MOST_DRAWN)])
    if truth.empty:
        return table, pd.Series(dtype=object)
    # All proteins at once, as an image may lack some.
    x, y = (np.sqrt(side.clip(lower=0) / side.std()).fillna(0) for side in (truth, found))
    pairs = pd.concat([x - x.mean(), y - y.mean()], axis=1)
    by_image = pairs.groupby(np.asarray(obs_columns.images(decoded))[truth.index])
    r = pd.Series(
        {name: np.corrcoef(part.to_numpy().T.reshape(2, -1))[0, 1] for name, part in by_image}
    )
    r = table["fit to truth"] = r.where(by_image.size() >= 20)
    return table, r[r < _FAILED_R].map("an r of only {:.2f} with its truth".format).astype(object)


def _tops(cells: AnnData) -> pd.Series:
    return cells[:: 1 + cells.n_obs // _MOST_DRAWN].to_df().quantile(_TOP)


def _pairs(decoded: AnnData) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The true and the decoded values, for the proteins that were also measured."""
    values, proteins = decoded.to_df().reset_index(drop=True), decoded.var.query("decoded").index
    spelling = {name_key(name): name for name in values}
    known = {p: spelling[key] for p in proteins if (key := name_key(f"GT_{p}")) in spelling}
    truth = values[list(known.values())].set_axis(list(known), axis=1).dropna().clip(lower=0)
    return truth, values[list(known)].loc[truth.index]


def _against_truth(page: Page, decoded: AnnData, which: str) -> pd.Series | None:
    """Draw each protein that has a ground truth, and return its r."""
    truth, found = _pairs(decoded[:: 1 + decoded.n_obs // _MOST_DRAWN])
    if truth.empty:
        return None
    r = sensing.protein_correlations(truth, found).sort_values()
    shown, columns = r.index[:_MOST_PROTEINS], 4 if len(r) <= 8 else 6
    names = [f"{name}\nr = {r[name]:.2f}" for name in shown]
    title = "Truth against decoded, with Pearson's r"
    figure, axes = plots.grid(title, names, columns, style.PAGE_WIDTH / columns + 0.4)
    for ax, protein in zip(axes, shown, strict=True):
        sides = (table[protein].clip(lower=0) for table in (truth, found))
        x, y = (np.sqrt(side / (side.quantile(0.999) or 1)).clip(upper=1) for side in sides)
        counts = np.histogram2d(y, x, 48, [(0, 1)] * 2)[0]
        ax.imshow(np.log(counts), origin="lower", interpolation="none")
        ax.set(xticks=[], yticks=[])
    figure.supxlabel("Measured with an ordinary antibody", fontsize=10)
    figure.supylabel("Decoded", fontsize=10)
    scale = "Axes are square roots, each from 0 to its brightest cells. Yellow means many cells."
    page.figure("truth", figure, f"{len(truth):,} {which}, the worst protein first. {scale}")
    return r


def _proteins(
    page: Page, decoded: AnnData, odd: pd.Index, files: Mapping[str, Path] | None
) -> None:
    """Show the middle of the largest sound image: its decoded pixels, or else painted cells."""
    proteins = decoded.var.query("decoded").index[:_MOST_PROTEINS]
    if not has_positions(decoded) or proteins.empty:
        return
    each = obs_columns.groups(obs_columns.images(decoded))
    name, rows = max(each, key=lambda image: (image[0] not in odd, len(image[1])))
    points = obs_columns.positions(decoded)[rows, :2]
    central = np.abs(points - np.median(points, axis=0)).max(axis=1).argsort()
    # The whole study sets the scales, or the noise of an absent protein would fill its picture.
    tops = _tops(decoded[:, proteins]) + 1e-12
    title = f"Decoded proteins in {plots.shorten(name)}"
    if files is None:
        part = decoded[rows[central[:_MOST_DRAWN]], proteins]
        figure = plots.marker_maps(part, part.to_df() / tops, title)
    else:
        from cisi_helpers.io.images.tiff import tiff_images

        image = tiff_images(files[name])[0]
        size = (
            image.pixel_size[1]
            if image.pixel_size and decoded.uns["spatial_unit"] != "px"
            else None
        )
        left, top = (points[central[0]] / (size or 1) - _SIDE / 2).clip(0).astype(int)
        window = slice(top, top + _SIDE), slice(left, left + _SIDE)
        planes = image.read([image.channels.index(protein) for protein in proteins], window)[:, 0]
        greys = (planes / (1.3 * tops.to_numpy()[:, None, None])).clip(0, 1)
        pictures = dict(zip(proteins, np.stack([greys] * 3, axis=-1), strict=True))
        figure = plots.image_panels(
            pictures, title, pixel_size=size, columns=4 if len(proteins) <= 16 else 6
        )
    page.figure("proteins", figure, "Each protein is scaled to its brightest cells in all images.")


def calibrate(page: Page, panel: "Panel", cells: AnnData, seed: int) -> None:
    """Conjugates, accuracy before and after, a verdict on each image, and the new bench sheet."""
    from cisi_helpers.sensing.panel.making import MOST_CELLS

    page.title, (before, after) = "Calibration", (r for _, r in panel.accuracy.items())
    assert panel.conjugates is not None
    page.findings.append(f"On held-out cells: {_summary(after)}. Before: {_summary(before)}.")
    _conjugates(page, panel.conjugates)
    page.findings.append(" ".join(panel.notes))
    if after.mean() < before.mean() - 0.005:
        page.concerns.append("Calibration made decoding worse here. Keep using the earlier panel.")
    _flag_poor(page, after)

    # With the same seed, these are the cells and the split of the calibration.
    decoded = panel.decode(sensing.subsample(cells, MOST_CELLS, seed))
    table, faults = _measure_images(panel, cells, decoded)
    odd = images.flag_images(page, table, faults)
    _accuracy(page, "accuracy", panel.accuracy, "Accuracy before and after", "On held-out cells.")
    _against_truth(page, sensing.split_cells(decoded, random_state=seed).held_out, "held-out cells")
    if len(table) > 1:
        images.by_image(page, table, odd, images.BRIGHTNESS)
    _proteins(page, decoded, odd.index, None)
    _bench_sheet(page, panel)


def decode(
    page: Page,
    panel: "Panel",
    composites: AnnData,
    decoded: AnnData,
    outcome: "Outcome | None" = None,
    files: Mapping[str, Path] | None = None,
) -> None:
    """Conjugates, verdicts, proteins and truth. Decoded images come with the last two arguments."""
    from cisi_helpers.sensing.panel.fit_check import ALL_IMAGES, CONJUGATE, FITS, TOO_FEW

    page.title, (n_channels, n_proteins) = "Decoding", panel.barcodes.shape
    where = f"{counted(decoded.n_obs, 'cell')}" + (
        f" of {counted(len(files), 'image')}" if files else ""
    )
    page.findings.append(f"Decoded {n_proteins} proteins from {n_channels} channels in {where}.")
    conjugates, verdicts = decoded.uns.get("conjugates"), decoded.uns["panel_fit"]
    told = verdicts["verdict"].astype(str) + (" (" + verdicts["detail"].astype(str) + ")").replace(
        " ()", ""
    )
    faults = told[~verdicts["verdict"].isin([FITS, TOO_FEW, conjugates is not None and CONJUGATE])]
    of_runs = faults[faults.index == ALL_IMAGES].unique()
    page.flag(f"The composites of a whole run do not fit the panel: {fault}." for fault in of_runs)
    if conjugates is not None:
        _conjugates(page, conjugates)
        page.findings[-1] += " A dim antibody's dead conjugate may show only in calibration."
    table, known = _measure_images(panel, composites, decoded)
    known = pd.concat(["the verdict '" + faults[~faults.isin(of_runs)] + "'", known])
    if outcome is not None:
        measures, empty = images.measure_images(page, outcome)
        table, known = measures.join(table), pd.concat([empty, known])
    table["verdict"] = told.groupby(level=0).agg(lambda each: "; ".join(each.unique()))
    odd = images.flag_images(page, table, known)
    # An antibody that is dead in all of its channels leaves no ratio of conjugates to judge.
    levels = _tops(decoded[:, panel.barcodes.columns]) / panel.training.quantile(_TOP)
    if len(absent := levels.index[levels < _ABSENT * levels.median()]):
        page.concerns.append(
            f"Hardly any cell is positive for {listing(absent)}, unlike in training. Either the "
            "tissue has none, or the antibody is dead in all of its channels."
        )
    if "unfamiliar" in decoded.obs:
        share = decoded.obs["unfamiliar"].mean()
        words = f"{share:.1%} of the cells are unlike all training cells, and marked 'unfamiliar'."
        (page.concerns if share > _MOST_UNFAMILIAR else page.findings).append(words)

    _proteins(page, decoded, odd.index, files)
    if len(table) > 1:
        images.by_image(page, table, odd, images.BRIGHTNESS)
    if (r := _against_truth(page, decoded, "cells")) is not None:
        page.findings.append(f"Against the proteins that were also measured: {_summary(r)}.")
        _flag_poor(page, r)
    if outcome is not None:
        page.findings.append(" ".join(outcome.notes))
        images.outlines(page, outcome, odd.index)
