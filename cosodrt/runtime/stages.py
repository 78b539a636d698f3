"""The three stages, encode, fit and decode, on batches that are on the device. All back ends share them."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from cosodrt.bundle.contract import Role, Stage, roles_of
from cosodrt.bundle.manifest import Method
from cosodrt.errors import InputError, NumericalError
from cosodrt.runtime import pca, ranking
from cosodrt.runtime.protocols import Array, Axis, Chunks, Device, Runner, Tensors
from cosodrt.runtime.rivals import gate_logits
from cosodrt.runtime.tensors import Decoded, Encoded

LONE_ATTENTION = 0.8
"""The attention on the salient parts of an image that has no group. It is the cosine of a good match."""


def group_too_large(count: object, most: int) -> InputError:
    """Return the error for a group that a network of the group stage cannot take."""
    return InputError(
        f"The group has {count} images; expected at most {most}, because this model takes its whole group in one "
        "batch. Raise --max-batch, or give a smaller group."
    )


def run_network(device: Device, runner: Runner, tensors: Mapping[str, Array]) -> Tensors:
    """Run a batch of any length, in as many pieces as the runner needs. `tensors` must include its inputs."""
    signature, most = runner.signature, runner.max_batch
    count = len(tensors[signature.image])
    if most is None or count <= most:
        return runner.run(tensors)
    if signature.stage is Stage.GROUP:
        raise group_too_large(count, most)
    pieces: dict[str, list[Array]] = {name: [] for name in signature.outputs}
    for start in range(0, count, most):
        piece = {name: tensors[name][start : start + most] for name in signature.inputs}
        for name, output in runner.run(piece).items():
            pieces[name].append(output.copy())  # The next piece may reuse the runner's arrays.
    return {name: device.xp.concatenate(parts) for name, parts in pieces.items()}


class Report(NamedTuple):
    """What the host needs to know about each image of a batch. These are the rows of `Stages.report`."""

    finite: Array
    """1 if all of the networks' outputs were finite."""
    evidence: Array
    """The map's `presence.evidence_of`."""
    closeness: Array
    """The object's similarity to the axis, as a share of the group's typical similarity, from 0 to 1.

    If a network gives the presence itself, this holds it.
    """
    ambiguous: Array
    """1 if the group is ambiguous."""


class Stages:
    """A model's networks on a device, with the steps between them.

    Callers hold `device.working()`, and check the `finite` flags when they next wait for the device. Nothing here
    waits or copies from the host, so a GPU can record all three stages as one CUDA graph.
    """

    def __init__(self, method: Method, runners: Mapping[str, Runner], device: Device) -> None:
        self.method, self.runners, self.device = method, dict(runners), device
        self.roles = roles_of(runner.signature for runner in runners.values())
        """The role of every tensor of the networks, by its name."""
        self.image_name = self.name_of(Role.IMAGE)
        self.takes_whole_group = bool(self.runners_of(Stage.GROUP))
        """Whether one network is the whole model, so that a batch must be exactly one group."""

    def name_of(self, role: Role) -> str:
        """Return the name that the model gives to the tensor with this role."""
        return next(name for name, its_role in self.roles.items() if its_role is role)

    def runners_of(self, stage: Stage) -> list[Runner]:
        """Return the networks that run in a stage."""
        return [runner for runner in self.runners.values() if runner.signature.stage is stage]

    def _finite(self, count: int, outputs: Iterable[Array], so_far: Array | None = None) -> Array:
        with self.device.beside():
            finite = self.device.xp.ones(count, bool) if so_far is None else so_far.copy()
            for output in outputs:
                self.device.operations.check_finite(output, finite)
        return finite

    def encode(self, image: Array, prior: Array | None = None) -> Encoded:
        """Run the networks that see each image alone, or the one that takes the whole group.

        Args:
            image: N×H×W×3 RGB uint8 frames.
            prior: Ready-made N×H×W saliency logits, which take the place of a network's.
        """
        operations, outputs = self.device.operations, Tensors()
        for runner in self.runners_of(Stage.GROUP if self.takes_whole_group else Stage.ENCODE):
            if prior is None or set(runner.signature.outputs.values()) != {Role.PRIOR}:
                outputs |= run_network(self.device, runner, {self.image_name: image})
        by_role = {self.roles[name]: output for name, output in outputs.items()}
        prior = by_role.get(Role.PRIOR) if prior is None else prior
        probe, descriptors, saliency = by_role.get(Role.PROBE), by_role.get(Role.DESCRIPTORS), None
        if descriptors is not None:
            operations.normalise(descriptors)  # A value that was not finite stays so, and is found below.
            if probe is not None:
                saliency = operations.sigmoid(probe)
            else:
                saliency = operations.resample(operations.sigmoid(prior), descriptors.shape[1:3])
        return Encoded(
            image=image,
            finite=self._finite(len(image), outputs.values()),
            context={name: output for name, output in outputs.items() if self.roles[name] is Role.CONTEXT},
            prior=prior,
            probe=probe,
            presence=by_role.get(Role.PRESENCE),
            descriptors=descriptors,
            saliency=saliency,
        )

    def fit(self, chunks: Chunks) -> Axis:
        """Find the axis of a group that may lie in several batches."""
        assert self.method.grouping is not None
        return self.device.operations.fit(chunks, self.method.grouping)

    def fit_batch(self, encoded: Encoded) -> Axis:
        """Find the axis of a group that is this one batch."""
        return self.fit(lambda: [(encoded.descriptors, encoded.saliency)])

    def attend(self, encoded: Encoded, axis: Axis | None) -> Decoded:
        """Start decoding: relate each image to the group's axis, as far as the model needs that."""
        xp, decoded = self.device.xp, Decoded(encoded=encoded, finite=encoded.finite, closeness=encoded.presence)
        if axis is not None:
            decoded.attention = self.device.operations.attention(encoded.descriptors, axis)
        if not self.method.has_head:
            return decoded
        assert encoded.descriptors is not None and encoded.saliency is not None
        count, *_, width = encoded.descriptors.shape
        if axis is None:
            decoded.attention, direction = LONE_ATTENTION * encoded.saliency, xp.zeros(width, xp.float32)
        else:
            direction = axis.direction
            with self.device.beside():
                similarity = pca.similarity(xp, decoded.attention, encoded.saliency)
                decoded.closeness = pca.closeness(xp, similarity, axis.typical)
        decoded.direction = xp.broadcast_to(direction, (count, width))
        return decoded

    def decode(self, encoded: Encoded, axis: Axis | None, rivals: Sequence[Axis] = ()) -> Decoded:
        """Make the batch's maps. With no axis, every salient object is marked. What resembles `rivals` more is not."""
        operations, image, decoded = self.device.operations, encoded.image, self.attend(encoded, axis)
        for runner in self.runners_of(Stage.DECODE):
            inputs = {name: decoded.tensor(name, role) for name, role in runner.signature.inputs.items()}
            (decoded.logit,) = run_network(self.device, runner, inputs).values()
            decoded.finite = self._finite(len(image), [decoded.logit], decoded.finite)

        saliency = operations.sigmoid(decoded.logit if self.method.has_head else encoded.prior)
        if not self.method.has_gate:
            saliency = self._crf(image, saliency)
        elif axis is not None:
            decoded.gate = self._gate(image, decoded.attention, saliency)
            saliency *= decoded.gate
        if rivals:
            cosines = (operations.attention(encoded.descriptors, rival) for rival in rivals)
            best = functools.reduce(self.device.xp.maximum, cosines)
            logits = gate_logits(self.device.xp, operations.resample, saliency, decoded.attention, best)
            saliency *= operations.sigmoid(logits)
        decoded.map, decoded.evidence = operations.quantise(saliency)
        return decoded

    def by_name(self, decoded: Decoded) -> Tensors:
        """Return the input and output tensors of all networks, by the names that they have in the graphs."""
        return {name: decoded.tensor(name, role) for name, role in self.roles.items()}

    def report(self, decoded: Decoded, axis: Axis | None) -> Array:
        """Return the fields of `Report` as the rows of one float32 array, which a single copy brings to the host."""
        rows = self.device.xp.empty((len(Report._fields), len(decoded.map)), np.float32)
        report = Report(*(rows[index] for index in range(len(rows))))
        with self.device.beside():
            report.finite[...] = decoded.finite
            report.ambiguous[...] = 0 if axis is None else axis.ambiguous
        report.evidence[...] = decoded.evidence
        self.device.join()
        report.closeness[...] = 1 if decoded.closeness is None else decoded.closeness
        return rows

    def check_finite(self, names: Sequence[str], flags: Array) -> None:
        """Wait for a batch's `finite` flags, and raise an error with the name of the first frame that lacks one."""
        for name, finite in zip(names, flags.tolist(), strict=True):
            if not finite:
                remedy = "Use --precision fp32, or check the weights"
                raise NumericalError(f"{name} made the network give NaN or infinity. {remedy}.")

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
