"""Running a pipeline as `predict` does, and comparing every tensor on its way with a recording."""

import collections
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from cosodrt import images, masks
from cosodrt.batch.groups import Group
from cosodrt.bundle.contract import FROM_THE_PCA, Role, Stage
from cosodrt.evaluation.folders import fit_to_mask
from cosodrt.evaluation.metrics import Tally, score
from cosodrt.runtime.arrays import sigmoid
from cosodrt.runtime.pipeline import Observer, Pipeline, predict_quietly
from cosodrt.runtime.predictions import QUIET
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
_Compared = tuple[int, tuple[np.ndarray, np.ndarray]]
"""An image's place in its group, with the reference's map and the result."""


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


def _labels(group: Group) -> list[str]:
    """Return what the findings call each image of a group."""
    prefix, names = f"{group.name}/" if group.name else "", [path.name for path in group.images]
    repeated = len(set(names)) < len(names)
    return [prefix + name + f" (image {number})" * repeated for number, name in enumerate(names, 1)]


class Comparison:
    """Compares the stages of one pass and then, unless the pipeline's detail is off, the maps of the second look."""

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

    def _score(self, group: Group, index: int, maps: Sequence[np.ndarray], truths: Sequence[Path] | None) -> None:
        if not truths:
            return
        mask = masks.read_mask(truths[index])
        for tally, saliency in zip(self._tallies, maps, strict=True):
            fitted = fit_to_mask(saliency, (mask.shape[0], mask.shape[1]), group.images[index])
            tally.add(group.name, score(fitted, mask))

    def _pixels(self, photo: Path) -> np.ndarray:
        return images.read_photo(photo, self._pipeline.size, self._pipeline.reader.bit_depth).pixels

    def add_group(self, one: RecordedGroup, truths: Sequence[Path] | None, advance: Callable[[float], None]) -> None:
        """Run a group, and compare each image with its recording. `truths` are its masks; `advance` counts images."""
        second_looks = {} if self._pipeline.detail == "off" else one.second_looks
        for index, maps in self._one_pass(one):
            if index not in second_looks:
                self._score(one.group, index, maps, truths)
                advance(1)
        for index, maps in self._second_look(one) if second_looks else ():
            self._score(one.group, index, maps, truths)
            advance(1)
        self._findings.images += len(one.photos)

    def _one_pass(self, one: RecordedGroup) -> Iterator[_Compared]:
        findings, group, labels = self._findings, one.group, _labels(one.group)
        stages = _Watched(self._pipeline.stages, one.tensors)
        watched = self._pipeline.with_detail("off").with_stages(stages)
        observer = Observer(warn=lambda note: findings.notes.append(f"{group.name}: {note}" if group.name else note))
        for prediction in watched.iter_predict(one.photos, observer=observer):
            index, result, image = prediction.index, prediction.map, labels[prediction.index]
            found, expected = stages.decoded.popleft(), ImageTensors.load(one.tensors[index])
            pixels = self._pixels(one.photos[index])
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
            yield index, (reference, result)

    def _second_look(self, one: RecordedGroup) -> Iterator[_Compared]:
        findings, labels = self._findings, _labels(one.group)
        if not all(math.isfinite(result.error) for result in findings.results):
            return  # The pipeline refuses values that are not finite, and the first pass has reported them.
        for prediction in self._pipeline.iter_predict(one.photos, observer=QUIET):
            if (index := prediction.index) in one.second_looks:
                with images.opened(one.second_looks[index]) as reference:
                    maps = np.asarray(reference), prediction.map
                findings.add(self._checks.second_look, error := map_error(*maps), labels[index])
                pixels = self._pixels(one.photos[index])
                findings.offer(labels[index], error, functools.partial(draw_case, pixels, *maps))
                yield index, maps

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
