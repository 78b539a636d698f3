"""Measuring what a quantised pipeline loses. There are no labels, so the original pipeline's maps stand in for them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cosodrt.calibration.sampling import Subgroup, frames
from cosodrt.evaluation.metrics import score
from cosodrt.runtime.pipeline import QUIET, Maps, Pipeline
from cosodrt.runtime.state import GroupState
from cosodrt.system import progress

_THRESHOLDS = (25, 127, 229)
"""The grey levels at which the original map is made into a mask.

The true mask may include the regions that the original map is unsure of, or exclude them. A single threshold would miss
changes in those regions.
"""


class Loss(NamedTuple):
    """How far quantised maps are from the original ones, for one image or as the mean over several."""

    s: float
    """The change in S-measure, up or down, against whichever of the thresholded masks shows the largest change."""
    mae: float
    """The mean absolute difference between the two maps, from 0 to 1."""


def compare(found: np.ndarray, original: np.ndarray) -> Loss:
    """Return the loss of the quantised map `found` against the `original` map of the same image. Both are uint8."""
    mae = float(np.abs(found.astype(np.int16) - original).mean()) / 255
    masks = [original > threshold for threshold in _THRESHOLDS]
    # Scoring stretches a map to the full range. Against an empty mask, faint noise would then count as an object.
    changes = [abs(score(original, mask).s - score(found, mask).s) if mask.any() else mae for mask in masks]
    return Loss(max(changes), mae)


def _predict(pipeline: Pipeline, subgroup: Subgroup, state: GroupState | None) -> Maps:
    return Maps(list(pipeline.iter_predict(frames(subgroup, pipeline.reader), state=state, observer=QUIET)))


class Baseline:
    """The original pipeline's maps of the validation images, at the networks' size.

    Args:
        pipeline: The pipeline before quantisation.
        subgroups: The validation images.
    """

    def __init__(self, pipeline: Pipeline, subgroups: Sequence[Subgroup]) -> None:
        self._cases = []
        for subgroup in progress.counted(subgroups, len(subgroups), "groups run through the original"):
            maps = _predict(pipeline, subgroup, None)
            # If two objects are equally common, any rounding may change which one is chosen. That says nothing about
            # the layers, so the quantised pipeline is then given the original's choice.
            state = pipeline.fit(subgroup, observer=QUIET) if maps.ambiguous else None
            self._cases.append((subgroup, state, maps))

    def loss(self, pipeline: Pipeline) -> Loss:
        """Run a quantised pipeline on the same images, and return its mean loss."""
        cases = progress.counted(self._cases, len(self._cases), "groups run through the quantised graphs")
        losses = [
            compare(found, original)
            for subgroup, state, maps in cases
            for found, original in zip(_predict(pipeline, subgroup, state), maps, strict=True)
        ]
        return Loss(*np.mean(losses, 0).tolist())
