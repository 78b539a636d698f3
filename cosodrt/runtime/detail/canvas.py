"""The map of one object in one frame, into which closer views are fused."""

import math
from collections.abc import Sequence

import numpy as np

from cosodrt.images import Size, opencv
from cosodrt.runtime import arrays, presence
from cosodrt.runtime.detail.windows import Window

_MOST_PIXELS = 1 << 21
_FEATHER = 0.06
"""A view's say rises from nothing to full over this share of its side, since it knows least about its border."""
_GAP = 0.03
"""Regions nearly touch if less than this share of the map's longer side lies between them."""
_LOGITS = np.log((np.arange(256) + 0.25) / (255.25 - np.arange(256))).astype(np.float32)
LOWEST_LOGIT = _LOGITS[0]


def logits_of(saliency: np.ndarray) -> np.ndarray:
    """Return the float32 logits of a uint8 map."""
    return opencv().LUT(saliency, _LOGITS)


def map_of(logits: np.ndarray) -> np.ndarray:
    """Return the uint8 map of float32 logits."""
    return np.rint(255 * arrays.sigmoid(np, logits)).astype(np.uint8)


def resized(values: np.ndarray, size: Size) -> np.ndarray:
    return opencv().resize(values, size[::-1])


def separate_things(saliency: np.ndarray) -> tuple[int, np.ndarray]:
    """Return the number of things in a small uint8 map, and each pixel's thing, counted from 1.

    Marked regions that nearly touch are parts of one thing, which includes a rim around them.
    """
    cv2, gap = opencv(), np.ones((2 * round(_GAP * max(saliency.shape) / 2) + 1,) * 2, np.uint8)
    count, labels = cv2.connectedComponents(cv2.dilate((saliency > presence.MARKED_ABOVE).view(np.uint8), gap))
    return count - 1, labels


def _feather(window: Window, size: Size) -> np.ndarray:
    """Return the say of each pixel of a window. It does not fall towards the border of the whole picture."""
    ramps = []
    for start, end, limit in zip(window[:2], window[2:], size, strict=True):
        rising = ((np.arange(end - start, dtype=np.float32) + 0.5) / (_FEATHER * (end - start))).clip(max=1)
        ramps.append(np.minimum(rising + (start == 0), rising[::-1] + (end == limit)).clip(max=1))
    return np.outer(*ramps)


class Canvas:
    """A uint8 map of a whole frame. Its resolution grows to that of the closest view that marks something."""

    def __init__(self, frame: Size, first: np.ndarray) -> None:
        self.frame, self.map, self._networks = frame, first.copy(), first.shape

    def part(self, window: Window) -> np.ndarray:
        """Return the part of the map that lies in a window of the frame."""
        return self.map[window.rescaled(self.frame, self.map.shape).slices]

    def boxes(self) -> list[Window]:
        """Return the frame's windows around the marked regions, the largest first, and without specks."""
        stats = opencv().connectedComponentsWithStats((self.map > presence.MARKED_ABOVE).view(np.uint8))[2][1:]
        kept = sorted(stats[~presence.are_specks(stats[:, 4], self.map.size)].tolist(), key=lambda row: -row[4])
        boxes = (Window(top, left, top + height, left + width) for left, top, width, height, _ in kept)
        return [box.rescaled(self.map.shape, self.frame) for box in boxes]

    def _grow_for(self, window: Window) -> None:
        wanted = [
            max(now, min(full, full * pixels / side))
            for now, full, pixels, side in zip(self.map.shape, self.frame, self._networks, window.size, strict=True)
        ]
        shrink = min(1, math.sqrt(_MOST_PIXELS / math.prod(wanted)))
        height, width = (max(now, round(shrink * side)) for now, side in zip(self.map.shape, wanted, strict=True))
        if (height, width) != self.map.shape:
            self.map = map_of(resized(logits_of(self.map), (height, width)))

    def fuse(self, views: Sequence[tuple[Window, np.ndarray]], kept: float, only_adds: bool = False) -> None:
        """Blend views into the map. Where they overlap, they are averaged.

        Args:
            views: Windows of the frame, each with its logits at the networks' size.
            kept: The weight, from 0 to 1, that the map's own logits keep inside the windows.
            only_adds: Whether the views may only raise the map, because they were not chosen to check its marks.
        """
        marking = [window for window, logits in views if logits.max() > 0]
        if only_adds and not marking:
            return
        for window in marking:
            self._grow_for(window)
        windows = [window.rescaled(self.frame, self.map.shape) for window, _ in views]
        region = Window.around_all(windows)
        total, say = np.zeros((2, *region.size), np.float32)
        for window, (_, logits) in zip(windows, views, strict=True):
            own, inside = _feather(window, self.map.shape), window.relative_to(region).slices
            total[inside] += own * resized(logits, window.size)
            say[inside] += own
        before = logits_of(self.map[region.slices])
        change = (1 - kept) * (total - say * before) / np.maximum(say, 1)
        self.map[region.slices] = map_of(before + (np.maximum(change, 0) if only_adds else change))
