"""A new model and a new back end each take one file, and work in every command."""

import json
from dataclasses import replace

import numpy as np
import onnx
import pytest
from PIL import Image
from safetensors.torch import save_file

from cosodrt import masks
from cosodrt.bundle.contract import Role
from cosodrt.models import registry as models
from cosodrt.runtime.backends import registry as backends
from tests import toy_backend, toy_model

RED, OTHERS = (230, 20, 20), [(20, 230, 20), (20, 20, 230), (20, 200, 200)]


@pytest.fixture(scope="module", autouse=True)
def _registered():
    models.register(toy_model.SPEC)
    backends.register(toy_backend.Evaluator())
    yield
    del models.MODELS["toy"], backends.BACKENDS["evaluator"]


@pytest.fixture
def weights(tmp_path):
    save_file(toy_model.toy_weights(), tmp_path / "toy.safetensors")
    return tmp_path / "toy.safetensors"


@pytest.fixture
def photos(tmp_path):
    """Each has a red square on the left, and a square of its own colour on the right."""
    (folder := tmp_path / "photos").mkdir()
    for index, other in enumerate(OTHERS):
        pixels = np.full((64, 64, 3), 128, np.uint8)
        pixels[16:48, 4:28], pixels[16:48, 36:60] = RED, other
        Image.fromarray(pixels).save(folder / f"{index}.png")
    return folder


@pytest.mark.parametrize(("precision", "backend"), [("fp16", "onnxruntime"), ("fp32", "evaluator")])
def test_a_new_model_is_exported_run_and_verified(cli, weights, photos, tmp_path, precision, backend):
    bundle, where = tmp_path / "bundle", ("--backend", backend, "--device", "cpu")
    assert cli("export", "--weights", weights, "--precision", precision, "-o", bundle).returncode == 0

    predicted = cli("predict", photos, "-o", tmp_path / "maps", "--model", bundle, *where, "--json")
    assert json.loads(predicted.stdout)["backend"] == backend
    for index in range(len(OTHERS)):
        saliency = masks.read_map(tmp_path / f"maps/{index}.png")
        assert saliency[20:44, 8:24].min() > 200 and saliency[:, 32:].max() < 50

    verified = cli("verify", bundle, photos, "--save-reference", tmp_path / "reference", *where, "--json")
    findings = json.loads(verified.stdout)
    compared = {check["name"]: stage["stage"] for stage in findings["stages"] for check in stage["checks"]}
    assert findings["passed"], verified.stdout
    assert compared.items() >= {"brightness": "features", "gate": "features", "scores": "refinement"}.items()
    assert cli("verify", bundle, *where).returncode == 0


def test_networks_that_do_not_fit_together_are_refused(cli, weights, tmp_path, monkeypatch):
    inputs = {"frames": Role.IMAGE, "depth": Role.CONTEXT, "cosines": Role.ATTENTION}
    monkeypatch.setattr(toy_model, "HEAD", replace(toy_model.HEAD, inputs=inputs))
    refused = cli("export", "toy", "--weights", weights, "-o", tmp_path / "bundle")
    assert refused.returncode == 1 and "nothing gives 'depth' to head" in refused.stderr


def test_doctor_examines_a_new_back_end(cli, monkeypatch):
    monkeypatch.setattr("cosodrt.doctor.probes.LIBRARIES", ())
    monkeypatch.delitem(backends.BACKENDS, "torch")
    findings = json.loads(cli("doctor", "--json").stdout)["findings"]
    assert {"topic": "ONNX's evaluator", "detail": onnx.__version__, "fix": None} in findings
