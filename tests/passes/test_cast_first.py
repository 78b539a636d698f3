import numpy as np
import onnx

from cosodrt.passes.cast_first import CastFirst
from cosodrt.passes.editing import rewrite
from tests.export.graphs import parse, run


def test_a_shape_that_was_taken_before_the_cast_is_taken_after_it():
    graph = "g (uint8[n, 3] image) => (int64[2] s, float[n, 3] y) { s = Shape (image)  y = Cast <to = 1> (image) }"
    model = rewrite(parse(graph), CastFirst())
    onnx.checker.check_model(model, full_check=True)
    assert [node.op_type for node in model.graph.node if "image" in node.input] == ["Cast"]
    assert run(model, image=np.zeros((5, 3), np.uint8))[0].tolist() == [5, 3]
