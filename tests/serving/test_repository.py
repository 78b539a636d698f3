"""What needs no server."""

import json
import shlex
import shutil

import numpy as np
import pytest

from cosodrt.bundle.folder import open_bundle
from cosodrt.errors import InputError
from cosodrt.serving import triton_model
from cosodrt.system import extras


def packages(repository):
    lines = (repository / "Dockerfile").read_text().splitlines()
    return " ".join(shlex.split(next(line for line in lines if "pip install" in line)))


def test_a_repository_has_the_bundle_the_code_and_the_settings_but_no_engine(cli, tiny_bundle, tmp_path):
    bundle = shutil.copytree(tiny_bundle.folder, tmp_path / "bundle")
    (bundle / "engines").mkdir()
    (bundle / "engines/other.engine").touch()
    run = cli("serve", bundle, "--repository", tmp_path / "out", "--device", "cuda:1", "--crf", "--queue", 7)
    version = tmp_path / "out/cosodrt/1"
    assert run.returncode == 0 and open_bundle(version / "bundle").manifest == tiny_bundle.manifest
    assert not any(version.rglob("*.engine")) and any(version.glob("cosodrt/runtime/devices/cuda/kernels/*.cu"))
    assert json.loads((version / "settings.json").read_text())["crf"] is True
    config = (version.parent / "config.pbtxt").read_text()
    assert "max_batch_size: 0" in config and "gpus: [1]" in config and "max_queue_size: 7" in config
    assert all(name in packages(tmp_path / "out") for name in ("msgspec", "pillow", "tensorrt", "cupy"))


def test_an_image_for_the_cpu_gets_what_its_refinement_needs(cli, tiny_bundle, tmp_path):
    assert cli("serve", tiny_bundle.folder, "--repository", tmp_path, "--device", "cpu", "--crf").returncode == 0
    assert "pydensecrf" in packages(tmp_path) and "tensorrt" not in packages(tmp_path)


def test_a_repository_replaces_nothing(cli, tiny_bundle, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for target in (tmp_path, tmp_path / "notes.txt"):
        run = cli("serve", tiny_bundle.folder, "--repository", target)
        assert run.returncode == 1 and "Name a new or empty folder" in run.stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--backend=onnx"], "expected one of"),
        (["--backend=torch"], "no PyTorch"),
        (["--device=gpu"], "expected auto, cpu"),
        (["--device=cpu", "--backend=tensorrt"], "only on a GPU"),
    ],
)
def test_bad_settings_are_refused_before_they_reach_an_image(cli, tiny_bundle, tmp_path, options, message):
    run = cli("serve", tiny_bundle.folder, "--repository", tmp_path / "out", *options)
    assert run.returncode == 1 and message in run.stderr and not any(tmp_path.iterdir())


@pytest.mark.parametrize("options", [["--port=65535"], ["--port=9000", "--grpc-port=9002"]])
def test_ports_must_differ_and_exist(cli, tiny_bundle, options):
    assert "three different ones" in cli("serve", tiny_bundle.folder, "--device=cpu", *options).stderr


@pytest.mark.skipif(extras.installed("pytriton"), reason="the extra is installed")
def test_the_missing_extra_is_named(cli, tiny_bundle):
    assert "'serve' extra" in cli("serve", tiny_bundle.folder, "--device=cpu").stderr


def test_the_limit_on_bytes():
    with pytest.raises(InputError, match="the limit is 256 MiB"):
        triton_model.read_request(np.array([bytes(1 << 20)] * 257, object))
