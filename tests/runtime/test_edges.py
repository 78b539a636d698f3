"""Guided upscaling, on drawn scenes whose true edges are known."""

import shutil

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cosodrt.evaluation.boundaries import boundary_iou
from cosodrt.runtime import presence
from cosodrt.runtime.detail import edges, snapping
from cosodrt.runtime.devices.cpu import CpuDevice
from cosodrt.runtime.devices.cuda.device import CudaDevice
from tests.composites import composite, rough_map

CPU = CpuDevice()
SCENE = composite((480, 640))
SMALL = rough_map(SCENE.matte, (128, 128))
seeds, sides = st.integers(0, 2**32 - 1), st.integers(1, 70)


def bilinear(small, pixels):
    return cv2.resize(small, pixels.shape[1::-1])


def distance(first, second):
    return np.abs(first.astype(int) - second)


@pytest.mark.parametrize("size", [(300, 400), (900, 1200)], ids=["one step", "two steps"])
def test_misplaced_edges_move_onto_those_of_the_photograph(size):
    scene = composite(size)
    small, truth = rough_map(scene.matte, (128, 128)), scene.matte > 0.5
    assert boundary_iou(bilinear(small, scene.pixels) > 127, truth) < 0.6
    assert boundary_iou(edges.upscale(CPU, small, scene.pixels) > 127, truth) > 0.9


def test_an_object_of_the_backgrounds_colour_keeps_its_shape():
    small = SMALL.copy()
    small[5, 10:100] = small[110:113, 5:8] = 230
    flat = np.full_like(SCENE.pixels, 200)
    assert distance(edges.upscale(CPU, small, flat), bilinear(small, flat)).max() <= 1


@pytest.mark.parametrize("level", [0, 100, 127, 180, presence.SURE_ABOVE])
def test_a_faint_patch_stays_faint(level):
    faint = np.rint(SMALL * (level / 255)).astype(np.uint8)
    assert edges.upscale(CPU, faint, SCENE.pixels).max() <= level


@given(seeds, st.tuples(sides, sides), st.tuples(sides, sides))
def test_any_sizes_strides_and_channel_order_give_the_same_map_within_the_small_ones_levels(seed, small_size, size):
    random = np.random.default_rng(seed)
    small = random.integers(60, 200, small_size, np.uint8)
    view = random.integers(0, 256, (size[1], 2 * size[0], 3), np.uint8).transpose(1, 0, 2)[::2]
    result = edges.upscale(CPU, small, view.copy())
    assert result.shape == size and result.dtype == np.uint8
    assert small.min() <= result.min() and result.max() <= small.max()
    np.testing.assert_array_equal(edges.upscale(CPU, np.asfortranarray(small), view[..., ::-1]), result)


@given(seeds)
def test_rounding_in_the_map_changes_the_result_little(seed):
    nudged = (SMALL + np.random.default_rng(seed).integers(-1, 2, SMALL.shape)).clip(0, 255).astype(np.uint8)
    change = distance(edges.upscale(CPU, nudged, SCENE.pixels), edges.upscale(CPU, SMALL, SCENE.pixels))
    assert change.max() <= 16 and change.mean() < 0.5


@pytest.mark.parametrize("size", [(256, 256), (250, 301)])
def test_a_faint_speck_far_away_leaves_the_object_as_it_was(size):
    small = np.zeros(size, np.uint8)
    small[:128, :128] = SMALL
    pixels = np.pad(SCENE.pixels, ((0, round(3.75 * (size[0] - 128))), (0, 5 * (size[1] - 128)), (0, 0)), "edge")
    without = edges.upscale(CPU, small, pixels)
    small[-1, -1] = 20
    assert distance(edges.upscale(CPU, small, pixels), without)[:480, :640].max() <= 2


def test_the_result_does_not_depend_on_how_many_cells_are_drawn_at_once(monkeypatch):
    whole = edges.upscale(CPU, SMALL, SCENE.pixels)
    monkeypatch.setattr(snapping, "_PIXELS_AT_ONCE", 5000)
    np.testing.assert_array_equal(edges.upscale(CPU, SMALL, SCENE.pixels), whole)


def check_against_the_cpu(device):
    crop = np.s_[20:-20, 30:-30]
    with device.working():
        result = edges.upscale(device, device.xp.asarray(SMALL), device.xp.asarray(SCENE.pixels)[crop])
        assert device.owns(result)
        change = distance(device.download(result), edges.upscale(CPU, SMALL, SCENE.pixels[crop]))
    assert change.max() <= 8 and change.mean() < 0.1


def test_the_kernels_give_the_cpus_result(kernel_device):
    check_against_the_cpu(kernel_device)


@pytest.mark.skipif(not shutil.which("g++"), reason="running the kernels on the CPU needs g++")
def test_no_picture_leaves_the_gpu(cupy):
    check_against_the_cpu(CudaDevice(0))
    # These are the device's warm-up, the lists of marked rows and of marked columns, and the test's own download.
    assert cupy.queued.count("download") == 4
