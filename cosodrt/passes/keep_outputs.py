"""Cutting a model down to some of its outputs."""

from collections.abc import Sequence

import onnx_ir as ir
from onnx_ir.passes import common


class KeepOutputs(ir.passes.InPlacePass):
    """Keep only the outputs with these names, in this order.

    Requires: the model has those outputs.
    Guarantees: functions are inlined, and the nodes and weights that lead only to other outputs are gone.
    """

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        common.RemoveInitializersFromInputsPass()(common.InlinePass()(model))
        outputs = {value.name: value for value in model.graph.outputs}
        model.graph.outputs.clear()
        model.graph.outputs.extend(outputs[name] for name in self._names)
        common.RemoveUnusedNodesPass()(model)
        return ir.passes.PassResult(model, True)
