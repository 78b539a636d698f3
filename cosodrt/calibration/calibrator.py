"""Making a quantised bundle from a bundle and unlabelled images, and measuring what it loses."""

import functools
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from cosodrt.batch.groups import Group
from cosodrt.bundle.folder import Bundle, Draft, draft_bundle
from cosodrt.bundle.manifest import Manifest, Refinement
from cosodrt.calibration import sampling
from cosodrt.calibration.layers import Layer, find_layers
from cosodrt.calibration.loss import Baseline, Loss
from cosodrt.calibration.probes import Probe, cpu_runner
from cosodrt.calibration.quantiser import LowPrecision, Quantiser
from cosodrt.calibration.sensitivity import sensitivities
from cosodrt.errors import InputError, NumericalError
from cosodrt.export.rounding import rounding_runner
from cosodrt.passes.editing import read, rewrite
from cosodrt.passes.insert_qdq import InsertQdq
from cosodrt.runtime.devices.cpu import CpuDevice, check_libraries
from cosodrt.runtime.file_reader import FileReader
from cosodrt.runtime.pipeline import QUIET, Pipeline
from cosodrt.runtime.protocols import Runner
from cosodrt.runtime.reference import TOLERANCES, check_reference, reference_errors
from cosodrt.runtime.stages import Stages
from cosodrt.system import progress

logger = logging.getLogger(__name__)

_MAX_TRIALS = 8
"""Each trial excludes a further eighth of the layers from quantisation."""
_SENSITIVITY_IMAGES = 2
_WORTHWHILE_SHARE = 0.25
"""If less than this share of the work is quantised, the user is told to expect no gain."""
_MAX_REFERENCE_ERROR = 0.25
"""Past this reference error, a network's tolerance could not tell a sound engine from a broken one."""
_TOLERANCE_MARGIN = 1.5
"""A network's tolerance allows this multiple of its reference error, as other back ends round a little differently."""


@dataclass(frozen=True)
class Settings:
    """What the user asks of a calibration."""

    precision: LowPrecision
    max_loss: float
    """The largest `Loss.s` that is accepted. The command calls it --tolerance."""
    max_images: int
    """If there are more images than this, a sample of them is used."""
    ranking: bool | None = None
    """Whether manifold ranking refines the maps while the loss is measured. None follows the bundle."""
    crf: bool | None = None
    """The same for the CRF. The new bundle keeps the original's refinement in either case."""
    bit_depth: int | None = None
    """The number of bits that 16-bit images really use, if the user states it."""


class Trial(NamedTuple):
    """The result of quantising all the layers but some."""

    excluded: Sequence[Layer]
    """The layers that stay in the original precision."""
    loss: Loss
    reference_errors: dict[str, float]
    """The largest reference error of each network."""


@dataclass(frozen=True)
class Report:
    """What a calibration wrote and measured."""

    manifest: Manifest
    split: sampling.Split
    loss: Loss
    quantised_layers: dict[str, int]
    """The number of quantised layers in each network."""
    quantised_work: float
    """The share of the work of all the layers that the quantised ones do."""


def fewest_excluded(layers: int, is_acceptable: Callable[[int], bool]) -> int | None:
    """Find how many layers to exclude from quantisation, by trying none and then an eighth more each time.

    Bisection would not work. A few borderline images decide the loss, so excluding more does not always lose less.

    Args:
        layers: The number of layers.
        is_acceptable: Tells whether the result is good enough with a given number of layers excluded.

    Returns:
        The first acceptable number, or None if there is none short of all the layers.
    """
    counts = {math.ceil(layers * trial / _MAX_TRIALS) for trial in range(_MAX_TRIALS)} - {layers}
    return next(filter(is_acceptable, sorted(counts)), None)


def _run_all(pipeline: Pipeline, subgroups: Sequence[sampling.Subgroup]) -> None:
    found = (prediction for subgroup in subgroups for prediction in pipeline.iter_predict(subgroup, observer=QUIET))
    for _ in progress.counted(found, sampling.count_images(subgroups), "images measured"):
        pass


class _Calibration:
    """The calibration of one bundle. Creating it measures the ranges and the original's maps."""

    def __init__(self, bundle: Bundle, split: sampling.Split, settings: Settings, refinement: Refinement) -> None:
        self.bundle, self.split, self.precision, self.refinement = bundle, split, settings.precision, refinement
        manifest, networks = bundle.manifest, bundle.manifest.networks
        self.reader = FileReader(manifest.size, settings.bit_depth)
        self.models = models = {name: read(bundle.path(networks[name].file).read_bytes()) for name in networks}
        layers = {name: find_layers(model, manifest.precision == "fp16") for name, model in models.items()}
        if not any(layers.values()):
            raise InputError(
                f"{bundle.folder} has no layer to quantise; expected convolutions or matrix products with stored "
                "weights and multiples of 16 channels. Use it as it is."
            )

        logger.info("Measuring ranges on %d images.", sampling.count_images(split.calibration))
        probes = {name: Probe(models[name], layers[name], networks[name]) for name in networks}
        _run_all(self._pipeline(probes, Refinement()), split.calibration)  # No network reads what refinement gives.
        logger.info("Quantising the weights of %d layers.", sum(map(len, layers.values())))
        self.quantisers = {name: Quantiser(models[name], probes[name].ranges(), self.precision) for name in networks}
        self.work = {layer: work for probe in probes.values() for layer, work in probe.work().items()}
        probes.clear()  # This frees their sessions before the next ones are opened.

        logger.info("Measuring the loss on %d images.", sampling.count_images(split.validation))
        self.originals = {name: cpu_runner(models[name], networks[name]) for name in networks}
        self.baseline = Baseline(self._pipeline(self.originals, refinement), split.validation)

    def _pipeline(self, runners: Mapping[str, Runner], refinement: Refinement) -> Pipeline:
        stages = Stages(replace(self.bundle.manifest, refinement=refinement), runners, CpuDevice())
        return Pipeline(stages, "onnxruntime", "fp32", 1, self.reader)

    @functools.cached_property
    def most_sensitive_first(self) -> list[Layer]:
        """All the layers, in falling order of their sensitivity divided by their work."""
        logger.info("Measuring the sensitivity of each of %d layers.", len(self.work))
        manifest = self.bundle.manifest
        original = self._pipeline(self.originals, Refinement()).stages
        image = np.stack(list(sampling.frames(self.split.calibration[0][:_SENSITIVITY_IMAGES], self.reader)))
        sensitivity = sensitivities(original, manifest.networks, self.quantisers, image)
        return sorted(sensitivity, key=lambda layer: -sensitivity[layer] / self.work[layer])

    def _quantising_pass(self, name: str, excluded: Sequence[Layer]) -> InsertQdq:
        quantiser = self.quantisers[name]
        return quantiser.pass_for([layer for layer in quantiser.layers if layer not in excluded])

    def _try(self, excluded: Sequence[Layer]) -> Trial:
        runners = {
            name: cpu_runner(model, self.bundle.network(name), self._quantising_pass(name, excluded))
            for name, model in self.models.items()
        }
        errors = {name: max(reference_errors(self.bundle, runners[name], CpuDevice()).values()) for name in runners}
        loss = self.baseline.loss(self._pipeline(runners, self.refinement))
        logger.info(
            "With %d of %d layers in %s, S changes by %.4f and the reference outputs by up to %.1f%%.",
            *(len(self.work) - len(excluded), len(self.work), self.precision, loss.s, 100 * max(errors.values())),
        )
        return Trial(excluded, loss, errors)

    def search(self, max_loss: float) -> Trial:
        """Exclude ever more of the most sensitive layers, and return the first trial that is within both limits."""
        layers, trials = len(self.work), {}

        def is_acceptable(count: int) -> bool:
            trial = trials[count] = self._try(self.most_sensitive_first[:count] if count else [])
            return trial.loss.s <= max_loss and max(trial.reference_errors.values()) <= _MAX_REFERENCE_ERROR

        if (count := fewest_excluded(layers, is_acceptable)) is None:
            last = trials[max(trials)]
            raise NumericalError(
                f"Even with only {layers - len(last.excluded)} of {layers} layers in {self.precision}, S changes "
                f"by {last.loss.s:.2g} ({max_loss:g} is allowed) and the reference outputs by "
                f"{max(last.reference_errors.values()):.0%} ({_MAX_REFERENCE_ERROR:.0%} is allowed). Give more varied "
                f"images, raise --tolerance, or stay with {self.bundle.manifest.precision}."
            )
        return trials[count]

    def write(self, draft: Draft, trial: Trial) -> Manifest:
        """Write a trial's graphs, and check that they meet their new tolerances with FP16's rounding and overflow."""
        logger.info("Writing the graphs, and checking them against the reference.")
        source, networks = self.bundle.manifest, {}
        for name, network in source.networks.items():
            quantise = self._quantising_pass(name, trial.excluded)
            networks[name] = replace(
                network,
                file=draft.add(network.file.name, rewrite(self.models[name], quantise).SerializeToString()),
                tolerance=round(TOLERANCES["fp16"] + _TOLERANCE_MARGIN * trial.reference_errors[name], 3),
                sensitive=tuple(layer.name for layer in self.quantisers[name].layers if layer in trial.excluded),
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
    if not 0 < settings.max_loss < 1:
        raise InputError(f"The tolerance is {settings.max_loss}; expected a change in S above 0 and below 1.")


def calibrate(bundle: Bundle, groups: Sequence[Group], folder: Path, settings: Settings) -> Report:
    """Quantise as many of a bundle's layers as the accepted loss allows, and write the result as a new bundle.

    Args:
        bundle: An FP16 or FP32 bundle, which does not change.
        groups: Unlabelled images like those that the model will see.
        folder: Where to write the new bundle. One that is there is replaced. On any failure, nothing changes.
        settings: The precision, the accepted loss and the other options.

    Returns:
        The new manifest, the images that were used, the loss, and how much was quantised.

    Raises:
        InputError: The bundle, the folder, the images or the settings cannot be used.
        NumericalError: The loss or a reference error is too large even with most of the layers excluded.
    """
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
        trial = calibration.search(settings.max_loss)
        manifest = calibration.write(draft, trial)
    work, excluded = calibration.work, set(trial.excluded)
    layers = {name: len(set(quantiser.layers) - excluded) for name, quantiser in calibration.quantisers.items()}
    share = 1 - sum(work[layer] for layer in trial.excluded) / sum(work.values())
    if share < _WORTHWHILE_SHARE:
        logger.warning("Little could be quantised within the tolerance, so expect no gain. See --tolerance.")
    return Report(manifest, split, trial.loss, layers, share)
