"""Whether a map shows an object at all. `empty`, `box` and `presence` all follow from this one rule, so they agree.

A map's evidence is its number of marked pixels, in which those that the model is sure of count many times. So a small
object that is clearly marked is present, and a faint patch of the same size is not.
"""

from typing import Any

import numpy as np

from cosodrt.runtime.protocols import Array

MARKED_ABOVE, SURE_ABOVE = 127, 223
SURE_WEIGHT = 20
"""A pixel above `SURE_ABOVE` adds this much evidence, and any other above `MARKED_ABOVE` adds 1."""
EMPTY_SHARE = 0.005
"""A map is empty when its evidence is less than this share of its pixels."""
SPECK_SHARE_OF_LARGEST, SPECK_SHARE_OF_MAP = 0.02, 0.001
"""A connected part of a mask is a speck if its area is under both these shares, of the largest part and of the map."""
SPECK_PIXELS = 64
"""In a small map, this many pixels take the place of the second share."""


def evidence_of(xp: Any, saliency: Array) -> Array:
    """Return the evidence in one uint8 map."""
    return xp.count_nonzero(saliency > MARKED_ABOVE) + (SURE_WEIGHT - 1) * xp.count_nonzero(saliency > SURE_ABOVE)


def strength_of(evidence: Array, pixels: int) -> Array:
    """Return the evidence in maps of so many pixels, as a multiple of the least that is not empty."""
    return evidence / (EMPTY_SHARE * pixels)


def is_empty(xp: Any, saliency: Array) -> bool:
    """Tell whether one uint8 map shows no object."""
    return bool(strength_of(evidence_of(xp, saliency), saliency.size) < 1)


def presence_of(xp: Any, strength: Array, closeness: Array) -> Array:
    """Return how surely each image holds the group's object. It is under a half exactly if the map is empty.

    Args:
        xp: The array module.
        strength: That of each map, from `strength_of`.
        closeness: Each image's similarity to the axis, as a share of the group's typical similarity.
    """
    beyond_doubt = xp.minimum(xp.maximum(strength - 1, 0), 1) * xp.maximum(2 * closeness - 1, 0)
    return (xp.minimum(strength, 1) + beyond_doubt) / 2


def are_specks(areas: np.ndarray, pixels: int) -> np.ndarray:
    """Tell which of a mask's connected parts are too small to count, given all their areas and the map's."""
    small = max(SPECK_SHARE_OF_MAP * pixels, SPECK_PIXELS)
    return areas < min(SPECK_SHARE_OF_LARGEST * areas.max(initial=0), small)
