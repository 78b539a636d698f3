import numpy as np
import pytest

from cosodrt.passes.editing import rewrite
from cosodrt.passes.front_end import KeepFrontEnd
from tests.export.graphs import operators, parse, run

QUANTISED = "q = QuantizeLinear (x, two)  d = DequantizeLinear (q, two)  h = Conv (d, w)"


@pytest.mark.parametrize("first_layer", ["h = Conv (x, w)", QUANTISED], ids=["plain", "quantised"])
def test_the_graph_ends_before_the_first_layer_that_reads_pixels(first_layer):
    graph = f"""g (uint8[1, 1, 1, 2] image, float[1, 1, 1, 2] guide) => (float[1, 1, 1, 2] y)
        <float two = {{2}}, float[1, 1, 1, 1] w = {{5}}> {{
            shape = Shape (image)  shaped = Reshape (guide, shape)  unrelated = Conv (shaped, w)
            floats = Cast <to = 1> (image)  x = Div (floats, two)
            {first_layer}
            y = Add (h, unrelated)
        }}"""
    front = rewrite(parse(graph), KeepFrontEnd())
    assert operators(front) == ["Cast", "Div", "Cast"]
    assert [weight.name for weight in front.graph.initializer] == ["two"]
    assert run(front, image=np.uint8([[[[3, 8]]]]))[0].tolist() == [[[[1.5, 4]]]]
