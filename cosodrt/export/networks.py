"""The steps from an FP32 graph to a checked network of a bundle. They need no PyTorch."""

import logging
from collections.abc import Mapping

import numpy as np
import onnx
from msgspec.structs import replace

from cosodrt.bundle.contract import Role, Signature, roles_of
from cosodrt.bundle.folder import Bundle, Draft
from cosodrt.bundle.manifest import File, Method, Network, TensorSpec
from cosodrt.export.rounding import rounding_runner
from cosodrt.models.recipe import Recipe
from cosodrt.runtime.devices.cpu import CpuDevice
from cosodrt.runtime.reference import check_reference

logger = logging.getLogger(__name__)


def in_precision(model: onnx.ModelProto, signature: Signature, precision: str) -> onnx.ModelProto:
    """Return an FP32 graph in the bundle's precision, which is "fp16" or "fp32"."""
    if precision == "fp32":
        return model
    from cosodrt.export.half import to_half  # This imports `onnx_ir`, which would slow a first run on a CPU.

    # A context only passes from one network to the next, so it can stay FP16 on the way.
    contexts = [name for name, role in roles_of([signature]).items() if role is Role.CONTEXT]
    return to_half(model, contexts)


def describe_network(
    model: onnx.ModelProto, signature: Signature, file: File, reference: Mapping[str, np.ndarray], tolerance: float
) -> Network:
    """Return a graph's entry for the manifest. The tensors in `reference` give the shapes."""
    roles = roles_of([signature])

    def spec(value: onnx.ValueInfoProto) -> TensorSpec:
        tensor = value.type.tensor_type
        shape = (tensor.shape.dim[0].dim_value or -1, *reference[value.name].shape[1:])
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).name
        return TensorSpec(shape, dtype, roles[value.name])  # type: ignore[arg-type]

    inputs, outputs = ({value.name: spec(value) for value in side} for side in (model.graph.input, model.graph.output))
    return Network(file, signature.stage, inputs, outputs, tolerance)


def with_copy_of_head(method: Method, recipe: Recipe, draft: Draft) -> Method:
    """Copy the weights into the bundle if they are a small head, and return a method that lists the copy."""
    if not recipe.model.head:
        return method
    copy = draft.add("head.safetensors", recipe.weights.read_bytes())
    return replace(method, sources={**method.sources, "weights": replace(method.sources["weights"], copy=copy)})


def check_networks(bundle: Bundle) -> None:
    """Run each written graph, with FP16's rounding and overflow, on another batch length than was traced."""
    for name in bundle.manifest.networks:
        logger.info("Checking the %s graph against the reference.", name)
        runner = rounding_runner(bundle, name)
        runner.max_batch = 1
        check_reference(bundle, name, runner, CpuDevice(), "graph")
