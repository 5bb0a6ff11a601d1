"""Train the decoders' networks with JAX."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from cisi_helpers.parallel import Progress, chunks
from cisi_helpers.sensing.neural import network, unet
from cisi_helpers.sensing.neural.augmentation import Examples, prominence
from cisi_helpers.sensing.neural.network import Array, Weights
from cisi_helpers.sensing.neural.pixels import Crops

_STEPS_PER_CALL = 25
_RATE, _WARM_UP = 0.01, 50
_LOG_ERROR_WEIGHT = 10.0

# Muon orthogonalises the steps of the hidden layers, and gets as far as Adam in half the steps.
_MUON = optax.contrib.muon(
    2.0,
    ns_steps=4,
    beta=0.9,
    weight_decay=0.02,
    muon_weight_dimension_numbers=lambda layers: jax.tree.map(
        lambda layer: optax.contrib.MuonDimensionNumbers(layer.ndim - 2, layer.ndim - 1), layers
    ),
)
_OPTIMISER = optax.chain(
    optax.clip_by_global_norm(1.0),
    optax.partition(
        {"muon": _MUON, "adam": optax.adam(1.0, b2=0.99)},
        lambda weights: {name: "muon" if network.is_hidden(name) else "adam" for name in weights},
    ),
)


def _cell_loss(
    weights: Weights, batch: Examples, unexplained: Array, mixing: Array, variances: Array
) -> tuple[Array, Array]:
    state = network.hidden_features(jnp, weights, batch.channels)
    decoded = network.estimate(jnp, weights, state, batch.channels, mixing) / batch.brightness
    # Prominent cells are drawn more often, and count for less each time.
    share = 1 / prominence(batch.proteins)
    errors = (share * (decoded - batch.proteins) ** 2).mean(axis=0)
    log_error = (share * jnp.log((1 + decoded) / (1 + batch.proteins)) ** 2).mean()

    # The spreads are those of a two-sided Laplace distribution, and leave the estimate alone.
    state, decoded = jax.lax.stop_gradient((state, decoded))
    below, above = network.spreads(jnp, weights, state, batch.channels)
    miss = (jnp.sqrt(batch.proteins) - jnp.sqrt(decoded)) * jnp.sqrt(batch.brightness)
    log_loss = jnp.maximum(-miss / below, miss / above) + jnp.log(below + above)
    # The proteins that are decoded worst get the most attention.
    emphasis = unexplained / unexplained.mean() / variances
    loss = (emphasis * errors).mean() + _LOG_ERROR_WEIGHT * log_error + 0.02 * log_loss.mean()
    return loss, errors / variances


def _step(loss: Callable, state: tuple, batch: Any, rate: Array, constants: tuple) -> tuple:
    weights, moments, unexplained = state
    gradients, errors = jax.grad(loss, has_aux=True)(weights, batch, unexplained, *constants)
    changes, moments = _OPTIMISER.update(gradients, moments, weights)
    weights = jax.tree.map(lambda old, change: old + rate * change, weights, changes)
    return weights, moments, 0.98 * unexplained + 0.02 * errors


_compiled_step = jax.jit(_step, static_argnums=0)


@jax.jit
def on_cells(state: tuple, batches: Examples, rates: Array, constants: tuple) -> tuple:
    """Take many steps on cells in one call, since each is short."""

    def step(state: tuple, inputs: tuple) -> tuple[tuple, None]:
        return _step(_cell_loss, state, inputs[0], inputs[1], constants), None

    return jax.lax.scan(step, state, (batches, rates))[0]


def on_crops(state: tuple, batches: Crops, rates: Array, constants: tuple) -> tuple:
    """Take steps on crops one by one: JAX's convolutions are ten times slower inside its loops."""
    for rate, *batch in zip(rates, *batches, strict=True):
        state = _compiled_step(unet.loss, state, Crops(*batch), rate, constants)
    return state


def train(
    weights: Weights,
    descend: Callable,
    simulate: Callable[[int], Any],
    constants: tuple[np.ndarray, ...],
    n_steps: int,
    progress: Progress,
) -> Weights:
    """Train a network on fresh examples at every step, and return its weights in NumPy.

    ``descend`` is :func:`on_cells` or :func:`on_crops`, and ``simulate`` gives the examples for so
    many steps. The ``constants`` of the loss end with the proteins' variances.
    """
    n_calls = len(chunks(n_steps, _STEPS_PER_CALL))
    steps = np.arange(n_calls * _STEPS_PER_CALL, dtype=np.float32).reshape(n_calls, -1)
    rates = _RATE * np.minimum((steps + 1) / _WARM_UP, 1) * np.maximum(1 - steps / n_steps, 0)
    state = weights, jax.jit(_OPTIMISER.init)(weights), np.full_like(constants[-1], 0.1)
    state, constants = jax.device_put((state, constants))
    for call in range(n_calls):
        # JAX returns at once, so these are simulated while it works on the previous ones.
        batches = jax.tree.map(
            lambda part: part.reshape(_STEPS_PER_CALL, -1, *part.shape[1:]),
            simulate(_STEPS_PER_CALL),
        )
        state = descend(jax.block_until_ready(state), batches, rates[call], constants)
        if progress:
            progress(call + 1, n_calls)
    return {name: np.asarray(array) for name, array in state[0].items()}
