"""Running a model on each frame of a video source, as soon as the frame arrives."""

import itertools
from collections.abc import Callable, Generator, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cosodrt import results
from cosodrt.errors import InputError
from cosodrt.results.boxes import Part, box_around, connected_parts
from cosodrt.results.instances import objects_from
from cosodrt.runtime.detail.tracking import Tracker
from cosodrt.runtime.pipeline import Pipeline
from cosodrt.runtime.state import GroupState
from cosodrt.runtime.targets import States, checked_states
from cosodrt.video.capture import Capture
from cosodrt.video.sources import VideoSource, VideoSourceLike


@dataclass(frozen=True, eq=False)
class FrameResult:
    """One frame and what the model found in it. The caller owns the arrays, and later frames do not overwrite them."""

    index: int
    """The frame's number in the source, from 0. A gap means that frames were lost, or dropped to keep up."""
    time: float
    """The seconds since the start of the recording or, for a live source, since its first frame arrived."""
    rate: float
    """The source's frames per second, or 30 if it does not state them."""
    frame: np.ndarray
    """The upright H×W×3 RGB uint8 pixels."""
    map: np.ndarray
    """The H×W uint8 map."""
    empty: bool
    """Whether the map shows no object."""
    presence: float | None
    """How surely the frame holds the group's object, from 0 to 1. It is None for models that cannot tell."""
    name: str | None = None
    """The object's name, if the states were given by name."""

    @cached_property
    def box(self) -> results.Box | None:
        """The bounding box of the object, or None if the map is empty."""
        return None if self.empty else box_around(self._parts)

    @cached_property
    def objects(self) -> list[results.DetectedObject]:
        """The separate objects in the map, each with its mask, box, area and score."""
        return objects_from(self._parts, self.map)

    @cached_property
    def _parts(self) -> list[Part]:
        return connected_parts(self.map)


def stream(
    pipeline: Pipeline,
    source: VideoSourceLike | VideoSource,
    state: States | None = None,
    *,
    limit: int | None = None,
    live: bool | None = None,
    independent: bool = False,
    stop: Callable[[], bool] = lambda: False,
) -> Generator[FrameResult, None, None]:
    """Find a group's object in each frame of a video file, a camera or a GStreamer pipeline.

    The source is opened when the first result is requested, and closed when the generator is closed.

    Args:
        pipeline: The model, from `cosodrt.load`.
        source: A video file, a camera's number or device, or a GStreamer pipeline.
        state: The group's object, from `Pipeline.fit`, or a dict of several by name. A single-image model takes none.
        limit: The most frames to process.
        live: Always take the newest frame, and drop those that arrived meanwhile. By default, this is true for cameras
            and for GStreamer pipelines that do not read a recording.
        independent: Mark each frame on its own. By default, `coeg-dino` also looks where the object last was, and leans
            towards the map of the frame before.
        stop: A function that is called before each frame, and while waiting for one. True ends the stream.

    Returns:
        A generator of one `FrameResult` for each frame and object. Frames that cannot be decoded are logged and left
        out.

    Raises:
        LostFramesError: Frames could not be decoded, or the file is cut short. The generator raises this only after its
            last result.
    """
    if pipeline.stages.takes_whole_group:
        raise InputError(f"{pipeline.model} takes a whole group, not a stream. Use a model's name or a bundle.")
    source = VideoSource.parse(source)
    if limit is not None and not (isinstance(limit, int) and limit >= 1):
        raise InputError(f"The limit is {limit!r}; expected 1 or more frames, or None.")
    individuals = []
    if isinstance(state, GroupState | Mapping):
        individuals = [one.individual for one in checked_states(state, pipeline.stages.method).values()]
        state = dict(state) if isinstance(state, Mapping) else state  # The tracker needs the same objects throughout.
    elif state is not None or pipeline.stages.method.grouping is not None:
        raise InputError(
            f"{pipeline.model} needs a group's state to know what to mark, and got {state!r}. Give --state with a "
            "file from `cosodrt fit` or, in Python, what `Pipeline.fit` or `GroupState.load` returns."
        )

    def frame_results() -> Generator[FrameResult, None, None]:
        tracker = Tracker(individuals) if pipeline.stages.method.has_head and not independent else None
        with closing(Capture(source, live)) as capture:
            for index, time, frame in itertools.islice(capture.frames(stop), limit):
                for found in list(pipeline.iter_predict([frame], state=state, tracker=tracker)):
                    yield FrameResult(
                        index, time, capture.rate, frame, found.map, found.empty, found.presence, found.name
                    )
            capture.check_nothing_was_lost()

    return frame_results()
