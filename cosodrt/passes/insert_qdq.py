"""Inserting QuantizeLinear and DequantizeLinear (Q/DQ) pairs, in the form that TensorRT fuses into 8-bit kernels."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from cosodrt.passes.editing import add_node, add_weight, inputs_of


@dataclass(frozen=True, eq=False)
class LayerQuantisation:
    """The numbers that quantise one layer. All have the type that the layer computes in."""

    smoothing: np.ndarray | None
    """A factor for each input channel, by which the input is multiplied before it is quantised, or None."""
    input_scale: np.ndarray
    """One scale for the whole input, after smoothing."""
    weight: np.ndarray
    """The layer's weights, divided by the smoothing factors."""
    weight_scales: np.ndarray
    """A scale for each output channel of `weight`."""


class InsertQdq(ir.passes.InPlacePass):
    """Make the given layers read their inputs and weights through Q/DQ pairs.

    Requires: opset 19 or later. Each layer is a Conv or a MatMul with stored weights. Layers that read the same tensor
    have the same input scale and smoothing factors, unless only some of them are smoothed.
    Guarantees: every pair is symmetric, with zero point 0. Biases, results and all other nodes are not quantised.
    Layers that read the same tensor share its pair, so that TensorRT can still merge them.

    Args:
        layers: The quantisation of each layer, by the name of the layer's result.
        dtype: The 8-bit type.
    """

    def __init__(self, layers: Mapping[str, LayerQuantisation], dtype: ir.DataType) -> None:
        self._layers, self._dtype = layers, dtype

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        graph = model.graph
        layers = {node: self._layers[name] for node in graph if (name := str(node.outputs[0].name)) in self._layers}
        quantised_inputs: dict[tuple[ir.Value, bool], ir.Value] = {}
        for node, numbers in layers.items():
            source = inputs_of(node)[0]
            key = source, numbers.smoothing is None
            if key not in quantised_inputs:
                quantised_inputs[key] = self._quantise_input(graph, source, numbers)
            weight = add_weight(graph, f"{node.outputs[0].name}.weight", numbers.weight)
            output_axis = 1 if node.op_type == "MatMul" else 0
            node.replace_input_with(0, quantised_inputs[key])
            node.replace_input_with(1, self._pair(graph, weight, numbers.weight_scales, axis=output_axis))
        graph.sort()
        common.RemoveUnusedNodesPass()(model)
        return ir.passes.PassResult(model, bool(layers))

    def _quantise_input(self, graph: ir.Graph, source: ir.Value, numbers: LayerQuantisation) -> ir.Value:
        if numbers.smoothing is not None:
            factors = add_weight(graph, f"{source.name}.smoothing", numbers.smoothing)
            source = add_node(graph, "Mul", [source, factors], f"{source.name}.smoothed")
        return self._pair(graph, source, numbers.input_scale)

    def _pair(self, graph: ir.Graph, source: ir.Value, scales: np.ndarray, **attributes: int) -> ir.Value:
        scale = add_weight(graph, f"{source.name}.scale", scales)
        zero = add_weight(graph, f"{source.name}.zero_point", np.zeros(scales.shape, self._dtype.numpy()))
        stored = add_node(graph, "QuantizeLinear", [source, scale, zero], f"{source.name}.quantised", **attributes)
        return add_node(graph, "DequantizeLinear", [stored, scale, zero], f"{source.name}.dequantised", **attributes)
