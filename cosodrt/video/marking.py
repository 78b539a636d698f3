"""Marking each frame on its own, as soon as it arrives."""

import itertools
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cosodrt import results
from cosodrt.errors import InputError
from cosodrt.runtime.pipeline import Pipeline
from cosodrt.runtime.state import GroupState
from cosodrt.video.capture import Capture
from cosodrt.video.sources import Given, Source


@dataclass(frozen=True, eq=False)
class Marked:
    """One frame and what was found in it. The arrays are the caller's."""

    index: int
    """The frame's place in the source. A gap means that frames were lost, or passed over to keep up."""
    time: float
    """Seconds into the recording or, for a live source, since its first frame arrived."""
    rate: float
    """The source's frames per second; 30 if it does not say."""
    frame: np.ndarray
    """H×W×3 RGB uint8, upright."""
    map: np.ndarray
    empty: bool
    presence: float | None

    @cached_property
    def box(self) -> results.Box | None:
        return None if self.empty else results.box(self.map)


def stream(
    pipeline: Pipeline,
    source: Given | Source,
    state: GroupState | None = None,
    *,
    limit: int | None = None,
    live: bool | None = None,
    stop: Callable[[], bool] = lambda: False,
) -> Generator[Marked, None, None]:
    """Mark the state's object in each frame. The source opens at the first step, and closes with the generator.

    Frames of a file that cannot be decoded are logged and left out. After the last frame, `LostFramesError` then says
    which they were, or that the file is cut short.

    Args:
        pipeline: From `cosodrt.load`.
        source: A video file, a camera's number or device, or a GStreamer pipeline.
        state: From `Pipeline.fit`. A single-image model takes none.
        limit: The most frames to mark.
        live: Always take the newest frame, and pass over those that arrived meanwhile. By default, true for cameras
            and for pipelines that do not read a recording.
        stop: Asked before each frame, and while waiting for one. True ends the stream.
    """
    source = Source.parse(source)
    if limit is not None and not (isinstance(limit, int) and limit >= 1):
        raise InputError(f"The limit is {limit!r}; expected 1 or more frames, or None.")
    if isinstance(state, GroupState):
        state.check(pipeline.stages.method)
    elif state is not None or pipeline.stages.method.grouping is not None:
        raise InputError(
            f"{pipeline.model} needs a group's state to know what to mark, and got {state!r}. Give --state with a "
            "file from `cosodrt fit` or, in Python, what `Pipeline.fit` or `GroupState.load` returns."
        )

    def marked() -> Generator[Marked, None, None]:
        with closing(Capture(source, live)) as capture:
            for index, time, frame in itertools.islice(capture.shots(stop), limit):
                (found,) = pipeline.iter_predict([frame], state=state)
                yield Marked(index, time, capture.rate, frame, found.map, found.empty, found.presence)
            capture.check_nothing_was_lost()

    return marked()
