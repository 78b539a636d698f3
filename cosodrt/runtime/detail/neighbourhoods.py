"""What the filters that follow edges have in common: their colour space, and statistics over square windows."""

from collections.abc import Callable
from typing import Any

import numpy as np

from cosodrt.runtime.protocols import Array


def opponent_colours(xp: Any, pixels: Array) -> Array:
    """Return …×3 uint8 pixels as 3×… float32 planes: brightness, red against blue, and green against both.

    Brightness counts least, because shading changes it within an object. BGR only flips the second plane's sign.
    """
    first, green, last = (pixels[..., channel].astype(np.float32) for channel in range(3))
    outer = first + last
    return xp.stack([(outer + green - 384) / 6, 0.7 * (first - last), 0.8 * green - 0.4 * outer])


def blend(first: Array, second: Array, share: Array) -> Array:
    """Interpolate linearly, from `first` at a share of 0 to `second` at 1."""
    result = (second - first) * share
    result += first
    return result


def pad(xp: Any, planes: Array, radius: int) -> Array:
    """Repeat the outermost values of the last two axes `radius` times."""
    rows = xp.concatenate([planes[..., :1, :]] * radius + [planes] + [planes[..., -1:, :]] * radius, -2)
    return xp.concatenate([rows[..., :1]] * radius + [rows] + [rows[..., -1:]] * radius, -1)


def extreme(choose: Callable[[Array, Array], Array], plane: Array, side: int) -> Array:
    """Return the `minimum` or `maximum` of each square window that fits within the first two axes."""
    covered = 1
    while step := min(covered, side - covered):
        plane = choose(plane[step:], plane[:-step])
        plane = choose(plane[:, step:], plane[:, :-step])
        covered += step
    return plane
