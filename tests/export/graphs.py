"""Making and running small ONNX graphs."""

import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from cosodrt.passes.conventions import IR_VERSION, OPSET


def describe(name, example):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(example.dtype), example.shape)


def make_model(nodes, inputs, outputs, weights=None):
    """Build a model from arrays by name. Of the inputs and outputs, only the shapes and types are used."""
    ends = ([describe(name, example) for name, example in side.items()] for side in (inputs, outputs))
    tensors = [numpy_helper.from_array(values, name) for name, values in (weights or {}).items()]
    graph = helper.make_graph(nodes, "small", *ends, tensors)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=IR_VERSION)


def parse(graph, opset=OPSET):
    """Build a model from a graph in ONNX's text syntax. It may use operators of the domain `other` too."""
    return onnx.parser.parse_model(f'<ir_version: {IR_VERSION}, opset_import: ["" : {opset}, "other" : 1]> {graph}')


def operators(model):
    return [node.op_type for node in model.graph.node]


def half_tensors_of(model):
    """Return the names of the FP16 tensors, as ONNX's own inference finds them."""
    graph = onnx.shape_inference.infer_shapes(model, strict_mode=True).graph
    values = (*graph.input, *graph.value_info, *graph.output)
    names = {value.name for value in values if value.type.tensor_type.elem_type == TensorProto.FLOAT16}
    return names | {weight.name for weight in graph.initializer if weight.data_type == TensorProto.FLOAT16}


def run(model, **inputs):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, inputs)
