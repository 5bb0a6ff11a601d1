"""Simulated IMC cells of known type, with the paper's 16 markers, and outlines to paint on."""

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy.spatial import KDTree

from cisi_helpers.errors import InputError
from cisi_helpers.sensing.staining import PIXELS_PER_CELL

# Mean ion counts per pixel in cells that lack the marker.
_BACKGROUND = {
    "MPO": 0.21, "SMA": 0.11, "CD38": 0.30, "CD303": 0.27, "CD68": 0.24, "CD163": 0.07,
    "CD20": 0.03, "CD3": 0.06, "DC-LAMP": 0.07, "CD7": 0.08, "GranzymeB": 0.19, "FOXP3": 0.28,
    "Ki-67": 0.02, "CD8a": 0.04, "CD4": 0.15, "CD31": 0.11,
}  # fmt: skip
# Type: its usual share of the cells, and the median counts of its markers.
_TYPES: dict[str, tuple[float, dict[str, float]]] = {
    "B": (0.09, {"CD20": 5.0, "CD38": 0.2}),
    "Th": (0.10, {"CD3": 3.0, "CD4": 2.6, "CD7": 1.4}),
    "Tc": (0.08, {"CD3": 2.8, "CD8a": 5.5, "CD7": 1.6, "GranzymeB": 0.5}),
    "Treg": (0.025, {"CD3": 3.0, "CD4": 2.6, "FOXP3": 2.6, "CD7": 1.0}),
    "NK": (0.015, {"CD7": 5.0, "GranzymeB": 2.8, "CD38": 0.6}),
    "Plasma": (0.045, {"CD38": 3.4, "CD31": 0.3}),
    "Macro1": (0.045, {"CD68": 7.0, "CD4": 0.8}),
    "Macro2": (0.045, {"CD163": 3.4, "CD68": 1.6, "CD4": 0.7}),
    "migDC": (0.02, {"DC-LAMP": 6.0, "CD4": 0.4}),
    "pDC": (0.012, {"CD303": 3.6, "GranzymeB": 2.2, "CD4": 1.0}),
    "Neut": (0.018, {"MPO": 4.5, "CD68": 0.4}),
    "Endo": (0.035, {"CD31": 2.8, "SMA": 0.6}),
    "Fibro": (0.05, {"SMA": 5.0}),
    "unlabelled": (0.42, {}),
}
_SPACING = 10.0  # µm between neighbouring cells
_PATCH_SIZE = 45.0  # µm over which the mix of types changes
_DIVIDING = 0.09  # share of Ki-67 positive cells
_SPILLOVER = 0.1  # mean share of a cell's signal that comes from its neighbours
_NEIGHBOURS = 4
PIXEL_SIZE = 0.5  # µm, in the mask of simulated outlines
_REACH = 7.0  # µm from a cell's centre to the farthest point of its outline


def _positions(n_cells: int, rng: np.random.Generator) -> np.ndarray:
    row, column = np.divmod(np.arange(n_cells), int(np.ceil(np.sqrt(n_cells * 0.87))))
    honeycomb = np.column_stack([column + row % 2 / 2, row * 0.87])
    return _SPACING * (honeycomb + 1 + rng.uniform(-0.3, 0.3, honeycomb.shape))


def _patchy_types(
    positions: np.ndarray, log_shares: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    n_waves = 16
    directions = rng.normal(0, 1 / _PATCH_SIZE, (2, n_waves))
    waves = np.cos(positions @ directions + rng.uniform(0, 2 * np.pi, n_waves))
    field = waves @ rng.normal(0, 1.3 * np.sqrt(2 / n_waves), (n_waves, len(log_shares)))
    return (log_shares + field + rng.gumbel(size=field.shape)).argmax(axis=1)


def _expression(types: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    levels = pd.DataFrame([markers for _, markers in _TYPES.values()], columns=list(_BACKGROUND))
    specific = levels.astype(float).fillna(0).to_numpy()[types]
    specific[:, list(_BACKGROUND).index("Ki-67")] = 3.5 * (rng.random(len(types)) < _DIVIDING)
    per_cell = (len(types), 1)
    specific *= rng.lognormal(0, 0.3, per_cell) * rng.lognormal(0, 0.4, specific.shape)
    stickiness = rng.lognormal(0, 0.3, per_cell) * rng.lognormal(0, 0.3, specific.shape)
    return specific + stickiness * list(_BACKGROUND.values())


def simulate_imc_cells(
    n_cells: int = 6400,
    n_tissues: int = 8,
    images_per_tissue: int = 2,
    titrated: bool = True,
    random_state: int | None = 0,
) -> AnnData:
    """Simulate segmented IMC cells: 16 markers, 13 cell types and unlabelled cells.

    Types grow in patches, and each tissue has its own mix of types and its own staining. Cells
    have background, take some signal from their neighbours, and are measured by counting ions.

    Parameters
    ----------
    n_cells
        Cells in all, shared evenly between the images.
    n_tissues, images_per_tissue
        Tissues become ``obs["subject"]``.
    titrated
        If False, the same cells are stained with antibodies whose strengths span a 25-fold range.
    random_state
        Seeds everything.

    Returns
    -------
    AnnData
        ``X`` in mean ion counts per pixel; ``layers["noise_free"]`` before spillover and
        counting; ``obs`` with image, subject and the true cell_type; ``obsm["spatial"]`` in µm.

    Examples
    --------
    >>> from cisi_helpers.datasets import simulate_imc_cells
    >>> simulate_imc_cells(500).shape
    (500, 16)
    """
    n_images = n_tissues * images_per_tissue
    if min(n_tissues, images_per_tissue) < 1 or n_cells < n_images * (_NEIGHBOURS + 1):
        raise InputError(f"Ask for at least one image, and {_NEIGHBOURS + 1} cells in each.")
    rng = np.random.default_rng(random_state)
    usual = np.log([share for share, _ in _TYPES.values()])
    log_shares = usual + rng.normal(0, 0.4, (n_tissues, len(_TYPES)))
    staining = rng.lognormal(0, 0.15, (n_tissues, len(_BACKGROUND)))
    strengths = rng.permutation(np.geomspace(0.2, 5, len(_BACKGROUND)))
    if not titrated:
        staining *= strengths

    image = np.arange(n_cells) * n_images // n_cells
    images = []
    for number, size in enumerate(np.bincount(image).tolist()):
        tissue = number // images_per_tissue
        positions = _positions(size, rng)
        types = _patchy_types(positions, log_shares[tissue], rng)
        own = _expression(types, rng) * staining[tissue]
        neighbours = KDTree(positions).query(positions, _NEIGHBOURS + 1)[1][:, 1:]
        spill = rng.exponential(_SPILLOVER / _NEIGHBOURS, neighbours.shape).clip(max=0.2)
        borrowed = np.einsum("cn,cnm->cm", spill, own[neighbours])
        signal = (1 - spill.sum(axis=1, keepdims=True)) * own + borrowed
        images.append((positions, types, own, signal))
    positions, types, own, signal = map(np.concatenate, zip(*images, strict=True))
    area = np.ceil(PIXELS_PER_CELL * rng.lognormal(0, 0.3, (n_cells, 1)))

    tissues = [f"tissue {number + 1}" for number in range(n_tissues)]
    names = [f"{name}, image {n + 1}" for name in tissues for n in range(images_per_tissue)]
    obs = {
        "image": pd.Categorical.from_codes(image, names),
        "subject": pd.Categorical.from_codes(image // images_per_tissue, tissues),
        "cell_type": pd.Categorical.from_codes(types, list(_TYPES)),
    }
    return AnnData(
        rng.poisson(signal * area) / area,
        obs=pd.DataFrame(obs, index=np.arange(n_cells).astype(str)),
        var=pd.DataFrame(index=list(_BACKGROUND)),
        obsm={"spatial": positions},
        layers={"noise_free": own},
        uns={"spatial_unit": "µm"},
    )


def simulate_outlines(cells: pd.DataFrame, random_state: int | None = 0) -> np.ndarray:
    """Lay cells out as a simulated tissue, in which cells of the same top marker form patches.

    Returns a mask with pixels of 0.5 µm, where the first row of ``cells`` is label 1, and so on.
    """
    tissue = simulate_imc_cells(len(cells), 1, 1, random_state=random_state)
    top_marker = (cells / cells.std().replace(0, 1)).to_numpy().argmax(axis=1)
    places = np.argsort(tissue.obs["cell_type"].cat.codes.to_numpy(), kind="stable")
    centres = np.empty((len(cells), 2))
    centres[np.argsort(top_marker, kind="stable")] = tissue.obsm["spatial"][places]
    shape = np.ceil((centres.max(axis=0) + _REACH) / PIXEL_SIZE).astype(int)
    pixels = np.moveaxis(np.indices(tuple(shape)), 0, -1) * PIXEL_SIZE
    distances, nearest = KDTree(centres).query(pixels, distance_upper_bound=_REACH)
    return np.where(np.isfinite(distances), nearest + 1, 0).astype(np.int32)
