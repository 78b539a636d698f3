"""Rectangles of a frame, and where to put them."""

import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from cosodrt.images import Size

_MOST_ELONGATED_CROP = 1.5
_STEPS_IN_A_DOUBLING, _STEPS_ALONG_A_SIDE = 6, 12
_TILE_OVERLAP = 0.25


class Window(NamedTuple):
    """A rectangle of pixels. `bottom` and `right` are exclusive, as in a slice."""

    top: int
    left: int
    bottom: int
    right: int

    @classmethod
    def whole(cls, size: Size) -> "Window":
        return cls(0, 0, *size)

    @classmethod
    def around_all(cls, windows: Iterable["Window"]) -> "Window":
        tops, lefts, bottoms, rights = zip(*windows, strict=True)
        return cls(min(tops), min(lefts), max(bottoms), max(rights))

    @property
    def size(self) -> Size:
        return self.bottom - self.top, self.right - self.left

    @property
    def area(self) -> int:
        return math.prod(self.size)

    @property
    def centre(self) -> tuple[float, float]:
        return (self.top + self.bottom) / 2, (self.left + self.right) / 2

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.top, self.bottom), slice(self.left, self.right)

    def shared_area(self, other: "Window") -> int:
        height = min(self.bottom, other.bottom) - max(self.top, other.top)
        return max(height, 0) * max(min(self.right, other.right) - max(self.left, other.left), 0)

    def holds(self, other: "Window") -> bool:
        return self.shared_area(other) == other.area

    def rescaled(self, old: Size, new: Size) -> "Window":
        """Return the same part of a picture that is resized from `old` to `new`. It keeps at least one pixel."""
        top, left, bottom, right = (round(edge * new[index % 2] / old[index % 2]) for index, edge in enumerate(self))
        top, left = min(top, new[0] - 1), min(left, new[1] - 1)
        return Window(top, left, max(bottom, top + 1), max(right, left + 1))

    def moved(self, down: int, right: int) -> "Window":
        return Window(self.top + down, self.left + right, self.bottom + down, self.right + right)

    def relative_to(self, outer: "Window") -> "Window":
        return self.moved(-outer.top, -outer.left)


def centred_on(centre: tuple[float, float], size: tuple[float, float], frame: Size) -> Window:
    """Return a window of about this centre and size, moved and cut so that it lies inside the frame.

    Sizes and places come in coarse steps, so that a map which differs only by rounding gives the same window.
    """
    starts, ends = [], []
    for middle, wanted, limit in zip(centre, size, frame, strict=True):
        side = min(limit, round(2 ** (math.ceil(_STEPS_IN_A_DOUBLING * math.log2(wanted)) / _STEPS_IN_A_DOUBLING)))
        step = max(1, side // _STEPS_ALONG_A_SIDE)
        starts.append(min(max(step * round((middle - side / 2) / step), 0), limit - side))
        ends.append(starts[-1] + side)
    return Window(*starts, *ends)


def around(box: Window, enlargement: float, least_side: float, frame: Size) -> Window:
    """Return a window that shows a box with some of its surroundings, and is not very elongated."""
    shortest = max(least_side, enlargement * max(box.size) / _MOST_ELONGATED_CROP)
    height, width = (max(enlargement * side, shortest) for side in box.size)
    return centred_on(box.centre, (height, width), frame)


def tiles(frame: Size, size: Size) -> list[Window]:
    """Cover a frame with overlapping windows of at most this size."""
    spans = []
    for length, wanted in zip(frame, size, strict=True):
        side = min(length, wanted)
        count = 1 + math.ceil((length - side) / (side * (1 - _TILE_OVERLAP)))
        spans.append([(start, start + side) for start in np.linspace(0, length - side, count).astype(int).tolist()])
    return [Window(top, left, bottom, right) for (top, bottom), (left, right) in itertools.product(*spans)]
