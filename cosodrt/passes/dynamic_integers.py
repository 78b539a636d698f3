"""Computing a transformer's large matrix products in 8-bit integers on a CPU, without calibration.

Each product's input is quantised as it arrives, with the range that it has for this image. A few outliers would set
that range and leave few levels for the other values. So blocks of channels are first multiplied by a Hadamard matrix,
which spreads an outlier over its block, and the weights by its inverse (as in QuaRot, Ashkboos et al., 2024).
"""

import functools

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from cosodrt.passes.editing import add_node, add_runtime_node, add_weight, bias_of, inputs_of, replace_result
from cosodrt.passes.integer_weights import integer_weights

_BLOCK = 32
"""The number of channels that are rotated together. Larger blocks cost more, and gain little."""
_FEWEST_WEIGHTS = 1 << 17
"""A smaller product would add its error, and save next to no time."""
_EXACT_PRODUCTS = 4
"""The first block's products stay in FP32. On plain backgrounds, they would cause most of the whole network's error."""


def _rotation() -> np.ndarray:
    """Return an orthogonal matrix whose entries all have one magnitude. Its random signs spread a common offset too."""
    hadamard = functools.reduce(np.kron, [np.array([[1, 1], [1, -1]])] * (_BLOCK.bit_length() - 1))
    signs = np.random.default_rng(0).choice([-1, 1], (_BLOCK, 1))
    return (signs * hadamard / _BLOCK**0.5).astype(np.float32)


def _large_matrix(node: ir.Node) -> np.ndarray | None:
    """Return the weights of a product that is worth quantising, and None for any other node."""
    if node.op_type != "MatMul" or (weight := inputs_of(node)[1].const_value) is None:
        return None
    matrix = weight.numpy()
    return matrix if matrix.ndim == 2 and matrix.size >= _FEWEST_WEIGHTS and len(matrix) % _BLOCK == 0 else None


class DynamicIntegers(ir.passes.InPlacePass):
    """Replace each large product with stored weights by ONNX Runtime's DynamicQuantizeMatMul.

    Requires: an FP32 model whose inputs and outputs have the batch as their first axis.
    Guarantees: no integer sum saturates. If any product was replaced, the model takes one image at a time, because
    the images of a batch would share their ranges. It then runs only on ONNX Runtime's CPU provider.

    Args:
        exact: How many of the large products, from the first on, stay as they are.
    """

    def __init__(self, exact: int = _EXACT_PRODUCTS) -> None:
        self._exact = exact

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        graph = model.graph
        products = [(node, matrix) for node in graph if (matrix := _large_matrix(node)) is not None][self._exact :]
        if not products:
            return ir.passes.PassResult(model, False)
        rotation = _rotation()
        stored_rotation = add_weight(graph, "rotation", rotation)
        blocks_shape = add_weight(graph, "rotation.shape", np.array([-1, _BLOCK], np.int64))
        for node, matrix in products:
            source, name = inputs_of(node)[0], node.outputs[0].name
            blocks = add_node(graph, "Reshape", [source, blocks_shape], f"{name}.blocks")
            blocks = add_node(graph, "MatMul", [blocks, stored_rotation], f"{name}.rotated_blocks")
            shape = add_node(graph, "Shape", [source], f"{name}.shape")
            rotated = add_node(graph, "Reshape", [blocks, shape], f"{name}.rotated")

            # In FP32, this product's rounding would follow BLAS's threads, and machines would get other integers.
            rows = matrix.reshape(-1, _BLOCK, matrix.shape[1]).astype(np.float64)
            rotated_matrix = (rotation.T @ rows).reshape(matrix.shape).astype(np.float32)
            integers, scales = integer_weights(rotated_matrix)
            weights = add_weight(graph, f"{name}.integers", integers), add_weight(graph, f"{name}.scales", scales)
            bias, result = bias_of(node, len(scales))
            inputs = [rotated, *weights, None, bias]
            replace_result(result, add_runtime_node(graph, "DynamicQuantizeMatMul", inputs, f"{name}.product"))
        graph.sort()
        common.RemoveUnusedNodesPass()(model)
        for value in (*graph.inputs, *graph.outputs):
            assert value.shape is not None
            value.shape = ir.Shape([1, *value.shape[1:]])
        return ir.passes.PassResult(model, True)
