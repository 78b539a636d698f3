"""Large images take turns in memory, and one that does not fit is named."""

import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from cosodrt import images, sample
from cosodrt.errors import DeviceError
from cosodrt.io import decoding
from cosodrt.runtime.file_reader import FileReader
from cosodrt.system import memory, resources


class Gauge:
    """Notes which amounts were held at the same time."""

    def __init__(self):
        self.held, self.seen, self.lock = [], [], threading.Lock()

    def hold(self, amount, seconds):
        with self.lock:
            self.held.append(amount)
            self.seen.append(list(self.held))
        time.sleep(seconds)
        with self.lock:
            self.held.remove(amount)


@given(st.lists(st.integers(1, 150), min_size=1, max_size=12))
def test_every_image_gets_its_turn_and_only_a_lone_one_exceeds_the_budget(sizes):
    budget, gauge = memory.PixelBudget(100), Gauge()

    def decode(pixels):
        with budget.holding(pixels), budget.holding(pixels):  # As when a writer reads the photograph again.
            gauge.hold(pixels, 0.001)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(decode, sizes))
    assert len(gauge.seen) == len(sizes)
    assert all(sum(together) <= 100 or len(together) == 1 for together in gauge.seen)


@pytest.mark.parametrize(("limit", "at_once"), [(100e6, 1), (100e9, 4)])
def test_fewer_files_are_decoded_at_once_in_little_memory(tmp_path, monkeypatch, limit, at_once):
    Image.new("L", (1500, 1000), 7).save(tmp_path / "large.png")
    gauge, load = Gauge(), decoding.load
    monkeypatch.setattr(memory, "_budgets", {})
    monkeypatch.setattr(resources, "memory", lambda: limit)
    monkeypatch.setattr(decoding, "load", lambda *arguments: gauge.hold(1, 0.05 * at_once) or load(*arguments))
    reader = FileReader((32, 32), threads=4)
    photos = [reader.submit(tmp_path / "large.png") for _ in range(4)]
    assert all((photo.result().pixels == 7).all() for photo in photos)
    assert max(map(len, gauge.seen)) == at_once


@pytest.mark.parametrize(
    "allocate",
    [lambda: np.empty(1 << 60, np.uint8), lambda: cv2.resize(np.zeros((1, 1), np.uint8), (1 << 30, 1 << 30))],
    ids=["NumPy", "OpenCV"],
)
def test_an_image_that_does_not_fit_fails_its_group_by_name(cli, tiny_bundle, tmp_path, monkeypatch, allocate):
    for group in ("huge", "small"):
        (tmp_path / "in" / group).mkdir(parents=True)
        Image.open(sample.IMAGES / "cat.jpg").save(tmp_path / "in" / group / f"{group}.png")
    load = decoding.load
    monkeypatch.setattr(decoding, "load", lambda image, name: allocate() if name.stem == "huge" else load(image, name))
    with pytest.raises(DeviceError, match=r"Memory ran out while working on .*huge\.png"):
        images.read_photo(tmp_path / "in/huge/huge.png")
    run = cli("predict", tmp_path / "in", "-o", tmp_path / "out", "--model", tiny_bundle.folder, "--device", "cpu")
    assert run.returncode == 1 and "huge.png; this process may use" in run.stderr
    assert [path.name for path in tmp_path.glob("out/*/*.png")] == ["small.png"]


@pytest.mark.parametrize(
    ("step", "named"),
    [("cosodrt.results.cutout", "astronaut.jpg"), ("cosodrt.runtime.devices.cpu.CpuOperations.upscale", "cups")],
)
def test_memory_that_runs_out_after_decoding_is_named_too(cli, tiny_bundle, tmp_path, monkeypatch, step, named):
    monkeypatch.setattr(step, lambda *_: cv2.resize(np.zeros((1, 1), np.uint8), (1 << 30, 1 << 30)))
    run = cli("predict", sample.IMAGES, "-o", tmp_path, "--cutouts", "--model", tiny_bundle.folder, "--device", "cpu")
    assert run.returncode == 1 and f"{named}; this process may use" in run.stderr


def test_four_images_of_100_megapixels_get_their_maps_within_2_gb(tiny_bundle, tmp_path):
    (tmp_path / "in").mkdir()
    photo = images.encode_png(np.zeros((10_000, 10_000, 3), np.uint8))
    for name in "abcd":
        (tmp_path / f"in/{name}.png").write_bytes(photo)
    limit = "import resource; resource.setrlimit(resource.RLIMIT_DATA, (2 * 10**9,) * 2)"
    arguments = ["predict", tmp_path / "in", "-o", tmp_path / "out", "--model", tiny_bundle.folder, "--device=cpu"]
    command = [sys.executable, "-c", f"{limit}; from cosodrt.cli import main; main()", *arguments, "--threads=4"]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0 and "Wrote 4 maps" in run.stderr, run.stderr
