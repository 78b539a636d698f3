import numpy as np
import onnx

from cosodrt.passes.editing import rewrite
from cosodrt.passes.narrow import Narrow
from cosodrt.passes.tensor_types import InferTypes
from tests.export.graphs import half_tensors_of, operators, parse, run


def narrowed(graph, operator, half_tensors=()):
    """Convert the nodes of one operator to FP16."""
    narrow = Narrow(lambda nodes: [node for node in nodes if node.op_type == operator], half_tensors)
    model = rewrite(parse(graph), InferTypes(), narrow)
    onnx.checker.check_model(model, full_check=True)
    return model


def test_a_tensor_is_cast_once_and_a_weight_is_stored_in_each_type_that_reads_it():
    graph = """g (float[2] x) => (float[2] y) <float[2] both = {1, 2}, float[2] one = {3, 4}> {
        a = Mul (x, both)  b = Mul (x, one)  c = Mul (a, b)  y = Add (c, both)
    }"""
    model = narrowed(graph, "Mul")
    assert operators(model).count("Cast") == 2
    assert {weight.name for weight in model.graph.initializer} == {"both", "both.fp16", "one.fp16"}
    assert half_tensors_of(model) == {"x.fp16", "both.fp16", "one.fp16", "a", "b", "c"}
    assert run(model, x=np.float32([1, 2]))[0].tolist() == [4, 34]


def test_only_the_named_inputs_and_outputs_become_fp16():
    graph = "g (float[2] u, float[2] v) => (float[2] y, float[2] z) { y = Mul (u, v)  z = Neg (y) }"
    model = narrowed(graph, "Mul", {"u", "z"})
    assert [value.name for value in model.graph.output] == ["y", "z"]
    assert half_tensors_of(model) & {"u", "v", "y", "z"} == {"u", "z"}


def test_a_body_reads_an_outer_tensor_as_fp32():
    graph = """g (float[2] x, bool c) => (float[2] y) {
        h = Mul (x, x)
        y = If (c) <then_branch = t () => (float[2] a) { a = Neg (h) }, else_branch = e () => (float[2] b) {
            b = Abs (h)
        }>
    }"""
    assert run(narrowed(graph, "Mul"), x=np.float32([2, 3]), c=np.array(True))[0].tolist() == [-4, -9]
