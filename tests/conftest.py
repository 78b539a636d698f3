"""Fixtures for the whole suite."""

import importlib.util
import logging
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings
from PIL import Image, ImageOps

import cosodrt
from cosodrt import images, sample
from cosodrt.cli import main
from cosodrt.loading import cached_bundle
from cosodrt.models.recipe import Recipe
from cosodrt.runtime.devices.selection import gpu_count

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        if not gpu_count():
            pytest.skip("needs an NVIDIA GPU")
        pytest.importorskip("cupy")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """tools/gpu-check sets COSODRT_REQUIRE_GPU, because a GPU test that was skipped has shown nothing."""
    report = yield
    if report.skipped and item.get_closest_marker("gpu") and os.environ.get("COSODRT_REQUIRE_GPU") == "1":
        report.outcome, report.longrepr = "failed", f"A GPU test may not be skipped here. {report.longrepr[-1]}"
    return report


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """Keeps out of the user's cache. Set COSODRT_TEST_CACHE to keep exported bundles between runs."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("COSODRT_CACHE", os.environ.get("COSODRT_TEST_CACHE") or str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def _one_thread_for_each_worker():
    """ONNX Runtime does not read OMP_NUM_THREADS, by which tools/test limits the other libraries."""
    with pytest.MonkeyPatch.context() as patch:
        if os.environ.get("OMP_NUM_THREADS") == "1":
            patch.setattr("cosodrt.runtime.backends.onnx_runtime.sessions.cores", lambda: 1)
        yield


@pytest.fixture(scope="session")
def dino_bundle():
    """The default model's FP16 bundle. Copy it before changing it."""
    return cached_bundle(Recipe.choose("coeg-dino"), "fp16")


@pytest.fixture(scope="session")
def slim_bundle():
    """A small FP16 bundle of coegnet-slim. Copy it before changing it."""
    return cached_bundle(Recipe.choose("coegnet-slim", size="144x176"), "fp16")


@pytest.fixture(scope="session")
def dino(dino_bundle):
    return cosodrt.load(dino_bundle.folder, device="cpu")


@pytest.fixture(scope="session")
def slim(slim_bundle):
    return cosodrt.load(slim_bundle.folder, device="cpu")


@pytest.fixture(scope="session")
def tiny_bundle():
    """Where there is no PyTorch, tools/test-triton has put it in the cache."""
    return cached_bundle(Recipe.choose("coeg-dino", size=56), "fp32")


@pytest.fixture(scope="session")
def tiny(tiny_bundle):
    return cosodrt.load(tiny_bundle.folder, device="cpu")


@pytest.fixture(scope="session")
def tiny_file(tiny_bundle, tmp_path_factory):
    """The standalone file of `tiny_bundle`."""
    from cosodrt.export import standalone

    standalone.export(tiny_bundle, path := tmp_path_factory.mktemp("standalone") / "tiny.onnx")
    return path


@pytest.fixture(scope="session")
def cups():
    """The sample group as read-only arrays, in the order of their names."""
    return [images.read_photo(path).pixels for path in images.list_images(sample.IMAGES)]


@pytest.fixture(scope="session")
def shared():
    """Labelled groups and golden maps, which cannot be redistributed."""
    folder = Path(os.environ.get("COSODRT_TEST_DATA") or Path(__file__).parents[2] / "shared")
    if not folder.is_dir():
        pytest.skip("the labelled groups and golden maps are absent; COSODRT_TEST_DATA names their folder")
    return folder


@pytest.fixture(scope="session")
def golden_checkpoint(shared, tmp_path_factory):
    """Draws a synthetic checkpoint in its authors' format, once per name."""
    spec = importlib.util.spec_from_file_location("make_checkpoint", shared / "golden/make_checkpoint.py")
    maker = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(maker)
    folder = tmp_path_factory.mktemp("golden")

    def draw(name):
        if not (folder / name).exists():
            maker.make_checkpoint(name, 0, folder / name)
        return folder / name

    yield draw
    for file in folder.iterdir():
        file.unlink()


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs the command line in this process; gives returncode, stdout and stderr."""
    logger = logging.getLogger("cosodrt")
    for attribute in ("handlers", "propagate"):
        monkeypatch.setattr(logger, attribute, getattr(logger, attribute))

    def run(*arguments):
        command = ["cosodrt", *map(str, arguments)]
        monkeypatch.setattr(sys, "argv", command)
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main()
        return subprocess.CompletedProcess(command, stop.value.code or 0, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def groups(tmp_path_factory):
    """Eight folders with the same first image. The others differ in number, size, format and content."""
    root, files = tmp_path_factory.mktemp("groups"), images.list_images(sample.IMAGES)
    for number in range(8):
        (folder := root / f"group{number}").mkdir()
        shutil.copy(files[0], folder / "0.jpg")
        for index in range(1, 2 + number % 3):
            with Image.open(files[1 + (number + index) % 4]) as photo:
                changed = (ImageOps.mirror(photo) if number % 2 else photo).resize((90 + 7 * number, 60 + 9 * index))
            changed.save(folder / f"{index}.{'png' if index % 2 else 'jpg'}")
    return sorted(root.iterdir())
