"""A user's ONNX saliency model, wrapped to take the runtime's frames and give logits."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from cosodrt.errors import WeightsError, first_line
from cosodrt.export.tracing import IR_VERSION, OPSET
from cosodrt.models.coegnet.onnx_prior import EPSILON, OnnxPrior


def convert(prior: OnnxPrior) -> onnx.ModelProto:
    """The user's graph at the bundle's opset, with names that cannot clash with the wrapper's."""
    try:
        model = onnx.compose.add_prefix(onnx.version_converter.convert_version(prior.model, OPSET), "user/")
    except Exception as error:  # the converter's C++ assertions arrive as several types
        raise WeightsError(
            f"{prior.path} cannot be converted to opset {OPSET} ({first_line(error)}). Export it with opset {OPSET}."
        ) from error
    stored = {tensor.name for tensor in model.graph.initializer}
    inputs = [value for value in model.graph.input if value.name not in stored]
    del model.graph.input[:]
    model.graph.input.extend(inputs)
    return model


def wrap(model: onnx.ModelProto, prior: OnnxPrior) -> onnx.ModelProto:
    """The wrapper computes in FP32, whatever the precision inside."""
    graph, node, shape = model.graph, helper.make_node, [prior.batch or "batch", *prior.size]
    constants: dict[str, np.ndarray] = {
        "white": np.array(255, np.float32),
        "below": np.array(EPSILON, np.float32),
        "above": np.array(1 + EPSILON, np.float32),
        "shape": np.array([-1, *prior.size], np.int64),
    }
    nodes = [
        node("Cast", ["image"], ["floats"], to=TensorProto.FLOAT),
        node("Transpose", ["floats"], ["planes"], perm=(0, 3, 1, 2)),
        node("Div", ["planes", "white"], [graph.input[0].name]),
        *graph.node,
        node("Reshape", [graph.output[0].name, "shape"], ["saliency"]),
        node("Add", ["saliency", "below"], ["for"]),
        node("Sub", ["above", "saliency"], ["against"]),
        node("Div", ["for", "against"], ["odds"]),
        node("Log", ["odds"], ["prior"]),
    ]
    wrapped = helper.make_graph(
        nodes,
        "saliency",
        [helper.make_tensor_value_info("image", TensorProto.UINT8, [*shape, 3])],
        [helper.make_tensor_value_info("prior", TensorProto.FLOAT, shape)],
        [*graph.initializer, *(numpy_helper.from_array(value, name) for name, value in constants.items())],
    )
    return helper.make_model(wrapped, opset_imports=model.opset_import, ir_version=IR_VERSION)
