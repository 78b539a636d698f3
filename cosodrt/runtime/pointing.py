"""Learning an object that a user points out, instead of the one that a group has in common.

A box or a point is first turned into a mask by the model itself. The masks then weight the descriptors in the PCA.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from cosodrt.bundle.manifest import Grouping
from cosodrt.images import Size, opencv
from cosodrt.runtime import arrays, pca, presence
from cosodrt.runtime.detail import windows
from cosodrt.runtime.detail.canvas import resized
from cosodrt.runtime.detail.views import Picture, encode_windows
from cosodrt.runtime.detail.windows import Window
from cosodrt.runtime.devices.cpu import downscale_frame
from cosodrt.runtime.protocols import Array, Axis, Chunks
from cosodrt.runtime.stages import Stages
from cosodrt.runtime.tensors import Encoded

_ENLARGEMENTS = 1.5, 4.0
"""A masked object is described from crops of so many times its size, and from the whole picture."""
_ENOUGH_TOKENS = 4
"""A view in which the object covers fewer tokens than this describes its surroundings more than the object."""
_BALANCING_ROUNDS, _BALANCING_STEP, _TOLERATED_MISS = 6, 0.7, 0.1
"""For so many rounds, a missed token's weight grows by this share, until only this share of the mask is missed."""
_BOX_ENLARGEMENT = 1.4
_POINT_ZOOMS = 15, 6, 2.5
"""Besides the whole picture, a point is seen in crops whose sides are so many times shorter."""
_SAME_THING_COSINE = 0.45
_LEAST_SIDE = 0.4
"""No crop's side is less than this share of the networks'."""


class _Region(NamedTuple):
    """What one view marks around a point."""

    window: Window
    mask: np.ndarray
    look: Array
    """The direction of its mean descriptor."""

    def is_whole(self, frame: Size) -> bool:
        """Tell whether the region stays clear of each border of its window that lies inside the frame."""
        borders = self.mask[0], self.mask[:, 0], self.mask[-1], self.mask[:, -1]
        sides = zip(borders, self.window, Window.whole(frame), strict=True)
        return not any(border.any() for border, edge, limit in sides if edge != limit)


class Pointing:
    """The steps of learning an object that is pointed out. The caller holds `device.working()`."""

    def __init__(self, stages: Stages) -> None:
        assert stages.method.grouping is not None
        self._stages, self._device, self._xp = stages, stages.device, stages.device.xp
        self._least_side = _LEAST_SIDE * min(stages.method.size)
        self._as_weighted = Grouping("head", centre=False, rounds=0, consensus=0)

    def axis_of(self, chunks: Chunks) -> Axis:
        """Return the axis of descriptors whose weights are trusted as they are. Such an axis is never ambiguous."""
        axis = self._device.operations.fit(chunks, self._as_weighted)
        self._device.join()
        return axis._replace(ambiguous=self._xp.zeros((), np.float32))

    def _encode(self, picture: Picture, window: Window) -> Encoded:
        encoded = encode_windows(self._stages, [(picture, window)])
        self._stages.check_finite([picture.name], encoded.finite)
        return encoded

    def _coverage(self, mask: np.ndarray, encoded: Encoded) -> Array:
        """Return the 1×h×w share of each token that a uint8 mask of the encoded window covers."""
        assert encoded.saliency is not None
        small = downscale_frame(mask, self._stages.method.size)[None] / np.float32(255)
        return self._xp.asarray(arrays.resample(small, encoded.saliency.shape[1:]))

    def _marks(self, encoded: Encoded, weights: Array, size: Size) -> np.ndarray:
        """Return, at this size, the mask of what resembles the weighted tokens, the salient ones above all."""
        assert encoded.saliency is not None
        axis = self.axis_of([(encoded.descriptors, weights * (encoded.saliency + 0.1))].copy)
        return resized(self._device.download(self._stages.decode(encoded, axis).map)[0], size) > presence.MARKED_ABOVE

    def describe(self, picture: Picture, mask: np.ndarray) -> list[tuple[Array, Array]]:
        """Return the descriptors and weights of a masked object, as it looks from near and from far."""
        left, top, width, height = opencv().boundingRect(mask)
        box, whole = Window(top, left, top + height, left + width), Window.whole(mask.shape)
        crops = (windows.around(box, enlargement, self._least_side, whole.size) for enlargement in _ENLARGEMENTS)
        chunks: list[tuple[Array, Array]] = []
        for window in (*dict.fromkeys(crop for crop in crops if 2 * crop.area < whole.area), whole):
            coverage = self._coverage(mask[window.slices], encoded := self._encode(picture, window))
            if chunks and coverage.sum() < _ENOUGH_TOKENS:
                break
            chunks.append((encoded.descriptors, self._balanced(encoded, coverage)))
        return chunks

    def _balanced(self, encoded: Encoded, coverage: Array) -> Array:
        """Return weights with which the model gives the mask back as well as it can.

        A mask may hold unlike parts, such as a rider and a bicycle. An axis tends to follow one of them, so the parts
        that the model misses get more weight in each round.
        """
        xp, weights, tried = self._xp, (coverage / (coverage.max() + 1e-6)) ** 2, []
        for _ in range(_BALANCING_ROUNDS):
            marks = self._coverage_along(encoded, self.axis_of([(encoded.descriptors, weights)].copy))
            tried.append(
                (float(xp.minimum(marks, coverage).sum() / (xp.maximum(marks, coverage).sum() + 1e-6)), weights)
            )
            missed = xp.maximum(1 - marks / (coverage + 1e-3), 0)
            if (missed * coverage).sum() < _TOLERATED_MISS * coverage.sum():
                break
            weights = weights * (1 + _BALANCING_STEP * missed)
        return max(tried, key=lambda attempt: attempt[0])[1]

    def _coverage_along(self, encoded: Encoded, axis: Axis, unwanted: Sequence[Axis] = ()) -> Array:
        """Return the N×h×w share of each token that the model marks, given an axis."""
        assert encoded.saliency is not None
        marks = self._stages.decode(encoded, axis, unwanted).map.astype(np.float32) / 255
        return self._device.operations.resample(marks, encoded.saliency.shape[1:])

    def mask_in_box(self, picture: Picture, box: Window) -> np.ndarray:
        """Return the mask of the object that fills a box. If the model finds none, the box is the mask."""
        mask = np.zeros(picture.pixels.shape[:2], np.uint8)
        mask[box.slices] = 255
        window = windows.around(box, _BOX_ENLARGEMENT, self._least_side, mask.shape)
        encoded = self._encode(picture, window)
        inside = self._coverage(mask[window.slices], encoded) ** 2
        # What also lies outside the box is background, or the thing on which the object lies.
        outside = self._mean_direction(encoded, (1 - inside) ** 8)
        unlike = (1 - self._xp.maximum(encoded.descriptors @ outside, 0)) ** 2
        marks = self._marks(encoded, inside * unlike, window.size)
        if np.count_nonzero(marks[box.relative_to(window).slices]) > 0.05 * box.area:
            mask[window.slices] *= marks
        return mask

    def _mean_direction(self, encoded: Encoded, weights: Array) -> Array:
        return arrays.unit_length(self._xp, (encoded.descriptors * weights[..., None]).sum((0, 1, 2)))

    def _region_at(self, picture: Picture, point: Window, window: Window) -> _Region | None:
        """Return the connected region that resembles a point in one view, or None if the model marks nothing there."""
        encoded, at = self._encode(picture, window), point.relative_to(window)
        assert encoded.descriptors is not None
        rows, columns = encoded.descriptors.shape[1:3]
        row, column = at.top * rows // window.size[0], at.left * columns // window.size[1]
        alike = self._xp.maximum(encoded.descriptors @ encoded.descriptors[0, row, column], 0) ** 4
        numbers = opencv().connectedComponents(self._marks(encoded, alike, window.size).view(np.uint8))[1]
        if not numbers[at.top, at.left]:
            return None
        mask = (numbers == numbers[at.top, at.left]) * np.uint8(255)
        return _Region(window, mask, self._mean_direction(encoded, self._coverage(mask, encoded) ** 2))

    def mask_at_point(self, picture: Picture, point: Window) -> np.ndarray:
        """Return the mask of the object at a point.

        The closest view comes first. A wider view's region takes over only if it resembles the region so far, as an
        animal resembles its eye. One that does not is what lies behind a small object, unless that is cut off.
        """
        mask = np.zeros(picture.pixels.shape[:2], np.uint8)
        sides = [side for zoom in _POINT_ZOOMS if (side := math.sqrt(mask.size) / zoom) >= self._least_side]
        closer = (windows.centred_on(point.centre, (side, side), mask.shape) for side in sides)
        chosen = None
        for window in (*closer, Window.whole(mask.shape)):
            if region := self._region_at(picture, point, window):
                if chosen and chosen.is_whole(mask.shape) and float(chosen.look @ region.look) < _SAME_THING_COSINE:
                    break
                chosen = region
        if chosen:
            mask[chosen.window.slices] = chosen.mask
        else:  # The model sees no object there, so the point's surroundings stand for it.
            mask[windows.centred_on(point.centre, (self._least_side / 4,) * 2, mask.shape).slices] = 255
        return mask

    def weights_along(self, encoded: Encoded, axis: Axis, unwanted: Sequence[Axis]) -> Array:
        """Return the weights of unmasked images' descriptors: what the model marks in them, given the masks' axis."""
        return self._xp.maximum(self._coverage_along(encoded, axis, unwanted) - 0.25, 0) ** 2

    def salient_axes(self, encoded: Encoded) -> list[Axis]:
        """Return the axis of each image's own salient object."""
        assert encoded.descriptors is not None and encoded.saliency is not None
        images = zip(encoded.descriptors[:, None], encoded.saliency[:, None] ** 2, strict=True)
        return [self.axis_of([image].copy) for image in images]

    def common_axis(self, chunks: Chunks, unwanted: Sequence[Axis]) -> Axis:
        """Return the axis of a group in which descriptors count the less, the more they resemble an unwanted object."""
        xp, operations = self._xp, self._device.operations

        def shortened() -> Iterable[tuple[Array, Array]]:
            for descriptors, saliency in chunks():
                cosines = xp.stack([operations.attention(descriptors, axis) for axis in unwanted]).max(0)
                yield descriptors * (1 - xp.maximum(cosines, 0))[..., None], saliency

        axis = self._stages.fit(shortened)
        self._device.join()
        similarities = [pca.similarity(xp, operations.attention(rows, axis), weights) for rows, weights in chunks()]
        return axis._replace(typical=pca.typical_of(xp.concatenate(similarities)))
