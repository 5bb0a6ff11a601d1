"""The image decoder's network: a small U-Net that shares each pixel's ions among the proteins.

It looks at single pixels, at squares of 2 and at squares of 4, where it sees about a cell's width.
As in the network for cells, it only says how each channel is divided, so a protein can appear
nowhere but in pixels whose channels hold ions.
"""

import jax
import jax.numpy as jnp

from cisi_helpers.sensing.neural.network import Array, Weights, shared_out
from cisi_helpers.sensing.neural.pixels import Crops, blocks

_DEVIANCE_WEIGHT = 2.0


def _layer(weights: Weights, name: str, pixels: Array) -> Array:
    """A 1 x 1 or 3 x 3 convolution, whichever its matrix has the rows for."""
    matrix, depth = weights[name], pixels.shape[-1]
    if len(matrix) == depth:
        result = (pixels.reshape(-1, depth) @ matrix).reshape(*pixels.shape[:-1], -1)
    else:
        kernel, layout = matrix.reshape(3, 3, depth, -1), ("NHWC", "HWIO", "NHWC")
        result = jax.lax.conv_general_dilated(pixels, kernel, (1, 1), "SAME", None, None, layout)
    return result + weights[f"{name}_bias"]


def _features(channels: Array, floor: float) -> list[Array]:
    """Each channel's brightness and share. Shares of a few ions stay small."""
    level = channels.mean(axis=-1, keepdims=True)
    return [0.7 * jnp.log1p(channels / floor), 0.5 * channels / (level + 0.3 * floor)]


def _blurred(pixels: Array) -> Array:
    padded = jnp.pad(pixels, ((0, 0), (1, 1), (1, 1), (0, 0)))
    rows = padded[:, 2:] + padded[:, 1:-1] + padded[:, :-2]
    return (rows[:, :, 2:] + rows[:, :, 1:-1] + rows[:, :, :-2]) / 9


def _in_squares(pixels: Array) -> Array:
    n, height, width, depth = pixels.shape
    return pixels.reshape(n, height // 2, 2, width // 2, 2, depth)


def claims(weights: Weights, channels: Array, context: Array) -> tuple[Array, Array]:
    """For images x Y x X: each protein's claim on the ions, and each channel's gain."""
    features = [*_features(channels, 1), *_features(_blurred(channels), 0.4)]
    features.append(jnp.log1p(3 * context) - 1)
    state, finer = jax.nn.relu(_layer(weights, "input", jnp.concatenate(features, -1))), []
    for level in range(3):
        if level:
            finer.append(squares := _in_squares(state))
            stacked = squares.swapaxes(2, 3).reshape(*squares[:, :, 0, :, 0, 0].shape, -1)
            state = _layer(weights, f"hidden_down{level}", stacked)
        state += jax.nn.relu(_layer(weights, f"hidden{level}", state))
    for level in (2, 1):
        squares = finer.pop() + _layer(weights, f"hidden_up{level}", state)[:, :, None, :, None]
        state = squares.reshape(len(state), 2 * state.shape[1], 2 * state.shape[2], -1)
    outputs = jnp.exp(jnp.clip(0.3 * _layer(weights, "output", state), -14, 14))
    odds, wanted = jnp.split(outputs, [channels.shape[-1]], axis=-1)
    return wanted, 2 * odds / (1 + odds)


@jax.jit
def estimate(
    weights: Weights, seen: Array, channels: Array, context: Array, mixing: Array, means: Array
) -> Array:
    """Images x Y x X x proteins: the channels, divided by what the network makes of ``seen``.

    All are in counts, and each column of ``mixing`` sums to 1.
    """
    wanted, gains = claims(weights, seen, context)
    wanted, gains, counts = (p.reshape(-1, p.shape[-1]) for p in (wanted, gains, channels))
    first = shared_out(wanted * jnp.sqrt(means), counts, mixing)
    return shared_out(first, counts * gains, mixing).reshape(*channels.shape[:-1], -1)


@jax.jit
def loss(
    weights: Weights,
    crops: Crops,
    unexplained: Array,
    mixing: Array,
    means: Array,
    variances: Array,
) -> tuple[Array, Array]:
    """The squared error of squares up to a cell's size, plus the Poisson deviance of pixels."""
    decoded = estimate(weights, crops.channels, crops.channels, crops.context, mixing, means)
    truth, share = crops.proteins * crops.counted[:, None, None], crops.weights[:, None, None, None]
    small = blocks(decoded - truth, 4)
    large = (small[:, 1:, 1:] + small[:, 1:, :-1] + small[:, :-1, 1:] + small[:, :-1, :-1]) / 4
    errors = sum(k * (share * m**2).mean((0, 1, 2)) for k, m in [(0.4, small), (1, large)])
    errors /= variances
    deviances = (share * (decoded - truth * jnp.log(decoded + 0.1))).mean((0, 1, 2))
    roots = jnp.sqrt(means)
    return errors.mean() + _DEVIANCE_WEIGHT * (deviances / roots).mean() / roots.mean(), errors
