"""What a pipeline gives back, and the callbacks that follow its work."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from cosodrt.errors import InputError
from cosodrt.runtime.protocols import Array

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prediction:
    index: int
    """The frame's place in the input."""
    map: Array
    """The H×W uint8 map, at the frame's size. It is on the GPU if the frame was."""
    empty: bool
    """Whether the map shows no object. Then `results.box` is None, and `presence` is under 0.5."""
    presence: float | None
    """How surely the image holds the group's object, from 0 to 1. It is None for models that cannot tell."""
    ambiguous: bool
    """Whether the group has no object in common, or two that are about equally common."""
    name: str | None = None
    """The object's name, if the states were given by name."""


class Maps(list[Array]):
    """A list with one map for each frame. `empty`, `presence` and `ambiguous` are those of `Prediction`."""

    def __init__(self, predictions: Sequence[Prediction] = ()) -> None:
        super().__init__(prediction.map for prediction in predictions)
        self.empty = [prediction.empty for prediction in predictions]
        self.presence = [prediction.presence for prediction in predictions]
        self.ambiguous = any(prediction.ambiguous for prediction in predictions)


@dataclass(frozen=True)
class Observer:
    """Callbacks that follow one call. By default, warnings are logged, and an unreadable file fails the group."""

    warn: Callable[[str], None] = logger.warning
    encoded: Callable[[int], None] = lambda count: None
    """Called with the length of each batch that has been encoded."""
    skip: Callable[[InputError], None] | None = None
    """If set, unreadable files are passed to it and left out."""


LOGGING = Observer()
"""The observer of a call that gives none."""
QUIET = Observer(warn=lambda message: None)
"""An observer that does not warn about a lone image or an ambiguous group."""
