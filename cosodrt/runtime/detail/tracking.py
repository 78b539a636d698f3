"""Using the frame before in a video: where each object was, and how the picture has moved since."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from cosodrt.images import opencv
from cosodrt.runtime.detail.canvas import Canvas, logits_of, map_of, resized
from cosodrt.runtime.detail.levels import Detail
from cosodrt.runtime.detail.search import Search
from cosodrt.runtime.detail.views import Picture, View
from cosodrt.runtime.detail.windows import Window
from cosodrt.runtime.protocols import Device

_MOTION_SIZE = 256, 384
"""The size at which the optical flow is measured."""
_CUT_LEVELS = 40
"""Where the moved frame before differs from this one by so many grey levels on average, it predicts nothing."""


@dataclass(frozen=True, kw_only=True)
class TrackingSettings:
    inertia: float = 0.55
    """The share of the expected map's logits that is added to a frame's own."""
    surest_logit: float = 4
    """The expected logits are limited to this, so that a frame which clearly disagrees always wins."""
    newcomer_share: float = 0.8
    """Away from the object, a token needs this share of the object's own cosine to be marked too."""
    newcomer_doubt: float = 40
    """Its logit falls by this much for each unit of that share that it lacks."""
    reach: int = 5
    """How far the object may grow beyond where it is expected, in pixels of the optical flow."""


class _FollowingSearch(Search):
    """A search that also looks where its object is expected, and leans towards the expected map."""

    tracking = TrackingSettings()

    def __init__(self, whole: View, typical: float | None, level: Detail, moved: np.ndarray, trust: np.ndarray) -> None:
        super().__init__(whole, typical, level)
        self._whole, self._trust = whole, trust
        self._expected = Canvas(self.frame, np.rint(moved * np.minimum(2 * trust, 1)).astype(np.uint8))
        self._moved_logits = logits_of(moved).clip(-self.tracking.surest_logit, self.tracking.surest_logit)

    def _boxes(self) -> list[Window]:
        return [*self._expected.boxes(), *super()._boxes()]

    def _marks_so_far(self, view: View) -> np.ndarray:
        return np.maximum(super()._marks_so_far(view), resized(self._expected.part(view.window), view.map.shape))

    def _newcomer_penalty(self) -> np.ndarray | float:
        """Return what to take from the logits of look-alikes, as long as the object itself is still there."""
        cv2, settings, whole = opencv(), self.tracking, self._whole
        kept = np.minimum(self._expected.map, resized(self.canvas.map, _MOTION_SIZE))
        own = View(whole.window, kept, whole.attention).similarity
        if own <= 0 or not self._typical:
            return 0
        still_there = min(1, 2 * np.count_nonzero(kept > 127) / (np.count_nonzero(self._expected.map > 127) + 1))
        near = cv2.blur(cv2.dilate(self._expected.map, np.ones((2 * settings.reach + 1,) * 2, np.uint8)), (5, 5))
        lack = resized((settings.newcomer_share - whole.attention / own).clip(0), _MOTION_SIZE)
        return still_there * settings.newcomer_doubt * lack * (1 - near / np.float32(255))

    def rounds(self) -> Iterator[list[Window]]:
        yield from super().rounds()
        lean = self.tracking.inertia * self._trust * self._moved_logits - self._newcomer_penalty()
        self.canvas.map = map_of(logits_of(self.canvas.map) + resized(lean, self.canvas.map.shape))


class Tracker:
    """Remembers one frame of one video, so that its memory does not grow."""

    def __init__(self) -> None:
        cv2 = opencv()
        self._flow = cv2.DISOpticalFlow_create(cv2.DISOPTICAL_FLOW_PRESET_FAST)
        self._places = np.indices(_MOTION_SIZE, np.float32)[::-1].transpose(1, 2, 0)
        self._grey: np.ndarray | None = None
        self._searches: list[Search] = []

    def searches(
        self, device: Device, picture: Picture, wholes: Sequence[View], typicals: Sequence[float | None], level: Detail
    ) -> list[Search]:
        """Return the next frame's search for each object. They must be run before this is called again."""
        cv2 = opencv()
        small = device.download(device.operations.downscale([picture.pixels], _MOTION_SIZE, picture.bgr))[0]
        before, self._grey = self._grey, cv2.cvtColor(small, cv2.COLOR_RGB2GRAY)
        if before is None:
            self._searches = [Search(whole, typical, level) for whole, typical in zip(wholes, typicals, strict=True)]
            return self._searches

        origins = self._places + self._flow.calc(self._grey, before, None)

        def moved(values: np.ndarray) -> np.ndarray:
            return cv2.remap(values, origins, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)

        change = cv2.blur(cv2.absdiff(moved(before), self._grey), (15, 15))
        trust = (1 - change / np.float32(_CUT_LEVELS)).clip(0)
        self._searches = [
            _FollowingSearch(whole, typical, level, moved(resized(last.canvas.map, _MOTION_SIZE)), trust)
            for whole, typical, last in zip(wholes, typicals, self._searches, strict=True)
        ]
        return self._searches
