"""Adding outputs that measure a graph's layers for calibration."""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from cosodrt.passes.editing import FLOAT, add_node, add_weight, inputs_of


def probe_names(layer: str) -> tuple[str, str]:
    """Return the names of the range output and the size output for the layer whose result is called `layer`."""
    return f"probe.{layer}.range", f"probe.{layer}.size"


def _largest_magnitude(graph: ir.Graph, layer: ir.Node, name: str) -> ir.Value:
    source, weight = inputs_of(layer)[:2]
    magnitudes = add_node(graph, "Abs", [source], f"{name}.magnitudes")
    if layer.op_type != "MatMul":
        return add_node(graph, "ReduceMax", [magnitudes], f"{name}.largest", keepdims=0)
    assert weight.shape is not None
    shape = add_weight(graph, f"{name}.shape", np.array([-1, weight.shape[0]], np.int64))
    rows = add_node(graph, "Reshape", [magnitudes, shape], f"{name}.rows")
    axes = add_weight(graph, f"{name}.axes", np.array([0], np.int64))
    return add_node(graph, "ReduceMax", [rows, axes], f"{name}.largest", keepdims=0)


class AddProbes(ir.passes.InPlacePass):
    """Reduce each layer's statistics inside the graph, so that no activation has to leave it.

    Requires: opset 18 or later. Each layer is a Conv or a MatMul with stored weights.
    Guarantees: the original outputs do not change. Each layer adds the two FP32 outputs that `probe_names` names: the
    largest magnitude of its input (for each channel if it is a MatMul), and the number of elements in its result.

    Args:
        layers: The names of the results of the layers to measure.
    """

    def __init__(self, layers: Collection[str]) -> None:
        self._layers = layers

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        graph = model.graph
        layers = [node for node in graph if node.outputs[0].name in self._layers]
        for layer in layers:
            range_name, size_name = probe_names(str(layer.outputs[0].name))
            largest = _largest_magnitude(graph, layer, range_name)
            size = add_node(graph, "Size", layer.outputs, f"{size_name}.count")
            for name, statistic in ((range_name, largest), (size_name, size)):
                output = add_node(graph, "Cast", [statistic], name, to=FLOAT)
                output.dtype = FLOAT
                graph.outputs.append(output)
        return ir.passes.PassResult(model, bool(layers))
