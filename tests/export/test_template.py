"""The default model's bundle is made from its template. These tests need no PyTorch."""

import shutil
import sys
from dataclasses import replace

import numpy as np
import onnx
import pytest
from safetensors.numpy import load_file, save_file

from cosodrt.bundle.folder import open_bundle
from cosodrt.errors import BundleError, MissingExtraError, NumericalError, WeightsError
from cosodrt.loading import make_bundle
from cosodrt.models import coeg_dino
from cosodrt.models.recipe import Recipe

SPEC = coeg_dino.SPEC


@pytest.fixture(autouse=True)
def _no_pytorch(monkeypatch):
    for module in ("torch", "cosodrt.models.checkpoints"):
        monkeypatch.setitem(sys.modules, module, None)


@pytest.fixture
def out(tmp_path):
    """Where a bundle goes. The folder around it is removed afterwards, since bundles and backbones are large."""
    yield tmp_path / "bundle"
    shutil.rmtree(tmp_path)


def test_the_template_holds_no_weights():
    template = open_bundle(SPEC.template.folder)
    assert sum(file.stat().st_size for file in template.folder.iterdir()) < 3_500_000
    for network in template.manifest.networks.values():
        assert sum(len(tensor.raw_data) for tensor in onnx.load(template.path(network.file)).graph.initializer) < 2000


def test_only_the_default_size_head_and_backbone_fit(tmp_path):
    (other := tmp_path / "other").write_bytes(b"other weights")
    copy, published = shutil.copy(SPEC.head, tmp_path / "copy"), SPEC.backbone.download()
    for options in ({}, {"size": 256}, {"weights": copy}, {"backbone": published, "custom_backbone": True}):
        assert Recipe.choose("coeg-dino", **options).fits_template
    for name, options in (
        ("coeg-dino", {"size": "256x252"}),
        ("coeg-dino", {"weights": other}),
        ("coeg-dino", {"backbone": other, "custom_backbone": True}),
        ("coegnet-slim", {}),
    ):
        with pytest.raises(MissingExtraError, match=r'default size, weights and backbone.*pip install "\.\[export\]"'):
            make_bundle(Recipe.choose(name, **options), tmp_path / "bundle", "fp32")


def test_export_takes_a_trimmed_backbone_and_needs_no_onnx_runtime(cli, dino_bundle, out, monkeypatch):
    """This is a Jetson's install, with a backbone that was copied to it."""
    state = load_file(SPEC.backbone.download())
    del state["embeddings.mask_token"]
    save_file(state, out.with_name("model.safetensors"))
    for module in ("onnxruntime", "huggingface_hub"):
        monkeypatch.setitem(sys.modules, module, None)
    run = cli("export", "--backbone", out.parent, "--crf", "-o", out)
    assert run.returncode == 0 and "match PyTorch" not in run.stderr
    manifest = open_bundle(out).manifest
    assert manifest.networks == dino_bundle.manifest.networks
    assert manifest.refinement.use_crf and manifest.sources["backbone"].name == "model.safetensors"


@pytest.mark.parametrize(
    ("content", "error", "message"),
    [
        (b"", WeightsError, "is damaged, or is not facebook/dinov2-small"),
        (b"\x80\0\0\0\0\0\0\0{", WeightsError, "is damaged, or is not facebook/dinov2-small"),
        (b"PK\x03\x04", MissingExtraError, r"PyTorch checkpoint.*\[export\]"),
    ],
)
def test_a_backbone_that_cannot_be_read_is_refused(out, content, error, message):
    (file := out.with_name("backbone")).write_bytes(content)
    with pytest.raises(error, match=message):
        make_bundle(Recipe.choose(backbone=file), out, "fp32")
    assert list(out.parent.iterdir()) == [file]


def test_a_damaged_install_is_named(out):
    (head := out.with_name("head")).write_bytes(SPEC.head.read_bytes()[:-1] + b"\1")
    with pytest.raises(WeightsError, match=r"head is damaged.*Install cosodrt again"):
        make_bundle(Recipe(replace(SPEC, head=head), head), out, "fp32")
    folder = shutil.copytree(SPEC.template.folder, out.with_name("template"))
    (folder / "head.onnx").write_bytes(b"")
    with pytest.raises(BundleError, match=r"missing or damaged\. Install cosodrt again"):
        make_bundle(Recipe(replace(SPEC, template=replace(SPEC.template, folder=folder)), SPEC.head), out, "fp32")
    assert not out.exists()


def test_a_wrongly_filled_graph_is_rejected(out):
    def without_positions(*arguments):
        weights = SPEC.template.weights(*arguments)
        return weights | {"backbone.positions": np.zeros_like(weights["backbone.positions"])}

    model = replace(SPEC, template=replace(SPEC.template, weights=without_positions))
    with pytest.raises(NumericalError, match="The encoder graph was rejected"):
        make_bundle(Recipe(model, model.head), out, "fp32")
    assert not out.exists()
