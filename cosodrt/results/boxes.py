"""Masks and bounding boxes."""

from typing import NamedTuple

import numpy as np

from cosodrt.images import opencv
from cosodrt.results.arguments import checked_map
from cosodrt.runtime import presence


class Box(NamedTuple):
    """A bounding box in the upright image's pixels. `right` and `bottom` are exclusive, as in a slice."""

    left: int
    top: int
    right: int
    bottom: int


def mask(saliency: np.ndarray) -> np.ndarray:
    """Threshold a map.

    Args:
        saliency: An H×W uint8 map.

    Returns:
        An H×W uint8 mask that is 255 where the map is above 127, and 0 elsewhere.
    """
    inside = (checked_map(saliency) > 127).view(np.uint8)
    inside *= 255
    return inside


def box(saliency: np.ndarray) -> Box | None:
    """Find the tightest box around the pixels that are above 127, without specks.

    Args:
        saliency: An H×W uint8 map.

    Returns:
        The box, or None if the map is empty.
    """
    if presence.is_empty(np, checked_map(saliency)):
        return None
    inside = mask(saliency)
    left, top, width, height = opencv().boundingRect(inside)
    stats = opencv().connectedComponentsWithStats(inside[top : top + height, left : left + width])[2][1:]
    kept = stats[~presence.are_specks(stats[:, 4])]
    corners = kept[:, :2] + (left, top)
    return Box(*corners.min(0).tolist(), *(corners + kept[:, 2:4]).max(0).tolist())
