import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image
from torch import nn

from cosodrt import sample
from cosodrt.batch.groups import Group
from cosodrt.bundle.contract import SALIENCY_NETWORK
from cosodrt.io.ownership import Claim
from cosodrt.models import registry
from cosodrt.models.layers import caffe_input
from cosodrt.runtime.assembly import Assembly, Part
from cosodrt.verification import recording, verification
from tests.export.test_exporter import redness
from tests.verification import faults

CAT, ROCKET = sample.IMAGES / "cat.jpg", sample.IMAGES / "rocket.jpg"
WITHOUT_PYTORCH = """
import sys
sys.modules.update(dict.fromkeys(["torch", "safetensors", "onnxscript", "huggingface_hub"]))
from cosodrt.cli import main
main()
"""


def on_a_device(*arguments):
    command = [sys.executable, "-c", WITHOUT_PYTORCH, "verify", *map(str, arguments), "--device", "cpu"]
    return subprocess.run(command, capture_output=True, text=True)


def stages(run):
    return [stage["stage"] for stage in json.loads(run.stdout)["stages"]]


@pytest.fixture(scope="module")
def saved(slim_bundle, tmp_path_factory):
    folder, method = tmp_path_factory.mktemp("saved"), verification.method_of(slim_bundle)
    recorded = verification.recorder(slim_bundle, method)([Group("", (CAT,))], lambda _: None)
    recording.save(recorded, method, folder, Claim.of([CAT]))
    return folder


def test_groups_are_recorded_on_a_workstation_and_verified_without_pytorch(cli, slim_bundle, tmp_path):
    photos, masks, kept = tmp_path / "photos", tmp_path / "masks", tmp_path / "kept"
    for group, files in {"<b> & c": (CAT, ROCKET), os.fsdecode(b"lone\xff"): (CAT,)}.items():
        for file in files:
            for source, folder in ((file, photos), (sample.MASKS / f"{file.stem}.png", masks)):
                (folder / group).mkdir(parents=True, exist_ok=True)
                shutil.copy(source, folder / group)
    first = cli("verify", slim_bundle.folder, photos, "--gt", masks, "--save-reference", kept, "--json")
    here = json.loads(first.stdout)
    assert first.returncode == 0 and here["passed"] and here["images"] == 3 and "one image" in first.stderr

    assert cli("predict", photos, "-o", tmp_path / "maps", "--model", slim_bundle.folder).returncode == 0
    scores = json.loads(cli("evaluate", tmp_path / "maps", masks, "--json").stdout)
    assert here["metrics"]["s"]["result"] == pytest.approx(scores["s"], abs=0.002)

    shutil.rmtree(photos)
    run = on_a_device(slim_bundle.folder, "--reference", kept, "--gt", masks, "--json", "--report", tmp_path / "r.html")
    assert run.returncode == 0, run.stderr
    assert stages(run) == stages(first)
    assert json.loads(run.stdout)["metrics"]["s"] == pytest.approx(here["metrics"]["s"], abs=1e-3)
    assert "<h3>&lt;b&gt; &amp; c/cat.jpg</h3>" in (tmp_path / "r.html").read_text()


def test_without_pytorch_the_stored_sample_serves_and_own_images_name_the_extra(slim_bundle):
    run = on_a_device(slim_bundle.folder)
    assert run.returncode == 0 and "Passed" in run.stdout and "emulated rounding" in run.stderr
    run = on_a_device(slim_bundle.folder, CAT)
    assert run.returncode == 1 and "'export' extra" in run.stderr and "--reference" in run.stderr


def test_a_miss_exits_with_1_even_if_the_stored_outputs_come_from_the_faulty_graph(cli, slim_bundle, tmp_path):
    faulty = faults.with_own_outputs(faults.plant(slim_bundle, tmp_path / "b", faults.flipped_kernel(3)))
    assert cli("verify", faulty.folder, "--device", "cpu").returncode == 0
    run = cli("verify", faulty.folder, CAT, "--device", "cpu", "--report", tmp_path / "r.html")
    assert run.returncode == 1 and "diverges is features" in run.stdout and "worst image is cat.jpg" in run.stdout
    assert (tmp_path / "r.html").read_text().count("<img") == 4
    Claim.of([faulty.folder, CAT]).check_file(tmp_path / "r.html")
    assert "from other inputs" in cli("verify", faulty.folder, "--report", tmp_path / "r.html").stderr
    (tmp_path / "r.html").write_text("<h1>My own page</h1>")
    assert "did not write it" in cli("verify", faulty.folder, "--report", tmp_path / "r.html").stderr


def test_blank_and_identical_images_pass(cli, dino_bundle, tmp_path):
    for name in "ab":
        Image.fromarray(np.zeros((3, 300, 3), np.uint8)).save(tmp_path / f"{name}.png")
    run = cli("verify", dino_bundle.folder, tmp_path, "--crf")
    assert run.returncode == 0 and "map after the CRF" in run.stdout, run.stdout


def test_coegnet_needs_the_very_weights_that_it_was_exported_from(cli, tmp_path):
    weights, bundle = redness(tmp_path / "mine.onnx"), tmp_path / "b"
    assert cli("export", "--weights", weights, "-o", bundle, "--size", 48, "--precision", "fp32").returncode == 0
    moved = weights.rename(tmp_path / "moved.onnx")
    assert "Give --weights, the path of mine.onnx" in cli("verify", bundle, CAT, ROCKET).stderr
    run = cli("verify", bundle, CAT, ROCKET, "--weights", moved, "--json")
    assert run.returncode == 0 and len(stages(run)) == 6


def test_a_single_image_model_has_no_features_or_axis(cli, tmp_path, monkeypatch):
    """One convolution behind EGNet's preprocessing stands in for it, as its export alone takes 20 s."""
    torch.manual_seed(0)
    small = nn.Sequential(caffe_input(), nn.Conv2d(3, 1, 3, padding=1), nn.Flatten(1, 2))
    parts = {"saliency": Part(small, SALIENCY_NETWORK)}
    spec = replace(registry.find("egnet"), assemble=lambda recipe: Assembly(recipe.size, parts))
    monkeypatch.setitem(registry.MODELS, "egnet", spec)
    weights = tmp_path / "weights"
    weights.touch()
    assert cli("export", "egnet", "--weights", weights, "-o", tmp_path / "b", "--size", 32).returncode == 0
    run = cli("verify", tmp_path / "b", CAT, ROCKET, "--json")
    assert run.returncode == 0 and stages(run) == ["preprocessing", "prior", "final map"]
    assert "first layer's input" in run.stdout


def test_other_weights_are_refused(cli, slim_bundle, tmp_path):
    head = safetensors.torch.load_file(registry.find("coegnet-slim").head)
    safetensors.torch.save_file(head | {"score.bias": head["score.bias"] + 1}, tmp_path / "other.safetensors")
    for images in ([CAT], []):
        run = cli("verify", slim_bundle.folder, *images, "--weights", tmp_path / "other.safetensors")
        assert run.returncode == 1 and "other.safetensors has SHA-256" in run.stderr and not run.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--gt", sample.MASKS], "Give IMAGES"),
        (["--save-reference", "new"], "Give IMAGES"),
        ([CAT, "--save-reference", "new", "--reference", "mine"], "Got both"),
        ([CAT, "--report", "mine/notes.jpg"], "ends in .html"),
        ([CAT, "--save-reference", "mine"], "holds notes.jpg, which would be lost"),
        ([CAT, ROCKET, "--gt", "mine"], "rocket.jpg: no mask"),
        (["--reference", "mine"], "has no reference.json"),
        (["mine", "--save-reference", "new"], "notes.jpg is not a readable image"),
        (["absent"], "does not exist"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(cli, slim_bundle, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/notes.jpg").write_text("keep")
    run = cli("verify", slim_bundle.folder, *arguments)
    assert run.returncode == 1 and message in run.stderr and not run.stdout
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["mine", "notes.jpg"]
    assert (tmp_path / "mine/notes.jpg").read_text() == "keep"


def test_a_recording_serves_only_its_own_model_switches_and_images(cli, saved, slim_bundle, dino_bundle):
    for arguments, message in (
        ([dino_bundle.folder], "but this is coeg-dino"),
        ([slim_bundle.folder, "--no-crf"], "the CRF off"),
        ([slim_bundle.folder, ROCKET], "other images"),
    ):
        run = cli("verify", *arguments, "--reference", saved)
        assert run.returncode == 1 and message in run.stderr
    assert cli("verify", slim_bundle.folder, CAT, "--reference", saved).returncode == 0


@pytest.mark.parametrize("name", ["reference.json", "0-0.npz", "0-0.photo"])
def test_a_damaged_recording_is_refused(cli, saved, slim_bundle, tmp_path, name):
    copy = shutil.copytree(saved, tmp_path / "copy")
    (copy / name).write_bytes((copy / name).read_bytes()[:-9])
    run = cli("verify", slim_bundle.folder, "--reference", copy)
    assert run.returncode == 1 and f"{name} is" in run.stderr and "damaged" in run.stderr


def test_a_recording_of_the_same_inputs_may_be_replaced_unless_something_else_is_in_it(saved, tmp_path):
    copy = shutil.copytree(saved, tmp_path / "copy")
    recording.check_output(copy, Claim.of([CAT]))
    with pytest.raises(ValueError, match=r"from other inputs.*--overwrite"):
        recording.check_output(copy, Claim.of([CAT.parent]))
    recording.check_output(copy, Claim.of([CAT.parent], overwrite=True))
    (copy / "notes.txt").touch()
    with pytest.raises(ValueError, match=r"notes\.txt, which would be lost"):
        recording.check_output(copy, Claim.of([CAT], overwrite=True))
