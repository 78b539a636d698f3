"""Small array functions, written once for NumPy, CuPy and tracing."""

import functools
from typing import Any

import numpy as np

from cosodrt.images import Size
from cosodrt.runtime.protocols import Array


def sigmoid(xp: Any, x: Array) -> Array:
    return 0.5 + 0.5 * xp.tanh(0.5 * x)  # Unlike the form with exp, this cannot overflow.


def length(xp: Any, x: Array) -> Array:
    """Return the length of each vector along the last axis. It is never quite zero, so it is safe to divide by."""
    return xp.sqrt((x * x).sum(-1, keepdims=True) + 1e-12)


def unit_length(xp: Any, x: Array) -> Array:
    """Scale each vector along the last axis to a length of 1. A zero vector stays zero."""
    return x / length(xp, x)


def equal_per_image(xp: Any, weights: Array, costs: Array = 1) -> Array:
    """Scale each image's h×w weights to a sum of 1, so that a large object counts no more than a small one.

    An image with almost no weight is not scaled up, and so hardly counts. With `costs`, it is the sum of the weights
    multiplied by their costs that becomes 1.
    """
    return weights / xp.maximum((weights * costs).sum((1, 2), keepdims=True), 1e-3)


def soft_peak(values: Array, weights: Array, power: int = 2) -> Array:
    """Return a soft maximum for each image: a mean of its non-negative values in which the large ones count most.

    Unlike the true maximum, it is hardly changed by a single pixel. A higher `power` brings it nearer to the maximum.
    """
    axes = tuple(range(1, values.ndim))
    emphasis = weights * values**power
    return (emphasis * values).sum(axes) / (emphasis.sum(axes) + 1e-12)


@functools.lru_cache(32)
def _resampling_matrix(old: int, new: int) -> np.ndarray:
    """Return the new×old matrix that averages over areas if `new` is smaller, and otherwise interpolates linearly."""
    cells, starts = np.arange(old), np.arange(new)[:, None] * old / new
    if new < old:
        weights = np.minimum(starts + old / new, cells + 1) - np.maximum(starts, cells)
    else:
        weights = 1 - np.abs(starts + old / new / 2 - 0.5 - cells)
    weights = weights.clip(0)
    return (weights / weights.sum(1, keepdims=True)).astype(np.float32)


def resample(maps: Array, size: Size, xp: Any = np) -> Array:
    """Resize N×h×w float32 maps with two matrix products."""
    rows, columns = (xp.asarray(_resampling_matrix(old, new)) for old, new in zip(maps.shape[1:], size, strict=True))
    return rows @ (maps @ columns.T)
