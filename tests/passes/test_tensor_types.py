import pytest
from onnx import TensorProto

from cosodrt.errors import InputError
from cosodrt.passes.editing import rewrite
from cosodrt.passes.tensor_types import ForgetTypes, InferTypes
from tests.export.graphs import parse

GRAPH = "g (float[n, 2] x) => (float[?, ?] y) { s = Shape (x) r = Relu (x) y = Reshape (r, s) }"


def test_inner_types_are_added_and_removed_and_the_outputs_stay_as_declared():
    model = parse(GRAPH)
    typed = rewrite(model, InferTypes())
    types = {value.name: value.type.tensor_type.elem_type for value in typed.graph.value_info}
    assert types == {"s": TensorProto.INT64, "r": TensorProto.FLOAT}
    assert typed.graph.output == model.graph.output
    bare = rewrite(typed, ForgetTypes()).graph
    assert (list(bare.value_info), bare.input, bare.output) == ([], model.graph.input, model.graph.output)


def test_a_tensor_of_unknown_type_is_refused_by_name():
    model = parse("g (float[2] x) => (float[2] y) { h = other.Unheard (x) y = Relu (h) }")
    with pytest.raises(InputError, match=r"tensor 'h' cannot be inferred.*--precision fp32"):
        rewrite(model, InferTypes())
