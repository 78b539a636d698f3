"""Giving a user's saliency model the input and output of a bundle's saliency network."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from cosodrt.passes.conventions import IR_VERSION
from cosodrt.passes.editing import FLOAT, add_node, add_weight


class WrapPrior(ir.passes.InPlacePass):
    """Add the steps from uint8 frames to the model's input, and from its saliency to logits. They compute in FP32.

    Requires: one FP32 input N×3×H×W (RGB, 0 to 1) and one FP32 output of N×H×W values (saliency, 0 to 1). The names
    in the model must have a prefix, so that they differ from those added here. A second FP32 output, of N values,
    is a group model's presence.
    Guarantees: one uint8 input `image`, N×H×W×3, and one FP32 output `prior`, N×H×W, followed by any `presence`.

    Args:
        batch: N, or None if it is dynamic.
        size: H and W.
        epsilon: The margin that keeps the logits of 0 and of 1 finite.
    """

    def __init__(self, batch: int | None, size: Sequence[int], epsilon: float) -> None:
        self._batch, self._size, self._epsilon = batch, size, epsilon

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        common.RemoveInitializersFromInputsPass()(model)
        graph = model.graph
        shape: list[int | str] = [self._batch or "batch", *self._size]

        def scalar(name: str, value: float) -> ir.Value:
            return add_weight(graph, name, np.array(value, np.float32))

        image = ir.val("image", ir.DataType.UINT8, [*shape, 3])
        floats = add_node(graph, "Cast", [image], "floats", to=FLOAT)
        planes = add_node(graph, "Transpose", [floats], "planes", perm=[0, 3, 1, 2])
        scaled = add_node(graph, "Div", [planes, scalar("white", 255)], "scaled")
        graph.inputs[0].replace_all_uses_with(scaled, replace_graph_outputs=True)
        graph.inputs[0] = image

        map_shape = add_weight(graph, "shape", np.array([-1, *self._size], np.int64))
        saliency = add_node(graph, "Reshape", [graph.outputs[0], map_shape], "saliency")
        foreground = add_node(graph, "Add", [saliency, scalar("epsilon", self._epsilon)], "foreground")
        background = add_node(graph, "Sub", [scalar("one_plus_epsilon", 1 + self._epsilon), saliency], "background")
        prior = add_node(graph, "Log", [add_node(graph, "Div", [foreground, background], "odds")], "prior")
        prior.dtype, prior.shape = FLOAT, ir.Shape(shape)
        graph.outputs[0] = prior
        if len(graph.outputs) > 1:
            presence = add_node(graph, "Identity", [graph.outputs[1]], "presence")
            presence.dtype, presence.shape = FLOAT, ir.Shape(shape[:1])
            graph.outputs[1] = presence

        graph.sort()
        graph.name, model.ir_version = "saliency", IR_VERSION
        return ir.passes.PassResult(model, True)
