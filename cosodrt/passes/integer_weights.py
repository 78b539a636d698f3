"""Rounding weights to the integers that ONNX Runtime's CPU kernels multiply exactly."""

import numpy as np

_LARGEST = 127


def integer_weights(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a K×N matrix as INT8, and the FP32 scale of each column. K must be even.

    An x86 processor without VNNI adds the products of two neighbouring rows with two unsigned bytes in 16 bits, and
    that sum saturates. It cannot if the two weights add up to 128 at most, so the scales bound each pair's sum too.
    The usual remedy, which halves every weight's range, loses more. All processors get the same integers.
    """
    matrix = matrix.astype(np.float32, copy=False)
    largest = np.maximum(np.abs(matrix).max(0), np.abs(matrix[::2] + matrix[1::2]).max(0))
    scales = np.where(largest > 0, largest / np.float32(_LARGEST), np.float32(1))
    return np.rint(matrix / scales).astype(np.int8, order="C"), scales
