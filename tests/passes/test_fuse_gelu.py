import numpy as np
import pytest

from cosodrt.passes.editing import rewrite
from cosodrt.passes.fuse_gelu import FuseGelu
from tests.export.graphs import operators, parse, run

GELU = """g (float[9] x) => (float[9] y) <float root = {1.4142135}, float one = {1}, float half = {0.5}> {
    scaled = Div (x, root)  erf = Erf (scaled)  sum = Add (erf, one)  gate = Mul (half, sum)  y = Mul (x, gate)
}"""
X = np.linspace(-4, 5, 9, dtype=np.float32)


def test_five_nodes_become_one():
    fused = rewrite(parse(GELU), FuseGelu())
    assert operators(fused) == ["Gelu"]
    np.testing.assert_allclose(run(fused, x=X)[0], run(parse(GELU), x=X)[0], atol=1e-6)


@pytest.mark.parametrize(
    "change", [("{0.5}", "{0.6}"), ("(x, root)", "(root, x)"), ("(x, gate)", "(scaled, gate)"), ("Erf", "Tanh")]
)
def test_another_function_is_left_alone(change):
    assert len(operators(rewrite(parse(GELU.replace(*change)), FuseGelu()))) == 5
