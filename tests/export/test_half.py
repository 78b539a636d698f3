import copy

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto, numpy_helper
from onnx.helper import make_function, make_node, make_opsetid

from cosodrt.errors import NumericalError
from cosodrt.export.half import FULL_PRECISION_OPS, to_half
from cosodrt.export.rounding import emulate_half
from cosodrt.passes.conventions import UNBOUNDED
from tests.export.graphs import describe, half_tensors_of, make_model, parse, run

ARITIES = {"Relu": 1, "Tanh": 1, "Transpose": 1, "Softmax": 1, "Add": 2, "Mul": 2, "MatMul": 2, "Max": 2}
SQUARE = np.zeros((4, 4), np.float32)


@st.composite
def graphs(draw):
    """Draw a graph of randomly wired operators, its inputs, and the inputs and outputs that are to be FP16."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    x, y, weight, constant = rng.uniform(-0.5, 0.5, (4, 4, 4)).astype(np.float32)
    nodes = [
        make_node("Constant", [], ["constant"], value=numpy_helper.from_array(constant)),
        make_node("Shape", ["x"], ["shape"]),
        make_node("ConstantOfShape", ["shape"], ["zeros"]),
        make_node("Cast", ["bytes"], ["cast"], to=TensorProto.FLOAT),
    ]
    names = ["x", "y", "weight", "constant", "zeros", "cast"]
    for index, operator in enumerate(draw(st.lists(st.sampled_from(sorted(ARITIES)), min_size=1, max_size=6))):
        operands = [draw(st.sampled_from(names)) for _ in range(ARITIES[operator])]
        nodes.append(
            make_node(operator, operands, [f"t{index}"], doc_string=draw(st.sampled_from(["", "", UNBOUNDED])))
        )
        names.append(f"t{index}")
    outputs = sorted({names[-1], *draw(st.sets(st.sampled_from(names[3:])))})
    inputs = {"x": x, "y": y, "bytes": np.eye(4, dtype=np.uint8)}
    model = make_model(nodes, inputs, dict.fromkeys(outputs, SQUARE), {"weight": weight})
    return model, inputs, draw(st.sets(st.sampled_from(["x", "y", *outputs])))


@settings(max_examples=150)
@given(graphs())
def test_any_graph_stays_well_typed_and_close(case):
    model, inputs, half_tensors = case
    original, half = copy.deepcopy(model), to_half(model, half_tensors)
    assert model == original
    onnx.checker.check_model(half, full_check=True)
    narrow = half_tensors_of(half)
    assert {value.name for value in (*half.graph.input, *half.graph.output)} & narrow == half_tensors
    assert all(narrow.isdisjoint(node.input) for node in half.graph.node if node.op_type in FULL_PRECISION_OPS)
    typed = {name: x.astype(np.float16) if name in half_tensors else x for name, x in inputs.items()}
    for result, expected in zip(run(emulate_half(half), **typed), run(model, **inputs), strict=True):
        np.testing.assert_allclose(result, expected, rtol=5e-3, atol=5e-3)


def test_fp32_lasts_from_an_unbounded_node_to_the_next_normalisation():
    nodes = [
        make_node("MatMul", ["x", "w"], ["before"]),
        make_node("Exp", ["before"], ["large"], doc_string=UNBOUNDED),
        make_node("MatMul", ["large", "w"], ["larger"]),
        make_node("LayerNormalization", ["larger", "scale"], ["normal"]),
        make_node("MatMul", ["normal", "w"], ["after"]),
        make_node("Relu", ["after"], ["y"]),
    ]
    weights = {"w": np.eye(4, dtype=np.float32), "scale": np.ones(4, np.float32)}
    model = make_model(nodes, {"x": SQUARE}, {"y": SQUARE}, weights)
    half, x = to_half(model), 20 * weights["w"]
    assert half_tensors_of(half) & {"before", "large", "larger", "normal", "after"} == {"before", "after"}
    np.testing.assert_allclose(run(emulate_half(half), x=x)[0], run(model, x=x)[0], rtol=1e-3)


def test_the_scales_of_a_resize_are_not_rounded():
    x = np.ones((1, 1, 3), np.float32)
    scales = make_node("Constant", [], ["scales"], value_floats=[1, 1, 0.3334])  # in FP16, under a third
    model = make_model([scales, make_node("Resize", ["x", "", "scales"], ["y"])], {"x": x}, {"y": x[..., :1]})
    assert run(to_half(model), x=x)[0].shape == (1, 1, 1)


def test_a_weight_that_would_become_infinite_is_refused_but_an_infinite_mask_is_not():
    def adding(value):
        return make_model([make_node("Add", ["x", "w"], ["y"])], {"x": SQUARE}, {"y": SQUARE}, {"w": SQUARE + value})

    with pytest.raises(NumericalError, match=r"Weight w reaches 7e\+04.*--precision fp32"):
        to_half(adding(7e4))
    assert np.isneginf(run(to_half(adding(-np.inf)), x=SQUARE)[0]).all()


def test_other_exporters_may_list_weights_as_inputs_and_call_functions():
    weight, nodes = np.eye(4, dtype=np.float32), [make_node("Shift", ["x", "w"], ["y"], domain="theirs")]
    model = make_model(nodes, {"x": SQUARE}, {"y": SQUARE}, {"w": weight})
    model.graph.input.append(describe("w", weight))
    body = [make_node("Add", ["a", "b"], ["c"])]
    model.functions.append(make_function("theirs", "Shift", ["a", "b"], ["c"], body, model.opset_import))
    model.opset_import.append(make_opsetid("theirs", 1))
    np.testing.assert_array_equal(run(emulate_half(to_half(model)), x=SQUARE)[0], weight)


def test_a_sequence_of_tensors_is_not_cast_like_a_tensor():
    model = parse("""g (float[2] x) => (float[1] y) <int64 last = {1}> {
        parts = SplitToSequence (x)  part = SequenceAt (parts, last)  y = Neg (part)
    }""")
    assert run(emulate_half(to_half(model)), x=np.float32([1, 2049]))[0].tolist() == [-2048]
