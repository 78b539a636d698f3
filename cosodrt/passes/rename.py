"""Prefixing the names in a graph, so that other nodes can be added to it without a clash."""

import onnx_ir as ir

from cosodrt.passes.editing import values_of


class Prefix(ir.passes.InPlacePass):
    """Put a prefix before the name of every tensor and node, in nested bodies too.

    Requires: a model without functions.
    Guarantees: only names change. An optional output that was left out keeps its empty name.
    """

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        values = {value: None for graph in model.graphs() for value in values_of(graph) if value.name}
        # The longest names go first, so that no new name meets an old one that has yet to change.
        for value in sorted(values, key=lambda value: -len(str(value.name))):
            value.name = f"{self._prefix}{value.name}"
        for node in model.graph.all_nodes():
            if node.name:
                node.name = f"{self._prefix}{node.name}"
        return ir.passes.PassResult(model, True)
