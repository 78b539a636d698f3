"""Damaged weights are refused, and sound ones load in whatever form they were saved."""

import json
import shutil
from dataclasses import replace

import msgspec
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import cosodrt
from cosodrt import sample
from cosodrt.bundle.folder import Bundle
from cosodrt.errors import InputError, WeightsError
from cosodrt.io.files import sha256
from cosodrt.io.hub import HubFile
from cosodrt.models import backbones, coeg_dino, coegnet, integrity, registry
from cosodrt.models.recipe import Recipe
from cosodrt.models.weights import read_state
from cosodrt.training import imagenet
from cosodrt.training.workspace import Workspace

HEADS = [model for model in registry.MODELS.values() if model.head]


def zeroed(source, target, start, stop=None):
    """Write a copy of the same length in which a stretch of bytes is zeros."""
    data = bytearray(source.read_bytes())
    data[start:stop] = bytes(len(data[start:stop]))
    target.parent.mkdir(exist_ok=True)
    target.write_bytes(data)
    return target


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    yield (folder := tmp_path_factory.mktemp("weights"))
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def half_zeros(folder):
    return zeroed(coeg_dino.DINOV2_S.download(), folder / "half/model.safetensors", 44_000_000)


@pytest.fixture(scope="module")
def tuned(folder):
    state = load_file(coeg_dino.DINOV2_S.download())
    state["layernorm.bias"][0] += 1e-3
    save_file(state, folder / "tuned.safetensors")
    return folder / "tuned.safetensors"


@pytest.fixture(scope="module")
def trained(folder):
    """A small file as `cosodrt train` writes it."""
    torch.manual_seed(0)
    Workspace(folder / "trained", {"model": "small"}, False).publish(torch.nn.Linear(64, 64), [{"loss": 1.0}])
    return folder / "trained"


@pytest.mark.parametrize("backend", ["onnxruntime", "torch"])
def test_a_damaged_backbone_is_refused_and_nothing_is_cached(cli, half_zeros, tmp_path, monkeypatch, backend):
    monkeypatch.setenv("COSODRT_CACHE", str(tmp_path / "cache"))
    options = "--backbone", half_zeros.parent, "--backend", backend, "--device", "cpu"
    run = cli("predict", sample.IMAGES, "-o", tmp_path / "maps", *options)
    assert run.returncode == 1 and f"{half_zeros} is damaged" in run.stderr and "--custom-backbone" in run.stderr
    assert not list(tmp_path.glob("cache/bundles/*")) and not list(tmp_path.glob("maps/*"))


def test_a_damaged_file_in_the_hubs_cache_is_refused_for_export_and_training(cli, half_zeros, tmp_path, monkeypatch):
    monkeypatch.setattr(HubFile, "download", lambda _: half_zeros)
    for command in (["export"], ["train", "coeg-dino", sample.IMAGES, sample.MASKS]):
        run = cli(*command, "-o", tmp_path / "out")
        assert run.returncode == 1 and f"Delete {half_zeros}" in run.stderr
        assert not (tmp_path / "out").exists()


def test_a_backbone_that_differs_on_purpose_needs_the_option(tuned, half_zeros, cups):
    options = {"backend": "torch", "device": "cpu", "size": 56}
    with pytest.raises(WeightsError, match="add --custom-backbone"):
        cosodrt.load(backbone=tuned, **options)
    assert cosodrt.load(backbone=tuned, custom_backbone=True, **options).predict(cups[:2])[0].max() > 127
    with pytest.raises(WeightsError, match="ends in nothing but zeros"):
        cosodrt.load(backbone=half_zeros, custom_backbone=True, **options)
    with pytest.raises(InputError, match="Add --backbone"):
        cosodrt.load(custom_backbone=True, **options)
    checked, custom = (Recipe.choose(backbone=tuned, custom_backbone=flag) for flag in (False, True))
    assert checked.cache_name("fp32") != custom.cache_name("fp32")


def test_a_bundle_vouches_for_its_own_backbone_and_no_other(dino_bundle, tuned):
    with pytest.raises(WeightsError, match="is not facebook/dinov2-small"):
        Recipe.of_bundle(dino_bundle, backbone=tuned)
    sources = dino_bundle.manifest.sources | {"backbone": Recipe.choose(backbone=tuned).sources["backbone"]}
    custom = Bundle(dino_bundle.folder, msgspec.structs.replace(dino_bundle.manifest, sources=sources))
    assert Recipe.of_bundle(custom, backbone=tuned).backbone_file() == tuned


def test_a_trimmed_or_converted_vgg16_counts_as_the_published_one(slim_bundle, folder, monkeypatch):
    with safe_open(coegnet.VGG16.download(), "pt") as whole:
        names = [name for name in whole.keys() if name.startswith("features.")]  # noqa: SIM118
        features = {name: whole.get_tensor(name) for name in names}
    save_file(features, trimmed := folder / "trimmed.safetensors")
    torch.save(features | {"classifier.0.bias": torch.ones(4)}, converted := folder / "vgg16.pth")
    assert Recipe.of_bundle(slim_bundle, backbone=converted).backbone_file() == converted
    monkeypatch.setattr(HubFile, "download", lambda _: trimmed)
    assert Recipe.choose("coegnet-slim").backbone_file() == trimmed


@pytest.mark.parametrize("published", [coeg_dino.DINOV2_S, imagenet.PUBLISHED["resnet50"]], ids=["dino", "resnet50"])
def test_the_pinned_tensors_are_those_of_the_pinned_file(published):
    assert sha256(published.download()) == published.sha256
    assert backbones.checked_file(replace(published, sha256="0" * 64)) == published.download()


@pytest.mark.parametrize("model", HEADS, ids=lambda model: model.name)
def test_a_bundled_head_and_its_copies_are_held_to_its_hash(model, tmp_path, monkeypatch):
    assert sha256(model.head) == model.head_sha256
    assert read_state(shutil.copy(model.head, tmp_path / "copy"), "").keys() == load_file(model.head).keys()
    for stretch in ((-500_000, None), (1_000_000, 1_000_004)):
        damaged = zeroed(model.head, tmp_path / "copy", *stretch)
        with pytest.raises(WeightsError, match=r"copy is damaged.*Copy it again"):
            cosodrt.load(weights=damaged, backend="torch", device="cpu")
    monkeypatch.setitem(registry.MODELS, model.name, replace(model, head=damaged))
    with pytest.raises(WeightsError, match="Install cosodrt again"):
        cosodrt.load(model.name, backend="torch", device="cpu")


@given(st.integers(1, 4 * 64 * 65), st.integers(0, 7))
def test_any_flipped_bit_in_trained_weights_is_noticed(trained, place, bit):
    assert read_state(trained, "").keys() == {"weight", "bias"}
    data = bytearray(trained.read_bytes())
    data[-place] ^= 1 << bit
    (damaged := trained.with_name("flipped")).write_bytes(data)
    with pytest.raises(WeightsError, match="do not match the checksum"):
        read_state(damaged, "")


@pytest.mark.parametrize(("metadata", "zeros"), [({"training": json.dumps({"version": "0.3.0"})}, 100), (None, 5000)])
def test_weights_with_no_checksum_load_unless_they_end_in_zeros(tmp_path, metadata, zeros):
    state = load_file(registry.find("coegnet-slim").head)
    save_file(state, tmp_path / "head", metadata)
    assert integrity.tensors_sha256(read_state(tmp_path / "head", "")) == integrity.tensors_sha256(state)
    with pytest.raises(WeightsError, match="ends in nothing but zeros"):
        read_state(zeroed(tmp_path / "head", tmp_path / "cut", -zeros), "")


@pytest.mark.parametrize(("as_zip", "stretch"), [(True, (8000, 9000)), (False, (-5000, None))], ids=["zip", "legacy"])
def test_a_damaged_pytorch_checkpoint_is_refused(tmp_path, as_zip, stretch):
    torch.save({"weight": torch.ones(5000)}, tmp_path / "whole.pth", _use_new_zipfile_serialization=as_zip)
    assert read_state(tmp_path / "whole.pth", "")["weight"].sum() == 5000
    with pytest.raises(WeightsError, match=r"cut\.pth is damaged"):
        read_state(zeroed(tmp_path / "whole.pth", tmp_path / "cut.pth", *stretch), "")
