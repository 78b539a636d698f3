import numpy as np
import onnx

from cosodrt.passes.editing import read, rewrite
from cosodrt.passes.splice import Splice
from tests.export.graphs import parse, run

HOST = """host (float[n] x, float[n] "from/late") => (float[n] "to/frames", float[n] y) {
    "to/frames" = Neg (x)
    y = Add ("from/late", x)
}"""
# Both networks call their weight `w`, and the first has a name that the prefix would give to another of its tensors.
FIRST = """first (uint8[n] frames) => (float[n] early) <float w = {2}> {
    "first/w" = Cast <to = 1> (frames)
    early = Mul ("first/w", w)
}"""
SECOND = """second (float16[n] early) => (float[n] late) <float w = {10}> {
    wide = Cast <to = 1> (early)
    late = Add (wide, w)
}"""


def test_networks_are_connected_by_name_and_keep_their_own_weights():
    networks = {name: read(parse(text).SerializeToString()) for name, text in (("second", SECOND), ("first", FIRST))}
    model = rewrite(parse(HOST), Splice(networks))
    onnx.checker.check_model(model, full_check=True)
    assert [value.name for value in (*model.graph.input, *model.graph.output)] == ["x", "y"]
    assert run(model, x=np.float32([0.5, 3]))[0].tolist() == [9.5, 7]
