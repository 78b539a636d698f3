"""Giving Resize nodes constant sizes, for ONNX Runtime on a GPU.

PyTorch exports a Resize's output shape as the input's batch and channels, joined to a constant height and width.
With channels last, ONNX Runtime sends that shape to the GPU and back, and waits for it, in every Resize. A constant
size for two named axes avoids this. Bundles do not hold that form, as TensorRT refuses it when the batch is dynamic.
"""

import onnx_ir as ir

from cosodrt.passes.editing import inputs_of

_SIZES = 3  # the place of the output's shape among a Resize's inputs
_FIRST_OPSET_WITH_AXES = 18


def _constant_size(node: ir.Node) -> ir.Value | None:
    """Return the stored height and width that end a Resize's output shape, or None for any other node."""
    if node.op_type != "Resize" or "axes" in node.attributes or len(node.inputs) <= _SIZES:
        return None
    shape = node.inputs[_SIZES]
    concat = shape.producer() if shape else None
    if concat is None or concat.op_type != "Concat" or len(concat.inputs) != 2:
        return None
    size = inputs_of(concat)[1]
    return size if size.is_initializer() and size.shape == [2] else None


class ConstantResizeSizes(ir.passes.InPlacePass):
    """Let each Resize read its constant height and width directly.

    Requires: Resize nodes that keep their input's batch and channels. A model older than opset 18 is left as it is.
    Guarantees: the outputs do not change, and no Resize reads a Concat that ends in a stored height and width.
    """

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        if model.opset_imports.get("", 0) < _FIRST_OPSET_WITH_AXES:
            return ir.passes.PassResult(model, False)
        sizes = {node: size for node in model.graph if (size := _constant_size(node))}
        for node, size in sizes.items():
            node.replace_input_with(_SIZES, size)
            node.attributes["axes"] = ir.AttrInt64s("axes", [2, 3])
        return ir.passes.PassResult(model, bool(sizes))
