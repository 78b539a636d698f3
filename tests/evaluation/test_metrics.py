from math import sqrt

import numpy as np
import py_sod_metrics as sod
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from pytest import approx

from cosodrt.errors import InputError
from cosodrt.evaluation.metrics import Tally, mean, score


def scored(saliency, mask):
    return score(np.array(saliency, np.uint8), np.array(mask, np.uint8))


def test_a_row_worked_out_from_the_formulas():
    # P = 1, .2, .6, .2, 0 and G = 1, 1, 1, 0, 0. The blocks are the first two pixels and the last three.
    scores = scored([[255, 51, 153, 51, 0]], [[255, 255, 255, 0, 0]])
    assert scores.mae == approx((0 + 0.8 + 0.4 + 0.2 + 0) / 5)

    objects = 0.6 * 1.2 / (0.36 + 1 + 0.4) + 0.4 * 1.8 / (0.81 + 1 + sqrt(0.02))
    x, y, covariance, variances = 4 / 15, 1 / 3, 1 / 6, 7 / 75 + 1 / 3
    regions = 0.4 * 0 + 0.6 * 4 * x * y * covariance / ((x**2 + y**2) * variances)
    assert scores.s == approx((objects + regions) / 2)

    assert scores.precision[[0, 51, 52, 255]] == approx([3 / 5, 3 / 4, 1, 1])
    assert scores.recall[[0, 51, 52, 255]] == approx([1, 1, 2 / 3, 1 / 3])
    f_all, f_four, f_two, f_one = 0.78 / 1.18, 0.975 / 1.225, 26 / 29, 13 / 19
    assert scores.max_f == approx(f_two)
    assert scores.mean_f == approx((f_all + 51 * f_four + 102 * f_two + 102 * f_one) / 256)
    assert scores.adaptive_f == approx(f_one)  # the threshold is 2 × .4
    assert scores.ber == approx(1 - (2 / 3 + 1) / 2)

    # With two pixels chosen, (b, g) is (.6, .4) twice, (−.4, .4) once and (−.4, −.6) twice.
    assert scores.e[100] == approx(4 * (1 + 12 / 13) ** 2 / 4 / 4)
    # With one, (.8, .4) once, (−.2, .4) twice and (−.2, −.6) twice.
    assert scores.adaptive_e == approx((1.8**2 + 2 * 0.2**2 + 2 * 1.6**2) / 4 / 4)


def test_an_empty_mask():
    scores = scored([[255, 0], [0, 0]], [[0, 0], [0, 0]])
    assert (scores.s, scores.mae, scores.max_f, scores.adaptive_f) == (0.75, 0.25, 0, 0)
    assert scores.e == approx([0] + [3 / 3] * 255)
    assert scores.ber == 1 - (0 + 3 / 4) / 2


def test_a_full_mask():
    scores = scored([[255, 0], [0, 0]], [[255, 255], [255, 255]])
    assert (scores.s, scores.mae, scores.max_f) == (0.25, 0.75, approx(1))
    assert scores.adaptive_f == approx(1.3 * 0.25 / (0.3 + 0.25))
    assert scores.e == approx([4 / 3] + [1 / 3] * 255)


@pytest.mark.parametrize("turn", [np.asarray, np.transpose], ids=["column", "row"])
def test_a_centroid_in_the_last(turn):
    # Two blocks are empty. The bottom row matches exactly; the top two have x = 1/2 and y = 1/4.
    scores = scored(turn([[255, 0], [0, 255], [0, 0]]), turn([[0, 0], [0, 255], [0, 0]]))
    objects = 1 / 6 * 1 + 5 / 6 * 1.6 / (0.64 + 1 + sqrt(0.2))
    regions = 4 / 6 * (4 / 8 / 6) / (5 / 16 * (1 / 3 + 1 / 4)) + 2 / 6 * 1
    assert scores.s == approx((objects + regions) / 2)


def test_a_map_is_stretched_unless_it_is_constant():
    assert scored([[10, 20]], [[0, 255]]).mae == 0
    assert scored([[51, 51]], [[0, 0]]).mae == approx(0.2)


def test_the_object_is_above_128_or_true_or_one():
    saliency = np.array([[0, 255]], np.uint8)
    for mask in (np.array([[128, 129]], np.uint8), np.array([[0, 1]], np.uint8), np.array([[False, True]])):
        assert score(saliency, mask).mae == 0


@pytest.mark.filterwarnings("ignore:This class will be removed")
@given(st.integers(0, 2**32), st.integers(0, 100), st.integers(130, 255), st.sampled_from([0, 0.1, 0.7, 1]))
def test_agrees_with_pysodmetrics(seed, low, high, cover):
    random = np.random.default_rng(seed)
    mask = (random.random(random.integers(20, 40, 2)) < cover) * np.uint8(255)
    saliency = np.clip(random.normal(mask * 0.7, 60), low, high).astype(np.uint8)
    ber = sod.FmeasureV2({"ber": sod.BERHandler(False, False, with_binary=True)})
    found = {}
    for meter in (sod.Smeasure(), sod.MAE(), sod.Fmeasure(), sod.Emeasure(), ber):
        meter.step(saliency, mask)
        found |= meter.get_results()
    ours = score(saliency, mask)
    np.testing.assert_allclose(
        [ours.s, ours.mae, ours.ber, ours.adaptive_f, ours.adaptive_e],
        [found["sm"], found["mae"], found["ber"]["binary"], found["fm"]["adp"], found["em"]["adp"]],
        atol=1e-9,
    )
    curves = [found["fm"]["curve"], found["em"]["curve"], found["pr"]["p"], found["pr"]["r"]]
    np.testing.assert_allclose([ours.f, ours.e, ours.precision, ours.recall], np.fliplr(curves), atol=1e-9)


@given(st.data(), array_shapes(min_dims=2, max_dims=2))
def test_scores_are_in_range_and_ignore_transposition(data, shape):
    saliency, mask = data.draw(arrays(np.uint8, shape)), data.draw(arrays(bool, shape))
    summary = score(saliency, mask).summary()
    assert summary == approx(score(saliency.T, mask.T).summary())
    for name, value in summary.items():
        assert 0 <= value <= (mask.size / max(mask.size - 1, 1) if name.endswith("_e") else 1) + 1e-12


def test_groups_weigh_the_same_whatever_their_size():
    right, wrong = scored([[0, 255]], [[0, 255]]), scored([[255, 0]], [[0, 255]])
    tally = Tally()
    for group, scores in [("a", right), ("b", wrong), ("a", right), ("a", right)]:
        tally.add(group, scores)
    assert tally.counts == {"a": 3, "b": 1}
    assert [scores.mae for scores in tally.groups().values()] == [0, 1]
    assert tally.overall().mae == 0.5


def test_one_threshold_serves_all_images():
    low, high = scored([[0, 100, 255]], [[0, 255, 255]]), scored([[0, 100, 255]], [[0, 0, 255]])
    assert low.max_f == high.max_f == approx(1)
    assert mean([low, high]).max_f == approx((1 + 1.3 * 0.5 / (0.3 + 0.5)) / 2)


def test_unusable_input_is_refused():
    grey = np.zeros((2, 3), np.uint8)
    with pytest.raises(InputError, match="float64 map"):
        score(grey / 255, grey)
    with pytest.raises(InputError, match=r"\(2, 3\).*\(3, 2\)"):
        score(grey, grey.T)
    with pytest.raises(InputError, match="no scores"):
        Tally().overall()
