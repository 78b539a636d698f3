"""Which layers of a graph may be quantised."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from cosodrt.export.half import to_half

_CHANNELS = 16  # 8-bit tensor cores work on multiples of this


@dataclass(frozen=True, eq=False)
class Layer:
    """A convolution, or a product with a matrix of weights."""

    name: str
    """For people: the module that it came from, where the graph tells."""
    index: int
    """Its place among the graph's nodes."""
    node: onnx.NodeProto
    weight: np.ndarray

    @property
    def input(self) -> str:
        return self.node.input[0]

    @property
    def is_product(self) -> bool:
        return self.node.op_type == "MatMul"

    @property
    def fan_in(self) -> int:
        """Multiply-adds for each element of its output."""
        return len(self.weight) if self.is_product else self.weight[0].size


def _weighted(graph: onnx.GraphProto) -> Iterator[tuple[int, onnx.NodeProto, TensorProto]]:
    weights = {weight.name: weight for weight in graph.initializer}
    for index, node in enumerate(graph.node):
        if node.op_type in ("Conv", "MatMul") and node.input[0] not in weights and node.input[1] in weights:
            yield index, node, weights[node.input[1]]


def _suits(node: onnx.NodeProto, weight: TensorProto) -> bool:
    grouped = any(attribute.name == "group" and attribute.i > 1 for attribute in node.attribute)
    plain = len(weight.dims) == (2 if node.op_type == "MatMul" else 4) and not grouped
    return plain and all(channels % _CHANNELS == 0 for channels in weight.dims[:2])


def _name(graph: onnx.GraphProto, node: onnx.NodeProto) -> str:
    """Exporters rename a weight that they transpose or fold, but leave its bias its name."""
    added = (
        name for other in graph.node if other.op_type == "Add" and node.output[0] in other.input for name in other.input
    )
    for name in (*node.input[1:], *added):
        module, _, kind = name.removesuffix(".fp16").rpartition(".")
        if kind in ("weight", "bias"):
            return module
    return node.name or node.output[0]


def find_layers(model: onnx.ModelProto, is_half: bool) -> list[Layer]:
    """Only what FP16 export narrows qualifies. That leaves out the recurrence and all that reads its sums."""
    narrowed = _weighted((model if is_half else to_half(model)).graph)
    return [
        Layer(_name(model.graph, node), index, node, numpy_helper.to_array(weight))
        for (index, node, weight), (_, _, twin) in zip(_weighted(model.graph), narrowed, strict=True)
        if twin.data_type == TensorProto.FLOAT16 and _suits(node, weight)
    ]
