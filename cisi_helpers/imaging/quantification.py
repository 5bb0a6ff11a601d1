"""Measure each cell of a mask in each channel of an image, and tell single cells from debris."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from anndata import AnnData

from cisi_helpers.errors import InputError, listing
from cisi_helpers.imaging.spillover import compensate_spillover, spillover_matrix
from cisi_helpers.imaging.validation import VoxelSize, as_mask, label_runs, voxel_spacing
from cisi_helpers.names import as_list, match_names, require_distinct

_FEWEST_CELLS = 20
_FEWEST_MARKERS = 4
_LEAST_SPREAD = 0.1  # in natural logarithms: cells within 10% of each other are alike


def quantify(
    image: np.ndarray,
    mask: np.ndarray,
    compensate: bool = False,
    *,
    channel_names: Sequence[str] | None = None,
    voxel_size: VoxelSize = None,
) -> AnnData:
    """Take the mean of every channel in every cell.

    Parameters
    ----------
    image : ndarray, (C, Y, X) or (C, Z, Y, X)
    mask : ndarray, (Y, X) or (Z, Y, X)
        From :func:`segment` or any other tool. 0 is background, and labels may skip numbers.
    compensate : bool
        Remove the signal that touching cells give each other (see :func:`spillover_matrix`).
        This suits membrane markers, and can give negative values. Decode composites first.
    channel_names : sequence of str, optional
        The default is ``channel_1``, ``channel_2`` and so on.
    voxel_size : float or sequence of float, optional
        In µm, in the order of the mask's axes.

    Returns
    -------
    AnnData
        A row per label, in rising order and named by it. ``X`` holds the means, ``obs["label"]``
        the label, ``obs["area"]`` the number of pixels or voxels, and ``obsm["spatial"]`` the
        centroid as (x, y[, z]) in ``uns["spatial_unit"]``: µm, or px without a voxel size.
        After compensation, ``layers["uncompensated"]`` keeps the plain means.

    Examples
    --------
    >>> import numpy as np
    >>> from cisi_helpers.imaging import quantify
    >>> quantify(np.array([[[1, 3, 0, 8]]]), np.array([[5, 5, 0, 9]])).to_df()
       channel_1
    5        2.0
    9        8.0
    """
    image, mask = np.asarray(image), as_mask(mask)
    if image.shape[1:] != mask.shape:
        raise InputError(
            f"The image's shape is {image.shape} and the mask's {mask.shape}. "
            "The image must have its channels first, followed by the mask's shape."
        )
    numbered = [f"channel_{number}" for number in range(1, len(image) + 1)]
    names = numbered if channel_names is None else [str(name) for name in channel_names]
    if len(names) != len(image):
        raise InputError(f"The image has {len(image)} channels, but there are {len(names)} names.")
    require_distinct(names, "the channel names")
    spacing = voxel_spacing(voxel_size, mask.ndim)

    # Adding up each run of one label first is several times as fast as going pixel by pixel.
    labels, starts = label_runs(mask)
    lengths = np.diff(starts, append=mask.size)
    owners = np.searchsorted(labels, mask.take(starts), side="right")  # 0 is the background
    area = np.bincount(owners, lengths)[1:].astype(np.int64)
    means = np.empty((len(area), len(image)))
    for column, channel in enumerate(image):
        with np.errstate(invalid="ignore"):  # infinite pixels are named below
            sums = np.add.reduceat(channel.ravel(), starts, dtype=float)
        means[:, column] = np.bincount(owners, sums)[1:] / area
    if (damaged := ~np.isfinite(means).all(axis=0)).any():
        raise InputError(
            f"Cells hold missing or infinite pixels in {listing(np.array(names)[damaged])}."
        )
    *slow_axes, first_x = np.unravel_index(starts, mask.shape)
    middles = (*slow_axes, first_x + (lengths - 1) / 2)
    moments = np.column_stack([np.bincount(owners, middle * lengths)[1:] for middle in middles])
    cells = AnnData(
        means,
        obs=pd.DataFrame({"label": labels.astype(np.int64), "area": area}, labels.astype(str)),
        var=pd.DataFrame(index=pd.Index(names, dtype=str)),
        obsm={"spatial": (moments / area[:, None] * spacing)[:, ::-1].copy()},
        uns={"spatial_unit": "px" if voxel_size is None else "µm"},
    )
    if compensate:
        cells.layers["uncompensated"] = means
        cells.X = compensate_spillover(means, spillover_matrix(mask, voxel_size))
    return cells


def _deviations(values: pd.Series) -> pd.Series:
    """Robust z-scores of the logarithm, each side of the median on its own scale."""
    positive = values.clip(lower=0)
    logs = np.log(positive + (0.1 * positive.mean() or 1))
    low, middle, high = logs.quantile([0.16, 0.5, 0.84])
    spread = np.where(logs < middle, middle - low, high - middle)
    return (logs - middle) / np.maximum(spread, _LEAST_SPREAD)


def _gate_image(
    means: pd.DataFrame, area: pd.Series, nuclear: str, blanks: list, limit: float
) -> pd.DataFrame:
    gates = {
        "size": _deviations(area).abs() > limit,
        "nuclear signal": _deviations(means[nuclear] * area).abs() > limit,
        "nuclear density": _deviations(means[nuclear]) < -limit,
    }
    markers = means.drop(columns=[nuclear, *blanks]).clip(lower=0)
    if markers.shape[1] >= _FEWEST_MARKERS:
        profile = markers / markers.quantile(0.99).replace(0, 1)
        level = profile.mean(axis=1)
        contrast = (profile.std(axis=1) / level).fillna(0)
        # A cell that is negative for the whole panel has an even profile too, but a dim one.
        gates["profile"] = (_deviations(contrast) < -limit) & (level > level.median())
    if blanks:
        gates["blank"] = _deviations(means[blanks].mean(axis=1)) > limit
    return ~pd.DataFrame(gates) | (len(means) < _FEWEST_CELLS)


def cleanup_gates(
    cells: AnnData, nuclear: str, blanks: Sequence[str] = (), max_deviations: float = 3.0
) -> pd.DataFrame:
    """Judge each object against the others of its image, as a singlet gate does in cytometry.

    These are the CODEX paper's clean-up gates, against debris, doublets and glowing dirt.

    Parameters
    ----------
    cells : AnnData
        From :func:`quantify`. It needs ``obs["area"]``, and uses ``obs["image"]`` and
        ``layers["uncompensated"]`` where they exist. Images with under 20 cells pass whole.
    nuclear : str
        The nuclear channel.
    blanks : sequence of str
        The channels of blank cycles.
    max_deviations : float
        How many robust standard deviations a cell may lie from the median, on a logarithmic
        scale. Raise it for tissue with rare large cells.

    Returns
    -------
    DataFrame of bool
        A row per cell, true where it passes; ``.all(axis=1)`` selects the clean cells. The gates
        are ``size``, ``nuclear signal`` (summed over the cell), ``nuclear density`` (its mean),
        ``profile`` (not bright in all markers alike; needs four markers) and ``blank``.
    """
    if "area" not in cells.obs:
        raise InputError("The clean-up gates need the size of each cell, in obs['area'].")
    blanks = as_list(blanks)
    names = [str(name) for name in match_names([nuclear, *blanks], cells.var_names, "the channels")]
    layer = "uncompensated" if "uncompensated" in cells.layers else None
    means, obs = cells.to_df(layer).reset_index(drop=True), cells.obs.reset_index(drop=True)
    images = pd.factorize(obs["image"])[0] if "image" in obs else np.zeros(len(obs))
    groups = [group for _, group in means.groupby(images)] or [means]
    gates = pd.concat(
        _gate_image(group, obs["area"][group.index], names[0], names[1:], max_deviations)
        for group in groups
    )
    return gates.sort_index().set_axis(cells.obs_names)
