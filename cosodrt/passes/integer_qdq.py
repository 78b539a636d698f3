"""Computing the INT8 layers of a calibrated bundle in integers, on ONNX Runtime's CPU provider.

ONNX Runtime's own fusion of Q/DQ pairs saturates on processors without VNNI, and it needs a convolution's result to be
quantised too. Here every layer becomes an integer matrix product with a result in floating point, as in TensorRT.
"""

import itertools
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from cosodrt.passes.editing import FLOAT, add_node, add_runtime_node, add_weight, bias_of, inputs_of, replace_result
from cosodrt.passes.integer_weights import integer_weights

_ZERO = 128
"""The kernels take unsigned inputs. With this zero point, those have the levels of a symmetric INT8 tensor."""
_TO_THE_END = np.iinfo(np.int64).max


class _Pair(NamedTuple):
    """What a Q/DQ pair reads."""

    source: ir.Value
    scale: ir.Value


def _int8_pair(value: ir.Value) -> _Pair | None:
    """Return the inputs of the symmetric INT8 pair that gives `value`, or None if no such pair does."""
    last = value.producer()
    first = inputs_of(last)[0].producer() if last is not None and last.op_type == "DequantizeLinear" else None
    if first is None or first.op_type != "QuantizeLinear":
        return None
    source, scale, zero = inputs_of(first)
    is_int8 = zero.const_value is not None and zero.const_value.dtype == ir.DataType.INT8
    return _Pair(source, scale) if is_int8 else None


def _stored(value: ir.Value) -> np.ndarray:
    assert value.const_value is not None
    return value.const_value.numpy()


def _patches(graph: ir.Graph, conv: ir.Node, image: ir.Value, kernel: tuple[int, ...], zero: ir.Value) -> ir.Value:
    """Return what the convolution reads for each pixel of its result, along the last axis. `image` is N×H×W×C."""
    name, attributes = conv.outputs[0].name, conv.attributes
    strides, dilations = (attributes.get_ints(key, (1, 1)) for key in ("strides", "dilations"))

    def integers(key: str, values: object) -> ir.Value:
        return add_weight(graph, f"{name}.{key}", np.array(values, np.int64))

    axes, steps = integers("axes", [1, 2]), integers("steps", strides)
    if any(pads := attributes.get_ints("pads", ())):
        image = add_node(graph, "Pad", [image, integers("pads", pads), zero, axes], f"{name}.padded")
    parts = []
    for index, place in enumerate(itertools.product(*map(range, kernel))):
        starts = np.multiply(place, dilations)
        ends = starts - (np.array(kernel) - 1) * dilations
        bounds = integers(f"starts{index}", starts), integers(f"ends{index}", np.where(ends, ends, _TO_THE_END))
        parts.append(add_node(graph, "Slice", [image, *bounds, axes, steps], f"{name}.shifted{index}"))
    return add_node(graph, "Concat", parts, f"{name}.patches", axis=3)


def _replace_layer(graph: ir.Graph, layer: ir.Node, pair: _Pair, weight: np.ndarray) -> None:
    name, is_conv = layer.outputs[0].name, layer.op_type == "Conv"
    scale = add_weight(graph, f"{name}.input_scale", _stored(pair.scale).astype(np.float32))
    zero = add_weight(graph, f"{name}.input_zero", np.array(_ZERO, np.uint8))
    source = add_node(graph, "Cast", [pair.source], f"{name}.float_input", to=FLOAT)
    source = add_node(graph, "QuantizeLinear", [source, scale, zero], f"{name}.integer_input")
    if is_conv:
        source = add_node(graph, "Transpose", [source], f"{name}.channels_last", perm=[0, 2, 3, 1])
        source = _patches(graph, layer, source, weight.shape[2:], zero)
        matrix = weight.transpose(2, 3, 1, 0).reshape(-1, len(weight))
        bias, result = next(iter(layer.inputs[2:]), None), layer.outputs[0]
    else:
        matrix, (bias, result) = weight, bias_of(layer, weight.shape[1])
    integers, scales = integer_weights(matrix)
    weights = add_weight(graph, f"{name}.integers", integers), add_weight(graph, f"{name}.scales", scales)
    if bias is not None:
        bias = add_weight(graph, f"{name}.float_bias", _stored(bias).astype(np.float32))
    inputs = [source, weights[0], scale, weights[1], zero, None, bias]
    product = add_runtime_node(graph, "MatMulIntegerToFloat", inputs, f"{name}.product")
    product.dtype = FLOAT
    if is_conv:
        product = add_node(graph, "Transpose", [product], f"{name}.channels_first", perm=[0, 3, 1, 2])
    replace_result(result, add_node(graph, "Cast", [product], f"{name}.cast", to=ir.tensor(weight).dtype))


class IntegerQdq(ir.passes.InPlacePass):
    """Replace each layer that reads INT8 Q/DQ pairs by an integer product.

    Requires: pairs from `InsertQdq`, in an FP16 or FP32 model.
    Guarantees: a layer's input is quantised as before. Its weights are rounded anew, with scales that are slightly
    larger, so that no integer sum saturates. Its result keeps its name and type. FP8 pairs stay as they are.
    """

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        graph, modified = model.graph, False
        for layer in [node for node in graph if node.op_type in ("Conv", "MatMul")]:
            source, weight = map(_int8_pair, inputs_of(layer)[:2])
            if source and weight and layer.attributes.get_string("auto_pad", "NOTSET") == "NOTSET":
                _replace_layer(graph, layer, source, _stored(weight.source))
                modified = True
        graph.sort()
        common.RemoveUnusedNodesPass()(model)
        return ir.passes.PassResult(model, modified)
