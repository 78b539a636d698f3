"""What the frame before adds, on views that are drawn by hand."""

import cv2
import numpy as np
import pytest

from cosodrt.runtime.detail.tracking import Tracker
from cosodrt.runtime.detail.views import Picture, View
from cosodrt.runtime.detail.windows import Window
from cosodrt.runtime.devices.cpu import CpuDevice
from tests.scenes import backdrop

FRAME = 240, 320
SCENE = backdrop(FRAME)


def view(*things):
    """Each thing is the column of a square in a 64×64 map, its level, and its cosine with the axis."""
    marks, attention = np.zeros((64, 64), np.uint8), np.zeros((64, 64), np.float32)
    for left, level, cosine in things:
        marks[24:40, left : left + 16], attention[24:40, left : left + 16] = level, cosine
    return View(Window.whole(FRAME), marks, cv2.resize(attention, (16, 16), interpolation=cv2.INTER_AREA))


def step(tracker, whole, pixels=SCENE, level="off"):
    (search,) = tracker.searches(CpuDevice(), Picture("frame", pixels, False), [whole], [0.7], level)
    looked_at = []
    for chosen in search.rounds():
        search.see([View(window, 0 * whole.map, 0 * whole.attention) for window in chosen])
        looked_at += chosen
    return search.canvas.map, looked_at


def test_a_moment_of_doubt_is_no_blink_but_a_vanished_object_leaves_no_ghost():
    tracker = Tracker([False])
    marked = [step(tracker, view((8, level, 0.7)))[0][32, 16] > 127 for level in (100, 255, 100, 255, 3, 100)]
    assert marked == [False, True, True, True, False, False]


def test_a_cut_forgets_the_object():
    tracker = Tracker([False])
    step(tracker, view((8, 255, 0.7)))
    assert step(tracker, view((8, 100, 0.7)), SCENE + np.uint8(128))[0].max() <= 127


def test_the_search_looks_where_the_object_has_moved():
    tracker = Tracker([False])
    step(tracker, view((8, 255, 0.7)))
    (window,) = step(tracker, view(), np.roll(SCENE, 20, 1), "auto")[1]
    assert window.centre == pytest.approx((120, 100), abs=10)


@pytest.mark.parametrize("individual", [False, True])
def test_a_look_alike_is_left_out_only_if_one_thing_was_pointed_out(individual):
    tracker, wanted, other = Tracker([individual]), (4, 255, 0.7), (44, 255, 0.55)
    for things in ((wanted, other), (other,), (other,), (wanted,)):
        found = step(tracker, view(*things))[0]
        assert (found[32, 12] > 127) == (wanted in things)
        assert (found[32, 52] > 127) == (other in things and not individual)
