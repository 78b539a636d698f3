import numpy as np
import onnx
import pytest
import torch
from benchmarks.sacnet_builds import build
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper
from torch import nn

from cosodrt.errors import InputError
from cosodrt.export.half import to_half
from cosodrt.export.recurrence import check_unrolling, write_out
from cosodrt.export.rounding import emulate_half
from cosodrt.export.tracing import trace
from cosodrt.models.sacnet.recurrence import ONNX_DOMAIN, translate
from tests.export.graphs import make_model, run
from tests.models.plain_recurrence import assert_translated, draw_weights, plain_scan, pyramids


class Translation(nn.Module):
    def __init__(self, attenuation, slope):
        super().__init__()
        self.attenuation, self.slope = (nn.Parameter(torch.from_numpy(x)) for x in (attenuation, slope))

    def forward(self, x):
        return translate([x, x[:, ::2, ::2]], self.attenuation, self.slope)


def recurrence_graph(x, attenuation, slope, unrolled):
    states = plain_scan(x, attenuation, slope).astype(np.float32)
    weights = {"zeros": np.zeros_like(states[0]), "a": attenuation, "slope": slope}
    node = helper.make_node("Attenuate", ["zeros", "x", "a", "slope"], ["h"], domain=ONNX_DOMAIN)
    model = make_model([node], {"x": x}, {"h": states}, weights)
    write_out(model, unrolled)
    onnx.checker.check_model(model, full_check=True)
    return model, states


@given(st.integers(1, 64), st.tuples(*[st.integers(1, 3)] * 4), st.booleans(), st.integers(0, 2**32))
def test_both_forms_equal_a_plain_loop(steps, sizes, unrolled, seed):
    (batch, lanes, _, channels), rng = sizes, np.random.default_rng(seed)
    x = rng.standard_normal((steps, batch, lanes, 1, channels), np.float32)
    model, states = recurrence_graph(x, *draw_weights(rng, sizes[1:], sizes[1:]), unrolled)
    assert any(node.op_type == "Scan" for node in model.graph.node) == (steps > 10 and not unrolled)
    np.testing.assert_allclose(run(model, x=x)[0], states, rtol=1e-5, atol=1e-5)


@settings(max_examples=4)
@given(pyramids(levels=1), st.sampled_from(["scan", "unrolled"]))
def test_a_traced_translation_equals_a_plain_loop_at_any_batch(case, scan):
    (x,), *weights = case
    weights = [np.concatenate([values, values[..., ::-1] / 2]) for values in weights]
    model = trace(Translation(*weights).eval(), {"x": torch.zeros(5, *x.shape[1:])}, ["fine", "coarse"], scan)
    looped = any(node.op_type == "Scan" for node in model.graph.node)
    assert looped == (scan == "scan" and max(x.shape[1:3]) > 10)
    assert_translated(run(model, x=x), [x, x[:, ::2, ::2]], *weights)


@pytest.mark.parametrize("unrolled", [False, True])
def test_an_fp16_graph_rounds_neither_the_state_nor_the_weights(unrolled):
    x, nearly_one = np.full((100, 1, 1, 1, 1), 1024, np.float32), np.full((1, 1, 1), 0.9998, np.float32)
    model, states = recurrence_graph(x, nearly_one, nearly_one, unrolled)
    assert states.max() > np.finfo(np.float16).max
    np.testing.assert_allclose(run(emulate_half(to_half(model)), x=x)[0], states, rtol=1e-5)


def test_tensorrt_builds_a_scan_of_prime_length():
    pytest.importorskip("tensorrt_rtx")
    module = Translation(*draw_weights(np.random.default_rng(0), (2, 4, 3, 5), (2, 3, 5))).eval()
    model = to_half(trace(module, {"image": torch.zeros(2, 11, 7, 5)}, ["fine", "coarse"]))
    assert build(model.SerializeToString()) > 0


def test_an_unknown_form_is_refused():
    with pytest.raises(InputError, match=r"'loop'.*scan or unrolled"):
        trace(nn.Identity(), {"x": torch.zeros(2)}, ["y"], "loop")


def test_unrolling_warns_only_at_sizes_that_are_slow_to_build(caplog):
    check_unrolling(256)
    assert not caplog.records
    check_unrolling(400)
    assert "400×400" in caplog.text
    assert "--scan scan" in caplog.text
