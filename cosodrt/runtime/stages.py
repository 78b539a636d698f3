"""Encode, fit and decode, on batches that are already on the device. The same for every back end."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from cosodrt.bundle.manifest import Method
from cosodrt.runtime import pca, ranking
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
    pieces: dict[str, list[Array]] = {name: [] for name in runner.outputs}
    for start in range(0, count, most):
        for name, output in runner.run({name: tensors[name][start : start + most] for name in runner.inputs}).items():
            pieces[name].append(output.copy())  # the next piece may reuse the runner's arrays
    return {name: device.xp.concatenate(parts) for name, parts in pieces.items()}


class Report(NamedTuple):
    """What the host needs to know of each image of a batch. These are the rows of `Stages.report`."""

    finite: Array
    """1 if all of the networks' outputs were finite."""
    marked: Array
    """The number of pixels above 127."""
    closeness: Array
    """From 0 to 1: the object's similarity to the axis, as a share of the group's typical similarity."""
    ambiguous: Array
    """1 if the group is ambiguous."""


class Stages:
    """Each stage gives its tensors by name, the intermediate ones too, so that they can be verified.

    Callers hold `device.working()`, and check the `finite` flags when they next wait for the device. Nothing here
    waits or copies from the host, so a GPU can record all three stages as one CUDA graph.
    """

    def __init__(self, method: Method, runners: Mapping[str, Runner], device: Device) -> None:
        self.method, self.runners, self.device = method, dict(runners), device

    @property
    def has_head(self) -> bool:
        """Whether a network draws the map from the attention, and so can tell that the object is absent."""
        return self.method.grouping is not None and self.method.grouping.decoder == "head"

    def _run(self, tensors: Tensors, *, decoding: bool) -> list[Array]:
        """Add the outputs of the stage's networks to `tensors`, unless they are there already, and return them."""
        outputs = []
        for runner in self.runners.values():
            if ("attention" in runner.inputs) == decoding and not all(name in tensors for name in runner.outputs):
                for name, output in run_network(self.device, runner, tensors).items():
                    outputs.append(output)
                    tensors.setdefault(name, output)
        return outputs

    def _check_finite(self, tensors: Tensors, outputs: list[Array]) -> None:
        xp = self.device.xp
        with self.device.beside():
            tensors["finite"] = (
                tensors["finite"].copy() if "finite" in tensors else xp.ones(len(tensors["image"]), bool)
            )
            for output in outputs:
                self.device.operations.check_finite(output, tensors["finite"])

    def encode(self, image: Array, prior: Array | None = None) -> Tensors:
        """From N×H×W×3 RGB uint8 frames, and optionally their ready-made N×H×W prior logits.

        Gives `image`, `finite` and the encoders' outputs. For a group model, `descriptors` are made unit
        length and `weights` are their saliency.
        """
        operations = self.device.operations
        tensors = {"image": image} if prior is None else {"image": image, "prior": prior}
        outputs = self._run(tensors, decoding=False)
        if self.method.grouping:
            operations.normalise(descriptors := tensors["descriptors"])  # what was not finite stays so
            if "probe" in tensors:
                tensors["weights"] = operations.sigmoid(tensors["probe"])
            else:
                tensors["weights"] = operations.resample(operations.sigmoid(tensors["prior"]), descriptors.shape[1:3])
        self._check_finite(tensors, outputs)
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
            attention, direction = self.device.operations.attention(descriptors, axis), axis.direction
        return {"attention": attention, "direction": xp.broadcast_to(direction, (count, width))}

    def decode(self, encoded: Mapping[str, Array], axis: Axis | None) -> Tensors:
        """Adds `map`, N×H×W uint8, and `marked`, its pixels above 127. With no axis, every salient object stays.

        Where the model has them, it also adds `attention`, `direction`, `closeness`, `gate` and `logit`.
        """
        xp, operations, tensors, has_head = self.device.xp, self.device.operations, dict(encoded), self.has_head
        if has_head:
            tensors |= self.guides(tensors, axis)
            if axis is not None:
                with self.device.beside():
                    similarity = pca.similarity(xp, tensors["attention"], tensors["weights"])
                    tensors["closeness"] = xp.minimum(similarity / (axis.typical + 1e-6), 1)
        elif axis is not None:
            tensors["attention"] = operations.attention(tensors["descriptors"], axis)
        self._check_finite(tensors, self._run(tensors, decoding=True))

        saliency = operations.sigmoid(tensors["logit" if has_head else "prior"])
        if self.method.grouping is None or has_head:
            saliency = self._crf(tensors["image"], saliency)
        elif axis is not None:
            tensors["gate"] = self._gate(tensors["image"], tensors["attention"], saliency)
            saliency *= tensors["gate"]
        tensors["map"], tensors["marked"] = operations.quantise(saliency)
        return tensors

    def report(self, decoded: Mapping[str, Array], axis: Axis | None) -> Array:
        """The fields of `Report` as the rows of one float32 array, which a single copy brings to the host."""
        xp, count = self.device.xp, len(decoded["image"])
        rows = xp.empty((len(Report._fields), count), np.float32)
        report = Report(*(rows[index] for index in range(len(rows))))
        with self.device.beside():
            report.finite[...] = decoded["finite"]
            report.ambiguous[...] = 0 if axis is None else axis.ambiguous
        report.marked[...] = decoded["marked"]
        self.device.join()
        report.closeness[...] = decoded.get("closeness", 1)
        return rows

    def _crf(self, image: Array, probability: Array) -> Array:
        refinement = self.method.refinement
        return self.device.operations.crf(image, probability, refinement.crf) if refinement.use_crf else probability

    def _gate(self, image: Array, attention: Array, prior: Array) -> Array:
        xp, refinement = self.device.xp, self.method.refinement
        attention = self.device.operations.resample(attention, self.method.size)
        if refinement.use_ranking:
            gate = ranking.ranked_gate(xp, self.device.operations, image, attention, prior, refinement.ranking)
        else:
            gate = ranking.pixel_gate(xp, attention, prior)
        return self._crf(image, gate)
