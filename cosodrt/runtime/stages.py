"""Encode, fit and decode, on batches that are already on the device. The same for every back end."""

from collections.abc import Mapping

import numpy as np

from cosodrt.manifest import Method
from cosodrt.runtime import pca, ranking
from cosodrt.runtime.arrays import resample
from cosodrt.runtime.protocols import Array, Axis, Chunks, Device, Runner, Tensors

EMPTY_SHARE = 0.005
"""A map is empty when less than this share of its pixels is above 127."""
GUIDES = ("attention", "direction")
"""What a head is told of the group."""
LONE_ATTENTION = 0.8  # the cosine of a good match; a lone image's salient parts are all given it


def run_network(device: Device, runner: Runner, tensors: Mapping[str, Array]) -> Tensors:
    """Run a batch of any length, in as many pieces as the runner needs."""
    count, most = len(tensors["image"]), runner.max_batch
    if most is None or count <= most:
        return runner.run(tensors)
    pieces = [
        runner.run({name: tensors[name][start : start + most] for name in runner.inputs})
        for start in range(0, count, most)
    ]
    return {name: device.xp.concatenate([piece[name] for piece in pieces]) for name in runner.outputs}


def presence(areas: np.ndarray, attention: np.ndarray, weights: np.ndarray, typical: float | None) -> np.ndarray:
    """From 0 to 1. Under a half if the map is empty, or the object half as close to the axis as is `typical`."""
    drawn = np.minimum(areas / (2 * EMPTY_SHARE), 1)
    return (
        drawn if typical is None else drawn * np.minimum(pca.similarity(np, attention, weights) / (typical + 1e-6), 1)
    )


class Stages:
    """Each stage gives its tensors by name, the intermediate ones too, so that they can be verified.

    Callers hold `device.working()`, and check the `finite` flags when they next wait for the device.
    """

    def __init__(self, method: Method, runners: Mapping[str, Runner], device: Device) -> None:
        self.method, self.runners, self.device = method, dict(runners), device

    def _run(self, tensors: Tensors, *, decoding: bool) -> None:
        """Add the outputs of the stage's networks to `tensors`, unless they are there already."""
        xp, count = self.device.xp, len(tensors["image"])
        tensors["finite"] = tensors["finite"].copy() if decoding else xp.ones(count, bool)
        for runner in self.runners.values():
            if ("attention" in runner.inputs) != decoding or all(name in tensors for name in runner.outputs):
                continue
            for name, output in run_network(self.device, runner, tensors).items():
                self.device.operations.check_finite(output, tensors["finite"])
                tensors.setdefault(name, output)

    def encode(self, image: Array, prior: Array | None = None) -> Tensors:
        """From N×H×W×3 RGB uint8 frames, and optionally their ready-made N×H×W prior logits.

        Gives `image`, `finite` and the encoders' outputs. For a group model, `descriptors` are made unit
        length and `weights` are their saliency.
        """
        xp, operations = self.device.xp, self.device.operations
        tensors = {"image": image} if prior is None else {"image": image, "prior": prior}
        self._run(tensors, decoding=False)
        if self.method.grouping:
            descriptors = tensors["descriptors"] = operations.unit_length(tensors["descriptors"])
            if "probe" in tensors:
                tensors["weights"] = operations.sigmoid(tensors["probe"])
            else:
                tensors["weights"] = resample(xp, operations.sigmoid(tensors["prior"]), descriptors.shape[1:3])
        return tensors

    def fit(self, chunks: Chunks) -> Axis:
        assert self.method.grouping is not None
        return self.device.operations.fit(chunks, self.method.grouping)

    def guides(self, encoded: Mapping[str, Array], axis: Axis | None) -> Tensors:
        """The `GUIDES` of a batch."""
        xp, descriptors = self.device.xp, encoded["descriptors"]
        count, *_, width = descriptors.shape
        if axis is None:
            attention, direction = LONE_ATTENTION * encoded["weights"], xp.zeros(width, xp.float32)
        else:
            attention, direction = pca.attention(xp, descriptors, axis), axis.direction
        return {"attention": attention, "direction": xp.broadcast_to(direction, (count, width))}

    def decode(self, encoded: Mapping[str, Array], axis: Axis | None) -> Tensors:
        """Adds `map`, N×H×W uint8, and `marked`, its pixels above 127. With no axis, every salient object stays.

        Where the model has them, it also adds `attention`, `direction`, `gate` and `logit`.
        """
        xp, operations, tensors = self.device.xp, self.device.operations, dict(encoded)
        has_head = self.method.grouping is not None and self.method.grouping.decoder == "head"
        if has_head:
            tensors |= self.guides(tensors, axis)
        elif axis is not None:
            tensors["attention"] = pca.attention(xp, tensors["descriptors"], axis)
        self._run(tensors, decoding=True)

        saliency = operations.sigmoid(tensors["logit" if has_head else "prior"])
        if self.method.grouping is None or has_head:
            saliency = self._crf(tensors["image"], saliency)
        elif axis is not None:
            tensors["gate"] = self._gate(tensors["image"], tensors["attention"], saliency)
            saliency *= tensors["gate"]
        tensors["map"], tensors["marked"] = operations.quantise(saliency)
        return tensors

    def _crf(self, image: Array, probability: Array) -> Array:
        refinement = self.method.refinement
        return self.device.operations.crf(image, probability, refinement.crf) if refinement.use_crf else probability

    def _gate(self, image: Array, attention: Array, prior: Array) -> Array:
        xp, refinement = self.device.xp, self.method.refinement
        attention = resample(xp, attention, self.method.size)
        if refinement.use_ranking:
            gate = ranking.ranked_gate(xp, self.device.operations, image, attention, prior, refinement.ranking)
        else:
            gate = ranking.pixel_gate(xp, attention, prior)
        return self._crf(image, gate)
