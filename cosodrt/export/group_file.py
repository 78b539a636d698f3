"""Turning anyone's group model, given as one ONNX file, into a bundle that the runtime runs. This needs no PyTorch."""

import re
from pathlib import Path

import numpy as np
import onnx

from cosodrt.bundle.contract import MAP, PRESENCE, Role, Signature, Stage, named_after
from cosodrt.bundle.folder import Bundle, draft_bundle
from cosodrt.bundle.manifest import Manifest, Precision, Refinement, WeightsFile
from cosodrt.errors import InputError, first_few
from cosodrt.export.half import to_half
from cosodrt.export.networks import describe_network
from cosodrt.export.rounding import rounding_runner
from cosodrt.images import Size
from cosodrt.models.onnx_file import EPSILON, OnnxFile, is_float, sample_frames
from cosodrt.passes.editing import rewrite
from cosodrt.passes.keep_outputs import KeepOutputs
from cosodrt.passes.rename import Prefix
from cosodrt.passes.tensor_types import ForgetTypes
from cosodrt.passes.wrap_prior import WrapPrior
from cosodrt.runtime.devices.cpu import CpuDevice
from cosodrt.runtime.reference import TOLERANCES, check_reference

_CONVENTION = (
    "one float32 input N×3×H×W (RGB, 0 to 1) whose dynamic batch is the group, and a float32 output N×1×H×W or "
    "N×H×W (the maps, 0 to 1)"
)
_NETWORK = "model"
_DEFAULT_SIZE = 256, 256
_SAMPLE_FRAMES = 2
_HALF_EPSILON = 1e-3
"""FP16 has no values closer to 1 than half of this, so with a smaller margin, rounding would dominate the logits."""


def _map_output(file: OnnxFile, chosen: str | None) -> str:
    """Return the name of the output that holds the maps."""
    candidates = [value.name for value in file.outputs if is_float(value) and value.name != PRESENCE]
    if not candidates:
        raise file.wrong_form()
    name = chosen or (candidates[0] if len(candidates) == 1 else MAP)
    if name not in candidates:
        raise InputError(
            f"{file.path} has no map called '{name}'; it has {first_few(candidates, 12)}. Choose one with --map-output."
        )
    return name


def _presence(file: OnnxFile, frames: np.ndarray) -> np.ndarray:
    values = file.run(frames, PRESENCE)
    if values.dtype != np.float32 or values.shape != (len(frames),):
        found = f"{values.dtype} of shape {list(values.shape)} for {len(frames)} images"
        raise InputError(
            f"{file.path} gives '{PRESENCE}' as {found}; expected one float32 for each. Mend or rename it."
        )
    return values


def _check_another_length(file: OnnxFile, outputs: list[str]) -> None:
    """Refuse a model that declares a dynamic batch, but whose tracing fixed it at the length of our sample."""
    frames = sample_frames(file.size, _SAMPLE_FRAMES + 1)
    file.maps(frames, outputs[0])
    if PRESENCE in outputs:
        _presence(file, frames)


def _precision_of(model: onnx.ModelProto) -> Precision:
    """Return the lowest precision in which a model computes, going by its weights and operators."""
    types = {weight.data_type for weight in model.graph.initializer}
    if any(node.op_type == "DequantizeLinear" for node in model.graph.node):
        return "fp8" if onnx.TensorProto.FLOAT8E4M3FN in types else "int8"
    return "fp16" if onnx.TensorProto.FLOAT16 in types else "fp32"


def convert(
    path: Path, digest: str, folder: Path, size: Size | None, precision: str | None, output: str | None
) -> Bundle:
    """Check a group model's form on sample photographs, and write it as a bundle of one network.

    Args:
        path: The ONNX file.
        digest: Its SHA-256.
        folder: Where the bundle goes.
        size: The size of the input, if the file leaves that open.
        precision: "fp16" converts an FP32 file. By default, the file keeps its own precision.
        output: The output that holds the maps. By default `map`, or the only one besides `presence`.
    """
    file = OnnxFile(path, _CONVENTION, size, _DEFAULT_SIZE)
    if file.batch is not None:
        raise file.fault(f"has its batch fixed at {file.batch}, and a group is never padded or split")
    own = _precision_of(file.model)
    narrows = (own, precision) == ("fp32", "fp16")
    if not narrows and precision not in (None, own):
        raise InputError(f"{path} is in {own}, which cannot be changed to {precision}. Leave --precision out.")
    final: Precision = "fp16" if narrows else own
    epsilon, tolerance = (EPSILON, TOLERANCES["fp32"]) if final == "fp32" else (_HALF_EPSILON, TOLERANCES["fp16"])

    frames, kept = sample_frames(file.size, _SAMPLE_FRAMES), [_map_output(file, output)]
    maps = file.maps(frames, kept[0])
    reference = {Role.IMAGE: frames, Role.PRIOR: np.log((maps + epsilon) / (1 + epsilon - maps))}
    if any(value.name == PRESENCE for value in file.outputs):
        kept.append(PRESENCE)
        reference[Role.PRESENCE] = _presence(file, frames)
    _check_another_length(file, kept)
    signature = Signature(Stage.GROUP, named_after(Role.IMAGE), named_after(*list(reference)[1:]))
    tensors = {role.value: tensor for role, tensor in reference.items()}

    model = rewrite(file.model, KeepOutputs(kept), Prefix("user/"))
    model = rewrite(to_half(model) if narrows else model, WrapPrior(None, file.size, epsilon), ForgetTypes())
    with draft_bundle(folder) as draft:
        graph = draft.add(f"{_NETWORK}.onnx", model.SerializeToString())
        manifest = Manifest(
            model=re.sub(r"^\W|[^\w.-]", "_", f"{path.name}-{output}" if output else path.name)[:100],
            size=file.size,
            grouping=None,
            refinement=Refinement(),
            sources={"weights": WeightsFile(path.name, digest)},
            precision=final,
            networks={_NETWORK: describe_network(model, signature, graph, tensors, tolerance)},
            reference=draft.add_reference(tensors),
        )
        written = draft.finish(manifest)
        if narrows:
            check_reference(written, _NETWORK, rounding_runner(written, _NETWORK), CpuDevice(), "graph in FP16")
    return Bundle(folder, manifest)
