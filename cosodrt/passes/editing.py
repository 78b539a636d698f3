"""Running passes on a model, and the small edits that they have in common."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

FLOAT, HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16
_RUNTIME_DOMAIN = "com.microsoft"


def read(serialised: bytes) -> ir.Model:
    """Return the model in the contents of an ONNX file."""
    return ir.serde.deserialize_model(onnx.load_from_string(serialised))


def rewrite(source: bytes | onnx.ModelProto | ir.Model, *passes: ir.passes.InPlacePass) -> onnx.ModelProto:
    """Run `passes` in order on a copy of the model `source`, and return the result. `source` does not change."""
    if isinstance(source, ir.Model):
        model = source.clone()
    else:
        model = read(source) if isinstance(source, bytes) else ir.serde.deserialize_model(source)
    for step in passes:  # `ir.passes.Sequential` would replace a pass's error, which is written for users, by its own
        step(model)
    result = ir.serde.serialize_model(model)
    # A graph is full of reference cycles, so it would hold its weights until the garbage collector next ran.
    for graph in list(model.graphs()):
        for weight in graph.initializers.values():
            weight.const_value = None
        for node in graph:
            node.attributes.clear()
    return result


def values_of(graph: ir.Graph) -> Iterator[ir.Value]:
    """Yield a graph's inputs, its weights and its nodes' outputs, but not those of the bodies nested in it."""
    yield from graph.inputs
    yield from graph.initializers.values()
    for node in graph:
        yield from node.outputs


def bodies_of(node: ir.Node) -> list[ir.Graph]:
    """Return the graphs that are nested in a node such as Scan or If."""
    return [attribute.as_graph() for attribute in node.attributes.values() if attribute.type == ir.AttributeType.GRAPH]


def inputs_of(node: ir.Node) -> list[ir.Value]:
    """Return a node's inputs, without the optional ones that were left out."""
    return [value for value in node.inputs if value is not None]


def add_node(
    graph: ir.Graph, operator: str, inputs: Sequence[ir.Value | None], name: str, **attributes: Any
) -> ir.Value:
    """Append a node with one output, which is called `name`, and return that output.

    If a node earlier in the graph is to read the output, call `graph.sort()` after the last edit.
    """
    output = ir.Value(name=name)
    graph.append(ir.node(operator, inputs, attributes, outputs=[output], name=f"{name}.{operator}"))
    return output


def add_runtime_node(
    graph: ir.Graph, operator: str, inputs: Sequence[ir.Value | None], name: str, **attributes: Any
) -> ir.Value:
    """Do as `add_node` does, for one of ONNX Runtime's own operators."""
    output = add_node(graph, operator, inputs, name, **attributes)
    graph[-1].domain, graph.opset_imports[_RUNTIME_DOMAIN] = _RUNTIME_DOMAIN, 1
    return output


def replace_result(old: ir.Value, new: ir.Value) -> None:
    """Let `new` take the place, name, type and shape of a node's result. That node is then unused."""
    name, old.name = old.name, f"{old.name}.replaced"
    new.name, new.type, new.shape = name, old.type, old.shape
    old.replace_all_uses_with(new, replace_graph_outputs=True)


def bias_of(product: ir.Node, channels: int) -> tuple[ir.Value | None, ir.Value]:
    """Return a MatMul's stored bias and the sum that holds it. Without one, return None and the product itself."""
    result = product.outputs[0]
    readers = result.consumers()
    if len(readers) == 1 and readers[0].op_type == "Add" and not result.is_graph_output():
        for bias in inputs_of(readers[0]):
            if bias.const_value is not None and bias.const_value.shape == [channels]:
                return bias, readers[0].outputs[0]
    return None, result


def add_weight(graph: ir.Graph, name: str, array: np.ndarray) -> ir.Value:
    """Store `array` in the graph under `name`, without copying it, and return the value that nodes can read."""
    weight = ir.Value(name=name, const_value=ir.Tensor(array))
    graph.register_initializer(weight)
    return weight


def has_dtype(value: ir.Value, dtype: ir.DataType) -> bool:
    """Return whether a value is a tensor of this type. `value.dtype` would also match a sequence of such tensors."""
    return isinstance(value.type, ir.TensorType) and value.dtype == dtype


def set_dtype(value: ir.Value, dtype: ir.DataType) -> None:
    """Declare a value's element type. Assigning to `value.dtype` would also change the model that was cloned."""
    value.type = ir.TensorType(dtype)


def as_float(tensor: ir.TensorProtocol) -> ir.LazyTensor:
    """Return an FP32 version of `tensor`. It is computed when the model is written, so only one exists at a time."""
    shape = ir.Shape(tensor.shape.numpy())
    return ir.LazyTensor(lambda: ir.Tensor(tensor.numpy().astype(np.float32)), FLOAT, shape)
