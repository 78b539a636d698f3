"""From a recipe to a bundle whose graphs have been checked against PyTorch."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

import numpy as np
import onnx
import torch
from msgspec.structs import asdict, replace

from cosodrt import images, sample
from cosodrt.bundle.folder import Bundle, draft_bundle
from cosodrt.bundle.manifest import File, Manifest, Method, Network, TensorSpec
from cosodrt.errors import NumericalError
from cosodrt.export import onnx_prior
from cosodrt.export.half import to_half
from cosodrt.export.rounding import rounding_runner
from cosodrt.export.tracing import check_unrolling, trace
from cosodrt.models.assembly import Assembly, Part, assemble
from cosodrt.models.coegnet.onnx_prior import OnnxPrior
from cosodrt.models.recipe import Recipe
from cosodrt.models.sacnet.network import SACNet
from cosodrt.runtime.backends.onnx_runtime import require_onnxruntime
from cosodrt.runtime.backends.pytorch import torch_runners
from cosodrt.runtime.devices.cpu import CpuDevice
from cosodrt.runtime.reference import TOLERANCES, check_reference
from cosodrt.runtime.stages import Stages, run_network
from cosodrt.verification.recorder import first_layer_inputs

logger = logging.getLogger(__name__)
_SAMPLES = ("astronaut.jpg", "cat.jpg")
_HALF_TENSORS = ("context",)  # only handed from one network to the next


def _reference(assembly: Assembly, method: Method) -> dict[str, np.ndarray]:
    """Every network's inputs and outputs in FP32 PyTorch, for two sample photographs."""
    device = CpuDevice()
    frames = [images.read_photo(sample.IMAGES / name).pixels for name in _SAMPLES]
    tensors = {"image": device.operations.downscale(frames, method.size)}
    runners = torch_runners(assembly, device)
    for name, runner in runners.items():
        if "attention" in runner.inputs:
            stages = Stages(method, runners, device)
            encoded = stages.encode(tensors["image"])
            axis = stages.fit(lambda: [(encoded["descriptors"], encoded["weights"])])  # noqa: B023
            tensors |= {
                key: np.array(guide) for key, guide in stages.guides(encoded, axis).items() if key in runner.inputs
            }
        outputs = run_network(device, runner, tensors)
        if not all(np.isfinite(output).all() for output in outputs.values()):
            raise NumericalError(f"The {name} network gives NaN or infinity even in FP32. Check the weights.")
        tensors |= outputs
    return tensors


def _graph(part: Part, reference: Mapping[str, np.ndarray], precision: str, scan: str) -> onnx.ModelProto:
    if isinstance(part.module, OnnxPrior):
        model = onnx_prior.convert(part.module)
        return onnx_prior.wrap(to_half(model) if precision == "fp16" else model, part.module)
    examples = {name: torch.from_numpy(reference[name]) for name in part.inputs}
    model = trace(part.module, examples, part.outputs, scan)
    return to_half(model, _HALF_TENSORS) if precision == "fp16" else model


def describe_network(
    model: onnx.ModelProto, file: File, reference: Mapping[str, np.ndarray], tolerance: float
) -> Network:
    def spec(value: onnx.ValueInfoProto) -> TensorSpec:
        kind = value.type.tensor_type
        shape = (kind.shape.dim[0].dim_value or -1, *reference[value.name].shape[1:])
        return TensorSpec(shape, onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type).name)  # type: ignore[arg-type]

    inputs, outputs = ({value.name: spec(value) for value in side} for side in (model.graph.input, model.graph.output))
    return Network(file, inputs, outputs, tolerance)


def _check(bundle: Bundle, name: str) -> None:
    """Run the written graph, with FP16's rounding and overflow, on another batch length than was traced."""
    runner = rounding_runner(bundle, name)
    runner.max_batch = 1
    check_reference(bundle, name, runner, CpuDevice(), "graph")


def export(
    recipe: Recipe,
    folder: Path,
    precision: Literal["fp16", "fp32"] = "fp16",
    scan: Literal["scan", "unrolled"] = "scan",
) -> Bundle:
    """Write the bundle at `folder`, replacing one that is there. On any failure, nothing changes."""
    require_onnxruntime("Checking an export")
    with draft_bundle(folder) as draft:
        logger.info("Reading and checking the weights.")
        assembly = assemble(recipe)
        if scan == "unrolled" and any(isinstance(part.module, SACNet) for part in assembly.parts.values()):
            check_unrolling(max(assembly.size))
        method = recipe.method(assembly.size)
        if recipe.model.head:
            copy = draft.add("head.safetensors", recipe.weights.read_bytes())
            sources = {**method.sources, "weights": replace(method.sources["weights"], copy=copy)}
            method = replace(method, sources=sources)
        logger.info("Running the networks in PyTorch, as the reference for their graphs.")
        reference, networks = _reference(assembly, method), {}
        for number, (name, part) in enumerate(assembly.parts.items(), 1):
            logger.info("Converting the %s network to ONNX (%d of %d).", name, number, len(assembly.parts))
            model = _graph(part, reference, precision, scan)
            file = draft.add(f"{name}.onnx", model.SerializeToString())
            networks[name] = describe_network(model, file, reference, TOLERANCES[precision])
        stored = draft.add_reference(reference | first_layer_inputs(assembly, reference))
        manifest = Manifest(**asdict(method), precision=precision, networks=networks, reference=stored)
        written = draft.finish(manifest)
        for name in networks:
            logger.info("Checking the %s graph against the reference.", name)
            _check(written, name)
    recipe.remember()
    return Bundle(folder, manifest)
