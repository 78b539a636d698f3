"""PyTorch as the array module `xp` of `cosodrt.runtime.pca`, for tracing and for training.

Where PyTorch differs from NumPy, the function here takes NumPy's arguments, and traces to operators that TensorRT
10.3 parses.
"""

from torch import Tensor, amax, asarray, concatenate, exp, log, sqrt, tanh, where

__all__ = [
    "amax",
    "argmax",
    "asarray",
    "concatenate",
    "diagonal",
    "exp",
    "log",
    "maximum",
    "minimum",
    "sqrt",
    "take",
    "tanh",
    "trace",
    "where",
]


def maximum(values: Tensor, least: float) -> Tensor:
    return values.clamp(min=least)


def minimum(values: Tensor, most: float) -> Tensor:
    return values.clamp(max=most)


def diagonal(matrix: Tensor) -> Tensor:
    return matrix.flatten()[:: matrix.shape[0] + 1]


def trace(matrix: Tensor) -> Tensor:
    return diagonal(matrix).sum()


def argmax(vector: Tensor) -> Tensor:
    """Return the place of the largest value, as a vector with one element. TensorRT's ArgMax needs two axes."""
    return vector[None].argmax(1)


def take(values: Tensor, place: Tensor, axis: int) -> Tensor:
    """Return the slice at the one place that `argmax` gave."""
    return values.index_select(axis, place).squeeze(axis)
