"""Making a CPU round and overflow as FP16 does."""

import onnx_ir as ir

from cosodrt.passes.editing import FLOAT, HALF, add_node, as_float, has_dtype, set_dtype, values_of

_TYPED_BY_ATTRIBUTE = ("Cast", "Constant", "ConstantOfShape")
"""These operators give FP16 whatever their inputs are, so their results are rounded already."""


def _rounded(graph: ir.Graph, exact: ir.Value) -> ir.Value:
    """Return an FP16 tensor that takes over the name of `exact`, which its node now computes in FP32."""
    name, exact.name = str(exact.name), f"{exact.name}.exact"
    half = add_node(graph, "Cast", [exact], name, to=HALF)
    half.type, half.shape = exact.type, exact.shape
    set_dtype(exact, FLOAT)
    if exact.is_graph_output():
        graph.outputs[graph.outputs.index(exact)] = half
    return half


class RoundHalf(ir.passes.InPlacePass):
    """Compute every FP16 operator in FP32, and round its result to FP16 with a pair of Casts.

    Requires: `InferTypes`. Nodes with a body must be FP32, as `Narrow` leaves them.
    Guarantees: the inputs and outputs keep their names and types, and every tensor that was FP16 is rounded before any
    node reads it.
    """

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        graph = model.graph
        halves = [value for value in values_of(graph) if has_dtype(value, HALF) and value.name]
        for value in halves:
            if value.is_initializer() and value.const_value is not None:
                value.const_value = as_float(value.const_value)
                set_dtype(value, FLOAT)
                continue
            uses, node = value.uses(), value.producer()
            half = _rounded(graph, value) if node and node.op_type not in _TYPED_BY_ATTRIBUTE else value
            widened = add_node(graph, "Cast", [half], f"{half.name}.rounded", to=FLOAT)
            for reader, index in uses:
                reader.replace_input_with(index, widened)
        graph.sort()
        return ir.passes.PassResult(model, bool(halves))
