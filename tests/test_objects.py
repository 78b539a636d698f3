import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from cosodrt import results
from cosodrt.errors import InputError


def test_two_ducks_in_opposite_corners_are_two_objects_and_a_speck_is_none():
    saliency = np.full((60, 80), 127, np.uint8)
    saliency[:10, :10], saliency[40:, 60:], saliency[30, 5] = 255, 204, 255
    saliency[45:50, 65:70] = 0
    large, small = results.objects(saliency)
    assert json.loads(json.dumps(large.summary())) == {"box": [60, 40, 80, 60], "area": 375, "score": 0.8}
    assert (small.box, small.area, small.score) == ((0, 0, 10, 10), 100, 1)
    np.testing.assert_array_equal(large.mask, (saliency == 204) * np.uint8(255), strict=True)


def test_objects_that_touch_at_a_corner_stay_one_and_one_inside_a_ring_is_its_own():
    saliency = np.zeros((60, 80), np.uint8)
    saliency[:10, :10] = saliency[10:50, 10:50] = 255
    saliency[15:45, 15:45], saliency[25:35, 25:35] = 0, 200
    ring, centre = results.objects(saliency)
    assert np.array_equal(ring.mask > 0, saliency == 255) and np.array_equal(centre.mask > 0, saliency == 200)


@given(st.integers(0, 2**32 - 1), st.integers(1, 40), st.integers(1, 40), st.integers(120, 255))
def test_the_objects_are_the_connected_parts_and_agree_with_the_box(seed, height, width, peak):
    saliency = np.random.default_rng(seed).integers(0, peak + 1, (height, width), np.uint8)
    found, box = results.objects(saliency), results.box(saliency)
    assert bool(found) == (box is not None)
    numbers = ndimage.label(saliency > 127, np.ones((3, 3)))[0]
    for one in found:
        inside = one.mask == 255
        assert np.array_equal(inside, numbers == numbers[inside][0]) and one.area == inside.sum()
        assert one.score == pytest.approx(saliency[inside].mean() / 255)
    if found:
        areas = np.bincount(numbers.ravel())[1:]
        assert [one.area for one in found] == sorted(areas[areas >= areas.max() / 50], reverse=True)
        rows, columns = np.nonzero(sum(one.mask for one in found))
        assert box == (columns.min(), rows.min(), columns.max() + 1, rows.max() + 1)


def test_anything_but_a_map_is_refused():
    with pytest.raises(InputError, match="expected an H×W uint8"):
        results.objects(np.ones((4, 4)))
