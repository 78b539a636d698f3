import pytest
import torch
from hypothesis import given

from cosodrt.models.sacnet.recurrence import translate
from tests.models.plain_recurrence import assert_translated, pyramids


@given(pyramids())
def test_translation_equals_a_plain_loop(case):
    maps, *weights = case
    results = translate([torch.from_numpy(x) for x in maps], *map(torch.from_numpy, weights))
    assert_translated(results, *case)


def test_gradients_equal_finite_differences():
    torch.manual_seed(0)
    shapes = [(2, 3, 4, 2), (2, 2, 1, 2), (2, 4, 2, 2), (2, 2, 2)]
    leaves = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    assert torch.autograd.gradcheck(lambda *x: tuple(translate(x[:2], *x[2:])), leaves, fast_mode=True)


def test_padding_cannot_overflow_a_short_map_with_a_steep_slope():
    maps = [torch.ones(1, 100, 100, 1), -torch.ones(1, 2, 2, 1)]
    slope = torch.tensor([0.1, 10.0]).view(2, 1, 1).requires_grad_()
    sum(result.sum() for result in translate(maps, torch.ones(2, 4, 1, 1), slope)).backward()
    assert slope.grad.isfinite().all()


def test_the_state_keeps_its_precision_under_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        x = torch.ones(1, 1, 300, 1, dtype=torch.bfloat16)  # bfloat16 stops counting at 256
        (result,) = translate([x], torch.ones(1, 4, 1, 1), torch.ones(1, 1, 1))
    assert result.max() == 300


@pytest.mark.parametrize(("sizes", "steps"), [([(100, 100), (50, 50), (25, 25), (13, 13)], 100), ([(2, 90)], 90 + 2)])
def test_maps_share_their_steps_unless_most_of_the_work_would_be_padding(sizes, steps):
    maps = [torch.zeros(1, *size, 1) for size in sizes]
    with torch.profiler.profile(acc_events=True) as profile:
        translate(maps, torch.ones(len(maps), 4, 1, 1), torch.ones(len(maps), 1, 1))
    assert sum(event.name == "aten::prelu" for event in profile.events()) == steps
