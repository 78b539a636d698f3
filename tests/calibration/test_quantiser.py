import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper

from cosodrt.calibration.layers import find_layers
from cosodrt.calibration.quantiser import Quantiser, round_up
from cosodrt.export.half import to_half
from cosodrt.passes.at_load import widen
from cosodrt.passes.editing import read, rewrite
from cosodrt.runtime.backends.onnx_runtime.sessions import CpuSession
from cosodrt.runtime.reference import relative_error
from tests.calibration.small import small_graph
from tests.export.graphs import make_model


def on_cpu(model, x):
    return CpuSession(widen(model.SerializeToString()), 1).run(None, {"x": x})[0]


def quantised(model, ranges, precision="int8", is_half=False):
    """Quantise every layer of the model, each with the same ranges."""
    model = read(model.SerializeToString())
    layers = find_layers(model, is_half)
    quantiser = Quantiser(model, dict.fromkeys(layers, np.asarray(ranges, np.float32)), precision)
    return rewrite(model, quantiser.pass_for(layers))


@pytest.mark.parametrize("is_half", [False, True])
@pytest.mark.parametrize(("precision", "stored"), [("int8", TensorProto.INT8), ("fp8", TensorProto.FLOAT8E4M3FN)])
def test_pairs_have_the_form_that_tensorrt_takes(precision, stored, is_half):
    model = quantised(to_half(small_graph()) if is_half else small_graph(), 3, precision, is_half)
    onnx.checker.check_model(model, full_check=True)
    weights = {weight.name: weight for weight in model.graph.initializer}
    producers = {node.output[0]: node for node in model.graph.node}
    readers = [
        node
        for node in model.graph.node
        if any(name in producers and producers[name].op_type == "DequantizeLinear" for name in node.input)
    ]
    assert [node.output[0] for node in readers] == ["a.sum", "b.sum", "c.sum"]  # The others have too few channels.
    for node in readers:
        assert node.input[2] in weights
        for name, shape in zip(node.input, ([], [16]), strict=False):
            second = producers[name]
            first, scale, zero = producers[second.input[0]], weights[second.input[1]], weights[second.input[2]]
            assert (first.op_type, first.input[1:], first.domain) == ("QuantizeLinear", second.input[1:], "")
            assert (scale.data_type, scale.dims) == (TensorProto.FLOAT16 if is_half else TensorProto.FLOAT, shape)
            assert (numpy_helper.to_array(scale) > 0).all()
            assert (zero.data_type, zero.dims, any(zero.raw_data)) == (stored, shape, False)
    assert set(weights) <= {name for node in model.graph.node for name in node.input}


def test_the_cpu_computes_exactly_what_the_pairs_say():
    """Operands at the top of their range saturate 16-bit sums, and a fused kernel would round the bias."""
    rng = np.random.default_rng(0)
    x = rng.uniform(0.9, 1.1, (1, 32, 4, 4)).astype(np.float32)
    weights = {name: rng.uniform(0.9, 1, (32, 32, 1, 1)).astype(np.float32) / 32 for name in "uv"}
    bias = rng.normal(0, 0.02, 32).astype(np.float32)
    nodes = [helper.make_node("Conv", ["x", "u", "b"], ["h"]), helper.make_node("Conv", ["h", "v", "b"], ["y"])]
    expected = x
    for weight in weights.values():
        step = weight.max((1, 2, 3), keepdims=True) / 127
        levels = np.clip(np.rint(expected * 127), -128, 127) / 127
        expected = np.einsum("oi,nihw->nohw", (np.rint(weight / step) * step)[..., 0, 0], levels) + bias[:, None, None]
    found = on_cpu(quantised(make_model(nodes, {"x": x}, {"y": x}, {**weights, "b": bias}), 1), x)
    np.testing.assert_allclose(found, expected, atol=2e-6)


@pytest.mark.parametrize("operator", ["Relu", "Clip"])
def test_an_activation_before_an_fp8_pair_is_not_optimised_away(operator):
    x = np.full((1, 16, 2, 2), -1, np.float32)
    weights = {"w": np.ones((16, 16, 1, 1), np.float32), "low": np.array(0, np.float32)}
    nodes = [
        helper.make_node(operator, ["x", "low"] if operator == "Clip" else ["x"], ["h"]),
        helper.make_node("Conv", ["h", "w"], ["y"]),
    ]
    assert not on_cpu(quantised(make_model(nodes, {"x": x}, {"y": x}, weights), 1, "fp8"), x).any()


@pytest.mark.parametrize(("precision", "bound"), [("int8", 0.03), ("fp8", 0.05)])
def test_products_survive_an_outlier_channel_and_dead_ones(precision, bound):
    rng = np.random.default_rng(0)
    x, weight = (rng.normal(size=shape).astype(np.float32) for shape in ((1, 50, 32), (32, 32)))
    x[..., 0], weight[0] = 100 * x[..., 0], weight[0] / 100
    x[..., 1], weight[2], weight[:, 3] = 0, 0, 0
    model = make_model([helper.make_node("MatMul", ["x", "w"], ["y"])], {"x": x}, {"y": x}, {"w": weight})
    found = on_cpu(quantised(to_half(model), np.abs(x).max((0, 1)), precision, is_half=True), x)
    assert 0.002 < relative_error(found, x @ weight)[0] < bound


@given(st.floats(0, 500, width=32, allow_subnormal=False))
def test_a_scale_in_fp16_is_never_zero_and_never_clips(scale):
    rounded = float(round_up(np.array(scale, np.float32), np.dtype(np.float16)))
    assert rounded > 0
    assert scale <= rounded <= scale * 1.001 + 6e-8


@pytest.mark.parametrize("is_half", [False, True])
def test_the_recurrence_and_what_reads_its_sums_are_not_layers(is_half):
    x, node = np.zeros((4, 16), np.float32), helper.make_node
    ends = [helper.make_tensor_value_info(name, TensorProto.FLOAT, [16]) for name in ("h", "step", "next", "out")]
    steps = [node("MatMul", ["h", "w"], ["carried"]), node("Add", ["carried", "step"], ["next"])]
    body = helper.make_graph([*steps, node("Identity", ["next"], ["out"])], "body", ends[:2], ends[2:])
    nodes = [
        node("MatMul", ["x", "w"], ["before"]),
        node("Scan", ["zeros", "before"], ["last", "sums"], body=body, num_scan_inputs=1),
        node("MatMul", ["sums", "w"], ["unbounded"]),
        node("Softmax", ["unbounded"], ["normalised"]),
        node("MatMul", ["normalised", "w"], ["after"]),
        node("Relu", ["after"], ["y"]),
    ]
    model = make_model(nodes, {"x": x}, {"y": x}, {"w": np.eye(16, dtype=np.float32), "zeros": x[0]})
    model = to_half(model) if is_half else model
    layers = find_layers(read(model.SerializeToString()), is_half)
    assert [layer.name for layer in layers] == ["before", "after"]
    assert on_cpu(quantised(model, np.ones(16), is_half=is_half), x) == pytest.approx(x + 1 / 16, rel=0.02)
