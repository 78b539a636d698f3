"""The second look with the real model."""

import os
import threading

import numpy as np
import pytest
from PIL import Image

import cosodrt
from cosodrt import results
from cosodrt.errors import InputError
from cosodrt.runtime import file_reader, store
from cosodrt.runtime.devices.cpu import downscale_frame
from cosodrt.runtime.pipeline import Observer
from tests.scenes import backdrop, cup_mask, iou, with_cup


@pytest.fixture(scope="module")
def state(dino, cups):
    return dino.fit([cups[0], cups[1], cups[3]])


def test_a_small_cup_in_a_large_frame_is_found_and_is_not_called_empty(dino, state):
    scene, truth = with_cup(backdrop((1080, 1920)), 200, 800, 110)
    assert (truth > 0).mean() < 0.005
    maps = dino.predict([scene], state=state)
    assert iou(maps[0], truth) > 0.85 > iou(dino.with_detail("off").predict([scene], state=state)[0], truth)
    assert maps.empty == [False] and maps.presence[0] > 0.5
    assert list(results.box(maps[0])) == pytest.approx([800, 200, 910, 301], abs=8)


def test_a_panorama_does_as_well_as_its_photograph(dino, state, cups):
    panorama, truth = (np.pad(part, ((0, 0), (900, 300), (0, 0))) for part in (cups[2], cup_mask("cat")[..., None]))
    assert iou(dino.predict([panorama], state=state)[0], truth[..., 0]) > 0.9


def test_a_frame_under_one_and_a_half_times_the_networks_gets_one_pass(tiny, cups):
    for side, is_same in ((83, True), (84, False)):
        frames = [downscale_frame(cup, (60, side)) for cup in cups]
        assert np.array_equal(tiny.predict(frames), tiny.with_detail("off").predict(frames)) == is_same


def test_every_kind_of_frame_gets_the_same_second_look(tiny, cups, tmp_path, monkeypatch):
    expected, files = tiny.predict(cups), [tmp_path / f"{index}.png" for index in range(len(cups))]
    for cup, file in zip(cups, files, strict=True):
        Image.fromarray(cup).save(file, compress_level=1)

    def refilled():
        for cup in cups:
            yield (buffer := cup.copy())
            buffer[...] = 0

    monkeypatch.setattr(store, "DEVICE_BYTES", 1)
    monkeypatch.setattr(store, "HOST_BYTES", 500_000)
    monkeypatch.setattr(store, "SPARE_BYTES", 800_000)
    for maps in (
        tiny.predict(files),
        tiny.predict(refilled()),
        tiny.predict(map(Image.fromarray, cups), channel_order="bgr"),
        tiny.predict([cup[..., ::-1] for cup in cups], channel_order="bgr"),
        tiny.predict(cups * 2)[5:],
    ):
        assert max(np.abs(one.astype(int) - other).max() for one, other in zip(maps, expected, strict=True)) <= 1


def test_a_pipe_is_read_once_and_a_changed_file_is_refused(tiny, cups, tmp_path, monkeypatch):
    monkeypatch.setattr(file_reader, "_MOST_KEPT_PIXELS", 0)
    Image.fromarray(cups[0]).save(file := tmp_path / "cup.png")
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[file.read_bytes()], daemon=True).start()
    np.testing.assert_array_equal(*tiny.predict([file, pipe]))
    with pytest.raises(InputError, match=r"cup\.png changed"):
        list(tiny.iter_predict([file], observer=Observer(encoded=lambda _: Image.new("RGB", (99, 99)).save(file))))


def test_levels_are_checked(tiny_bundle, slim_bundle, slim):
    assert slim.detail == "off"
    with pytest.raises(InputError, match="'best'; expected off, auto or high"):
        cosodrt.load(tiny_bundle.folder, detail="best")
    with pytest.raises(InputError, match="coegnet-slim makes one pass"):
        cosodrt.load(slim_bundle.folder, detail="high")
