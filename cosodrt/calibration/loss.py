"""What a quantised pipeline loses, with the original's maps in place of labels."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cosodrt.calibration.sampling import Batch, frames
from cosodrt.evaluation.metrics import score
from cosodrt.runtime.pipeline import QUIET, Maps, Pipeline
from cosodrt.runtime.state import GroupState
from cosodrt.system import progress

_CUTS = (25, 127, 229)
"""The true mask may hold what the original doubts, or leave it out. One cut alone misses changes in those parts."""


class Loss(NamedTuple):
    s: float
    """The mean change in an image's S-measure, up or down, against whichever cut of the original's map shows most."""
    mae: float
    """The mean difference between the two maps, from 0 to 1."""


def compare(found: np.ndarray, original: np.ndarray) -> Loss:
    mae = float(np.abs(found.astype(np.int16) - original).mean()) / 255
    masks = [original > cut for cut in _CUTS]
    # Against an empty mask, scoring would stretch the faintest noise into an object.
    changes = [abs(score(original, mask).s - score(found, mask).s) if mask.any() else mae for mask in masks]
    return Loss(max(changes), mae)


def _predict(pipeline: Pipeline, batch: Batch, state: GroupState | None) -> Maps:
    return Maps(list(pipeline.iter_predict(frames(batch, pipeline.reader), state=state, observer=QUIET)))


class Baseline:
    """The original pipeline's maps, at the networks' size."""

    def __init__(self, pipeline: Pipeline, batches: Sequence[Batch]) -> None:
        self._cases = []
        for batch in progress.counted(batches, len(batches), "groups run through the original"):
            maps = _predict(pipeline, batch, None)
            # Between two equally common objects any rounding may tip the axis, which says nothing of the layers.
            state = pipeline.fit(batch, observer=QUIET) if maps.ambiguous else None
            self._cases.append((batch, state, maps))

    def loss(self, pipeline: Pipeline) -> Loss:
        cases = progress.counted(self._cases, len(self._cases), "groups run through the quantised graphs")
        losses = [
            compare(found, original)
            for batch, state, maps in cases
            for found, original in zip(_predict(pipeline, batch, state), maps, strict=True)
        ]
        return Loss(*np.mean(losses, 0).tolist())
