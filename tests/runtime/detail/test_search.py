"""The rules of the search, on views that are drawn from a known mask."""

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cosodrt.runtime.detail.search import Search
from cosodrt.runtime.detail.views import View
from cosodrt.runtime.detail.windows import Window
from tests.scenes import iou

SIZE, GRID, TYPICAL = (64, 64), (15, 15), 0.7


def view_of(truth, window, cosine=TYPICAL):
    """Like the model, this marks only an object that covers a few tokens, and attends faintly to a smaller one."""
    marks, shares = (cv2.resize(truth[window.slices], size, interpolation=cv2.INTER_AREA) for size in (SIZE, GRID))
    return View(window, marks * np.uint8(shares.sum() > 3 * 255), np.float32(cosine) * shares / 255)


def run(truth, level="auto", first=None, cosine=TYPICAL):
    search, seen = Search(first or view_of(truth, Window.whole(truth.shape), cosine), TYPICAL, level), []
    for chosen in search.rounds():
        search.see([view_of(truth, window, cosine) for window in chosen])
        seen += chosen
    return cv2.resize(search.canvas.map, truth.shape[::-1]), seen


def discs(size, *circles):
    truth = np.zeros(size, np.uint8)
    for x, y, radius in circles:
        cv2.circle(truth, (x, y), radius, 255, -1)
    return truth


@given(st.integers(12, 468), st.integers(12, 258))
def test_an_object_too_small_for_one_pass_is_found_anywhere(x, y):
    truth = discs((270, 480), (x, y, 10))
    assert not run(truth, "off")[0].any()
    assert iou(run(truth)[0], truth) > 0.8


def test_a_large_object_costs_no_crop_and_a_blank_frame_only_its_halves():
    assert run(discs((270, 480), (240, 135, 120)))[1] == []
    assert len(run(discs((270, 480)))[1]) == 2


def test_tiles_find_what_the_first_pass_did_not_attend_to():
    large, small = discs((270, 480), (120, 150, 80)), discs((270, 480), (400, 60, 10))
    first = view_of(large, Window.whole(large.shape))
    assert run(large | small, "high", first)[0][60, 400] > 127 > run(large | small, "auto", first)[0][60, 400]


def test_two_small_objects_far_apart_are_both_found():
    truth = discs((270, 480), (440, 40, 12), (60, 200, 25))
    assert iou(run(truth)[0], truth) > 0.9


def test_a_poor_match_that_only_a_crop_marks_is_not_believed():
    found, seen = run(discs((270, 480), (100, 100, 12)), cosine=0.4 * TYPICAL)
    assert seen and found.max() <= 127


@pytest.mark.parametrize("size", [(1, 5000), (5000, 3), (100, 100_000)])
def test_the_work_is_bounded_however_elongated_the_frame(size):
    assert 0 < len(run(np.full(size, 255, np.uint8), "high")[1]) < 150
