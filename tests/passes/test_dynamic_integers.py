import numpy as np
import pytest
from onnx import helper
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

from cosodrt.passes.dynamic_integers import DynamicIntegers
from cosodrt.passes.editing import rewrite
from cosodrt.runtime.reference import relative_error
from tests.export.graphs import make_model, operators, run

RANDOM = np.random.default_rng(0)
TOKENS = RANDOM.normal(0, 1, (1, 20, 384)).astype(np.float32)


def linear(matrix, with_bias=True):
    nodes = [helper.make_node("MatMul", ["x", "w"], ["product" if with_bias else "y"])]
    nodes += [helper.make_node("Add", ["b", "product"], ["y"])] * with_bias
    weights = {"w": matrix.astype(np.float32), "b": np.linspace(-9, 9, matrix.shape[1], dtype=np.float32)}
    model = make_model(nodes, {"x": TOKENS}, {"y": TOKENS @ weights["w"]}, weights)
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    return model


def error_of(model, x):
    return relative_error(run(rewrite(model, DynamicIntegers(exact=0)), x=x)[0], run(model, x=x)[0])[0]


@pytest.mark.parametrize("with_bias", [True, False])
def test_a_large_product_runs_in_integers_on_one_image_at_a_time(with_bias):
    model = linear(RANDOM.normal(0, 1, (384, 400)), with_bias)
    assert 1e-3 < error_of(model, TOKENS) < 0.02
    quantised = rewrite(model, DynamicIntegers(exact=0))
    assert operators(quantised)[-1] == "DynamicQuantizeMatMul"
    with pytest.raises(InvalidArgument, match="invalid dimensions"):
        run(quantised, x=TOKENS.repeat(2, 0))


def test_an_outlier_costs_the_other_channels_little():
    x, matrix = TOKENS.copy(), RANDOM.normal(0, 1, (384, 400))
    x[0, 0, 5], matrix[5] = 60, 0
    step = np.ptp(x) / 255
    assert error_of(linear(matrix, False), x) < relative_error(np.rint(x / step) * step @ matrix, x @ matrix)[0] / 2


def test_a_small_product_and_its_batch_stay_as_they_are():
    model = rewrite(linear(RANDOM.normal(0, 1, (384, 96))), DynamicIntegers(exact=0))
    assert operators(model) == ["MatMul", "Add"] and len(run(model, x=TOKENS.repeat(2, 0))[0]) == 2
