import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from onnx.helper import make_node

from cosodrt.export.half import to_half
from cosodrt.export.rounding import emulate_half
from tests.export.graphs import make_model, run

STEPS = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide}


def chain(operators, x, weight):
    names = ["x", *(f"t{index}" for index in range(len(operators)))]
    nodes = [make_node(operator, [names[i], "w"], [names[i + 1]]) for i, operator in enumerate(operators)]
    return emulate_half(to_half(make_model(nodes, {"x": x}, {names[-1]: x}, {"w": weight})))


@given(st.lists(st.sampled_from(sorted(STEPS)), min_size=1, max_size=6), st.integers(0, 2**32))
def test_the_emulation_equals_half_arithmetic_bit_for_bit(operators, seed):
    rng = np.random.default_rng(seed)
    x, weight = (rng.choice([-1, 1], (2, 200)) * 10 ** rng.uniform(-6, 4, (2, 200))).astype(np.float32)
    expected = x.astype(np.float16)
    with np.errstate(all="ignore"):
        for operator in operators:
            expected = STEPS[operator](expected, weight.astype(np.float16))
    np.testing.assert_array_equal(run(chain(operators, x, weight), x=x)[0], expected)


def test_an_overflow_on_the_way_shows_in_the_result():
    x = np.float32([200, 300])
    assert run(chain(["Mul", "Div"], x, x), x=x)[0].tolist() == [200, np.inf]
