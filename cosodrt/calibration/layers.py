"""Finding the layers of a graph that can be quantised."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from cosodrt.export.half import half_nodes
from cosodrt.passes.editing import HALF, inputs_of
from cosodrt.passes.tensor_types import InferTypes

_CHANNEL_MULTIPLE = 16  # 8-bit tensor cores work on multiples of this many channels.


@dataclass(frozen=True, eq=False)
class Layer:
    """A convolution, or a matrix product with stored weights."""

    name: str
    """The name that reports show. It is that of the PyTorch module, if the graph reveals it."""
    input: str
    """The name of the tensor that the layer reads."""
    output: str
    """The name of the layer's result, by which passes find the layer."""
    is_matmul: bool
    weight: ir.TensorProtocol

    @property
    def fan_in(self) -> int:
        """The number of multiply-adds for each element of the layer's result."""
        shape = self.weight.shape.numpy()
        return shape[0] if self.is_matmul else int(np.prod(shape[1:]))


def _quantisable_weight(node: ir.Node) -> ir.TensorProtocol | None:
    """Return a node's weights if TensorRT has 8-bit kernels for such a node, and otherwise None."""
    if node.op_type not in ("Conv", "MatMul") or node.attributes.get_int("group", 1) > 1:
        return None
    source, weight = inputs_of(node)[:2]
    if source.is_initializer() or weight.const_value is None:
        return None
    shape, rank = weight.const_value.shape.numpy(), 2 if node.op_type == "MatMul" else 4
    suitable = len(shape) == rank and all(channels % _CHANNEL_MULTIPLE == 0 for channels in shape[:2])
    return weight.const_value if suitable else None


def _module_name(node: ir.Node) -> str:
    """Guess the module that a node came from. Exporters rename a weight that they transpose, but not its bias."""
    added = [value for reader in node.outputs[0].consumers() if reader.op_type == "Add" for value in inputs_of(reader)]
    for value in (*inputs_of(node)[1:], *added):
        module, _, parameter = str(value.name).removesuffix(".fp16").rpartition(".")
        if parameter in ("weight", "bias"):
            return module
    return node.name or str(node.outputs[0].name)


def _results_that_fp16_allows(model: ir.Model) -> set[str | None]:
    typed = InferTypes()(model.clone()).model
    return {node.outputs[0].name for node in half_nodes(typed.graph)}


def find_layers(model: ir.Model, is_half: bool) -> list[Layer]:
    """List the layers that can be quantised.

    What must stay FP32 in an FP16 graph is never quantised. That excludes SAC-Net's recurrence and the layers that
    read its sums.

    Args:
        model: One of a bundle's networks.
        is_half: Whether it is FP16. If it is FP32, the FP16 policy tells which layers would have been converted.

    Returns:
        The layers, in the order in which they run.
    """
    allowed = set() if is_half else _results_that_fp16_allows(model)
    layers = []
    for node in model.graph:
        weight, output = _quantisable_weight(node), str(node.outputs[0].name)
        if weight is not None and (weight.dtype == HALF or output in allowed):
            source = str(inputs_of(node)[0].name)
            layers.append(Layer(_module_name(node), source, output, node.op_type == "MatMul", weight))
    return layers
