"""Running a pipeline as `predict` does, and comparing every tensor on its way with a recording."""

import collections
import functools
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from cosodrt import images, masks
from cosodrt.bundle.contract import FROM_THE_PCA, Role, Stage
from cosodrt.evaluation.folders import fit_to_mask
from cosodrt.evaluation.metrics import Tally, score
from cosodrt.runtime.arrays import sigmoid
from cosodrt.runtime.pipeline import Observer, Pipeline, predict_quietly
from cosodrt.runtime.protocols import Array, Axis, Tensors
from cosodrt.runtime.reference import outputs_of, relative_error
from cosodrt.runtime.stages import Stages
from cosodrt.runtime.tensors import Decoded, Encoded
from cosodrt.verification import oracles
from cosodrt.verification.checks import GRAPH, RESIZE, UPSCALING, Checks
from cosodrt.verification.findings import Case, Findings
from cosodrt.verification.image_tensors import ImageTensors
from cosodrt.verification.preprocessing import levels_apart, resize_error
from cosodrt.verification.recording import RecordedGroup

_PICTURE_SIDE = 320


class _Watched(Stages):
    """Keeps each batch's tensors until they have been compared, and lets values that are not finite through."""

    def __init__(self, stages: Stages, recorded: Sequence[Path]) -> None:
        super().__init__(stages.method, stages.runners, stages.device)
        self._recorded = iter(recorded)
        self.resize_errors: collections.deque[int] = collections.deque()
        self.decoded: collections.deque[ImageTensors] = collections.deque()

    def _without_rounding(self, frame: np.ndarray) -> np.ndarray:
        """Return the reference's pixels if these differ only by rounding, so that no network is blamed for that."""
        expected = ImageTensors.load(next(self._recorded)).networks[self.image_name]
        self.resize_errors.append(error := int(levels_apart(frame, expected).max()))
        return expected if error <= RESIZE.tolerance else frame

    def encode(self, image: Array, prior: Array | None = None) -> Encoded:
        frames = np.stack([self._without_rounding(frame) for frame in self.device.download(image)])
        encoded = super().encode(self.device.xp.asarray(frames), prior)
        encoded.finite[:] = True
        return encoded

    def decode(self, encoded: Encoded, axis: Axis | None, rivals: Sequence[Axis] = ()) -> Decoded:
        decoded = super().decode(encoded, axis, rivals)
        decoded.finite[:] = True
        self.decoded.extend(ImageTensors.of_batch(self, decoded, axis))
        return decoded


def draw_case(image: np.ndarray, reference: np.ndarray, result: np.ndarray) -> Case:
    scale = _PICTURE_SIDE / max(result.shape)
    size = max(1, round(result.shape[1] * scale)), max(1, round(result.shape[0] * scale))
    pictures = (image, reference, result, levels_apart(result, reference))
    return Case(*(np.asarray(Image.fromarray(pixels).resize(size, Image.Resampling.BILINEAR)) for pixels in pictures))


def map_error(found: np.ndarray, expected: np.ndarray) -> float:
    return float(levels_apart(found, expected).mean()) / 255


class Comparison:
    def __init__(self, pipeline: Pipeline, checks: Checks, findings: Findings) -> None:
        self._pipeline, self._checks, self._findings = pipeline, checks, findings
        self._tallies = Tally(), Tally()

    def _head_alone(self, found: Tensors, expected: Tensors) -> Tensors:
        """Return what the decoder gives with the reference's axis, because an uncertain axis is not its fault."""
        stages, outputs = self._pipeline.stages, Tensors()
        for runner in stages.runners_of(Stage.DECODE):
            roles = runner.signature.inputs
            inputs = {name: (expected if role in FROM_THE_PCA else found)[name][None] for name, role in roles.items()}
            outputs |= {name: output[0] for name, output in outputs_of(runner, stages.device, inputs).items()}
        return outputs

    def _compare_tensors(self, found: ImageTensors, expected: ImageTensors, image: str) -> None:
        checks, add = self._checks, self._findings.add
        outputs = found.networks | self._head_alone(found.networks, expected.networks)
        for name, check in checks.outputs.items():
            add(check, relative_error(outputs[name][None], expected.networks[name][None])[0], image)
        if expected.axis is not None:
            add(checks.attention, np.sqrt(np.mean((found.attention - expected.attention) ** 2)), image)
        if expected.gate is not None:
            prior = expected.networks[self._pipeline.stages.name_of(Role.PRIOR)]
            add(checks.gate, np.mean(np.abs(found.gate - expected.gate) * sigmoid(np, prior)), image)
        if checks.crf:
            add(checks.crf, map_error(found.map, expected.map), image)

    def _score(self, group: str, maps: Sequence[np.ndarray], photo: Path, truth: Path) -> None:
        mask = masks.read_mask(truth)
        for tally, saliency in zip(self._tallies, maps, strict=True):
            tally.add(group, score(fit_to_mask(saliency, (mask.shape[0], mask.shape[1]), photo), mask))

    def add_group(self, one: RecordedGroup, truths: Sequence[Path] | None, advance: Callable[[float], None]) -> None:
        """Run a group, and compare each image with its recording. `truths` are its masks; `advance` counts images."""
        pipeline, findings, group = self._pipeline, self._findings, one.group
        stages = _Watched(pipeline.stages, one.tensors)
        watched = pipeline.with_stages(stages)
        prefix = f"{group.name}/" if group.name else ""
        names = [path.name for path in group.images]
        repeated = len(set(names)) < len(names)
        observer = Observer(warn=lambda note: findings.notes.append(f"{group.name}: {note}" if prefix else note))
        for prediction in watched.iter_predict(one.photos, observer=observer):
            index, result = prediction.index, prediction.map
            image = prefix + names[index] + (f" (image {index + 1})" if repeated else "")
            found, expected = stages.decoded.popleft(), ImageTensors.load(one.tensors[index])
            pixels = images.read_photo(one.photos[index], pipeline.size, pipeline.reader.bit_depth).pixels
            on_device = resize_error(stages.device, pixels, expected.networks[stages.image_name])
            findings.add(RESIZE, max(stages.resize_errors.popleft(), on_device), image)
            if expected.axis is not None and index == 0:
                distance = float(np.linalg.norm(found.axis - expected.axis))
                findings.add(self._checks.axis, distance, f"the group {group.name}".strip())
            self._compare_tensors(found, expected, image)

            reference = oracles.upscale(expected.map, result.shape)
            findings.add(self._checks.map, error := map_error(result, reference), image)
            findings.add(UPSCALING, levels_apart(result, oracles.upscale(found.map, result.shape)).max(), image)
            findings.offer(image, error, functools.partial(draw_case, pixels, reference, result))
            if truths:
                self._score(group.name, (reference, result), group.images[index], truths[index])
            findings.images += 1
            advance(1)

    def compare_graphs(self, one: RecordedGroup) -> None:
        """Compare the CUDA graph that `predict` replays for one batch with the same work queued step by step."""
        pipeline = self._pipeline
        photos = one.photos[: pipeline.max_batch]
        expected = predict_quietly(pipeline.with_stages(pipeline.stages), photos)
        for _ in range(2):  # The first call runs plainly, and the second records, both in another order.
            predict_quietly(pipeline, photos[::-1])
        for photo, replayed, plain in zip(photos, predict_quietly(pipeline, photos), expected, strict=True):
            self._findings.add(GRAPH, map_error(replayed.map, plain.map), photo.name)

    def finish(self) -> None:
        if not self._tallies[0].counts:
            return
        before, after = (tally.overall().summary() for tally in self._tallies)
        for name in before:
            self._findings.metrics[name] = before[name], after[name]
            if name in self._checks.metrics:
                self._findings.add(self._checks.metrics[name], before[name] - after[name], "the mean of all groups")
