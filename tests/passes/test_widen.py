import numpy as np
import onnx

from cosodrt.passes.editing import rewrite
from cosodrt.passes.widen import Widen
from tests.export.graphs import half_tensors_of, parse, run

# The text syntax gives an FP16 number by its bits: 15360 is 1, and 16384 is 2.
GRAPH = """g (float16[1] x, bool c) => (float16[1] y) <float16[1] one = {15360}> {
    h = Add (x, one)
    y = If (c) <
        then_branch = t () => (float16[1] a) { two = Constant <value = float16[1] {16384}> ()  a = Mul (h, two) },
        else_branch = e () => (float16[1] b) { b = Cast <to = 10> (h) }
    >
}"""


def test_nothing_is_left_that_would_round_or_overflow():
    model = rewrite(parse(GRAPH), Widen())
    onnx.checker.check_model(model, full_check=True)
    assert not half_tensors_of(model)
    results = [run(model, x=np.float32([70000]), c=np.array(branch))[0].item() for branch in (True, False)]
    assert results == [140002, 70001]
