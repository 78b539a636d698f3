"""A coeg-dino head with the tensors of release 0.1.0 still exports, verifies and fine-tunes."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from cosodrt import sample
from cosodrt.models import registry


@pytest.fixture
def plain_head(tmp_path):
    shapes = json.loads(Path(__file__).with_name("group-head-1.json").read_text())
    state = load_file(registry.find("coeg-dino").head)
    save_file({name: state[name].view(shape) for name, shape in shapes.items()}, tmp_path / "plain.safetensors")
    return tmp_path / "plain.safetensors"


def test_its_bundle_has_the_tensors_that_it_had_and_verifies(cli, plain_head, tmp_path):
    assert cli("export", "--weights", plain_head, "--size", 56, "-o", tmp_path / "bundle").returncode == 0
    manifest = json.loads((tmp_path / "bundle/manifest.json").read_text())
    assert (manifest["grouping"]["rounds"], manifest["grouping"]["parts"]) == (3, 0)
    head = manifest["networks"]["head"]
    assert {name: spec["shape"][1:] for name, spec in head["inputs"].items()} == {
        "image": [56, 56, 3],
        "context": [128, 4, 4],
        "attention": [4, 4],
    }
    assert cli("verify", tmp_path / "bundle", sample.IMAGES, "--device", "cpu").returncode == 0


def test_fine_tuning_keeps_what_it_knew(cli, plain_head, tmp_path):
    options = "--weights", plain_head, "--size", 56, "--epochs", 1, "--rate", 1e-9
    assert cli("train", "coeg-dino", sample.IMAGES, sample.MASKS, "-o", tmp_path / "tuned", *options).returncode == 0
    before, after = load_file(plain_head), load_file(tmp_path / "tuned")
    for name in [name for name in before if name.endswith(("weight", "bias", "centre"))]:
        torch.testing.assert_close(after[name], before[name].float())
    assert (
        max(after[name].abs().max() for name in ("class_hint.2.weight", "spread_detail.2.weight", "sharpen.0.weight"))
        < 1e-6
    )
