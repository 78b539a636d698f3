"""Cutting a graph off before its first convolution, so that its preprocessing can be checked alone."""

import onnx_ir as ir
from onnx_ir.passes import common

from cosodrt.passes.editing import FLOAT, add_node, inputs_of


def _first_layer_input(graph: ir.Graph) -> ir.Value:
    image = next(value for value in graph.inputs if value.dtype == ir.DataType.UINT8)
    from_pixels = {image}
    for node in graph:
        if node.op_type != "Shape" and not from_pixels.isdisjoint(node.inputs):
            if node.op_type in ("Conv", "QuantizeLinear"):
                return inputs_of(node)[0]
            from_pixels.update(node.outputs)
    return image


class KeepFrontEnd(ir.passes.InPlacePass):
    """Keep only the nodes that lead from the image to the first convolution of its pixels, or to the Q/DQ before it.

    Requires: one uint8 input, which is the image.
    Guarantees: the one output is what that convolution would read, as FP32, or the image itself if there is no
    convolution. Nodes, weights and inputs that do not lead to it are gone.
    """

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        graph = model.graph
        output = add_node(graph, "Cast", [_first_layer_input(graph)], "front.end", to=FLOAT)
        output.dtype = FLOAT
        graph.outputs.clear()
        graph.outputs.append(output)
        common.RemoveUnusedNodesPass()(model)
        for value in [value for value in graph.inputs if not value.uses()]:
            graph.inputs.remove(value)
        return ir.passes.PassResult(model, True)
