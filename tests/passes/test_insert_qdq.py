import numpy as np
import onnx
import onnx_ir as ir

from cosodrt.passes.editing import rewrite
from cosodrt.passes.insert_qdq import InsertQdq, LayerQuantisation
from cosodrt.runtime.backends.onnx_runtime.sessions import CpuSession
from tests.export.graphs import operators, parse

GRAPH = """g (float[1, 2] x) => (float[1, 2] a, float[1, 2] b, float[1, 2] c) <float[2, 2] w = {1, 0, 0, 1}> {
    a = MatMul (x, w)  b = MatMul (x, w)  c = MatMul (x, w)
}"""
SMOOTHED = LayerQuantisation(
    smoothing=np.float32([1, 4]),
    input_scale=np.array(1, np.float32),
    weight=np.float32([[1, 0], [0, 0.25]]),
    weight_scales=np.float32([1, 0.25]),
)


def quantised(*layers):
    model = rewrite(parse(GRAPH), InsertQdq(dict.fromkeys(layers, SMOOTHED), ir.DataType.INT8))
    onnx.checker.check_model(model, full_check=True)
    return model


def test_only_the_given_layers_are_quantised_and_they_share_their_inputs_pair():
    model, x = quantised("a", "b"), np.float32([[1.3, 1.3]])
    assert [operators(model).count(name) for name in ("Mul", "QuantizeLinear", "DequantizeLinear")] == [1, 3, 3]
    a, b, c = CpuSession(model.SerializeToString(), 1).run(None, {"x": x})
    assert a.tolist() == b.tolist() == [[1, 1.25]]  # Smoothing gives the second channel steps of a quarter.
    np.testing.assert_array_equal(c, x)


def test_a_weight_that_no_layer_reads_any_more_is_dropped():
    assert "w" not in {weight.name for weight in quantised("a", "b", "c").graph.initializer}
