"""Exporting a recipe as a bundle, whose graphs are checked against PyTorch."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

import numpy as np
import onnx
import torch
from msgspec.structs import asdict

from cosodrt import images, sample
from cosodrt.bundle.contract import Stage, check_signatures
from cosodrt.bundle.folder import Bundle, draft_bundle
from cosodrt.bundle.manifest import Manifest, Method
from cosodrt.errors import InputError, NumericalError
from cosodrt.export import onnx_prior
from cosodrt.export.first_layer import first_layer_inputs
from cosodrt.export.half import to_half
from cosodrt.export.networks import check_networks, describe_network, in_precision, with_copy_of_head
from cosodrt.export.tracing import check_unrolling, trace
from cosodrt.models.coegnet.onnx_prior import OnnxPrior
from cosodrt.models.recipe import Recipe
from cosodrt.models.sacnet.network import SACNet
from cosodrt.runtime.assembly import Assembly, Part
from cosodrt.runtime.backends.onnx_runtime.sessions import require_onnxruntime
from cosodrt.runtime.backends.pytorch.runner import torch_runners
from cosodrt.runtime.devices.cpu import CpuDevice
from cosodrt.runtime.reference import TOLERANCES
from cosodrt.runtime.stages import Stages, run_network

logger = logging.getLogger(__name__)
_SAMPLES = ("astronaut.jpg", "cat.jpg")


def _reference(assembly: Assembly, method: Method) -> dict[str, np.ndarray]:
    """Return every network's inputs and outputs in FP32 PyTorch, for two sample photographs."""
    device = CpuDevice()
    stages = Stages(method, torch_runners(assembly, device), device)
    frames = [images.read_photo(sample.IMAGES / name).pixels for name in _SAMPLES]
    tensors = {stages.image_name: (image := device.operations.downscale(frames, method.size))}
    for name, runner in sorted(stages.runners.items(), key=lambda item: item[1].signature.stage is Stage.DECODE):
        if runner.signature.stage is Stage.DECODE:
            encoded = stages.encode(image)
            attended, inputs = stages.attend(encoded, stages.fit_batch(encoded)), runner.signature.inputs
            tensors |= {key: np.array(attended.tensor(key, role)) for key, role in inputs.items() if key not in tensors}
        outputs = run_network(device, runner, tensors)
        if not all(np.isfinite(output).all() for output in outputs.values()):
            raise NumericalError(f"The {name} network gives NaN or infinity even in FP32. Check the weights.")
        tensors |= outputs
    return tensors


def _check_contract(assembly: Assembly, method: Method) -> None:
    try:
        check_signatures({name: part.signature for name, part in assembly.parts.items()}, method.needed_outputs)
    except ValueError as error:
        raise InputError(f"The networks of {method.model} do not fit together: {error}. Mend its spec.") from error


def _graph(part: Part, reference: Mapping[str, np.ndarray], precision: str, scan: str) -> onnx.ModelProto:
    if isinstance(part.module, OnnxPrior):
        model = onnx_prior.convert(part.module)
        return onnx_prior.wrap(to_half(model) if precision == "fp16" else model, part.module)
    examples = {name: torch.from_numpy(reference[name]) for name in part.signature.inputs}
    model = trace(part.module, examples, list(part.signature.outputs), scan)
    return in_precision(model, part.signature, precision)


def export(
    recipe: Recipe,
    folder: Path,
    precision: Literal["fp16", "fp32"] = "fp16",
    scan: Literal["scan", "unrolled"] = "scan",
) -> Bundle:
    """Write the recipe's bundle, and return it. If anything fails, nothing on disk changes.

    Args:
        recipe: The model, its weights and its size.
        folder: Where the bundle goes. A bundle that is there already is replaced.
        precision: The precision of the graphs.
        scan: Whether SAC-Net's recurrence becomes a Scan or is written out step by step.
    """
    require_onnxruntime("Checking an export")
    with draft_bundle(folder) as draft:
        logger.info("Reading and checking the weights.")
        assembly = recipe.assemble()
        if scan == "unrolled" and any(isinstance(part.module, SACNet) for part in assembly.parts.values()):
            check_unrolling(max(assembly.size))
        _check_contract(assembly, method := recipe.method(assembly.size))
        method = with_copy_of_head(method, recipe, draft)
        logger.info("Running the networks in PyTorch, as the reference for their graphs.")
        reference, networks = _reference(assembly, method), {}
        for number, (name, part) in enumerate(assembly.parts.items(), 1):
            logger.info("Converting the %s network to ONNX (%d of %d).", name, number, len(assembly.parts))
            model = _graph(part, reference, precision, scan)
            file = draft.add(f"{name}.onnx", model.SerializeToString())
            networks[name] = describe_network(model, part.signature, file, reference, TOLERANCES[precision])
        stored = draft.add_reference(reference | first_layer_inputs(assembly, reference))
        manifest = Manifest(**asdict(method), precision=precision, networks=networks, reference=stored)
        check_networks(draft.finish(manifest))
    recipe.remember()
    return Bundle(folder, manifest)
