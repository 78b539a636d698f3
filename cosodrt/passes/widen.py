"""Converting an FP16 graph to FP32, for CPUs, where FP16 arithmetic is slow."""

import onnx_ir as ir

from cosodrt.passes.editing import FLOAT, HALF, as_float, has_dtype, set_dtype, values_of


def _widened(node: ir.Node, attribute: ir.Attr) -> ir.Attr | None:
    """Return the FP32 form of an attribute that holds or names FP16, and None for any other."""
    if attribute.type == ir.AttributeType.TENSOR and attribute.as_tensor().dtype == HALF:
        return ir.AttrTensor(attribute.name, as_float(attribute.as_tensor()))
    if node.op_type == "Cast" and attribute.name == "to" and attribute.as_int() == HALF:
        return ir.AttrInt64("to", FLOAT)
    return None


class Widen(ir.passes.InPlacePass):
    """Replace FP16 by FP32 throughout a model.

    Requires: a model without functions, as every graph of a bundle is.
    Guarantees: no input, output, weight, constant or Cast is FP16, in nested bodies either. Weights keep their values.
    """

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        modified = False
        for graph in model.graphs():
            for value in values_of(graph):
                if value.const_value is not None and value.const_value.dtype == HALF:
                    value.const_value, modified = as_float(value.const_value), True
                if has_dtype(value, HALF):
                    set_dtype(value, FLOAT)
                    modified = True
            for node in graph:
                for attribute in list(node.attributes.values()):
                    if widened := _widened(node, attribute):
                        node.attributes[attribute.name], modified = widened, True
        return ir.passes.PassResult(model, modified)
