import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cosodrt import results
from cosodrt.errors import InputError

IMAGE = np.random.default_rng(0).integers(1, 256, (60, 80, 3), np.uint8)


def rectangle(left, top, right, bottom):
    saliency = np.zeros((60, 80), np.uint8)
    saliency[top:bottom, left:right] = 200
    return saliency


@given(st.integers(0, 70), st.integers(0, 50), st.integers(5, 10), st.integers(5, 10), st.integers(0, 100))
def test_a_crop_is_the_box_and_its_margin_inside_the_image(left, top, width, height, margin):
    saliency = np.maximum(rectangle(left, top, left + width, top + height), 127)
    assert results.box(saliency) == (left, top, left + width, top + height)
    expected = IMAGE[max(top - margin, 0) : top + height + margin, max(left - margin, 0) : left + width + margin]
    assert np.array_equal(results.crop(IMAGE, saliency, margin), expected)


@pytest.mark.parametrize("saliency", [rectangle(0, 0, 0, 0), rectangle(3, 3, 5, 5)], ids=["blank", "speck"])
def test_an_empty_map_has_no_box_and_no_crop(saliency):
    assert results.box(saliency) is None and results.crop(IMAGE, saliency) is None


def test_pictures_treat_object_and_background_apart():
    saliency = rectangle(10, 10, 30, 30)
    inside = saliency > 0
    assert np.array_equal(results.mask(saliency), inside * 255)
    overlay = results.overlay(IMAGE, saliency)
    assert np.array_equal(overlay[~inside], IMAGE[~inside]) and overlay[inside, 1].mean() > IMAGE[inside, 1].mean() + 30


def test_a_sheet_wraps_after_eight_and_takes_any_shape():
    sliver = np.zeros((1, 3000, 3), np.uint8)
    sheet = results.contact_sheet([IMAGE] * 8 + [sliver], [rectangle(0, 0, 9, 9)] * 8 + [sliver[..., 0]])
    assert sheet.shape == (4 * 204, 8 * 204, 3)


def test_a_map_of_another_image_is_refused():
    with pytest.raises(InputError, match="Give the image that the map was made from"):
        results.overlay(IMAGE[:30], rectangle(0, 0, 9, 9))
    with pytest.raises(InputError, match="expected an H×W uint8"):
        results.box(rectangle(0, 0, 9, 9) / 255)


def test_an_overlay_is_the_same_in_bands(cups, monkeypatch):
    saliency = cups[0][..., 1]
    whole = results.overlay(cups[0], saliency)
    monkeypatch.setattr(results.pictures, "_BAND_PIXELS", 7 * saliency.shape[1])
    np.testing.assert_array_equal(results.overlay(cups[0], saliency), whole)
