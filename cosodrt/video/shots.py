"""What a video source gives: frames, and word of the frames that it could not give."""

from typing import NamedTuple

import numpy as np

from cosodrt.errors import InputError

USUAL_RATE = 30.0
"""Frames per second, for a source that does not say."""


def plausible_rate(rate: float | None) -> float:
    return float(rate) if rate and 0 < rate <= 1000 else USUAL_RATE


class Shot(NamedTuple):
    number: int
    """The frame's place in the source, counting lost frames too."""
    time: float
    pixels: np.ndarray
    """H×W×3 RGB uint8, upright."""


class Loss(NamedTuple):
    """Frames in a row that cannot be read."""

    first: int
    frames: int | None
    """How many they are. None means all from `first` on, because the file is cut short."""

    def joined_with(self, later: "Loss") -> "Loss | None":
        """Make one loss of the two, if the later one starts where this one ends."""
        if self.frames is None or self.first + self.frames != later.first:
            return None
        return Loss(self.first, None if later.frames is None else self.frames + later.frames)

    def __str__(self) -> str:
        if self.frames is None:
            return f"the frames from {self.first} on"
        return f"frame {self.first}" if self.frames == 1 else f"frames {self.first} to {self.first + self.frames - 1}"


class LostFramesError(InputError):
    """A video is damaged or cut short. It is raised only after every frame that can be read has been given."""

    def __init__(self, message: str, losses: tuple[Loss, ...] = ()) -> None:
        super().__init__(message)
        self.losses = losses
