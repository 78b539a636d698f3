"""Cut-outs, on drawn scenes whose matte and colours are known."""

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cosodrt import results
from cosodrt.results import matting
from cosodrt.runtime.detail import edges
from cosodrt.runtime.devices.cpu import CpuDevice
from tests.composites import composite, rough_map

SCENE = composite((240, 320))
CRISP = np.rint(255 * SCENE.matte).astype(np.uint8)
MIDDLE, CORNER = np.s_[105:135, 145:175], np.s_[5:35, 5:35]
seeds = st.integers(0, 2**32 - 1)


def with_level(place, level):
    saliency = CRISP.copy()
    saliency[place] = level
    return saliency


@pytest.fixture(scope="module")
def large():
    """A scene of 12 megapixels, and a network's map of it."""
    scene = composite((3000, 4000))
    return scene, rough_map(scene.matte, (256, 256))


@pytest.mark.parametrize("detail", ["off", "auto"])
def test_at_12_megapixels_an_edge_is_narrow_in_place_and_free_of_the_background(large, detail):
    scene, small = large
    saliency = cv2.resize(small, (4000, 3000)) if detail == "off" else edges.upscale(CpuDevice(), small, scene.pixels)
    cutout = results.cutout(scene.pixels, saliency)
    edge = cv2.dilate(((scene.matte > 0) & (scene.matte < 1)).view(np.uint8), np.ones((3, 3), np.uint8)) > 0
    assert np.array_equal(cutout[..., 3] * ~edge, ((scene.matte == 1) & ~edge) * np.uint8(255))
    alpha = cutout[edge][:, 3] / 255
    assert np.abs(alpha - scene.matte[edge]).max() < 0.2
    # Left as they are, these pixels would be off by up to 50 levels, all towards the background.
    error = alpha[:, None] * (cutout[edge][:, :3].astype(int) - scene.foreground[edge])
    assert np.abs(error.mean(0)).max() < 1 and np.abs(error).max() < 20


@pytest.mark.parametrize("level", [70, 127, 140])
def test_the_inside_is_solid_and_keeps_its_colours_where_the_map_is_unsure(level):
    cutout = results.cutout(SCENE.pixels, with_level(MIDDLE, level))
    assert (cutout[MIDDLE][..., 3] == 255).all()
    np.testing.assert_array_equal(cutout[MIDDLE][..., :3], SCENE.pixels[MIDDLE])


def test_a_true_gap_stays_open():
    assert not results.cutout(SCENE.pixels, with_level(MIDDLE, 10))[108:132, 148:172].any()


@pytest.mark.parametrize(("place", "level"), [(CORNER, 100), (CORNER, 190), (np.s_[5:9, 5:9], 255)])
def test_ghosts_and_specks_are_left_out(place, level):
    assert not results.cutout(SCENE.pixels, with_level(place, level))[:40, :40].any()


def test_a_second_object_is_kept():
    assert (results.cutout(SCENE.pixels, with_level(CORNER, 240))[8:32, 8:32, 3] == 255).all()


def test_a_lone_unsure_object_is_kept_but_an_empty_map_gives_nothing():
    assert (results.cutout(SCENE.pixels, (SCENE.matte > 0.5) * np.uint8(150))[MIDDLE][..., 3] == 255).all()
    assert not results.cutout(SCENE.pixels, CRISP // 2).any()


def test_an_object_of_the_backgrounds_colour_keeps_its_outline():
    cutout = results.cutout(np.full_like(SCENE.pixels, 200), CRISP)
    assert np.count_nonzero((cutout[..., 3] > 127) != (CRISP > 127)) < 20
    assert (cutout[cutout[..., 3] > 0][:, :3] == 200).all()


@given(seeds, st.integers(1, 70), st.integers(1, 70))
def test_transparent_pixels_are_black_and_the_inputs_stay_as_they_were(seed, height, width):
    random = np.random.default_rng(seed)
    image = random.integers(1, 256, (width, height, 3), np.uint8).transpose(1, 0, 2)[..., ::-1]
    saliency = cv2.resize(random.integers(0, 256, (4, 4), np.uint8), (height, width)).T
    image.flags.writeable = saliency.flags.writeable = False
    cutout = results.cutout(image, saliency)
    assert cutout.shape == (height, width, 4) and not cutout[cutout[..., 3] == 0].any()


def test_the_background_away_from_the_edge_leaves_no_trace():
    other = SCENE.pixels.copy()
    other[cv2.dilate(CRISP, np.ones((25, 25), np.uint8)) == 0] = 0
    np.testing.assert_array_equal(results.cutout(other, CRISP), results.cutout(SCENE.pixels, CRISP))


def test_tiles_leave_no_seams(monkeypatch):
    in_tiles = results.cutout(SCENE.pixels, CRISP)
    monkeypatch.setattr(matting, "_TILE", 1000)
    assert np.abs(results.cutout(SCENE.pixels, CRISP).astype(int) - in_tiles).max() <= 1
