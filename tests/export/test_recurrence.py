import numpy as np
import pytest
import torch
from benchmarks.sacnet_builds import build
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from cosodrt.errors import InputError
from cosodrt.export.half import to_half
from cosodrt.export.tracing import check_unrolling, trace
from cosodrt.models.sacnet.recurrence import translate
from tests.export.graphs import run
from tests.models.plain_recurrence import assert_translated, draw_weights, pyramids


class Translation(nn.Module):
    def __init__(self, attenuation, slope):
        super().__init__()
        self.attenuation, self.slope = (nn.Parameter(torch.from_numpy(x)) for x in (attenuation, slope))

    def forward(self, x):
        return translate([x, x[:, ::2, ::2]], self.attenuation, self.slope)


@settings(max_examples=4)
@given(pyramids(levels=1), st.sampled_from(["scan", "unrolled"]))
def test_a_traced_translation_equals_a_plain_loop_at_any_batch(case, scan):
    (x,), *weights = case
    weights = [np.concatenate([values, values[..., ::-1] / 2]) for values in weights]
    model = trace(Translation(*weights).eval(), {"x": torch.zeros(5, *x.shape[1:])}, ["fine", "coarse"], scan)
    looped = any(node.op_type == "Scan" for node in model.graph.node)
    assert looped == (scan == "scan" and max(x.shape[1:3]) > 10)
    assert_translated(run(model, x=x), [x, x[:, ::2, ::2]], *weights)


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
