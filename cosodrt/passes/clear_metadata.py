"""Removing the notes of PyTorch's exporter, whose stack traces name folders on the machine that exported."""

import onnx_ir as ir
from onnx_ir.passes import common

from cosodrt.passes.editing import values_of


class ClearMetadata(common.ClearMetadataAndDocStringPass):
    """Extend onnx_ir's pass, which clears graphs and nodes, to the tensors.

    Requires: no node is marked `UNBOUNDED` yet, since that mark would be removed too.
    Guarantees: no graph, node or tensor has metadata or a doc string.
    """

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        modified = super().call(model).modified
        for graph in model.graphs():
            for value in values_of(graph):
                modified |= bool(value.metadata_props or value.doc_string)
                value.metadata_props.clear()
                value.doc_string = None
        return ir.passes.PassResult(model, modified)
