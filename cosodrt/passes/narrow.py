"""Converting an FP32 graph to a strongly typed FP16 one. `cosodrt.export.half` decides which nodes to convert."""

from collections.abc import Callable, Collection

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from cosodrt.errors import NumericalError
from cosodrt.passes.editing import FLOAT, HALF, add_node, add_weight, bodies_of, has_dtype, set_dtype, values_of

_SUFFIX = {FLOAT: "fp32", HALF: "fp16"}


def _narrowed(weight: ir.TensorProtocol) -> np.ndarray:
    values = weight.numpy()
    if (largest := np.abs(values).max(initial=0, where=np.isfinite(values))) > np.finfo(np.float16).max:
        raise NumericalError(
            f"Weight {weight.name} reaches {largest:.3g}, past FP16's 65504. Export with --precision fp32."
        )
    return values.astype(np.float16)


class _Conversions:
    """Supplies each tensor that was FP32 in the type that a reader needs. No tensor is converted twice."""

    def __init__(self, graph: ir.Graph) -> None:
        self.names = {value: str(value.name) for value in values_of(graph) if has_dtype(value, FLOAT)}
        """The tensors that were FP32 at first, with the names that they had."""
        self._graph = graph
        self._converted: dict[ir.Value, ir.Value] = {}

    def get(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        if value.dtype == dtype:
            return value
        if value not in self._converted:
            name = f"{self.names[value]}.{_SUFFIX[dtype]}"
            if value.is_initializer() and value.const_value is not None:
                self._converted[value] = add_weight(self._graph, name, _narrowed(value.const_value))
            else:
                self._converted[value] = add_node(self._graph, "Cast", [value], name, to=dtype)
            set_dtype(self._converted[value], dtype)
        return self._converted[value]


class Narrow(ir.passes.InPlacePass):
    """Make the chosen nodes compute in FP16. TensorRT promotes no type, so every conversion is an explicit Cast.

    Requires: `InferTypes`. No node with a body may be chosen.
    Guarantees: the chosen nodes read and write FP16 where they had FP32, and all others still read and write FP32. The
    scales of a Resize are never rounded. A weight that FP16 cannot hold raises NumericalError.

    Args:
        choose: Given the graph, returns the nodes that are to compute in FP16.
        half_tensors: The names of the inputs and outputs that become FP16. The others keep their types.
    """

    def __init__(self, choose: Callable[[ir.Graph], Collection[ir.Node]], half_tensors: Collection[str] = ()) -> None:
        self._choose, self._half_tensors = choose, half_tensors

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        graph = model.graph
        chosen, conversions = self._choose(graph), _Conversions(graph)
        for value in graph.inputs:
            if value in conversions.names and value.name in self._half_tensors:
                set_dtype(value, HALF)
        for node in list(graph):
            self._convert(node, HALF if node in chosen else FLOAT, conversions)
        for index, value in enumerate(graph.outputs):
            if value in conversions.names and value.producer():
                graph.outputs[index] = self._output(graph, value, conversions)
        graph.sort()
        common.RemoveUnusedNodesPass()(model)
        return ir.passes.PassResult(model, True)

    def _convert(self, node: ir.Node, dtype: ir.DataType, conversions: _Conversions) -> None:
        """Convert a node, and the nodes in its bodies too, since they may read tensors of the outer graph."""
        for reader in (node, *(inner for body in bodies_of(node) for inner in body.all_nodes())):
            for index, value in enumerate(reader.inputs):
                if value in conversions.names:
                    is_scale = reader.op_type == "Resize" and index > 0
                    reader.replace_input_with(index, conversions.get(value, FLOAT if is_scale else dtype))
        for value in node.outputs:
            if value in conversions.names:
                set_dtype(value, dtype)
                if value.is_graph_output():  # `_output` gives the name to a tensor of the type that was asked for
                    value.name = f"{value.name}.{_SUFFIX[dtype]}"
                if node.op_type == "Cast":
                    node.attributes["to"] = ir.AttrInt64("to", dtype)

    def _output(self, graph: ir.Graph, value: ir.Value, conversions: _Conversions) -> ir.Value:
        """Return the tensor that takes the place, the name and the shape of one of the graph's outputs."""
        name = conversions.names[value]
        result = conversions.get(value, HALF if name in self._half_tensors else FLOAT)
        output = add_node(graph, "Identity", [result], name)
        output.type, output.shape = result.type, value.shape
        return output
