"""From the networks' maps of a batch to the caller's predictions."""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from cosodrt.bundle.contract import Role
from cosodrt.runtime import presence
from cosodrt.runtime.detail.levels import Detail, holds_more_detail
from cosodrt.runtime.detail.search import Search
from cosodrt.runtime.detail.second_look import Subject, final_maps, run_searches
from cosodrt.runtime.detail.tracking import Tracker
from cosodrt.runtime.detail.views import Picture, View
from cosodrt.runtime.detail.windows import Window
from cosodrt.runtime.frames import Frame
from cosodrt.runtime.predictions import Prediction
from cosodrt.runtime.protocols import Array
from cosodrt.runtime.stages import Report, Stages
from cosodrt.runtime.targets import Target

Collect = Callable[[], Iterator[Prediction]]
"""Waits for a batch that has been queued, and gives its predictions. It is called outside `device.working()`."""
Originals = Callable[[Sequence[Frame]], Sequence[Picture]]
"""Gives frames at their full size, on the host or the device."""

_CLEAR_VERDICT = 3
"""Upscaling changes a map's strength a little. One that is within this factor of 1 is measured again afterwards."""


class FirstPass(NamedTuple):
    """What one pass over a batch found of one object. The arrays are on the device."""

    target: Target
    maps: Array
    attention: Array
    """It is None for a model without a group."""
    rows: Array
    """The rows of `Stages.report`."""


class Delivery:
    """Upscales first passes, after a second look where the level of detail asks for one."""

    def __init__(self, stages: Stages, max_batch: int, detail: Detail, threads: int = 1) -> None:
        self._threads = threads
        self._stages, self._device, self._max_batch, self._detail = stages, stages.device, max_batch, detail

    def looks_again_at(self, frame: Frame) -> bool:
        return self._detail != "off" and holds_more_detail(frame.size, self._stages.method.size)

    def start(
        self, batch: list[Frame], passes: Sequence[FirstPass], originals: Originals, tracker: Tracker | None = None
    ) -> Collect:
        """Take what is needed from the passes, which the caller may then overwrite. It holds `device.working()`."""
        if len(passes) == 1 and tracker is None and not any(map(self.looks_again_at, batch)):
            return self._start_plain(batch, passes[0])

        def on_host(array: Array | None) -> Array:
            return None if array is None else self._device.download(array)

        kept = [FirstPass(one.target.copy(), *map(on_host, one[1:])) for one in passes]
        return lambda: self._frame_by_frame(batch, kept, originals, tracker)

    def _start_plain(self, batch: list[Frame], first: FirstPass) -> Collect:
        """Deliver the whole batch in one step, without waiting for the device."""
        sizes, on_gpu = [frame.size for frame in batch], [frame.on_gpu for frame in batch]
        delivered, name = self._device.deliver(first.maps, sizes, on_gpu, first.rows), first.target.name

        def collect() -> Iterator[Prediction]:
            maps, rows = delivered()
            report = self._checked(batch, rows)
            pixels = math.prod(self._stages.method.size)
            strengths = [self._strength(*each, pixels) for each in zip(maps, report.evidence, strict=True)]
            return self._predictions(batch, maps, strengths, report.closeness, bool(report.ambiguous[0]), name)

        return collect

    def _checked(self, batch: list[Frame], rows: np.ndarray) -> Report:
        report = Report(*rows.tolist())
        if not all(report.finite):
            self._stages.check_finite([frame.name for frame in batch], np.array(report.finite))
        return report

    def _strength(self, delivered: Array, evidence: float, pixels: int) -> float:
        """Return a delivered map's strength, given the evidence in the so many pixels that it was resized from."""
        strength = presence.strength_of(evidence, pixels)
        if delivered.size < pixels or 1 / _CLEAR_VERDICT < strength < _CLEAR_VERDICT:
            with self._device.working():
                xp = np if isinstance(delivered, np.ndarray) else self._device.xp
                return presence.strength_of(float(presence.evidence_of(xp, delivered)), delivered.size)
        return strength

    def _predictions(
        self,
        frames: Sequence[Frame],
        maps: Sequence[Array],
        strengths: Sequence[float],
        closeness: Sequence[float],
        ambiguous: bool,
        name: str | None,
    ) -> Iterator[Prediction]:
        presences: Sequence[float | None] = [None] * len(frames)
        if self._stages.method.has_head:
            presences = presence.presence_of(np, np.array(strengths), np.array(closeness)).tolist()
        elif Role.PRESENCE in self._stages.roles.values():
            presences = closeness
        for frame, saliency, strength, score in zip(frames, maps, strengths, presences, strict=True):
            yield Prediction(frame.index, saliency, strength < 1, score, ambiguous, name)

    def _frame_by_frame(
        self, batch: list[Frame], passes: Sequence[FirstPass], originals: Originals, tracker: Tracker | None
    ) -> Iterator[Prediction]:
        reports = [self._checked(batch, one.rows) for one in passes]
        subjects = self._look_again(batch, passes, originals, tracker)

        def finish(place: int) -> tuple[list[Array], list[float]]:
            """Return a frame's maps and their closeness, and let go of its pixels."""
            maps, closeness = [one.maps[place] for one in passes], [report.closeness[place] for report in reports]
            picture = None
            if subject := subjects.pop(place, None):
                maps = [search.canvas.map for search in subject.searches]
                if self.looks_again_at(batch[place]):
                    picture, closeness = subject.picture, [min(1, search.closeness) for search in subject.searches]
            return final_maps(self._device, maps, picture), closeness

        # Several objects' maps are made a frame at a time, which bounds their memory.
        together = min(self._threads, len(batch)) if self._device.gpu is None and len(passes) == 1 else 1
        ready: list[tuple[list[Array], list[float]]] = []
        if together > 1:
            with self._device.working(), ThreadPoolExecutor(together) as pool:
                ready += pool.map(finish, range(len(batch)))
        for place, frame in enumerate(batch):
            with self._device.working():
                final, closeness = ready.pop(0) if ready else finish(place)
            for one, report, close in zip(passes, reports, closeness, strict=True):
                saliency, strength = self._deliver_one(frame, final.pop(0))
                ambiguous = bool(report.ambiguous[0])
                yield from self._predictions([frame], [saliency], [strength], [close], ambiguous, one.target.name)

    def _deliver_one(self, frame: Frame, saliency: Array) -> tuple[Array, float]:
        """Return a map where the caller wants it and at the frame's size, with its strength."""
        device = self._device
        with device.working():
            evidence = device.xp.array(presence.evidence_of(device.xp, saliency), np.float32).reshape(1, 1)
            delivered = device.deliver(saliency[None], [frame.size], [frame.on_gpu], evidence)
        (result,), rows = delivered()
        return result, self._strength(result, rows.item(), saliency.size)

    def _look_again(
        self, batch: list[Frame], passes: Sequence[FirstPass], originals: Originals, tracker: Tracker | None
    ) -> dict[int, Subject]:
        """Return the finished searches of the frames that have any, by the frames' places in the batch."""
        places = [place for place, frame in enumerate(batch) if tracker or self.looks_again_at(frame)]
        if not places:
            return {}
        pictures, device, subjects = originals([batch[place] for place in places]), self._device, {}
        with device.working(), device.uploaded([picture.pixels for picture in pictures]) as uploaded:
            typicals = [one.target.axis and float(one.target.axis.typical) for one in passes]
            for place, picture, pixels in zip(places, pictures, uploaded, strict=True):
                frame, picture = batch[place], picture._replace(pixels=pixels)
                level = self._detail if self.looks_again_at(frame) else "off"
                wholes = [View(Window.whole(frame.size), one.maps[place], one.attention[place]) for one in passes]
                searches: Sequence[Search]
                if tracker:
                    searches = tracker.searches(device, picture, wholes, typicals, level)
                else:
                    searches = [Search(whole, typical, level) for whole, typical in zip(wholes, typicals, strict=True)]
                subjects[place] = Subject(picture, searches)
            run_searches(self._stages, self._max_batch, list(subjects.values()), [one.target for one in passes])
        return subjects
