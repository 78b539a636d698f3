"""From a bundle and unlabelled images to a quantised bundle whose loss has been measured."""

import functools
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from msgspec.structs import replace

from cosodrt.batch.groups import Group
from cosodrt.bundle.folder import Bundle, Draft, draft_bundle
from cosodrt.bundle.manifest import Manifest, Refinement
from cosodrt.calibration import sampling
from cosodrt.calibration.layers import Layer, find_layers
from cosodrt.calibration.loss import Baseline, Loss
from cosodrt.calibration.probes import Probe, cpu_runner
from cosodrt.calibration.qdq import LowPrecision, Pairs
from cosodrt.calibration.sensitivity import harms
from cosodrt.errors import InputError, NumericalError
from cosodrt.export.rounding import rounding_runner
from cosodrt.runtime.devices.cpu import CpuDevice, check_libraries
from cosodrt.runtime.file_reader import FileReader
from cosodrt.runtime.pipeline import QUIET, Pipeline
from cosodrt.runtime.protocols import Runner
from cosodrt.runtime.reference import TOLERANCES, check_reference, reference_errors
from cosodrt.runtime.stages import Stages
from cosodrt.system import progress

logger = logging.getLogger(__name__)

_STEPS = 8  # layers are kept in this many portions, with a trial for each
_RANKING_IMAGES = 2
_WORTHWHILE = 0.25  # of the work
_WORST_REFERENCE = 0.25
"""Past this relative error on the stored reference, a tolerance could not tell a sound engine from a broken one."""
_MARGIN = 1.5
"""Another back end rounds other values the other way, and so errs differently, but by about as much."""


@dataclass(frozen=True)
class Settings:
    precision: LowPrecision
    tolerance: float
    """The largest `Loss.s`."""
    max_images: int
    ranking: bool | None = None
    crf: bool | None = None
    """These two switch refinement while the loss is measured; the bundle keeps its own."""
    bit_depth: int | None = None


class Trial(NamedTuple):
    kept: Sequence[Layer]
    loss: Loss
    errors: dict[str, float]
    """Each network's worst relative error on the stored reference."""


@dataclass(frozen=True)
class Report:
    manifest: Manifest
    split: sampling.Split
    loss: Loss
    layers: dict[str, int]
    """How many of each network's layers are quantised."""
    work: float
    """Their share of the multiply-adds in all the layers that could be."""


def fewest_kept(layers: int, passes: Callable[[int], bool]) -> int | None:
    """The first number of layers to keep, short of all, that passes.

    Not by bisection: a few doubtful images decide the loss, so keeping more does not always lose less.
    """
    counts = {math.ceil(layers * step / _STEPS) for step in range(_STEPS)} - {layers}
    return next(filter(passes, sorted(counts)), None)


def _stream(pipeline: Pipeline, batches: Sequence[sampling.Batch]) -> None:
    found = (prediction for batch in batches for prediction in pipeline.iter_predict(batch, observer=QUIET))
    for _ in progress.counted(found, sampling.count(batches), "images measured"):
        pass


class _Calibration:
    """One bundle's graphs, with their ranges set."""

    def __init__(self, bundle: Bundle, split: sampling.Split, settings: Settings, refinement: Refinement) -> None:
        self.bundle, self.split, self.precision, self.refinement = bundle, split, settings.precision, refinement
        manifest, networks = bundle.manifest, bundle.manifest.networks
        self.reader = FileReader(manifest.size, settings.bit_depth)
        models = {name: onnx.load_from_string(bundle.path(networks[name].file).read_bytes()) for name in networks}
        layers = {name: find_layers(model, manifest.precision == "fp16") for name, model in models.items()}
        if not any(layers.values()):
            raise InputError(
                f"{bundle.folder} has no layer to quantise; expected convolutions or matrix products with stored "
                "weights and multiples of 16 channels. Use it as it is."
            )

        logger.info("Measuring ranges on %d images.", sampling.count(split.ranges))
        probes = {name: Probe(models[name], layers[name], networks[name]) for name in networks}
        _stream(self._pipeline(probes, Refinement()), split.ranges)  # No network reads what refinement gives.
        logger.info("Quantising the weights of %d layers.", sum(map(len, layers.values())))
        self.pairs = {
            name: Pairs(models[name], layers[name], probes[name].peaks(), self.precision) for name in networks
        }
        self.work = {layer: work for probe in probes.values() for layer, work in probe.work().items()}
        probes.clear()

        logger.info("Measuring the loss on %d images.", sampling.count(split.checks))
        self.originals = {name: cpu_runner(models[name], networks[name]) for name in networks}
        self.baseline = Baseline(self._pipeline(self.originals, refinement), split.checks)

    def _pipeline(self, runners: Mapping[str, Runner], refinement: Refinement) -> Pipeline:
        stages = Stages(replace(self.bundle.manifest, refinement=refinement), runners, CpuDevice())
        return Pipeline(stages, "onnxruntime", "fp32", 1, self.reader)

    @functools.cached_property
    def ranked(self) -> list[Layer]:
        """First come the layers that do the most harm for the work that they would save."""
        logger.info("Trying each of %d layers alone.", len(self.work))
        manifest = self.bundle.manifest
        original = self._pipeline(self.originals, Refinement()).stages
        image = np.stack(list(sampling.frames(self.split.ranges[0][:_RANKING_IMAGES], self.reader)))
        harm = harms(original, manifest.networks, self.pairs, image)
        return sorted(harm, key=lambda layer: -harm[layer] / self.work[layer])

    def _graph(self, name: str, kept: Sequence[Layer]) -> onnx.ModelProto:
        return self.pairs[name].splice([layer for layer in self.pairs[name].layers if layer not in kept])

    def _try(self, kept: Sequence[Layer]) -> Trial:
        runners = {name: cpu_runner(self._graph(name, kept), self.bundle.network(name)) for name in self.pairs}
        errors = {name: max(reference_errors(self.bundle, runners[name], CpuDevice()).values()) for name in runners}
        loss = self.baseline.loss(self._pipeline(runners, self.refinement))
        logger.info(
            "With %d of %d layers in %s, S changes by %.4f and the reference outputs by up to %.1f%%.",
            *(len(self.work) - len(kept), len(self.work), self.precision, loss.s, 100 * max(errors.values())),
        )
        return Trial(kept, loss, errors)

    def search(self, tolerance: float) -> Trial:
        layers, trials = len(self.work), {}

        def passes(count: int) -> bool:
            trial = trials[count] = self._try(self.ranked[:count] if count else [])
            return trial.loss.s <= tolerance and max(trial.errors.values()) <= _WORST_REFERENCE

        if (count := fewest_kept(layers, passes)) is None:
            last = trials[max(trials)]
            raise NumericalError(
                f"Even with only {layers - len(last.kept)} of {layers} layers in {self.precision}, S changes "
                f"by {last.loss.s:.2g} ({tolerance:g} is allowed) and the reference outputs by "
                f"{max(last.errors.values()):.0%} ({_WORST_REFERENCE:.0%} is allowed). Give more varied images, raise "
                f"--tolerance, or stay with {self.bundle.manifest.precision}."
            )
        return trials[count]

    def write(self, draft: Draft, trial: Trial) -> Manifest:
        """The graphs are then held to their new tolerances with FP16's rounding and overflow."""
        logger.info("Writing the graphs, and checking them against the reference.")
        source, networks = self.bundle.manifest, {}
        for name, network in source.networks.items():
            networks[name] = replace(
                network,
                file=draft.add(network.file.name, self._graph(name, trial.kept).SerializeToString()),
                tolerance=round(TOLERANCES["fp16"] + _MARGIN * trial.errors[name], 3),
                sensitive=tuple(layer.name for layer in self.pairs[name].layers if layer in trial.kept),
            )
        for file in set(source.files()) - {network.file for network in source.networks.values()}:
            draft.add(file.name, self.bundle.path(file).read_bytes())
        written = draft.finish(replace(source, precision=self.precision, networks=networks))
        for name in networks:
            check_reference(written, name, rounding_runner(written, name), CpuDevice(), "graph")
        return written.manifest


def _check_request(bundle: Bundle, folder: Path, settings: Settings) -> None:
    if (precision := bundle.manifest.precision) not in ("fp16", "fp32"):
        raise InputError(f"{bundle.folder} is {precision} already. Give the FP16 bundle that it was calibrated from.")
    target = folder.resolve()
    if any(path.exists() and path.samefile(bundle.folder) for path in (target, *target.parents)):
        raise InputError(f"The output {folder} is the bundle to calibrate, or lies inside it. Choose another folder.")
    if not 0 < settings.tolerance < 1:
        raise InputError(f"The tolerance is {settings.tolerance}; expected a change in S above 0 and below 1.")


def calibrate(bundle: Bundle, groups: Sequence[Group], folder: Path, settings: Settings) -> Report:
    """Write the quantised bundle at `folder`, replacing one that is there. On any failure, nothing changes."""
    _check_request(bundle, folder, settings)
    refinement = bundle.manifest.refined(settings.ranking, settings.crf)
    check_libraries(refinement)
    split = sampling.split(groups, settings.max_images)
    if not split.held_out:
        logger.warning(
            "There are too few images to hold some out, so the loss will look smaller than it is. Give more."
        )
    with draft_bundle(folder) as draft:
        calibration = _Calibration(bundle, split, settings, refinement)
        trial = calibration.search(settings.tolerance)
        manifest = calibration.write(draft, trial)
    work = calibration.work
    layers = {name: len(set(pairs.layers) - set(trial.kept)) for name, pairs in calibration.pairs.items()}
    share = 1 - sum(work[layer] for layer in trial.kept) / sum(work.values())
    if share < _WORTHWHILE:
        logger.warning("Little could be quantised within the tolerance, so expect no gain. See --tolerance.")
    return Report(manifest, split, trial.loss, layers, share)
