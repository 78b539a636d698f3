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
    inside = (checked_map(saliency) > presence.MARKED_ABOVE).view(np.uint8)
    inside *= 255
    return inside


class Part(NamedTuple):
    """A connected part of a mask. Within its box, `numbers` holds `number` at the part's own pixels."""

    box: Box
    area: int
    numbers: np.ndarray
    number: int


def connected_parts(saliency: np.ndarray) -> list[Part]:
    """Split a map's mask into its connected parts, without specks. An empty map has none."""
    if presence.is_empty(np, checked_map(saliency)):
        return []
    inside = mask(saliency)
    left, top, width, height = opencv().boundingRect(inside)
    _, numbers, stats, _ = opencv().connectedComponentsWithStats(inside[top : top + height, left : left + width])
    parts = []
    for number in np.flatnonzero(~presence.are_specks(stats[1:, 4], inside.size)) + 1:  # Number 0 is the background.
        x, y, width, height, area = stats[number].tolist()
        around = Box(left + x, top + y, left + x + width, top + y + height)
        parts.append(Part(around, area, numbers[y : y + height, x : x + width], int(number)))
    return parts


def box(saliency: np.ndarray) -> Box | None:
    """Find the tightest box around the pixels that are above 127, without specks.

    Args:
        saliency: An H×W uint8 map.

    Returns:
        The box, or None if the map is empty.
    """
    return box_around(connected_parts(saliency))


def box_around(parts: list[Part]) -> Box | None:
    """Return the tightest box around the parts, or None if there are none."""
    if not parts:
        return None
    lefts, tops, rights, bottoms = zip(*(part.box for part in parts), strict=True)
    return Box(min(lefts), min(tops), max(rights), max(bottoms))
