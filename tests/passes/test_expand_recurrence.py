import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper

from cosodrt.export.half import to_half
from cosodrt.export.rounding import emulate_half
from cosodrt.passes.conventions import RECURRENCE_DOMAIN
from cosodrt.passes.editing import rewrite
from cosodrt.passes.expand_recurrence import ExpandRecurrence
from tests.export.graphs import make_model, operators, run
from tests.models.plain_recurrence import draw_weights, plain_scan


def expanded(x, attenuation, slope, unrolled):
    """Return the expanded model of one recurrence, and the states that a plain loop gives."""
    states = plain_scan(x, attenuation, slope).astype(np.float32)
    weights = {"zeros": np.zeros_like(states[0]), "a": attenuation, "slope": slope}
    node = helper.make_node("Attenuate", ["zeros", "x", "a", "slope"], ["h"], domain=RECURRENCE_DOMAIN)
    model = make_model([node], {"x": x}, {"h": states}, weights)
    model.opset_import.append(helper.make_opsetid(RECURRENCE_DOMAIN, 1))
    model = rewrite(model, ExpandRecurrence(unrolled))
    onnx.checker.check_model(model, full_check=True)
    assert [opset.domain for opset in model.opset_import] == [""]
    return model, states


@given(st.integers(1, 64), st.tuples(*[st.integers(1, 3)] * 4), st.booleans(), st.integers(0, 2**32))
def test_both_forms_equal_a_plain_loop(steps, sizes, unrolled, seed):
    (batch, lanes, _, channels), rng = sizes, np.random.default_rng(seed)
    x = rng.standard_normal((steps, batch, lanes, 1, channels), np.float32)
    model, states = expanded(x, *draw_weights(rng, sizes[1:], sizes[1:]), unrolled)
    assert ("Scan" in operators(model)) == (steps > 10 and not unrolled)
    np.testing.assert_allclose(run(model, x=x)[0], states, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("unrolled", [False, True])
def test_an_fp16_graph_rounds_neither_the_state_nor_the_weights(unrolled):
    x, nearly_one = np.full((100, 1, 1, 1, 1), 1024, np.float32), np.full((1, 1, 1), 0.9998, np.float32)
    model, states = expanded(x, nearly_one, nearly_one, unrolled)
    assert states.max() > np.finfo(np.float16).max
    np.testing.assert_allclose(run(emulate_half(to_half(model)), x=x)[0], states, rtol=1e-5)
