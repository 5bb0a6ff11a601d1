"""The decoder's network, written once for NumPy (decoding) and for JAX (training).

It never states a protein's amount outright. It says how each channel is shared among the proteins
in it, so the answer adds up to the measurement, and then corrects that answer for noise.
"""

from types import ModuleType
from typing import Any

import numpy as np

Array = Any  # of NumPy or JAX
Weights = dict[str, Array]

_DEPTH, _N_SHARINGS = 3, 2
# Beyond these mean channel values the network answers in proportion, and does not extrapolate.
_DIMMEST, _BRIGHTEST = 0.02, 40.0


def weight_shapes(n_channels: int, n_proteins: int) -> dict[str, tuple[int, ...]]:
    """The shape of each array of weights. Larger panels get wider layers."""
    width = 16 * int(np.clip((2 * n_proteins + 64) / 16, 6, 12))
    return {
        "input": (3 * n_channels + 1, width),
        "input_bias": (width,),
        "hidden": (_DEPTH, width, width),
        "hidden_bias": (_DEPTH, width),
        "output": (width, 2 * n_proteins),
        "output_bias": (2 * n_proteins,),
        "spread": (width, 2 * n_proteins),
        "spread_bias": (2 * n_proteins,),
    }


def unet_shapes(n_channels: int, n_proteins: int, n_context: int) -> dict[str, tuple[int, ...]]:
    """The same for the image decoder. A 3 x 3 convolution is a matrix with 9 rows per input."""
    fine = 16 * int(np.clip((n_proteins + 24) / 16, 3, 6))
    coarse = fine + 16
    matrices = {
        "input": (4 * n_channels + n_context, fine),
        "hidden0": (fine, fine),
        "hidden_down1": (4 * fine, fine),
        "hidden1": (9 * fine, fine),
        "hidden_down2": (4 * fine, coarse),
        "hidden2": (9 * coarse, coarse),
        "hidden_up2": (coarse, fine),
        "hidden_up1": (fine, fine),
        "output": (fine, n_proteins + n_channels),
    }
    return {**matrices, **{f"{name}_bias": shape[1:] for name, shape in matrices.items()}}


def is_hidden(name: str) -> bool:
    """Whether an array of weights is a matrix between hidden layers, or a stack of them."""
    return name.startswith("hidden") and not name.endswith("bias")


def initial_weights(shapes: dict[str, tuple[int, ...]], rng: np.random.Generator) -> Weights:
    """Weights with which a network shares out each channel evenly."""
    sizes = {name: 0.7 * shapes[name][-2] ** -0.5 for name in filter(is_hidden, shapes)}
    sizes |= {"input": shapes["input"][0] ** -0.5, "input_bias": 0.3}
    return {
        name: sizes.get(name, 0.0) * rng.standard_normal(shape, np.float32)
        for name, shape in shapes.items()
    }


def shared_out(claims: Array, channels: Array, mixing: Array) -> Array:
    """Divide each channel among its proteins by their claims: one step of Richardson-Lucy."""
    return claims * (channels / (claims @ mixing.T + 1e-12) @ (mixing / mixing.sum(axis=0)))


def _level(channels: Array) -> Array:
    return channels.mean(axis=1, keepdims=True)


def hidden_features(xp: ModuleType, weights: Weights, channels: Array) -> Array:
    """The last hidden layer, from each cell's channel shares and overall level."""
    level = _level(channels)
    shares, level = channels / (level + 1e-20), xp.clip(level, _DIMMEST, _BRIGHTEST)
    logs = [xp.log(part) for part in (shares + 0.1, shares * level + 0.3, level)]
    features = xp.concatenate([1.5 * (shares - 1), *logs], 1)
    state = xp.maximum(features @ weights["input"] + weights["input_bias"], 0)
    for matrix, bias in zip(weights["hidden"], weights["hidden_bias"], strict=True):
        state += xp.maximum(state @ matrix + bias, 0)
    return state


def _positive_pair(xp: ModuleType, weights: Weights, head: str, state: Array) -> list[Array]:
    logs = state @ (0.3 * weights[head]) + weights[f"{head}_bias"]
    return xp.split(xp.exp(xp.clip(logs, -12, 12)), 2, axis=1)


def estimate(
    xp: ModuleType, weights: Weights, state: Array, channels: Array, mixing: Array
) -> Array:
    """Cells x proteins: never negative, and zero where all of a protein's channels are."""
    claims, odds = _positive_pair(xp, weights, "output", state)
    for _ in range(_N_SHARINGS):
        claims = shared_out(claims, channels, mixing)
    return claims * (2 * odds / (1 + odds))


def spreads(xp: ModuleType, weights: Weights, state: Array, channels: Array) -> list[Array]:
    """How far below and above the estimate the truth tends to lie, between square roots."""
    size = 0.1 * xp.sqrt(_level(channels) + 1e-3)
    return [size * side for side in _positive_pair(xp, weights, "spread", state)]
