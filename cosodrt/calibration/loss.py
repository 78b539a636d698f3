"""What a quantised pipeline loses, with the original's maps in place of labels."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cosodrt import images
from cosodrt.calibration.sampling import Batch
from cosodrt.evaluation.metrics import score
from cosodrt.runtime.cpu import shrink_frame
from cosodrt.runtime.pipeline import Maps, Observer, Pipeline
from cosodrt.runtime.state import GroupState

QUIET = Observer(warn=lambda message: None)
"""A batch that is ambiguous, or of one image, still serves to calibrate."""


class Loss(NamedTuple):
    s: float
    """The mean change in an image's S-measure, up or down, with the original's map cut at a half as the mask."""
    mae: float
    """The mean difference between the two maps, from 0 to 1."""


def compare(found: np.ndarray, original: np.ndarray) -> Loss:
    mask = original > 127
    mae = float(np.abs(found.astype(np.int16) - original).mean()) / 255
    if not mask.any():  # scoring stretches a map, and would make an object of the faintest noise
        return Loss(mae, mae)
    return Loss(abs(score(original, mask).s - score(found, mask).s), mae)


def _predict(pipeline: Pipeline, batch: Batch, state: GroupState | None) -> Maps:
    frames = (shrink_frame(images.read_photo(path, pipeline.size).pixels, pipeline.size) for path in batch)
    return Maps(list(pipeline.iter_predict(frames, state=state, observer=QUIET)))


class Baseline:
    """The original pipeline's maps, at the networks' size."""

    def __init__(self, pipeline: Pipeline, batches: Sequence[Batch]) -> None:
        self._cases = []
        for batch in batches:
            maps = _predict(pipeline, batch, None)
            # Between two equally common objects any rounding may tip the axis, which says nothing of the layers.
            state = pipeline.fit(batch, observer=QUIET) if maps.ambiguous else None
            self._cases.append((batch, state, maps))

    def loss(self, pipeline: Pipeline) -> Loss:
        losses = [
            compare(found, original)
            for batch, state, maps in self._cases
            for found, original in zip(_predict(pipeline, batch, state), maps, strict=True)
        ]
        return Loss(*np.mean(losses, 0).tolist())
