"""Saying which object is meant, and marking several."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from msgspec.structs import replace

from cosodrt import GroupState, results
from cosodrt.errors import InputError
from cosodrt.runtime.rivals import make_exclusive
from cosodrt.runtime.state import load_named
from tests.scenes import CAT_BOX, CAT_POINT, cup_mask, iou


@pytest.fixture(scope="module")
def one_pass(dino):
    return dino.with_detail("off")


@pytest.fixture(scope="module")
def cup(one_pass, cups):
    return one_pass.fit([cups[2]], masks=[cup_mask("cat") > 0])


@pytest.fixture(scope="module")
def cat(one_pass, cups):
    return one_pass.fit([cups[2]], box=CAT_BOX)


def test_one_mask_is_enough_to_find_the_object_elsewhere(one_pass, cups, cup):
    assert cup.individual and not cup.ambiguous
    assert iou(one_pass.predict([cups[1]], state=cup)[0], cup_mask("badge")) > 0.85


def test_a_point_beats_what_the_group_has_in_common(one_pass, cups):
    state = one_pass.fit([cups[2], cups[3]], point=CAT_POINT)
    with_cat, without = one_pass.predict([cups[2][:, ::-1], cups[3]], state=state)
    assert list(results.box(with_cat[:, ::-1])) == pytest.approx(CAT_BOX, abs=12)
    assert results.box(without) is None


def test_what_is_to_be_avoided_is_not_marked(one_pass, cups, tmp_path):
    left, top, right, bottom = CAT_BOX
    one_pass.fit([cups[2]], avoid=[cups[2][top:bottom, left:right]]).save(file := tmp_path / "cup.json")
    assert json.loads(file.read_text())["format"] == 2
    assert iou(one_pass.predict([cups[2]], state=GroupState.load(file))[0], cup_mask("cat")) > 0.85


def test_several_objects_share_one_encoder_pass_and_no_pixel(one_pass, cups, cup, cat, monkeypatch):
    encode, calls = one_pass.stages.encode, []
    monkeypatch.setattr(one_pass.stages, "encode", lambda *given: calls.append(1) or encode(*given))
    found = one_pass.predict([cups[2], cups[3]], state={"cup": cup, "cat": cat, "same cup": cup})
    assert len(calls) == 1
    assert list(results.box(found["cat"][0])) == pytest.approx(CAT_BOX, abs=12)
    assert found["cat"].empty == [False, True]
    assert iou(np.maximum(found["cup"][0], found["same cup"][0]), cup_mask("cat")) > 0.85
    assert sum(maps[0] > 127 for maps in found.values()).max() == 1


@given(st.lists(arrays(np.uint8, 40), min_size=1, max_size=4))
def test_a_marked_pixel_stays_in_exactly_one_map(maps):
    before = np.array(maps)
    make_exclusive(np, maps)
    np.testing.assert_array_equal((np.array(maps) > 127).sum(0), before.max(0) > 127)
    assert (maps <= before).all()


@pytest.mark.parametrize(
    ("hints", "message"),
    [
        ({"masks": [np.ones((10, 12), bool)]}, "mask of Frame 0 has 12×10 pixels; expected 400×300"),
        ({"masks": [np.zeros((300, 400), np.uint8)]}, "mask of Frame 0 is empty"),
        ({"masks": [None, np.ones((300, 400), bool)]}, "frame 1, which is missing"),
        ({"masks": np.ones((300, 400), bool)}, r"pass \[mask\]"),
        ({"box": (300, 10, 401, 50)}, "box 300,10,401,50 is not a box inside Frame 0"),
        ({"box": (50, 50, 20, 20)}, "not a width and height"),
        ({"point": (400, 0)}, "point 400,0 lies outside Frame 0"),
        ({"point": (float("nan"), 1)}, "expected X,Y"),
        ({"point": (1, 1), "box": (0, 0, 9, 9)}, "box and point"),
    ],
)
def test_a_bad_hint_is_refused(tiny, cups, hints, message):
    with pytest.raises(InputError, match=message):
        tiny.fit([cups[2]], **hints)


def test_states_that_do_not_go_together_are_refused_by_name(one_pass, cups, cup, tmp_path):
    with pytest.raises(InputError, match="state 'duck' was fitted with"):
        one_pass.predict(cups, state={"cup": cup, "duck": replace(cup, fingerprint="0" * 64)})
    with pytest.raises(InputError, match="both give an object the name 'Cup'"):
        load_named([tmp_path / "a/cup.json", tmp_path / "b/Cup.json"])
