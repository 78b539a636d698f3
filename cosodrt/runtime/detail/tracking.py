"""Using the frame before in a video: where each object was, and how the picture has moved since."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cosodrt.images import opencv
from cosodrt.runtime.detail.canvas import Canvas, logits_of, map_of, resized, separate_things
from cosodrt.runtime.detail.levels import Detail
from cosodrt.runtime.detail.search import Search
from cosodrt.runtime.detail.views import Picture, View
from cosodrt.runtime.detail.windows import Window
from cosodrt.runtime.protocols import Device

_MOTION_SIZE = 256, 384
"""The size at which the optical flow is measured."""
_UNEXPECTED = 0.1
"""A thing is a newcomer if the expected map covers less than this share of it."""
_CUT_LEVELS = 40
"""Where the moved frame before differs from this one by so many grey levels on average, it predicts nothing."""


class _Motion(NamedTuple):
    """What the frame before predicts for this one."""

    map: np.ndarray
    """An object's last map, moved along the optical flow."""
    trust: np.ndarray
    """How well the moved frame matches this one around each pixel, from 0 to 1."""
    least_cosine: float = 0


@dataclass(frozen=True, kw_only=True)
class TrackingSettings:
    inertia: float = 0.4
    """The share of the expected map's logits that is added to a frame's own."""
    lowest_logit: float = -1
    highest_logit: float = 4
    """The expected logits are limited to these, so that a frame which clearly disagrees wins, and limbs can move."""
    look_alike_share: float = 0.95
    """If one object was pointed out, another is marked too only if it has this share of that one's cosine."""
    look_alike_doubt: float = 200
    """Its logits fall by this much for each unit of that share that it lacks."""
    loyalty: float = 0.1
    """In that comparison, the cosine of an object that was expected counts this much more."""
    memory: float = 0.998
    """The factor by which the cosine that keeps known look-alikes out falls with each frame."""


class _FollowingSearch(Search):
    """A search that also looks where its object is expected, and leans towards the expected map."""

    tracking = TrackingSettings()

    def __init__(self, whole: View, typical: float | None, level: Detail, is_one: bool, motion: _Motion) -> None:
        super().__init__(whole, typical, level)
        self._whole, self._is_one, self._motion = whole, is_one, motion
        self._least_zoom = self.settings.least_zoom
        self._expected = Canvas(self.frame, np.rint(motion.map * np.minimum(2 * motion.trust, 1)).astype(np.uint8))
        self.least_cosine = self.tracking.memory * motion.least_cosine
        """What a newcomer needs to be taken for the object, rather than for a look-alike that was seen beside it."""

    def _boxes(self) -> list[Window]:
        return [*self._expected.boxes(), *super()._boxes()]

    def _marks_so_far(self, view: View) -> np.ndarray:
        return np.maximum(super()._marks_so_far(view), resized(self._expected.part(view.window), view.map.shape))

    def _look_alike_penalty(self) -> np.ndarray | float:
        """Return what to take from the logits of objects that resemble the pointed-out one less than the best does."""
        marks, settings = resized(self.canvas.map, _MOTION_SIZE), self.tracking
        count, labels = separate_things(marks)
        if not count:
            return 0
        things = [marks * (labels == number) for number in range(1, count + 1)]
        cosines = np.array([View(self._whole.window, thing, self._whole.attention).similarity for thing in things])
        expected = np.array([self._expected.map[thing > 0].mean() / 255 for thing in things])
        scores = cosines * (1 + settings.loyalty * expected)
        lack = (settings.look_alike_share - scores / (scores.max() + 1e-6)).clip(0)
        # A part that something in front has cut off is no look-alike, so only those that lie well apart are remembered.
        best, places = scores.argmax(), [np.argwhere(thing) for thing in things]
        distances = np.array([np.linalg.norm(own.mean(0) - places[best].mean(0)) for own in places])
        others = cosines[(lack > 0) & (expected < _UNEXPECTED) & (distances > np.ptp(places[best], axis=0).max())]
        lack = np.maximum(lack, (1 - cosines / (self.least_cosine + 1e-6)) * (expected < _UNEXPECTED))
        if len(others) and not lack[best]:
            between = min(others.max() / settings.look_alike_share**3, (others.max() + cosines[best]) / 2)
            self.least_cosine = max(self.least_cosine, between)
        return np.append(0, settings.look_alike_doubt * lack).astype(np.float32)[labels]

    def rounds(self) -> Iterator[list[Window]]:
        yield from super().rounds()
        settings = self.tracking
        expected = logits_of(self._motion.map).clip(settings.lowest_logit, settings.highest_logit)
        lean = settings.inertia * self._motion.trust * expected - (self._look_alike_penalty() if self._is_one else 0)
        self.canvas.map = map_of(logits_of(self.canvas.map) + resized(lean, self.canvas.map.shape))


class Tracker:
    """Remembers one frame of one video, so that its memory does not grow.

    Args:
        individuals: For each object, whether one particular thing is meant, and not all of its kind.
    """

    def __init__(self, individuals: Sequence[bool]) -> None:
        cv2 = opencv()
        self._individuals = individuals
        self._flow = cv2.DISOpticalFlow_create(cv2.DISOPTICAL_FLOW_PRESET_FAST)
        self._places = np.indices(_MOTION_SIZE, np.float32)[::-1].transpose(1, 2, 0)
        self._grey: np.ndarray | None = None
        self._searches: list[_FollowingSearch] = []

    def _motions(self, grey: np.ndarray) -> list[_Motion]:
        """Move each object's last map along the optical flow to the frame with these grey levels."""
        cv2, before, self._grey = opencv(), self._grey, grey
        if before is None:
            return [_Motion(np.zeros_like(grey), np.zeros(_MOTION_SIZE, np.float32)) for _ in self._individuals]
        origins = self._places + self._flow.calc(grey, before, None)

        def moved(values: np.ndarray) -> np.ndarray:
            return cv2.remap(values, origins, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)

        change = cv2.blur(cv2.absdiff(moved(before), grey), (15, 15))
        # The flow finds a match for some parts of any two pictures, so a cut is told by the whole frame.
        same_scene = float(np.clip(2 - 2 * change.mean() / _CUT_LEVELS, 0, 1))
        trust = same_scene * (1 - change / np.float32(_CUT_LEVELS)).clip(0)
        return [
            _Motion(moved(resized(last.canvas.map, _MOTION_SIZE)), trust, last.least_cosine * (same_scene > 0))
            for last in self._searches
        ]

    def searches(
        self, device: Device, picture: Picture, wholes: Sequence[View], typicals: Sequence[float | None], level: Detail
    ) -> Sequence[Search]:
        """Return the next frame's search for each object. They must be run before this is called again."""
        small = device.download(device.operations.downscale([picture.pixels], _MOTION_SIZE, picture.bgr))[0]
        motions = self._motions(opencv().cvtColor(small, opencv().COLOR_RGB2GRAY))
        self._searches = [
            _FollowingSearch(whole, typical, level, is_one, motion)
            for whole, typical, is_one, motion in zip(wholes, typicals, self._individuals, motions, strict=True)
        ]
        return self._searches
