"""The two ways to verify a bundle: against a recording of a user's images, and against its own stored sample."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from cosodrt.batch.groups import Group
from cosodrt.bundle.contract import Role
from cosodrt.bundle.folder import Bundle, open_bundle
from cosodrt.bundle.manifest import Method
from cosodrt.errors import InputError, NumericalError
from cosodrt.loading import cached_bundle, check_fixed_options, load, named_precision, require_pytorch
from cosodrt.masks import pair_by_stem
from cosodrt.models.recipe import Recipe
from cosodrt.models.registry import MODELS
from cosodrt.runtime.arrays import sigmoid
from cosodrt.runtime.backends.registry import BACKENDS, select
from cosodrt.runtime.detail.levels import Detail, choose_detail
from cosodrt.runtime.pipeline import Pipeline
from cosodrt.runtime.reference import TOLERANCES, outputs_in_every_profile, relative_error
from cosodrt.verification import oracles
from cosodrt.verification.checks import axis_check, checks_for, output_checks
from cosodrt.verification.comparison import Comparison, draw_case, map_error
from cosodrt.verification.findings import Findings
from cosodrt.verification.preprocessing import Sample, check_preprocessing
from cosodrt.verification.recording import Recording

Advance = Callable[[float], None]


def find_bundle(
    model: str,
    precision: str | None,
    weights: Path | None,
    backbone: Path | None,
    backend: str,
    device: str,
    build: bool,
) -> Bundle:
    """Return the bundle in a folder, or the one that `cosodrt.load` runs for a model's name with these arguments."""
    if model not in MODELS:
        bundle = open_bundle(Path(model))
        check_fixed_options(bundle, None, precision)
        return bundle
    recipe, (_, gpu) = Recipe.choose(model, weights, backbone), select(backend, device)
    return cached_bundle(recipe, named_precision(recipe.model, precision, gpu is not None), build)


def method_of(bundle: Bundle, ranking: bool | None = None, crf: bool | None = None) -> Method:
    """Return the method of a bundle that can be verified, with a user's switches applied."""
    if bundle.manifest.takes_whole_group:
        raise InputError(
            f"{bundle.folder} was made from an ONNX file, and so has no PyTorch model to be compared with. "
            "Give a bundle from `cosodrt export`."
        )
    method = Method(**{name: getattr(bundle.manifest, name) for name in Method.__struct_fields__})
    return replace(method, refinement=method.refined(ranking, crf))


def detail_of(given: str | None, method: Method, saved: Recording | None) -> Detail:
    """Return the level of detail to verify: the user's, or else that of a saved second look, or else `auto`."""
    recorded = saved.detail if saved and saved.detail != "off" else None
    level = choose_detail(given or recorded or "auto", method)
    if recorded and level not in ("off", recorded):
        raise InputError(
            f"The reference was recorded with --detail {recorded}, and this is {level}. "
            "Leave --detail out, or record it again."
        )
    return level


def recorder(
    bundle: Bundle,
    method: Method,
    weights: Path | None = None,
    backbone: Path | None = None,
    bit_depth: int | None = None,
    detail: Detail = "off",
) -> Callable[[Sequence[Group], Advance], Recording]:
    """Return a function that records groups in PyTorch. If PyTorch or the weights are missing, this fails at once."""
    require_pytorch("Verifying on your own images (`verify BUNDLE` and `verify BUNDLE --reference DIR` do not need it)")
    from cosodrt.verification.recorder import record

    recipe = Recipe.of_bundle(bundle, weights, backbone)
    return functools.partial(record, bundle, recipe, method, bit_depth=bit_depth, detail=detail)


def _round_like_a_gpu(bundle: Bundle, pipeline: Pipeline) -> None:
    """Emulate FP16, because `predict` widens FP16 graphs on a CPU, which would hide an overflow."""
    from cosodrt.export.rounding import rounding_runner

    in_integers = bundle.manifest.precision == "int8"
    pipeline.stages.runners |= {name: rounding_runner(bundle, name, in_integers) for name in bundle.manifest.networks}
    pipeline.precision = f"{bundle.manifest.precision} with emulated rounding"


def load_subject(bundle: Bundle, **options: Any) -> Pipeline:
    """Load the pipeline that is to be verified. `options` are those of `cosodrt.load`."""
    try:
        pipeline = load(bundle.folder, **options)
    except NumericalError as error:
        raise NumericalError(
            f"{error} To find the stage, or to learn that the graphs are right and the engine is not, "
            "verify with --backend onnxruntime."
        ) from error
    is_widened = BACKENDS[pipeline.backend].widens_fp16_on_cpu and pipeline.stages.device.gpu is None
    if is_widened and bundle.manifest.has_half_tensors:
        _round_like_a_gpu(bundle, pipeline)
    return pipeline


def _precision(bundle: Bundle, pipeline: Pipeline) -> str:
    return bundle.manifest.precision if BACKENDS[pipeline.backend].runs_graphs else "fp32"


def _start(pipeline: Pipeline, reference: str) -> Findings:
    findings = Findings(pipeline.summary(), reference)
    if not BACKENDS[pipeline.backend].runs_graphs:
        findings.notes.append(
            f"The {pipeline.backend} back end runs the original weights, so the graphs were not tested."
        )
    return findings


def _stored_name(index: int) -> str:
    return f"stored image {index + 1}"


def _check_sample(bundle: Bundle, pipeline: Pipeline, sample: Sample, findings: Findings, suffix: str = "") -> Sample:
    """Check each network on its own, given PyTorch's inputs, and return the outputs."""
    checks = output_checks(bundle.manifest, _precision(bundle, pipeline))
    found: dict[str, np.ndarray] = {}
    for runner in pipeline.stages.runners.values():
        for rows, outputs in outputs_in_every_profile(runner, pipeline.stages.device, sample):
            found = outputs | found  # Keep the first run, which has the sample's own order.
            for name, output in outputs.items():
                for index, error in zip(rows, relative_error(output, sample[name][rows]), strict=True):
                    findings.add(dataclasses.replace(checks[name], name=name + suffix), error, _stored_name(index))
    return found


def find_masks(groups: Sequence[Group], truth: Path) -> list[list[Path]]:
    return [pair_by_stem(group.images, truth / group.name) for group in groups]


@np.errstate(all="ignore")  # Values that are not finite are reported as findings.
def verify_recording(
    bundle: Bundle,
    pipeline: Pipeline,
    recording: Recording,
    masks: Sequence[Sequence[Path]] | None = None,
    advance: Advance = lambda _: None,
) -> Findings:
    """Check every stage on every image. `masks` are those of `find_masks`, and `advance` counts images."""
    findings, stages = _start(pipeline, recording.origin), pipeline.stages
    precision = _precision(bundle, pipeline)
    if recording.detail == "off" and pipeline.detail != "off":
        findings.summary["detail"], pipeline = "off", pipeline.with_detail("off")
        findings.notes.append(
            "The reference holds no second look, so it was verified as one pass. Record it again to cover --detail."
        )
    checks = checks_for(bundle.manifest, precision, stages.method.refinement, stages.device.gpu is not None)
    check_preprocessing(bundle, pipeline, recording.sample, findings)
    # Only for the sample is it known how much quantisation should lose, and only the sample fills every profile.
    if precision not in TOLERANCES or any(runner.profile_batches for runner in stages.runners.values()):
        _check_sample(bundle, pipeline, recording.sample, findings, " on the sample")
    comparison = Comparison(pipeline, checks, findings)
    for index, group in enumerate(recording.recorded):
        comparison.add_group(group, masks[index] if masks else None, advance)
        if pipeline.uses_graphs:
            comparison.compare_graphs(group)
    comparison.finish()
    return findings


def _check_solver(pipeline: Pipeline, image: np.ndarray, findings: Findings) -> None:
    """Compare the device's PCA with LAPACK's, on the same descriptors."""
    stages, device = pipeline.stages, pipeline.stages.device
    if stages.method.grouping is None:
        return
    with device.working():
        encoded = stages.encode(device.xp.asarray(image))
        found = device.download(stages.fit_batch(encoded).direction)
        chunk = device.download(encoded.descriptors), device.download(encoded.saliency)
    if all(np.isfinite(part).all() for part in chunk):  # Otherwise, an earlier stage has already failed.
        expected = oracles.principal_axis(lambda: [chunk], stages.method.grouping).direction
        findings.add(axis_check(TOLERANCES["fp32"]), float(np.linalg.norm(found - expected)), "the stored images")


@np.errstate(all="ignore")
def verify_stored(bundle: Bundle, pipeline: Pipeline) -> Findings:
    """Check the networks on the bundle's stored sample, and those steps of the runtime that need no recording."""
    findings, sample = _start(pipeline, "FP32 PyTorch, as stored in the bundle"), bundle.reference()
    stages = pipeline.stages
    findings.images = len(image := sample[stages.image_name])
    check_preprocessing(bundle, pipeline, sample, findings)
    found = _check_sample(bundle, pipeline, sample, findings)
    _check_solver(pipeline, image, findings)

    last = stages.name_of(Role.LOGIT if stages.method.has_head else Role.PRIOR)
    maps = (np.nan_to_num(255 * sigmoid(np, side[last])).round().astype(np.uint8) for side in (sample, found))
    for index, pictures in enumerate(zip(image, *maps, strict=True)):
        findings.offer(_stored_name(index), map_error(*pictures[1:]), functools.partial(draw_case, *pictures))
    return findings
