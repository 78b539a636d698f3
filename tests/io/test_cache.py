"""A warm cache may be read-only, and damage in a cache is repaired."""

import shlex
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import cosodrt
from cosodrt import images, sample
from cosodrt.io import cache
from tests.calibration.small import small_bundle, small_graph


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    (folder := tmp_path / "cache").mkdir()
    monkeypatch.setenv("COSODRT_CACHE", str(folder))
    return folder


def run_with_read_only(folder, *command):
    """Run a command in a mount namespace of its own, where the folder is a read-only file system."""
    mount = shlex.join(["mount", "--bind", "-o", "ro", str(folder), str(folder)])
    script = f"{mount} && exec {shlex.join(map(str, command))}"
    return subprocess.run(["unshare", "--map-root-user", "--mount", "sh", "-c", script], capture_output=True, text=True)


def test_a_read_only_cache_serves_what_it_holds_and_says_what_to_do_otherwise(tiny_bundle, tiny, own_cache, tmp_path):
    if not shutil.which("unshare") or run_with_read_only(own_cache, "true").returncode:
        pytest.skip("needs to mount a file system read-only")
    shutil.copytree(tiny_bundle.folder, own_cache / "bundles" / tiny_bundle.folder.name)
    (own_cache / "locks").mkdir()
    predict = sys.executable, "-m", "cosodrt", "predict", sample.IMAGES, "--device", "cpu", "-o", tmp_path / "maps"
    warm = run_with_read_only(own_cache, *predict, "--size", 56, "--precision", "fp32")
    assert warm.returncode == 0, warm.stderr
    expected = tiny.predict(images.list_images(sample.IMAGES))[2]
    np.testing.assert_array_equal(Image.open(tmp_path / "maps/cat.png"), expected)
    cold = run_with_read_only(own_cache, *predict, "--size", 70)
    assert cold.returncode == 1 and "read-only. Set COSODRT_CACHE" in cold.stderr


def test_a_widened_graph_is_made_again_if_damaged_and_needs_no_cache(own_cache, tmp_path, cups, monkeypatch):
    bundle = small_bundle(tmp_path / "bundle", small_graph())
    expected = cosodrt.load(bundle, device="cpu").predict(cups[:1])
    (copy,) = own_cache.glob("widened/*.onnx")
    sound, middle = copy.read_bytes(), copy.stat().st_size // 2
    copy.write_bytes(sound[:middle] + bytes(200) + sound[middle + 200 :])
    np.testing.assert_array_equal(cosodrt.load(bundle, device="cpu").predict(cups[:1]), expected)
    assert copy.read_bytes() == sound

    monkeypatch.setenv("COSODRT_CACHE", str(copy / "no folder can be made here"))
    np.testing.assert_array_equal(cosodrt.load(bundle, device="cpu").predict(cups[:1]), expected)
    assert cache.scratch_folder() is None
