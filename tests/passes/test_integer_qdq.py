import numpy as np
import onnx_ir as ir
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper

from cosodrt.passes.editing import rewrite
from cosodrt.passes.insert_qdq import InsertQdq, LayerQuantisation
from cosodrt.passes.integer_qdq import IntegerQdq
from cosodrt.runtime.backends.onnx_runtime.sessions import CpuSession
from tests.export.graphs import make_model, operators, run

SIDES = st.tuples(st.integers(1, 3), st.integers(1, 3))


def layer(operator, x, weight, dtype=ir.DataType.INT8, **attributes):
    """Return a model of one layer with a bias, and a copy with Q/DQ pairs in which the input's levels are integers."""
    channels = len(weight) if operator == "Conv" else weight.shape[1]
    nodes = [helper.make_node("Conv", ["x", "w", "b"], ["y"], **attributes)]
    if operator == "MatMul":
        nodes = [helper.make_node("MatMul", ["x", "w"], ["product"]), helper.make_node("Add", ["product", "b"], ["y"])]
    model = make_model(nodes, {"x": x}, {"y": x}, {"w": weight, "b": np.arange(channels, dtype=np.float32)})
    model.graph.output[0].type.tensor_type.ClearField("shape")
    numbers = LayerQuantisation(None, np.array(1, np.float32), weight, np.ones(channels, np.float32))
    return model, rewrite(model, InsertQdq({nodes[0].output[0]: numbers}, dtype))


def in_integers(quantised, x):
    model = rewrite(quantised, IntegerQdq())
    assert {"Conv", "MatMul", "DequantizeLinear"}.isdisjoint(operators(model))
    return CpuSession(model.SerializeToString(), 1).run(None, {"x": x})[0]


@given(st.integers(0, 2**32), SIDES, SIDES, SIDES, st.lists(st.integers(0, 2), min_size=4, max_size=4))
def test_a_convolution_of_any_geometry_is_exact_on_integers(seed, kernel, strides, dilations, pads):
    random = np.random.default_rng(seed)
    x = random.integers(-128, 128, (2, 16, 8, 11)).astype(np.float32)
    weight = random.integers(-63, 64, (16, 16, *kernel)).astype(np.float32)
    weight[:, :2, 0, 0] = 127, 0  # This makes every scale 1.
    model, quantised = layer("Conv", x, weight, strides=strides, dilations=dilations, pads=pads)
    np.testing.assert_array_equal(in_integers(quantised, x), run(model, x=x)[0])


@pytest.mark.parametrize("rows", [1, 9])
@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_inputs_and_weights_do_not_saturate(rows, sign):
    """Without VNNI, ONNX Runtime's own fusion of these pairs is wrong by far more than rounding."""
    x, weight = np.full((rows, 32), 127, np.float32), np.full((32, 16), sign * 127, np.float32)
    model, quantised = layer("MatMul", x, weight)
    np.testing.assert_allclose(in_integers(quantised, x), run(model, x=x)[0], rtol=0.5 / 63)


def test_fp8_pairs_stay():
    ones = np.ones((16, 16), np.float32)
    _, quantised = layer("MatMul", ones, ones, ir.DataType.FLOAT8E4M3FN)
    assert operators(rewrite(quantised, IntegerQdq())) == operators(quantised)
