"""Where to look next for one object in one frame, and how far to believe what is seen there."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from cosodrt.images import Size, opencv
from cosodrt.runtime.detail import windows
from cosodrt.runtime.detail.canvas import LOWEST_LOGIT, Canvas, logits_of, resized
from cosodrt.runtime.detail.levels import Detail
from cosodrt.runtime.detail.views import View
from cosodrt.runtime.detail.windows import Window

_CLEAR_LEVEL = 32
"""A token is clear of marks if the mean of the map over it is below this."""


@dataclass(frozen=True, kw_only=True)
class SearchSettings:
    """The rules of the search. A closeness is a cosine with the axis, as a share of the group's typical one."""

    # These settings place the windows.
    elongated: float = 1.9
    """A frame whose sides differ by more than this factor is also seen in tiles, which are hardly squeezed."""
    tile_shape: float = 1.4
    """The ratio of the sides of those tiles."""
    most_tiles: int = 24
    """The most of those tiles. In a frame that would need more, they are longer."""
    tile_side: float = 0.36
    """The side of the tiles that `high` searches, as a share of the side of the view that they divide."""
    large_frame: float = 8
    """With `auto`, a frame of so many times the networks' area is searched in parts if the whole shows nothing."""
    part_side: float = 0.58
    """The side of those two to four square parts, as a share of the frame's longer side."""
    enlargement: float = 1.5
    """A window around a marked region has this many times its height and width."""
    least_side: float = 0.7
    """No window's side is less than this share of the networks'."""
    least_zoom: float = 2.0
    """A marked region is looked at again if its window has less than one part in this many of its last view's area."""
    least_auto_zoom: float = 3.5
    """The same for `auto` on a photograph of ordinary shape, where a crop that is hardly closer costs too much."""
    most_regions: int = 3
    """The most marked regions that are looked at again in one round."""
    search_side: float = 0.42
    """The side of a window around a peak of the attention, as a share of the side of the view that has the peak."""
    least_search_side: float = 0.9
    """No such window's side is less than this share of the networks'."""
    most_peaks: int = 3
    """The most peaks in the first round. A frame that holds few windows gets fewer, and later rounds half as many."""
    first_peak: float = 0.1
    """The least closeness of a peak that is looked at in the first round, while nothing convincing has been found."""
    later_peak: float = 0.2
    """The same in later rounds."""
    further_peak: float = 0.7
    """The same once something has been found."""
    small_share: float = 0.02
    """Once marks cover more than this share of the frame and are convincing, only `high` looks at further peaks."""
    convincing: float = 0.7
    """The closeness from which marks are convincing."""
    most_rounds: int = 3

    # These settings fuse the views.
    highest_typical: float = 0.7
    """An axis from one or two photographs fits those far better than any other, so its typical cosine is capped."""
    kept_weight: float = 0.45
    """The weight that the wider view keeps, if the object covered enough of its tokens."""
    enough_tokens: float = 12
    """That is so many tokens. With fewer, the weight falls in proportion."""
    new_closeness: float = 0.58
    """The closeness that marks need, if the wider view did not have them."""
    known_closeness: float = 0.35
    """The closeness that marks need, if it did."""
    share_of_best: float = 0.8
    """New marks also need this share of the closeness of the frame's best marks."""
    nearly: float = 0.35
    """Marks that lack less closeness than this get a crop of their own."""
    doubt: float = 150
    """The logits of a view fall by this much for each unit of closeness that it lacks."""


class Search:
    """One object's search in one frame. Run the windows of each of `rounds()`, and give their views to `see`.

    Args:
        whole: The view of the whole frame.
        typical: The group's typical cosine with the axis, or None if there is no axis.
        level: How hard to search.
    """

    settings = SearchSettings()

    def __init__(self, whole: View, typical: float | None, level: Detail) -> None:
        self.frame: Size = whole.window.size
        self.canvas = Canvas(self.frame, whole.map)
        self._level, self._networks = level, whole.map.shape
        self._typical = typical and min(typical, self.settings.highest_typical)
        self._least_zoom = self.settings.least_auto_zoom if level == "auto" else self.settings.least_zoom
        self._fused = [whole]
        self._scouts = [whole]
        """The views in whose attention the peaks are sought."""
        self._seen: list[View] = []
        self._doubtful: list[Window] = []
        """The boxes of the last round's best marks, if they were not quite believed. A better crop may settle it."""
        self.closeness = self._closeness(whole)
        """The closeness of the best marks that are believed."""

    def see(self, views: Sequence[View]) -> None:
        """Take the views of the last round's windows."""
        self._seen = list(views)

    def rounds(self) -> Iterator[list[Window]]:
        """Yield the windows to look at, a round at a time."""
        if self._level == "off":
            return
        settings = self.settings
        if (elongation := max(self.frame) / min(self.frame)) > settings.elongated:
            side = math.ceil(max(settings.tile_shape * min(self.frame), 1.5 * max(self.frame) / settings.most_tiles))
            yield windows.tiles(self.frame, (side, side))
            self._scouts, self._least_zoom = self._seen, settings.least_zoom
            self._fuse(self._seen, min(settings.kept_weight, 1 / elongation))
        if self._level == "high" and self._typical:
            side = round(settings.tile_side * math.sqrt(self._scouts[0].window.area))
            side = max(side, *self._networks, max(self.frame) // (2 * settings.most_tiles))
            yield windows.tiles(self.frame, (side, side))
            self._scouts = [*self._scouts, *self._seen]
        elif self._is_lost_in_a_large_frame():
            side = round(settings.part_side * max(self.frame))
            yield windows.tiles(self.frame, (side, side))
            self._scouts = self._seen
        most_peaks = min(settings.most_peaks, math.ceil(math.prod(self.frame) / (2 * math.prod(self._networks))))
        for number in range(settings.most_rounds):
            marks = self._around_marks()
            peaks = self._around_peaks(most_peaks, self._least_peak(number), marks)
            if not (marks or peaks):
                return
            yield [*marks, *peaks]
            self._doubtful = []
            for view in sorted(self._seen, key=self._closeness, reverse=True):
                self._fuse([view], self._kept_weight(view), only_adds=view.window in peaks)
            self._scouts, most_peaks = [*self._scouts, *self._seen], (most_peaks + 1) // 2

    def _is_lost_in_a_large_frame(self) -> bool:
        """Tell whether to seek peaks in parts of the frame, which place a small object better than the whole does."""
        is_large = self._scouts[0].window.area >= self.settings.large_frame * math.prod(self._networks)
        if not (self._typical and is_large and len(self._scouts) == 1):
            return False
        return self.closeness < self.settings.convincing and not self._around_marks()

    def _least_peak(self, number: int) -> float:
        """Return the closeness from which a peak is looked at in the round with this number."""
        settings = self.settings
        if number + 1 == settings.most_rounds:  # The last round only draws what has been found.
            return math.inf
        if self.closeness < settings.convincing:
            return settings.later_peak if number else settings.first_peak
        is_small = self.canvas.map.mean() < 255 * settings.small_share
        return settings.further_peak if is_small or self._level == "high" else math.inf

    def _closeness(self, view: View) -> float:
        if view.is_empty:
            return 0
        return view.similarity / self._typical if self._typical else 1

    def _least_side(self) -> float:
        return self.settings.least_side * min(self._networks)

    def _closest_view_of(self, box: Window) -> Window:
        """Return the smallest window so far that shows a box clear of its own inner borders."""
        rim = Window(max(box.top - 2, 0), max(box.left - 2, 0), box.bottom + 2, box.right + 2)
        rim = rim._replace(bottom=min(rim.bottom, self.frame[0]), right=min(rim.right, self.frame[1]))
        return min((view.window for view in self._fused if view.window.holds(rim)), key=lambda window: window.area)

    def _boxes(self) -> list[Window]:
        """Return the boxes of the regions in which the object is thought to be, or may be."""
        return [*self.canvas.boxes(), *self._doubtful]

    def _around_marks(self) -> list[Window]:
        """Return windows around the marked regions that have not been seen closely. Near regions share a window."""
        settings = self.settings

        def window_of(box: Window) -> Window:
            return windows.around(box, settings.enlargement, self._least_side(), self.frame)

        clusters: list[Window] = []
        for box in self._boxes()[: 4 * settings.most_regions]:
            near = [other for other in clusters if window_of(other).shared_area(box) > box.area / 4]
            clusters = [other for other in clusters if other not in near] + [Window.around_all([box, *near])]
        clusters.sort(key=lambda box: -box.area)
        return [
            window
            for box in clusters[: settings.most_regions]
            if (window := window_of(box)).area * self._least_zoom < self._closest_view_of(box).area
        ]

    def _peaks_of(self, view: View, least: float) -> Iterator[tuple[float, Window]]:
        """Yield the cosine and the frame's pixels of each token that beats its neighbours and is clear of marks."""
        cv2, square, grid = opencv(), np.ones((3, 3), np.uint8), view.attention.shape
        marks = cv2.resize(self.canvas.part(view.window), grid[::-1], interpolation=cv2.INTER_AREA)
        is_peak = (view.attention >= cv2.dilate(view.attention, square)) & (cv2.dilate(marks, square) < _CLEAR_LEVEL)
        for row, column in np.argwhere(is_peak & (view.attention > least)).tolist():
            token = Window(row, column, row + 1, column + 1).rescaled(grid, view.window.size)
            yield float(view.attention[row, column]), token.moved(view.window.top, view.window.left)

    def _around_peaks(self, most: int, least_closeness: float, planned: Sequence[Window]) -> list[Window]:
        """Return windows around the best peaks of the attention that are not seen closely, or about to be."""
        if not self._typical or least_closeness == math.inf:
            return []
        settings, candidates = self.settings, []
        for view in self._scouts:
            side = settings.search_side * math.sqrt(view.window.area)
            side = max(side, settings.least_search_side * min(self._networks))
            if settings.least_zoom * side**2 < view.window.area:
                candidates += [(*peak, side) for peak in self._peaks_of(view, self._typical * least_closeness)]
        seen = [*(view.window for view in self._fused), *planned]
        chosen: list[Window] = []
        for _, token, side in sorted(candidates, reverse=True):
            spot = windows.centred_on(token.centre, (side / 4, side / 4), self.frame)
            is_seen = any(one.holds(spot) and one.area < settings.least_zoom * side**2 for one in (*seen, *chosen))
            if not is_seen and len(chosen) < most:
                chosen.append(windows.centred_on(token.centre, (side, side), self.frame))
        return chosen

    def _marks_so_far(self, view: View) -> np.ndarray:
        return resized(self.canvas.part(view.window), view.map.shape)

    def _kept_weight(self, view: View) -> float:
        """Return the weight of what is known already. A wider view that saw the object in few tokens knows little."""
        share = max(view.map.mean(), self._marks_so_far(view).mean()) / 255
        wider = min(
            other.window.area for other in self._fused if 2 * other.window.shared_area(view.window) > view.window.area
        )
        tokens = share * view.attention.size * view.window.area / wider
        return self.settings.kept_weight * min(1, tokens / self.settings.enough_tokens)

    def _fuse(self, views: Sequence[View], kept: float, only_adds: bool = False) -> None:
        """Fuse views into the canvas. A crop marks its best match however poor, so weak marks are doubted."""
        settings, believed = self.settings, []
        best = max(self.closeness, *map(self._closeness, views))
        for view in views:
            marks = view.map.astype(np.float32)
            known = min(1, 2 * float((marks * self._marks_so_far(view)).sum() / (255 * marks.sum() + 1)))
            if_new = max(settings.new_closeness, settings.share_of_best * min(best, 1.1))
            lack = max(0, if_new + known * (settings.known_closeness - if_new) - self._closeness(view))
            believed.append((view, lack))
        self.canvas.fuse([(view.window, self._doubted(view, lack)) for view, lack in believed], kept, only_adds)
        self._fused += views
        for view, lack in believed:
            if 0 < lack < settings.nearly and not self._doubtful:
                boxes = Canvas(view.window.size, view.map).boxes()
                self._doubtful = [box.moved(view.window.top, view.window.left) for box in boxes[:1]]
        self.closeness = max(
            [
                self.closeness,
                *(self._closeness(view) for view, lack in believed if settings.doubt * lack < -LOWEST_LOGIT),
            ]
        )

    def _doubted(self, view: View, lack: float) -> np.ndarray:
        return np.maximum(logits_of(view.map) - self.settings.doubt * lack, LOWEST_LOGIT)
