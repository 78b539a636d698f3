import numpy as np
import onnx

from cosodrt.passes.editing import rewrite
from cosodrt.passes.round_half import RoundHalf
from cosodrt.passes.tensor_types import InferTypes
from tests.export.graphs import parse, run


def test_an_output_is_rounded_before_another_node_reads_it():
    model = parse("g (float16[1] x, float16[1] d) => (float16[1] s, float16[1] y) { s = Add (x, d)  y = Sub (s, x) }")
    rounding = rewrite(model, InferTypes(), RoundHalf())
    onnx.checker.check_model(rounding, full_check=True)
    assert (rounding.graph.input, rounding.graph.output) == (model.graph.input, model.graph.output)
    total, difference = run(rounding, x=np.float16([2048]), d=np.float16([0.5]))  # FP16's next number is 2050.
    assert (total.item(), difference.item()) == (2048, 0)
