"""Lanczos' method, which finds a matrix's first eigenvector from a few of its products with vectors.

It stops as soon as it has converged, so it is for NumPy only: on a GPU that test would be a wait.
"""

from collections.abc import Callable

import numpy as np

_TOLERANCE = 3e-7
"""The search ends when the residual is this share of the eigenvalue, which is about the precision of FP32."""


def first_eigenvector(
    multiply: Callable[[np.ndarray], np.ndarray], near: np.ndarray, most_steps: int, avoided: np.ndarray | None = None
) -> np.ndarray:
    """Return the first eigenvector of a positive semi-definite matrix, with either sign. A zero matrix gives zeros.

    Args:
        multiply: Multiplies the matrix by a float32 vector.
        near: A first guess, with a length of at most about 1.
        most_steps: The largest number of products.
        avoided: A unit vector to which the result must be at right angles.
    """
    width = len(near)
    basis, within = np.zeros((most_steps + 1, width)), np.zeros((most_steps, most_steps))
    basis[0] = 0 if avoided is None else avoided
    # The search starts a little off the guess, which could be at right angles to the eigenvector.
    vector = _beside(basis[:1], near + 2e-3 * np.sin(np.arange(width) ** 2 % 1009 + 1))
    for step in range(1, most_steps + 1):
        basis[step] = vector / (np.linalg.norm(vector) + 1e-30)
        product = multiply(basis[step].astype(np.float32))
        if not np.isfinite(product).all():  # The caller reports this later, with the image's name.
            return np.full(width, np.nan, np.float32)
        within[step - 1, :step] = basis[1 : step + 1] @ product
        values, vectors = np.linalg.eigh(within[:step, :step], "L")
        vector = _beside(basis[: step + 1], product)
        if np.linalg.norm(vector) * abs(vectors[-1, -1]) <= _TOLERANCE * abs(values[-1]):
            break
    return (vectors[:, -1] @ basis[1 : step + 1] * (values[-1] > 0)).astype(np.float32)


def _beside(basis: np.ndarray, vector: np.ndarray) -> np.ndarray:
    """Return the part of a vector that is at right angles to the orthonormal rows of `basis`."""
    for _ in range(2):  # The second pass removes what rounding left.
        vector = vector - (basis @ vector) @ basis
    return vector
