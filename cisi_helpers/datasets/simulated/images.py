"""Simulated images of packed cells, aligned or as raw CODEX tiles, with all the truth known."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import tifffile
from scipy import ndimage
from scipy.spatial import KDTree

from cisi_helpers.datasets.real.tissue_images import Field
from cisi_helpers.errors import InputError
from cisi_helpers.imaging.segmentation.scores import overlaps
from cisi_helpers.imaging.validation import voxel_spacing
from cisi_helpers.io.atomic import PathLike, result_folder

NUCLEAR, MEMBRANE, BLANK = "DRAQ5", "CD45", "blank"
# Each type's share of the cells, and the lineage markers on its membrane.
_TYPES = {
    "B": (0.40, ("B220",)),
    "CD4 T": (0.28, ("CD3", "CD4")),
    "CD8 T": (0.20, ("CD3", "CD8a")),
    "CD4 CD8 T": (0.02, ("CD3", "CD4", "CD8a")),
    "macrophage": (0.10, ("F4/80",)),
}
_LINEAGE_MARKERS = ("B220", "CD3", "CD4", "CD8a", "F4/80")
_AUTOFLUORESCENCE = 0.02  # of a typical stain, in every cell
_REACH = 1.25  # how far a cell spreads into free space, in radii


@dataclass(frozen=True)
class SimulatedTissue:
    """An image and the truth behind it.

    Attributes
    ----------
    image : ndarray, (channels, [Z,] Y, X)
        Photon counts. The channels are DRAQ5 (nuclei), CD45 (every membrane), five lineage
        markers and a blank.
    channel_names : list of str
    mask : ndarray, ([Z,] Y, X)
        The true cells.
    cells : DataFrame
        A row per label: ``cell_type``, and the true level of each stain (about 1, or 0).
    voxel_size : tuple of float
        In µm, in the order of the mask's axes.
    """

    image: np.ndarray
    channel_names: list[str]
    mask: np.ndarray
    cells: pd.DataFrame
    voxel_size: tuple[float, ...]

    def channel(self, name: str) -> np.ndarray:
        """One channel of the image."""
        return self.image[self.channel_names.index(name)]

    def truth_of(self, mask: np.ndarray) -> pd.DataFrame:
        """For each object of a segmentation, the row of ``cells`` that it overlaps most.

        The rows are in the order of :func:`cisi_helpers.imaging.quantify`.
        """
        return self.cells.iloc[overlaps(self.mask, mask).tocsr()[1:, 1:].argmax(axis=0)]


def _smooth_noise(
    shape: Sequence[int], sigma: np.ndarray | float, rng: np.random.Generator
) -> np.ndarray:
    """A random field of unit variance that varies over ``sigma`` voxels."""
    field = ndimage.gaussian_filter(rng.standard_normal(shape, np.float32), sigma, truncate=2.5)
    return field / field.std()


def _pack(extent: np.ndarray, radii: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Scatter centres, and let the cells that overlap push each other apart."""
    centres = rng.random((len(radii), len(extent))) * extent
    for _ in range(25):
        tree = KDTree(centres, boxsize=extent)
        first, second = tree.query_pairs(2 * radii.max(), output_type="ndarray").T
        apart = (centres[first] - centres[second] + extent / 2) % extent - extent / 2
        distance = np.linalg.norm(apart, axis=1)
        overlap = np.maximum(radii[first] + radii[second] - distance, 0)
        push = apart * (0.3 * overlap / distance)[:, None]
        np.add.at(centres, first, push)
        np.add.at(centres, second, -push)
        centres %= extent
    return centres


def _grow(
    shape: tuple[int, ...],
    spacing: np.ndarray,
    centres: np.ndarray,
    radii: np.ndarray,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Give each voxel to the nearest of randomly stretched cells. Return cells and nuclei."""
    mask = np.zeros(shape, np.int32)
    nearest, runner_up = np.full((2, *shape), np.inf, np.float32)
    stretches = np.eye(len(shape)) + rng.normal(0, 0.08, (len(radii), len(shape), len(shape)))
    for cell, (centre, radius, stretch) in enumerate(zip(centres, radii, stretches, strict=True)):
        low = np.maximum((centre - 1.6 * radius) / spacing, 0).astype(int)
        high = np.minimum((centre + 1.6 * radius) / spacing + 1, shape).astype(int)
        box = tuple(map(slice, low, high))
        offsets = [
            (i + 0.5) * s - c for i, s, c in zip(np.ogrid[box], spacing, centre, strict=True)
        ]
        squared = sum(sum(map(np.multiply, row, offsets)) ** 2 for row in stretch)
        distance = np.sqrt(squared) / radius
        mask[box][distance < np.minimum(nearest[box], _REACH)] = cell + 1
        runner_up[box] = np.minimum(runner_up[box], np.maximum(nearest[box], distance))
        nearest[box] = np.minimum(nearest[box], distance)
    nucleus_size = rng.uniform(0.65, 0.85, len(radii) + 1).astype(np.float32)
    return mask, (nearest < nucleus_size[mask]) & (runner_up > nearest + 0.2)


def _surface(mask: np.ndarray, spacing: np.ndarray) -> np.ndarray:
    """Membrane area per volume, in the outermost voxels of each cell."""
    surface = np.zeros(mask.shape, np.float32)
    for axis, step in enumerate(spacing):
        along = np.moveaxis(surface, axis, 0)
        faces = np.moveaxis(np.diff(mask, axis=axis) != 0, axis, 0) / np.float32(step)
        along[1:] += faces
        along[:-1] += faces
    return surface


def _draw_cells(n_cells: int, debris: float, rng: np.random.Generator) -> pd.DataFrame:
    shares = [share * (1 - debris) for share, _ in _TYPES.values()]
    types = rng.choice([*_TYPES, "debris"], n_cells, p=[*shares, debris])
    is_cell = types != "debris"
    present = {NUCLEAR: np.where(is_cell, 1, 0.3), MEMBRANE: is_cell}
    for marker in _LINEAGE_MARKERS:
        present[marker] = np.isin(types, [t for t, (_, on) in _TYPES.items() if marker in on])
    cells = pd.DataFrame(present, pd.RangeIndex(1, n_cells + 1, name="label"), dtype=float)
    cells *= rng.lognormal(0, 0.25, cells.shape)
    cells[BLANK] = np.where(is_cell, _AUTOFLUORESCENCE, 0.5) * rng.lognormal(0, 0.25, n_cells)
    return cells.assign(cell_type=types)


def _stain_tissue(
    shape: tuple[int, ...],
    spacing: np.ndarray,
    rng: np.random.Generator,
    cell_diameter: float = 7.0,
    crowding: float = 1.0,
    debris: float = 0.0,
) -> SimulatedTissue:
    """The dye in each voxel, before a microscope blurs it. A typical stained cell averages 1."""
    extent = spacing * shape
    ball = math.pi ** (len(shape) / 2) / math.gamma(len(shape) / 2 + 1)
    n_cells = max(round(crowding * extent.prod() / (ball * (cell_diameter / 2) ** len(shape))), 1)
    radii = cell_diameter / 2 * rng.lognormal(0, 0.12, n_cells)
    mask, nuclei = _grow(shape, spacing, _pack(extent, radii, rng), radii, rng)
    cells = _draw_cells(n_cells, debris, rng)

    def paint(name: str) -> np.ndarray:
        return np.append(0, cells[name]).astype(np.float32)[mask]

    membranes = _surface(mask, spacing) * np.float32(cell_diameter / (2 * len(shape)) / 1.25)
    glow = paint(BLANK)
    texture = _smooth_noise(shape, 0.08 * cell_diameter / spacing, rng)
    channels = {NUCLEAR: paint(NUCLEAR) * nuclei * 2 * np.exp(0.15 * texture)}
    patches = _smooth_noise(shape, 0.15 * cell_diameter / spacing, rng)
    for marker in (MEMBRANE, *_LINEAGE_MARKERS):
        # Moving one field about gives each marker its own patches, at the price of one filter.
        own_patches = np.roll(patches, rng.integers(shape), range(len(shape)))
        channels[marker] = paint(marker) * membranes * np.exp(0.25 * own_patches) + glow
    channels[BLANK] = glow
    seen = np.bincount(mask.ravel(), minlength=n_cells + 1)[1:] > 0
    image = np.stack(list(channels.values()))
    return SimulatedTissue(image, list(channels), mask, cells[seen], tuple(spacing.tolist()))


def simulate_tissue(
    shape: Sequence[int] = (256, 256),
    voxel_size: float | Sequence[float] | None = None,
    *,
    cell_diameter: float = 7.0,
    crowding: float = 1.0,
    debris: float = 0.0,
    blur: float = 0.35,
    photons: float = 50.0,
    random_state: int | None = 0,
) -> SimulatedTissue:
    """Simulate an aligned image of lymphoid tissue, in 2D or 3D.

    Cells differ in size, shape and brightness, and their stains are patchy.

    Parameters
    ----------
    shape : (Y, X) or (Z, Y, X)
    voxel_size : float or sequence of float, optional
        In µm. The default is 0.4 within a plane and 0.9 between planes.
    cell_diameter : float
        Of a typical cell, in µm.
    crowding : float
        At 1 the cells fill the image; at 0.1 they lie apart on an empty background.
    debris : float
        The share of objects that are no cells and glow in every channel, the blank included.
    blur : float
        Standard deviation of the optics within a plane, in µm. It is twice that between planes.
    photons : float
        Mean count per voxel of a stained cell. Fewer give more shot noise.
    random_state : int, optional

    Examples
    --------
    >>> from cisi_helpers.datasets import simulate_tissue
    >>> simulate_tissue((64, 64)).image.shape
    (8, 64, 64)
    """
    shape = tuple(shape)
    if len(shape) not in (2, 3):
        raise InputError(f"shape must be (Y, X) or (Z, Y, X), not {shape}.")
    default = (0.9, 0.4, 0.4)[-len(shape) :]
    spacing = voxel_spacing(default if voxel_size is None else voxel_size, len(shape))
    rng = np.random.default_rng(random_state)
    dye = _stain_tissue(shape, spacing, rng, cell_diameter, crowding, debris)
    sigma = blur * np.array([2, 1, 1])[-len(shape) :] / spacing
    light = ndimage.gaussian_filter(dye.image, (0, *sigma))
    return replace(dye, image=rng.poisson(photons * (light + _AUTOFLUORESCENCE)).astype(np.float32))


# Ion counts of a solid tissue, with one protein to a channel

# Each type's share of the cells in the stroma and in epithelial nests, and its proteins.
_SOLID_TYPES = {
    "epithelial": (0, 0.73, "PanKRT"),
    "dividing": (0, 0.10, "PanKRT Ki67"),
    "basal": (0, 0.12, "PanKRT CK5"),
    "helper T": (0.22, 0.01, "CD45 CD3 CD4"),
    "cytotoxic T": (0.16, 0.03, "CD45 CD3 CD8"),
    "regulatory T": (0.02, 0, "CD45 CD3 CD4 FOXP3"),
    "B": (0.12, 0, "CD45 CD20"),
    "macrophage": (0.16, 0.01, "CD45 CD68"),
    "mast": (0.02, 0, "Tryptase"),
    "endothelial": (0.08, 0, "CD31"),
    "fibroblast": (0.22, 0, ""),
}
_IN_NUCLEI, _IN_CYTOPLASM = ("HH3", "Ki67", "FOXP3"), ("PanKRT", "CK5", "CD68", "Tryptase")
_FIBRES = {"SMA": 9.0, "COLI": 4.0}  # how far each runs before it bends, in pixels
_STRAY_IONS = 0.005  # per pixel


def _simulate_field(name: str, shape: tuple[int, int], rng: np.random.Generator) -> Field:
    spacing = np.ones(2)
    radii = 5 * rng.lognormal(0, 0.12, math.prod(shape) // 120 + 1)
    centres = _pack(spacing * shape, radii, rng)
    mask, nuclei = _grow(shape, spacing, centres, radii, rng)
    nests = _smooth_noise(shape, 25, rng) > 0.4
    in_stroma, in_nests, proteins = zip(*_SOLID_TYPES.values(), strict=True)
    types = [rng.choice(len(proteins), len(radii), p=shares) for shares in (in_nests, in_stroma)]
    stained = pd.Series([f"{names} HH3".strip() for names in proteins]).str.get_dummies(" ")
    stained = stained.iloc[np.where(nests[*centres.astype(int).T], *types)]

    places = dict.fromkeys(_IN_NUCLEI, nuclei) | dict.fromkeys(_IN_CYTOPLASM, ~nuclei)
    membranes, dye = _surface(mask, spacing), {}
    for protein, is_on in stained.items():
        levels = np.append(0, is_on * rng.lognormal(0, 0.4, len(is_on)))
        dye[protein] = levels[mask] * places.get(protein, membranes)
    for protein, bend in _FIBRES.items():  # a smooth field is zero along winding lines
        lines = np.exp(-((_smooth_noise(shape, bend, rng) * bend) ** 2))
        dye[protein] = lines * ~(nests | nuclei) * (_smooth_noise(shape, 12, rng) > 0)
    image = {}
    for protein in sorted(dye):
        brightness = (12 if protein == "HH3" else 3) * rng.lognormal(0, 0.2)
        ions = brightness * ndimage.gaussian_filter(dye[protein], 0.6) + _STRAY_IONS
        image[protein] = rng.poisson(ions).astype(np.uint16)
    return Field(name, name, image, 1.0, mask)


def simulate_fields(
    n_fields: int = 8, shape: tuple[int, int] = (256, 256), *, random_state: int | None = 0
) -> list[Field]:
    """Simulate ion counts of epithelial nests in stroma, to stand in for :func:`breast_fields`.

    Pixels are 1 µm wide. Each field is a subject of its own, and has its true mask. "HH3" shows
    the nuclei. Of the 14 other proteins, Ki67 and FOXP3 are nuclear, SMA and COLI form fibres,
    and the rest lie on membranes or in the cytoplasm. FOXP3 and Tryptase are rare.

    Examples
    --------
    >>> from cisi_helpers.datasets import simulate_fields
    >>> [field] = simulate_fields(1, (64, 96))
    >>> len(field.image), field.image["CD3"].shape
    (15, (64, 96))
    """
    rng = np.random.default_rng(random_state)
    return [_simulate_field(f"simulated_{number + 1}", shape, rng) for number in range(n_fields)]


# A raw acquisition: tiles, cycles and z planes

_CYCLES = (
    (NUCLEAR, BLANK, BLANK),
    (NUCLEAR, MEMBRANE, "B220"),
    (NUCLEAR, "CD4", "CD8a"),
    (NUCLEAR, "CD3", "F4/80"),
    (NUCLEAR, BLANK, BLANK),
)
_BLUR = np.array([0.7, 0.35, 0.35])  # µm
_HAZE_WIDTH, _HAZE_SHARE = 4.0, 0.2  # out-of-focus light
_STRAY_LIGHT = 0.15  # of a typical stain


@dataclass(frozen=True)
class SimulatedAcquisition:
    """Raw tiles and the truth behind them.

    Voxel ``p`` of tile ``t`` in cycle ``c`` shows the tissue at
    ``p + (0, *positions[t]) - drift[t, c]``.

    Attributes
    ----------
    tiles : ndarray of uint16, (tiles, cycles, channels, Z, Y, X)
        Tiles run row by row. The first channel of each cycle is the nuclear stain, and the
        first and last cycles are blank.
    channel_names : list of list of str
        By cycle, then by channel.
    grid : (rows, columns)
    overlap : float
        The share of a tile that the stage was told to repeat.
    positions : ndarray, (tiles, 2)
        Where each tile's corner really lies in the tissue, as (y, x) in pixels.
    drift : ndarray, (tiles, cycles, 3)
        How far the picture has moved since the first cycle, as (z, y, x) in voxels.
    flat_field : ndarray, (Y, X)
        The illumination, with a mean of 1.
    blur : ndarray, (3,)
        Standard deviation of the optics' sharp core, in voxels.
    tissue : SimulatedTissue
        The whole section, free of blur and noise, with its true cells.
    """

    tiles: np.ndarray
    channel_names: list[list[str]]
    grid: tuple[int, int]
    overlap: float
    positions: np.ndarray
    drift: np.ndarray
    flat_field: np.ndarray
    blur: np.ndarray
    tissue: SimulatedTissue


def _view(
    dye: np.ndarray, corner: np.ndarray, shape: tuple[int, ...], sigma: np.ndarray
) -> np.ndarray:
    """Blur the dye and sample it on a grid that may start between voxels."""
    for start, size, width in zip(corner, shape, sigma, strict=True):
        reach = np.arange(int(start - 4 * width) - 1, int(start + size + 4 * width) + 1)
        weights = np.exp(-0.5 * ((start + np.arange(size)[:, None] - reach) / width) ** 2)
        weights /= weights.sum(axis=1, keepdims=True)
        inside = (reach >= 0) & (reach < len(dye))
        # Each product moves its axis to the end, so three of them restore the order.
        dye = np.tensordot(dye[reach[inside]], weights[:, inside].astype(np.float32), (0, 1))
    return dye


def _section(
    shape: tuple[int, ...], spacing: np.ndarray, photons: float, rng: np.random.Generator
) -> SimulatedTissue:
    """An unevenly stained section, with empty planes above and below it."""
    empty = shape[0] // 4
    slab = _stain_tissue((shape[0] - 2 * empty, *shape[1:]), spacing, rng)
    for channel in slab.image[:-1]:
        coarse = _smooth_noise([size // 32 + 2 for size in shape[1:]], 1.5, rng)
        channel *= np.exp(0.15 * ndimage.zoom(coarse, np.divide(shape[1:], coarse.shape)))
    padding = ((empty, empty), (0, 0), (0, 0))
    image = np.pad(slab.image * np.float32(photons), ((0, 0), *padding))
    return replace(slab, image=image, mask=np.pad(slab.mask, padding))


def simulate_acquisition(
    grid: tuple[int, int] = (2, 2),
    tile_shape: tuple[int, int, int] = (9, 128, 128),
    voxel_size: tuple[float, float, float] = (0.9, 0.4, 0.4),
    *,
    overlap: float = 0.2,
    max_drift: float = 3.0,
    stage_error: float = 2.0,
    vignetting: float = 0.3,
    photons: float = 200.0,
    random_state: int | None = 0,
) -> SimulatedAcquisition:
    """Simulate what the microscope saves: five cycles of three channels for each tile.

    Parameters
    ----------
    grid : (rows, columns)
    tile_shape : (Z, Y, X)
        The section fills the middle half of the planes. With one plane there is no drift in z.
    voxel_size : (z, y, x)
        In µm.
    overlap : float
        The share of a tile's height and width that its neighbour repeats.
    max_drift : float
        The largest shift of a cycle in y and x, in pixels. In z it is a quarter as many planes.
    stage_error : float
        The largest error of a tile's position, in pixels.
    vignetting : float
        How much dimmer a tile's corners are than its centre.
    photons : float
        Mean count per voxel of a stained cell. Fewer give more shot noise.
    random_state : int, optional

    Examples
    --------
    >>> from cisi_helpers.datasets import simulate_acquisition
    >>> simulate_acquisition((1, 2), (5, 48, 48)).tiles.shape
    (2, 5, 3, 5, 48, 48)
    """
    rng = np.random.default_rng(random_state)
    spacing = voxel_spacing(voxel_size, 3)
    depth, *plane = tile_shape
    margin = int(np.ceil(max_drift + stage_error)) + 4
    planned = np.array(list(np.ndindex(*grid))) * np.round(np.multiply(plane, 1 - overlap))
    positions = planned + margin
    positions[1:] += rng.uniform(-stage_error, stage_error, (len(planned) - 1, 2))
    drift = rng.uniform(-max_drift, max_drift, (len(planned), len(_CYCLES), 3))
    drift[..., 0] *= 0.25 * (depth > 1)
    drift[:, 0] = 0
    extent = (planned.max(axis=0) + plane + 2 * margin).astype(int)
    tissue = _section((depth, *extent.tolist()), spacing, photons, rng)

    y, x = np.meshgrid(*(np.linspace(-1, 1, size) for size in plane), indexing="ij")
    flat_field = 1 - vignetting * (y**2 + x**2) / 2
    flat_field /= flat_field.mean()
    blur = _BLUR / spacing
    tiles = np.empty((len(planned), len(_CYCLES), len(_CYCLES[0]), *tile_shape), np.uint16)
    for tile, cycle, channel in np.ndindex(*tiles.shape[:3]):
        dye = tissue.channel(_CYCLES[cycle][channel])
        corner = np.append(0, positions[tile]) - drift[tile, cycle]
        light = (1 - _HAZE_SHARE) * _view(dye, corner, tile_shape, blur)
        light += _HAZE_SHARE * _view(dye, corner, tile_shape, _HAZE_WIDTH * blur)
        counts = rng.poisson((light + _STRAY_LIGHT * photons) * flat_field)
        tiles[tile, cycle, channel] = np.minimum(counts, np.iinfo(np.uint16).max)
    names = [list(cycle) for cycle in _CYCLES]
    return SimulatedAcquisition(
        tiles, names, grid, overlap, positions, drift, flat_field, blur, tissue
    )


def write_codex_folder(acquisition: SimulatedAcquisition, folder: PathLike) -> None:
    """Write cycle folders, ``channelNames.txt`` and ``experiment.json`` into a new folder.

    That is how the microscope saves its images, so ``cisi cells`` can be tried on them. Tiles are
    numbered in the snake order in which a stage visits them.
    """
    rows, columns = acquisition.grid
    order = np.arange(rows * columns).reshape(rows, columns)
    order[1::2] = order[1::2, ::-1]
    tiles = acquisition.tiles[order.ravel()]
    z_step, _, pixel_size = acquisition.tissue.voxel_size
    experiment = {
        "name": "simulated",
        "regionWidth": columns,
        "regionHeight": rows,
        "tileOverlapX": acquisition.overlap,
        "tileOverlapY": acquisition.overlap,
        "tilingMode": "snakerows",
        "xyResolution": 1000 * pixel_size,
        "zPitch": 1000 * z_step,
    }
    names = [name for cycle in acquisition.channel_names for name in cycle]
    with result_folder(folder) as draft:
        (draft / "experiment.json").write_text(json.dumps(experiment, indent=2), encoding="utf-8")
        (draft / "channelNames.txt").write_text("\n".join(names) + "\n", encoding="utf-8")
        for tile, cycle, channel, z in np.ndindex(tiles.shape[:4]):
            name = f"cyc{cycle + 1:03}_reg001/1_{tile + 1:05}_Z{z + 1:03}_CH{channel + 1}.tif"
            (draft / name).parent.mkdir(exist_ok=True)
            tifffile.imwrite(draft / name, tiles[tile, cycle, channel, z], metadata=None)
