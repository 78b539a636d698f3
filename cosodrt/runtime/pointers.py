"""The ways to point an object out in a photograph: a mask, a box or a point. This checks them against the picture."""

import math
from typing import Any

import numpy as np

from cosodrt import masks
from cosodrt.errors import InputError
from cosodrt.images import Size
from cosodrt.runtime.detail.windows import Window
from cosodrt.runtime.file_reader import FILE_TYPES

BOX, POINT = ("box", "LEFT,TOP,RIGHT,BOTTOM"), ("point", "X,Y")
"""The name and the form of each kind of coordinates."""


def _as_array(given: Any, dtype: type | None = None) -> np.ndarray:
    """Return numbers as an array. Anything else gives an array of no shape, which every check refuses."""
    try:
        return np.asarray(given, dtype)
    except (ValueError, TypeError):
        return np.array(None)


def coordinates(given: Any, what: str, form: str) -> list[int]:
    """Return the whole pixel coordinates in a caller's box or point, whose `form` is such as "X,Y"."""
    values = _as_array(given.split(",") if isinstance(given, str) else given, float)
    if values.shape != (len(form.split(",")),) or not np.isfinite(values).all():
        raise InputError(f"The {what} is {given!r}; expected {form} in pixels, counted from the top left corner.")
    return list(map(math.floor, values.tolist()))


def checked_box(given: object, size: Size, name: str) -> Window:
    """Return a box, given as left, top, right and bottom, in the picture with this size and name."""
    left, top, right, bottom = coordinates(given, *BOX)
    if not (0 <= left < right <= size[1] and 0 <= top < bottom <= size[0]):
        raise InputError(
            f"The box {left},{top},{right},{bottom} is not a box inside {name}, which has {size[1]}×{size[0]} pixels. "
            "Give LEFT,TOP,RIGHT,BOTTOM in the upright picture, not a width and height."
        )
    return Window(top, left, bottom, right)


def checked_point(given: object, size: Size, name: str) -> Window:
    """Return the one pixel at a point, given as x and y, in the picture with this size and name."""
    x, y = coordinates(given, *POINT)
    if not (0 <= x < size[1] and 0 <= y < size[0]):
        raise InputError(
            f"The point {x},{y} lies outside {name}, which has {size[1]}×{size[0]} pixels. "
            "Give X,Y in the upright picture."
        )
    return Window(y, x, y + 1, x + 1)


def checked_mask(given: object, size: Size, name: str) -> np.ndarray:
    """Return a mask, given as a file or an array, as 0 and 255 at the size of the picture with this name."""
    title = f"The mask {given}" if isinstance(given, FILE_TYPES) else f"The mask of {name}"
    values = masks.read_mask(given) if isinstance(given, FILE_TYPES) else _as_array(given)
    if values.ndim != 2 or values.dtype.kind not in "buif":
        raise InputError(f"{title} is {values.dtype} of shape {values.shape}; expected a path or an H×W array.")
    if values.shape != size:
        raise InputError(
            f"{title} has {values.shape[1]}×{values.shape[0]} pixels; expected {size[1]}×{size[0]}, as {name} has. "
            "Give the mask of that picture, at its upright size."
        )
    inside = values > (masks.FOREGROUND_ABOVE if values.max() > 1 else 0.5)
    if not inside.any():
        raise InputError(
            f"{title} is empty: its highest value is {values.max():g}; expected the object as 1 or 255. "
            "Mark the object, or leave this mask out."
        )
    return inside * np.uint8(255)
