"""Letting only a Cast read a uint8 input, as TensorRT 10 demands."""

import onnx_ir as ir


class CastFirst(ir.passes.InPlacePass):
    """Take the shape of a uint8 input from the result of its Cast, not from the input itself.

    Requires: nothing. An input that no Cast reads is left as it is.
    Guarantees: the outputs do not change, and no Shape node reads a uint8 input that a Cast also reads.
    """

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        modified = False
        for value in model.graph.inputs:
            casts = [node for node in value.consumers() if node.op_type == "Cast" and node.graph is model.graph]
            if value.dtype == ir.DataType.UINT8 and casts:
                for node in value.consumers():
                    if node.op_type == "Shape":
                        node.replace_input_with(0, casts[0].outputs[0])
                        modified = True
        model.graph.sort()
        return ir.passes.PassResult(model, modified)
