"""A rewrite of a graph's Resize nodes for ONNX Runtime on a GPU.

PyTorch exports a Resize's output shape as the input's batch and channels, joined to a constant height and width.
With channels last, ONNX Runtime sends that shape to the GPU and back, and waits for it, in every Resize. A constant
size for two named axes avoids this. Bundles do not hold that form, as TensorRT refuses it when the batch is dynamic.
"""

from cosodrt.system import extras


def with_constant_sizes(serialised: bytes) -> bytes:
    onnx = extras.require("onnx", "ort-gpu", "ONNX Runtime on a GPU")
    model = onnx.load_from_string(serialised)
    makers = {output: node for node in model.graph.node for output in node.output}
    pairs = {weight.name for weight in model.graph.initializer if list(weight.dims) == [2]}
    if all(opset.version < 18 for opset in model.opset_import):  # a user's older graph cannot name axes
        return serialised
    for node in model.graph.node:
        if node.op_type != "Resize" or len(node.input) < 4 or any(one.name == "axes" for one in node.attribute):
            continue
        joined = makers.get(node.input[3])
        if joined and joined.op_type == "Concat" and len(joined.input) == 2 and joined.input[1] in pairs:
            node.input[3] = joined.input[1]
            node.attribute.append(onnx.helper.make_attribute("axes", [2, 3]))
    return model.SerializeToString()
