"""Computing GELU in one of ONNX Runtime's nodes. It does not recognise the five that PyTorch exports at opset 19."""

import math

import onnx_ir as ir
from onnx_ir.passes import common

from cosodrt.passes.editing import add_runtime_node, inputs_of, replace_result


def _operand(value: ir.Value | None, operator: str, constant: float) -> ir.Value | None:
    """Return x if `value` is the operator's result for x and this constant. Only Div needs them in that order."""
    node = value.producer() if value else None
    if node is None or node.op_type != operator:
        return None
    operands = inputs_of(node)
    for x, other in [operands] if operator == "Div" else [operands, operands[::-1]]:
        stored = other.const_value
        if stored is not None and len(stored.shape) == 0 and math.isclose(stored.numpy(), constant, rel_tol=1e-6):
            return x
    return None


def _ends_gelu(node: ir.Node) -> bool:
    """Tell whether the node is the last of x · (0.5 · (erf(x / √2) + 1))."""
    if node.op_type != "Mul":
        return False
    x, gate = inputs_of(node)
    erf = _operand(_operand(gate, "Mul", 0.5), "Add", 1)
    if erf is None or (producer := erf.producer()) is None or producer.op_type != "Erf":
        return False
    return _operand(producer.inputs[0], "Div", math.sqrt(2)) is x


class FuseGelu(ir.passes.InPlacePass):
    """Replace each GELU by ONNX Runtime's own operator.

    Requires: an FP32 model.
    Guarantees: the outputs change only by rounding. If it had a GELU, the model then runs only on ONNX Runtime.
    """

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        graph = model.graph
        found = list(filter(_ends_gelu, graph))
        for node in found:
            x, result = inputs_of(node)[0], node.outputs[0]
            replace_result(result, add_runtime_node(graph, "Gelu", [x], f"{result.name}.fused"))
        graph.sort()
        common.RemoveUnusedNodesPass()(model)
        return ir.passes.PassResult(model, bool(found))
