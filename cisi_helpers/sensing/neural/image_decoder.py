"""A decoder of pixels, which learns from ordinary single-protein images."""

from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from itertools import product
from typing import Any, Self

import numpy as np
import pandas as pd

from cisi_helpers.checks import require_count
from cisi_helpers.errors import InputError, listing
from cisi_helpers.names import as_list, require_distinct
from cisi_helpers.parallel import Progress, in_threads
from cisi_helpers.sensing.barcodes import direct_pairs
from cisi_helpers.sensing.neural import network
from cisi_helpers.sensing.neural.decoder import require_panel_size
from cisi_helpers.sensing.neural.pixels import PixelSimulator, blocks
from cisi_helpers.sensing.neural.slide_model import SlideModel
from cisi_helpers.sensing.validation import (
    Estimator,
    Image,
    check_barcodes,
    check_composites,
    check_image,
)

IMAGE_STEPS = 12_000
_CROPS_PER_STEP, _AUDITION_BATCHES = 16, 20
_TILE, _MARGIN, _STRIDE = 256, 16, 4  # the network sees no further than the margin
_SAME_SCALE = 1.25  # pixel sizes within this factor of each other
_DIMMEST = 0.1  # of the training images' brightness
_VERSION = 1


def _train(
    simulator: PixelSimulator, mixing: np.ndarray, n_steps: int, progress: Progress = None
) -> tuple[network.Weights, tuple[np.ndarray, ...]]:
    """A new network for channels x proteins, and the constants of its loss."""
    from cisi_helpers.sensing.neural import training

    gains = mixing.sum(axis=0)
    constants = mixing / gains, simulator.means * gains, simulator.variances * gains**2
    shapes = network.unet_shapes(len(mixing), len(gains), len(simulator.context_scales))
    weights = training.train(
        network.initial_weights(shapes, simulator.rng),
        training.on_crops,
        lambda n_steps: simulator.measure(n_steps * _CROPS_PER_STEP, mixing),
        constants,
        n_steps,
        progress,
    )
    return weights, constants


def audition(simulator: PixelSimulator, mixing: np.ndarray, n_steps: int, seed: int) -> np.ndarray:
    """Each protein's relative error after a short training. The seed decides the crops."""
    from cisi_helpers.sensing.neural import unet

    simulator.rng, mixing = np.random.default_rng(seed), mixing.astype(np.float32)
    (weights, constants), errors = _train(simulator, mixing, n_steps), []
    for batch in range(_AUDITION_BATCHES):
        simulator.rng = np.random.default_rng([seed, batch])
        errors.append(unet.loss(weights, simulator.measure(128, mixing), None, *constants)[1])
    return np.mean(errors, axis=0)


@dataclass(eq=False, repr=False)
class ImageDecoder(Estimator):
    """Decode composite images into an image of each protein, with a small U-Net.

    It learns from ordinary single-protein images, which are mixed anew at each step on simulated
    slides, and needs no masks. An image is a mapping from channel names to (Y, X) arrays of ion
    counts, or of fluorescence without its background. It has been checked on composites that were
    simulated from real images, and not on measured composites.

    Parameters
    ----------
    barcodes : DataFrame, channels x proteins
        As for :class:`LearnedDecoder`.
    context : names
        Uncompressed channels, such as DNA, that every image has and the network may look at.
    pixel_size : float, optional
        Of the training images, in µm. The network knows shapes at that scale only.
    n_steps : int
        Training steps. Fitting time grows in proportion; a tenth of the default gives fair
        pictures, and 100 is enough to try things out.
    random_state : int, Generator or None

    Examples
    --------
    >>> from cisi_helpers.datasets import simulate_fields
    >>> from cisi_helpers.sensing import ImageDecoder, costain_image, random_barcodes
    >>> training, unseen = (field.image for field in simulate_fields(2, (96, 96)))
    >>> barcodes = random_barcodes(["CD3", "CD20", "CD68", "SMA"], 3, random_state=0)
    >>> decoder = ImageDecoder(barcodes, context=["HH3"], n_steps=25).fit([training])
    >>> truth, composites = costain_image(unseen, barcodes, random_state=0)
    >>> decoder.predict(composites)["CD3"].shape
    (96, 96)
    """

    barcodes: pd.DataFrame
    context: Sequence[str] = ()
    pixel_size: float | None = None
    n_steps: int = IMAGE_STEPS
    random_state: int | np.random.Generator | None = 0

    def fit(self, images: Sequence[Image], y: None = None, progress: Progress = None) -> Self:
        """Learn from images of the barcodes' proteins and the context, up to 200 million pixels."""
        require_count("n_steps", self.n_steps)
        if self.pixel_size is not None and not 0 < self.pixel_size < np.inf:
            raise InputError(f"The pixel size must be above 0 µm, not {self.pixel_size}.")
        barcodes, context = check_barcodes(self.barcodes), as_list(self.context)
        require_panel_size(*barcodes.T.shape)
        require_distinct([*barcodes.columns, *context], "the barcodes' proteins and the context")
        rng = np.random.default_rng(self.random_state)
        simulator = PixelSimulator(images, list(barcodes.columns), context, rng)
        weights, (_, means, _) = _train(
            simulator, barcodes.to_numpy(np.float32), self.n_steps, progress
        )
        scales = {"unit": np.array([simulator.unit]), "context": simulator.context_scales}
        scales |= {"means": means, "brightness": np.ones(1)}
        self.barcodes_, self.arrays_ = barcodes, weights | scales
        return self

    def tiling(self, pixel_size: float | None = None) -> tuple[int, int]:
        """How to cut a large image: the margin that a tile needs, and the step of its corner.

        Tiles that are cut so give the same pixels as the whole image. ``InputError`` is raised if
        ``pixel_size`` is known, and more than a quarter from that of the training images.
        """
        ratio = pixel_size / self.pixel_size if pixel_size and self.pixel_size else 1
        if not 1 / _SAME_SCALE <= ratio <= _SAME_SCALE:
            raise InputError(
                f"The decoder learnt from pixels of {self.pixel_size:g} µm, and these are "
                f"{pixel_size:g} µm wide, which changes both shapes and counts. Bin the finer "
                "images to match, or train on images like these."
            )
        return _MARGIN, _STRIDE

    def predict(
        self, image: Image, pixel_size: float | None = None, progress: Progress = None
    ) -> dict[str, np.ndarray]:
        """Turn one image of the channels and the context into an image of the proteins.

        Parameters
        ----------
        image : mapping from name to (Y, X) array
            Channels are matched by name, and must be in the unit of the training images.
        pixel_size : float, optional
            In µm. See :meth:`tiling`.

        Returns
        -------
        dict from protein to (Y, X) array of float32
            Never negative. Beyond the result, memory does not depend on the image's size.
        """
        self._require_fitted()
        self.tiling(pixel_size)
        names = [*self.barcodes_.index, *as_list(self.context)]
        planes = check_image(image, names, "the composite image")
        height, width = planes[0].shape
        spread = np.s_[:: 1 + height // 256, :: 1 + width // 256]
        sample = pd.DataFrame({n: p[spread].ravel() for n, p in zip(names, planes, strict=True)})
        if np.isfinite(sample).all(axis=None):  # or else a tile will say so
            check_composites(sample, self.barcodes_.index)
        proteins = np.empty((self.barcodes_.shape[1], height, width), np.float32)
        model = _Model(self.arrays_, self.barcodes_, self.barcodes)

        def decode(corner: tuple[int, int]) -> None:
            around = [slice(max(0, at - _MARGIN), at + _TILE + _MARGIN) for at in corner]
            pixels = np.stack([plane[*around] for plane in planes], axis=-1, dtype=np.float32)
            if broken := list(np.array(names)[~np.isfinite(pixels.sum(axis=(0, 1)))]):
                raise InputError(
                    f"The composite image holds NaN or infinity in {listing(broken)}. Set pixels "
                    "that were not measured to 0."
                )
            # Tiles all get one size, so that the network is compiled once.
            pads = [
                (before := max(0, _MARGIN - at), _TILE + 2 * _MARGIN - before - size)
                for at, size in zip(corner, pixels.shape, strict=False)
            ]
            decoded = model.decode(np.pad(pixels.clip(min=0), [*pads, (0, 0)], "symmetric"))
            target = proteins[:, corner[0] : corner[0] + _TILE, corner[1] : corner[1] + _TILE]
            target[:] = decoded[:, _MARGIN:, _MARGIN:][:, : target.shape[1], : target.shape[2]]

        in_threads(decode, list(product(range(0, height, _TILE), range(0, width, _TILE))), progress)
        return dict(zip(self.barcodes_.columns, proteins, strict=True))

    def on_slide(
        self, slide: SlideModel, units: np.ndarray, expected: np.ndarray, faulty: Iterable[str]
    ) -> Self:
        """A copy for one slide, which gives the model's proteins times ``units``.

        Only ``faulty`` proteins take the model's shares; the others keep those of the ``expected``
        mixing. The network forgives ordinary errors, and an uncertain correction would do harm.
        """
        from scipy.optimize import linear_sum_assignment

        planned, totals = expected / expected.sum(axis=0), slide.mixing.sum(axis=0)
        order = linear_sum_assignment(planned @ (slide.mixing / totals).T, maximize=True)[1]
        is_faulty = self.barcodes_.columns.isin(faulty)
        mixing = np.where(is_faulty, slide.mixing, planned[order.argsort()] * totals) / units
        adapted = self.with_mixing(pd.DataFrame(mixing, *self.barcodes_.axes))
        parts = {"units": units, "order": order}
        if is_faulty.any():
            rows = {key: getattr(slide, key)[order] for key in ("mixing", "scales", "background")}
            parts |= slide._asdict() | rows
        adapted.arrays_ |= {f"slide_{name}": part for name, part in parts.items()}
        return adapted

    def with_mixing(self, mixing: pd.DataFrame, brightness: float = 1.0) -> Self:
        """A copy for slides with this mixing (channels x proteins), and so many times as bright."""
        changed = copy(self)
        changed.barcodes_ = mixing.loc[*self.barcodes_.axes]
        changed.arrays_ = {k: v for k, v in self.arrays_.items() if not k.startswith("slide_")}
        changed.arrays_["brightness"] = self.arrays_["brightness"] * brightness
        return changed

    def to_state(self) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        """The fitted decoder as named arrays, and settings that JSON can hold."""
        self._require_fitted()
        arrays = {**self.arrays_, "barcodes": self.barcodes_.to_numpy()}
        arrays["trained"] = check_barcodes(self.barcodes).to_numpy()
        settings = {
            "version": _VERSION,
            "channels": self.barcodes_.index.tolist(),
            "proteins": self.barcodes_.columns.tolist(),
            "context": as_list(self.context),
            "pixel_size": self.pixel_size and float(self.pixel_size),
            "n_steps": int(self.n_steps),
            "random_state": self.random_state if isinstance(self.random_state, int) else None,
        }
        return {name: np.ascontiguousarray(array) for name, array in arrays.items()}, settings

    @classmethod
    def from_state(cls, arrays: Mapping[str, np.ndarray], settings: Mapping[str, Any]) -> Self:
        """Rebuild a fitted decoder from the result of :meth:`to_state`."""
        if settings.get("version") != _VERSION:
            raise InputError(
                f"The image decoder is stored in version {settings.get('version')}, and this "
                f"release reads version {_VERSION}. Upgrade cisi-helpers."
            )
        arrays, axes = dict(arrays), (settings["channels"], settings["proteins"])
        trained, barcodes = (pd.DataFrame(arrays.pop(k), *axes) for k in ("trained", "barcodes"))
        rest = (settings[name] for name in ("context", "pixel_size", "n_steps", "random_state"))
        decoder = cls(trained, *rest)
        decoder.barcodes_, decoder.arrays_ = barcodes, arrays
        return decoder


class _Model:
    """The network, with what it must know of one slide: channel order, shares and units."""

    def __init__(self, arrays: network.Weights, mixing: pd.DataFrame, trained: pd.DataFrame):
        self.arrays = arrays
        self.order = arrays.get("slide_order", np.arange(len(mixing)))  # undoes a swap of channels
        self.gains = mixing.sum().to_numpy(np.float32)
        self.found = mixing.to_numpy(np.float32)[self.order] / self.gains
        self.planned = np.asarray(trained / trained.sum(), np.float32)
        brightness = float(arrays["brightness"][0] * np.median(arrays.get("slide_units", 1)))
        # A dim slide has fewer ions, and to scale those up would make the network too sure of them.
        self.unit = float(arrays["unit"][0]) * (1 if _DIMMEST < brightness < 1 else brightness)
        # Far beyond what staining does, the images are in another unit, and so is the context.
        scales = arrays["context"] * (1 if _DIMMEST < brightness < 1 / _DIMMEST else brightness)
        self.context_scales = scales.astype(np.float32)

    def decode(self, pixels: np.ndarray) -> np.ndarray:
        """Y x X x (channels, context) to proteins x Y x X."""
        from cisi_helpers.sensing.neural import unet

        channels, context = pixels[None][..., self.order], pixels[None][..., len(self.order) :]
        seen, shares = channels, self.found
        if "slide_mixing" in self.arrays:  # a conjugate is weak or dead
            # If it is sound after all, its ions must not all go to other proteins.
            seen, shares = self._as_planned(channels), (self.found + self.planned) / 2
        inputs = seen / self.unit, channels / self.unit, context / self.context_scales
        counts = unet.estimate(self.arrays, *inputs, shares, self.arrays["means"])
        proteins = np.moveaxis(np.asarray(counts)[0] * (self.unit / self.gains), -1, 0)
        for channel, protein in zip(*direct_pairs(self.found), strict=True):
            proteins[protein] = channels[0, ..., channel] / self.gains[protein]
        return proteins

    def _as_planned(self, channels: np.ndarray) -> np.ndarray:
        """What the planned shares would have measured, in place of those that were found."""
        slide = SlideModel.among(self.arrays)
        squares, ions = blocks(channels, _STRIDE), channels.reshape(-1, channels.shape[-1])
        guess = slide.posterior(squares.reshape(-1, len(slide.mixing))).proteins
        guess = guess * slide.mixing.sum(axis=0) + 1e-4 * slide.scales.mean()
        guess = guess.astype(np.float32).reshape(*squares.shape[1:3], -1)
        guess = guess.repeat(_STRIDE, 0).repeat(_STRIDE, 1).reshape(len(ions), -1)
        guess = network.shared_out(network.shared_out(guess, ions, self.found), ions, self.found)
        return (ions + guess @ (self.planned - self.found).T).clip(min=0).reshape(channels.shape)
