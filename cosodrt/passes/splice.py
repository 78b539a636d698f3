"""Moving networks into the graph of the steps between them, which makes one graph of a whole pipeline."""

from collections.abc import Mapping

import onnx_ir as ir
from onnx_ir.passes import common

from cosodrt.passes.editing import FLOAT, add_node
from cosodrt.passes.rename import Prefix

TO_NETWORKS = "to/"
"""An output of the host whose name starts with this feeds the networks' input that has the rest of the name."""
FROM_NETWORKS = "from/"
"""An input of the host whose name starts with this stands for the networks' output that has the rest of the name."""


class Splice(ir.passes.InPlacePass):
    """Move the networks into a host graph, and connect their inputs and outputs by name.

    Requires: the host is FP32, and names its ends with `TO_NETWORKS` and `FROM_NETWORKS`. All models have one opset and
    no functions. Each input of a network is given by the host or by another network. One that is uint8 is read only by
    Casts, as after `CastFirst`, so that it can be given floats.
    Guarantees: only the host's other inputs and outputs remain. Every node keeps its precision.

    Args:
        networks: The models by name. They are emptied.
    """

    def __init__(self, networks: Mapping[str, ir.Model]) -> None:
        self._networks = networks

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        graph = model.graph
        readers, given = list[tuple[str, ir.Value]](), dict[str, ir.Value]()
        for name, network in self._networks.items():
            readers += [(str(value.name), value) for value in network.graph.inputs]
            given |= {str(value.name): value for value in network.graph.outputs}
            Prefix(f"{name}/")(network)
            _move(network.graph, graph)

        for value in list(graph.inputs):
            if str(value.name).startswith(FROM_NETWORKS):
                _connect(graph, given[str(value.name).removeprefix(FROM_NETWORKS)], value)
                graph.inputs.remove(value)
        for value in list(graph.outputs):
            if str(value.name).startswith(TO_NETWORKS):
                given[str(value.name).removeprefix(TO_NETWORKS)] = value
                graph.outputs.remove(value)
        for name, value in readers:
            _connect(graph, given[name], value)
        graph.sort()
        common.RemoveUnusedNodesPass()(model)
        return ir.passes.PassResult(model, True)


def _move(source: ir.Graph, target: ir.Graph) -> None:
    nodes, weights = list(source), list(source.initializers.values())
    source.inputs.clear()
    source.outputs.clear()
    source.initializers.clear()
    source.remove(nodes)
    for weight in weights:
        target.register_initializer(weight)
    target.extend(nodes)


def _connect(graph: ir.Graph, source: ir.Value, placeholder: ir.Value) -> None:
    """Let the readers of `placeholder` read `source`, through a Cast if they expect another type of float."""
    dtype = FLOAT if placeholder.dtype == ir.DataType.UINT8 else placeholder.dtype
    if source.dtype != dtype:
        source = add_node(graph, "Cast", [source], f"{placeholder.name}.cast", to=dtype)
    placeholder.replace_all_uses_with(source)
