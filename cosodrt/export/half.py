"""An FP32 graph to a strongly typed FP16 one. TensorRT promotes nothing, so every cast is explicit."""

from collections.abc import Collection, Iterable, Iterator

import numpy as np
import onnx
import onnx.inliner
from onnx import TensorProto, helper, numpy_helper

from cosodrt.errors import NumericalError

_FLOAT, _HALF = TensorProto.FLOAT, TensorProto.FLOAT16
_SUFFIX: dict[int, str] = {_FLOAT: "fp32", _HALF: "fp16"}
_NORMALISING_OPS = frozenset({"InstanceNormalization", "LayerNormalization", "Softmax"})
FULL_PRECISION_OPS = _NORMALISING_OPS | {"ReduceL2", "Scan"}
"""These square, exponentiate or accumulate, and so stay FP32."""
UNBOUNDED = "unbounded"
"""The doc_string of a node whose output, like a Scan's, may be too large for FP16."""


def typed_outline(model: onnx.ModelProto) -> onnx.GraphProto:
    """A copy of the graph with every tensor's type. It lacks the weights, which would slow inference."""
    graph = model.graph
    indices = [w for w in graph.initializer if w.data_type == TensorProto.INT64]  # these decide shapes
    known = {value.name: value for value in graph.value_info}
    known |= {w.name: helper.make_tensor_value_info(w.name, w.data_type, w.dims) for w in graph.initializer}
    weights = {w.name for w in graph.initializer}  # old exporters list these among the inputs
    inputs = [value for value in graph.input if value.name not in weights]
    outline = helper.make_graph(graph.node, graph.name, inputs, graph.output, indices)
    outline.value_info.extend(known.values())
    outline = onnx.shape_inference.infer_shapes(with_graph(model, outline), strict_mode=True).graph
    for inferred, declared in zip(outline.output, graph.output, strict=True):
        inferred.CopyFrom(declared)
    return outline


def tensors_of_type(outline: onnx.GraphProto, kind: int) -> set[str]:
    values = (*outline.input, *outline.value_info, *outline.output)
    return {value.name for value in values if value.type.tensor_type.elem_type == kind}


def with_graph(model: onnx.ModelProto, graph: onnx.GraphProto) -> onnx.ModelProto:
    version = max(model.ir_version, 4)  # before it, every weight had to be an input
    return helper.make_model(graph, opset_imports=model.opset_import, ir_version=version)


def _narrow(tensor: TensorProto, name: str) -> TensorProto:
    values = numpy_helper.to_array(tensor)
    if (largest := np.abs(values).max(initial=0, where=np.isfinite(values))) > np.finfo(np.float16).max:
        raise NumericalError(
            f"Weight {tensor.name} reaches {largest:.3g}, past FP16's 65504. Export with --precision fp32."
        )
    return numpy_helper.from_array(values.astype(np.float16), name)


def _readers(node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    """A node, and those in its bodies, which may read the outer graph's tensors too."""
    yield node
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from _readers(inner)


def _precisions(graph: onnx.GraphProto, floats: set[str]) -> Iterator[int]:
    """The type that each node computes in.

    Besides `FULL_PRECISION_OPS`, FP32 is kept from an unbounded node to the next normalisation, and for
    what follows from weights and shapes alone, so that an FP32 node never reads a rounded constant.
    """
    variable, unbounded = {value.name for value in graph.input}, set[str]()
    for node in graph.node:
        has_body = any(attribute.HasField("g") for attribute in node.attribute)
        varies = has_body or (node.op_type not in ("Shape", "Size") and not variable.isdisjoint(node.input))
        grows = has_body or node.doc_string == UNBOUNDED or not unbounded.isdisjoint(node.input)
        if varies:
            variable.update(filter(None, node.output))
        if grows and node.op_type not in _NORMALISING_OPS:
            unbounded.update(floats.intersection(node.output))
        yield _FLOAT if grows or not varies or node.op_type in FULL_PRECISION_OPS else _HALF


class _Retyper:
    """Writes a graph's nodes again, handing each the version of its inputs that it computes in."""

    def __init__(self, weights: Iterable[TensorProto], floats: set[str]) -> None:
        self.weights = {tensor.name: tensor for tensor in weights}
        self.floats = floats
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
        for reader in _readers(node):
            for index, name in enumerate(reader.input):
                if name in self.floats and name in self.versions:
                    is_scale = reader.op_type == "Resize" and index > 0
                    reader.input[index] = self.read(name, _FLOAT if is_scale else kind)
        for index, name in enumerate(node.output):
            if name in self.floats:
                node.output[index] = f"{name}.{_SUFFIX[kind]}" if name in graph_outputs else name
                self.versions[name] = {kind: node.output[index]}
        for attribute in node.attribute if node.op_type == "Cast" else ():
            if attribute.name == "to" and attribute.i == _FLOAT:
                attribute.i = kind
        self.nodes.append(node)


def to_half(model: onnx.ModelProto, half_tensors: Collection[str] = ()) -> onnx.ModelProto:
    """A copy that computes in FP16. Its float inputs and outputs stay FP32, except `half_tensors`."""
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    graph = typed_outline(model)
    retyper = _Retyper(model.graph.initializer, tensors_of_type(graph, _FLOAT))
    for value in (*graph.input, *graph.output):
        if value.name in half_tensors and value.name in retyper.floats:
            value.type.tensor_type.elem_type = _HALF
    for value in graph.input:
        retyper.versions[value.name] = {value.type.tensor_type.elem_type: value.name}

    outputs = {value.name: value.type.tensor_type.elem_type for value in graph.output}
    for node, kind in zip(graph.node, list(_precisions(graph, retyper.floats)), strict=True):
        retyper.add(node, kind, outputs)
    for name, kind in outputs.items():
        if name in retyper.floats and (result := retyper.read(name, kind)) != name:
            retyper.nodes.append(helper.make_node("Identity", [result], [name], f"{name}.out"))

    used = {name for node in retyper.nodes for reader in _readers(node) for name in reader.input}.union(outputs)
    weights = [tensor for name, tensor in retyper.weights.items() if name in used]
    return with_graph(model, helper.make_graph(retyper.nodes, graph.name, graph.input, graph.output, weights))
