import cv2
import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from cosodrt.evaluation.boundaries import band
from cosodrt.evaluation.metrics import score


@given(st.integers(0, 2**32), st.integers(1, 60), st.integers(1, 60), st.integers(1, 12))
def test_the_band_is_what_the_papers_repeated_erosion_removes(seed, height, width, thickness):
    mask = cv2.resize(np.random.default_rng(seed).random((4, 4)), (width, height)) > 0.3
    core = cv2.erode(np.pad(mask, 1).view(np.uint8), np.ones((3, 3), np.uint8), iterations=thickness)[1:-1, 1:-1]
    np.testing.assert_array_equal(band(mask, thickness), mask & (core == 0))


def test_a_shifted_square_worked_out_by_hand():
    # The diagonal is 1,000 pixels long, so each band is 5 wide and has 100² − 90² pixels.
    mask = np.zeros((600, 800), np.uint8)
    mask[100:200, 100:200] = 255
    shared = 2 * 5 * 98 + 2 * 3 * 90
    assert score(np.roll(mask, 2, 1), mask).boundary_iou == approx(shared / (2 * 1900 - shared))


def test_a_faint_map_counts_as_empty():
    mask = np.eye(9, dtype=np.uint8) * 255
    assert score(mask // 2, mask).boundary_iou == 0
    assert score(mask // 2, mask * 0).boundary_iou == 1
