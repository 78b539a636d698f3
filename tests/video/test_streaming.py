import runpy
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace

from cosodrt import results, sample, video
from cosodrt.errors import InputError


def test_the_fitted_object_is_followed_through_a_clip(dino, state, clip, cup_mask):
    cup, mirrored, grey = video.stream(dino, clip, state)
    assert [(one.index, one.time, one.rate) for one in (cup, mirrored, grey)] == [
        (0, 0, 10),
        (1, 0.1, 10),
        (2, 0.2, 10),
    ]
    for found, truth in ((cup, cup_mask), (mirrored, cup_mask[:, ::-1])):
        assert list(found.box) == pytest.approx(list(results.box(truth)), abs=8)
        assert found.presence > 0.5
    assert grey.box is None
    assert grey.presence < 0.5
    assert [len(one.objects) for one in (cup, grey)] == [1, 0]


def test_independent_frames_are_marked_as_photographs_are(tiny, state, clip):
    for marked in video.stream(tiny, clip, state, independent=True):
        np.testing.assert_array_equal(marked.map, tiny.predict([marked.frame], state=state)[0])


def test_a_limit_or_a_stop_ends_the_stream_and_its_thread(dino, state, clip):
    before = set(threading.enumerate())
    assert len(list(video.stream(dino, clip, state, limit=1))) == 1
    assert not list(video.stream(dino, clip, state, stop=lambda: True))
    assert set(threading.enumerate()) <= before


def test_mistakes_are_refused_at_the_call(dino, state, state_file, clip):
    with pytest.raises(InputError, match="cosodrt fit"):
        video.stream(dino, clip)
    with pytest.raises(InputError, match=r"GroupState\.load"):
        video.stream(dino, clip, state_file)
    with pytest.raises(InputError, match="fitted with coeg-dino"):
        video.stream(dino, clip, replace(state, fingerprint="0" * 64))
    with pytest.raises(InputError, match="limit is 0"):
        video.stream(dino, clip, state, limit=0)


def test_the_example_follows_the_cup(dino_bundle, clip, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", str(sample.IMAGES), str(clip), str(dino_bundle.folder)])
    runpy.run_path(str(Path(__file__).parents[2] / "examples/follow_object.py"))
    first, _, last = capsys.readouterr().out.splitlines()
    assert first.startswith("0.00 s: Box(")
    assert last == "0.20 s: not in view"
