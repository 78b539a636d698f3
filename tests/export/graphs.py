"""Making and running small ONNX graphs."""

import onnx
import onnxruntime
from onnx import helper, numpy_helper

from cosodrt.export.tracing import IR_VERSION, OPSET


def describe(name, example):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(example.dtype), example.shape)


def make_model(nodes, inputs, outputs, weights=None):
    """Inputs, outputs and weights are arrays by name; the first two only lend their shapes and types."""
    ends = ([describe(name, example) for name, example in side.items()] for side in (inputs, outputs))
    tensors = [numpy_helper.from_array(values, name) for name, values in (weights or {}).items()]
    graph = helper.make_graph(nodes, "small", *ends, tensors)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=IR_VERSION)


def run(model, **inputs):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, inputs)


def copy_of(model):
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    return copy
