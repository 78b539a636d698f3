"""Small array functions, written once for NumPy and CuPy."""

import functools
from typing import Any

import numpy as np

from cosodrt.images import Size
from cosodrt.runtime.protocols import Array


def sigmoid(xp: Any, x: Array) -> Array:
    return 0.5 + 0.5 * xp.tanh(0.5 * x)  # cannot overflow


def length(xp: Any, x: Array) -> Array:
    """The length of each vector along the last axis. It is never quite zero, so it is safe to divide by."""
    return xp.sqrt((x * x).sum(-1, keepdims=True) + 1e-12)


def unit_length(xp: Any, x: Array) -> Array:
    """Along the last axis. Zero stays zero."""
    return x / length(xp, x)


def soft_peak(values: Array, weights: Array, power: int = 2) -> Array:
    """For each image, a weighted mean of non-negative values that leans towards the largest.

    Unlike the maximum, it takes little notice of a speck.
    """
    axes = tuple(range(1, values.ndim))
    emphasis = weights * values**power
    return (emphasis * values).sum(axes) / (emphasis.sum(axes) + 1e-12)


@functools.lru_cache(32)
def _resampling_matrix(old: int, new: int) -> np.ndarray:
    """new×old: means over areas when downscaling, linear interpolation when growing."""
    cells, starts = np.arange(old), np.arange(new)[:, None] * old / new
    if new < old:
        weights = np.minimum(starts + old / new, cells + 1) - np.maximum(starts, cells)
    else:
        weights = 1 - np.abs(starts + old / new / 2 - 0.5 - cells)
    weights = weights.clip(0)
    return (weights / weights.sum(1, keepdims=True)).astype(np.float32)


def resample(maps: np.ndarray, size: Size) -> np.ndarray:
    """N×h×w float32 maps to another size, as two matrix products."""
    rows, columns = (_resampling_matrix(old, new) for old, new in zip(maps.shape[1:], size, strict=True))
    return rows @ (maps @ columns.T)
