"""The items that a video reader yields: decoded frames, and ranges of frames that it could not decode."""

from typing import NamedTuple

import numpy as np

from cosodrt.errors import InputError

DEFAULT_RATE = 30.0
"""The frames per second that are assumed for a source that does not state them."""


def plausible_rate(rate: float | None) -> float:
    """Return a source's frames per second, or `DEFAULT_RATE` if the value is missing or absurd."""
    return float(rate) if rate and 0 < rate <= 1000 else DEFAULT_RATE


class DecodedFrame(NamedTuple):
    """One frame as it comes from a video reader."""

    number: int
    """The frame's number in the source, from 0. Lost frames are counted too."""
    time: float
    """The seconds since the start of the recording."""
    pixels: np.ndarray
    """The upright H×W×3 RGB uint8 pixels."""


class LostFrames(NamedTuple):
    """A range of consecutive frames that cannot be decoded."""

    first: int
    """The number of the first lost frame."""
    frames: int | None
    """How many frames are lost. None means all from `first` on, because the file is cut short."""

    def joined_with(self, later: "LostFrames") -> "LostFrames | None":
        """Return the two ranges as one if the later one starts where this one ends, and otherwise None."""
        if self.frames is None or self.first + self.frames != later.first:
            return None
        return LostFrames(self.first, None if later.frames is None else self.frames + later.frames)

    def __str__(self) -> str:
        if self.frames is None:
            return f"the frames from {self.first} on"
        return f"frame {self.first}" if self.frames == 1 else f"frames {self.first} to {self.first + self.frames - 1}"


class LostFramesError(InputError):
    """A video is damaged or cut short.

    It is raised only after every readable frame has been yielded. `lost_frames` holds the ranges that are missing.
    """

    def __init__(self, message: str, lost_frames: tuple[LostFrames, ...] = ()) -> None:
        super().__init__(message)
        self.lost_frames = lost_frames
