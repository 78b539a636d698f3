"""An FP32 graph to a strongly typed FP16 one. TensorRT promotes nothing, so every cast is explicit."""

from collections.abc import Collection

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from cosodrt.errors import NumericalError

_FLOAT, _HALF = TensorProto.FLOAT, TensorProto.FLOAT16
_SUFFIX = {_FLOAT: "fp32", _HALF: "fp16"}
FULL_PRECISION_OPS = frozenset({"InstanceNormalization", "LayerNormalization", "Softmax", "Scan"})
"""These square, exponentiate or accumulate, and so stay FP32."""


def _narrow(tensor: TensorProto, name: str) -> TensorProto:
    values = numpy_helper.to_array(tensor)
    if (largest := np.abs(values).max(initial=0)) > np.finfo(np.float16).max:
        raise NumericalError(
            f"Weight {tensor.name} reaches {largest:.3g}, past FP16's 65504. Export with --precision fp32."
        )
    return numpy_helper.from_array(values.astype(np.float16), name)


class _Retyper:
    """Writes a graph's nodes again, handing each the version of its inputs that it computes in."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.weights = {tensor.name: tensor for tensor in graph.initializer}
        values = (*graph.input, *graph.value_info, *graph.output)
        self.floats = {value.name for value in values if value.type.tensor_type.elem_type == _FLOAT}
        self.floats |= {name for name, tensor in self.weights.items() if tensor.data_type == _FLOAT}
        self.versions: dict[str, dict[int, str]] = {name: {_FLOAT: name} for name in self.weights}
        self.nodes: list[onnx.NodeProto] = []

    def read(self, name: str, kind: int) -> str:
        versions = self.versions[name]
        if kind not in versions:
            source = next(iter(versions.values()))
            versions[kind] = copy = f"{name}.{_SUFFIX[kind]}"
            if name in self.weights:
                self.weights[copy] = _narrow(self.weights[name], copy)
            else:
                self.nodes.append(helper.make_node("Cast", [source], [copy], copy, to=kind))
        return versions[kind]

    def add(self, node: onnx.NodeProto, kind: int, graph_outputs: Collection[str]) -> None:
        for index, name in enumerate(node.input):
            if name in self.floats:
                is_scale = node.op_type == "Resize" and index > 0
                node.input[index] = self.read(name, _FLOAT if is_scale else kind)
        for index, name in enumerate(node.output):
            if name in self.floats:
                node.output[index] = f"{name}.{_SUFFIX[kind]}" if name in graph_outputs else name
                self.versions[name] = {kind: node.output[index]}
        for attribute in node.attribute if kind == _HALF else ():
            if node.op_type == "Cast" and attribute.name == "to" and attribute.i == _FLOAT:
                attribute.i = _HALF
            elif attribute.HasField("t") and attribute.t.data_type == _FLOAT:
                attribute.t.CopyFrom(_narrow(attribute.t, attribute.t.name))
        self.nodes.append(node)


def _names_read(nodes: Collection[onnx.NodeProto]) -> set[str]:
    names = {name for node in nodes for name in node.input}
    return names.union(*(_names_read(attribute.g.node) for node in nodes for attribute in node.attribute))


def to_half(model: onnx.ModelProto, half_tensors: Collection[str] = ()) -> onnx.ModelProto:
    """A copy that computes in FP16. Its float inputs and outputs stay FP32, except `half_tensors`."""
    model = onnx.shape_inference.infer_shapes(model, strict_mode=True)
    graph = model.graph
    retyper = _Retyper(graph)
    for value in (*graph.input, *graph.output):
        if value.name in half_tensors:
            value.type.tensor_type.elem_type = _HALF
    for value in graph.input:
        retyper.versions[value.name] = {value.type.tensor_type.elem_type: value.name}

    outputs = {value.name: value.type.tensor_type.elem_type for value in graph.output}
    for node in graph.node:
        retyper.add(node, _FLOAT if node.op_type in FULL_PRECISION_OPS else _HALF, outputs)
    for name, kind in outputs.items():
        if name in retyper.floats:
            retyper.nodes.append(
                helper.make_node("Identity", [retyper.read(name, kind)], [name], f"{name}.out")
            )

    used = _names_read(retyper.nodes)
    weights = [tensor for name, tensor in retyper.weights.items() if name in used]
    retyped = helper.make_graph(retyper.nodes, graph.name, graph.input, graph.output, weights)
    return helper.make_model(retyped, opset_imports=model.opset_import, ir_version=model.ir_version)
