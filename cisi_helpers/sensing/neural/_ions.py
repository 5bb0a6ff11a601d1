"""The compiled loop that sends each counted ion to a channel."""

import numba
import numpy as np

_MOST_DRAWS = 32  # for one protein in one pixel


@numba.njit(inline="always")
def _advance(state: np.uint64) -> np.uint64:
    """Knuth's linear congruential generator, whose top bits are all that is used."""
    return state * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)


@numba.njit(cache=True, nogil=True)
def scatter(
    counts: np.ndarray, chances: np.ndarray, lots: np.ndarray, state: np.uint64
) -> np.ndarray:
    """Slides x pixels x proteins become slides x pixels x channels. Counts are rounded in place.

    ``chances`` is slides x proteins x channels, and ``lots`` has 256 channels to draw from for each
    slide and protein. The lot after the last channel stands for an ion that is lost.
    """
    n_slides, n_pixels, n_proteins = counts.shape
    n_channels = chances.shape[2]
    channels = np.zeros((n_slides, n_pixels, n_channels + 1), np.float32)
    for slide, pixel, protein in np.ndindex(n_slides, n_pixels, n_proteins):
        if not counts[slide, pixel, protein]:
            continue
        state = _advance(state)
        n_ions = int(counts[slide, pixel, protein] + (state >> np.uint64(48)) / 65536)
        counts[slide, pixel, protein], packet = n_ions, 1.0
        if n_ions > _MOST_DRAWS:
            # A few heavier draws and an even remainder have the mean and variance of all the ions.
            packet = np.sqrt(n_ions / _MOST_DRAWS)
            for channel in range(n_channels):
                share = chances[slide, protein, channel]
                channels[slide, pixel, channel] += (n_ions - packet * _MOST_DRAWS) * share
        for _ in range(min(n_ions, _MOST_DRAWS)):
            state = _advance(state)
            channels[slide, pixel, lots[slide, protein, state >> np.uint64(56)]] += packet
    return channels[:, :, :n_channels]
