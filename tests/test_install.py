"""A wheel, installed outside the checkout with only the `cpu` extra. Needs a package index."""

import json
import os
import subprocess
import sys
import venv
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub.constants import HF_HUB_CACHE
from PIL import Image

import cosodrt
from cosodrt import images, sample
from cosodrt.models.coeg_dino import DINOV2_S

CHECKOUT = Path(__file__).parents[1]
NO_NETWORK = """
import os, sys
sys.addaudithook(lambda event, _: event in ("socket.connect", "socket.getaddrinfo") and os._exit(99))
"""


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    """The site-packages of a new environment, whose Python ends if it reaches for the network."""
    folder = tmp_path_factory.mktemp("install")
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", folder, CHECKOUT], check=True)
    (wheel,) = folder.glob("*.whl")
    venv.create(folder, symlinks=True)
    subprocess.run([*pip, "--python", folder / "bin/python", "install", "--no-compile", f"{wheel}[cpu]"], check=True)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "sitecustomize.py").write_text(NO_NETWORK)
    return packages


@pytest.fixture
def installed(packages, tmp_path):
    """Runs the command line with an empty cache, and with the backbone already downloaded."""
    DINOV2_S.download()

    def run(*arguments):
        command = [packages.parents[2] / "bin/cosodrt", *arguments]
        bare = {"HOME": str(tmp_path), "PATH": os.defpath, "HF_HUB_CACHE": HF_HUB_CACHE}
        return subprocess.run(command, cwd=tmp_path, env=bare, capture_output=True, text=True)

    return run


def test_the_wheel_has_its_data_and_no_pytorch(packages):
    for pattern in (
        "**/*.cu",
        "**/*.cuh",
        "models/heads/*.safetensors",
        "models/*/template/*",
        "sample/*/*.[jp]*g",
        "sample/CREDITS.md",
    ):
        source, copy = (
            {p.name: p.read_bytes() for p in (root / "cosodrt").glob(pattern)} for root in (CHECKOUT, packages)
        )
        assert source
        assert copy == source
    assert not list(packages.glob("torch*"))


def test_it_runs_the_default_model_by_name(installed, packages, tmp_path):
    done = installed("predict", packages / "cosodrt/sample/cups", "-o", "maps", "--json")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["backend"] == "onnxruntime"
    files = images.list_images(sample.IMAGES)
    for file, expected in zip(files, cosodrt.load(device="cpu").predict(files), strict=True):
        np.testing.assert_allclose(np.asarray(Image.open(tmp_path / f"maps/{file.stem}.png"), int), expected, atol=1)


def test_it_runs_an_fp16_bundle(installed, dino_bundle):
    done = installed("predict", sample.IMAGES / "cat.jpg", "-o", "maps", "--model", dino_bundle.folder)
    assert done.returncode == 0, done.stderr
    assert "fp16 widened to fp32" in done.stderr


def test_another_size_names_the_extra_that_it_needs(installed):
    done = installed("predict", sample.IMAGES, "-o", "maps", "--size", "224")
    assert done.returncode == 1
    assert 'pip install ".[export]"' in done.stderr
