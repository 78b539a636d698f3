import json

import numpy as np
import onnx
import pytest
import safetensors.torch
import torch
from onnx import TensorProto, helper, numpy_helper

import cosodrt
from cosodrt import sample
from cosodrt.errors import NumericalError, WeightsError
from cosodrt.export import exporter
from cosodrt.export.tracing import trace
from cosodrt.models import registry
from cosodrt.models.recipe import Recipe


def test_graphs_are_typed_and_portable(dino_bundle, slim_bundle):
    for bundle in (dino_bundle, slim_bundle):
        for network in bundle.manifest.networks.values():
            model = onnx.load(bundle.path(network.file))
            onnx.checker.check_model(model, full_check=True)
            assert model.ir_version <= 10 and [(o.domain, o.version) for o in model.opset_import] == [("", 19)]
            assert {spec.shape[0] for spec in (network.inputs | network.outputs).values()} == {-1}
            large = [tensor for tensor in model.graph.initializer if np.prod(tensor.dims) > 2000]
            assert {tensor.data_type for tensor in large} == {TensorProto.FLOAT16}


@pytest.mark.parametrize("model", ["dino", "slim"])
def test_the_bundle_gives_pytorchs_maps(request, cups, model):
    bundle, exported = request.getfixturevalue(f"{model}_bundle"), request.getfixturevalue(model)
    reference = cosodrt.load(bundle.folder, backend="torch", device="cpu")
    for found, expected in zip(exported.predict(cups[:3]), reference.predict(cups[:3]), strict=True):
        assert np.abs(found.astype(int) - expected).mean() < 0.1


def test_weights_that_overflow_fp16_are_caught_and_nothing_is_left(tmp_path):
    head = safetensors.torch.load_file(registry.find("coegnet-slim").head)
    head["score.weight"] = torch.full_like(head["score.weight"], 6e4)
    safetensors.torch.save_file(head, tmp_path / "head.safetensors")
    with pytest.raises(NumericalError, match=r"'prior' is not finite.*--precision fp32"):
        exporter.export(Recipe.choose(weights=tmp_path / "head.safetensors", size=32), tmp_path / "bundle")
    assert [path.name for path in tmp_path.iterdir()] == ["head.safetensors"]


def redness(path, shape=("n", 3, "h", "w"), last="Sigmoid", channels=1):
    """A user's saliency model: how much redder than green a pixel is."""
    weight = np.tile(np.array([20, -20, 0], np.float32).reshape(1, 3, 1, 1), (channels, 1, 1, 1))
    constants = [numpy_helper.from_array(weight, "w"), numpy_helper.from_array(np.full(channels, -4, np.float32), "b")]
    graph = helper.make_graph(
        [helper.make_node("Conv", ["image", "w", "b"], ["z"]), helper.make_node(last, ["z"], ["prior"])],
        "mine",
        [helper.make_tensor_value_info("image", TensorProto.FLOAT, shape)],
        [helper.make_tensor_value_info("prior", TensorProto.FLOAT, [None] * 4)],
        constants,
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 11)], ir_version=7), path)
    return path


@pytest.mark.parametrize(
    ("shape", "options"), [((1, 3, 48, 64), []), (("n", 3, "h", "w"), ["--size", "48x64", "--precision", "fp32"])]
)
def test_a_users_onnx_model_is_coegnets_prior(cli, tmp_path, cups, shape, options):
    run = cli("export", "--weights", redness(tmp_path / "mine.onnx", shape), "-o", tmp_path / "b", "--json", *options)
    assert (json.loads(run.stdout)["model"], json.loads(run.stdout)["size"]) == ("coegnet", [48, 64])
    assert "Converting the saliency network to ONNX (2 of 2)" in run.stderr
    stages = cosodrt.load(tmp_path / "b", device="cpu").stages
    image = stages.device.operations.downscale(cups, (48, 64))
    expected = 1 / (1 + np.exp(4 - 20 * (image[..., 0] / 255 - image[..., 1] / 255)))
    assert np.abs(1 / (1 + np.exp(-stages.encode(image).prior)) - expected).max() < 0.01
    assert cli("predict", sample.IMAGES, "-o", tmp_path / "maps", "--model", tmp_path / "b").returncode == 0
    pytest.importorskip("tensorrt_rtx")
    assert cli("build-engine", tmp_path / "b", "--target", "sm86").returncode == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shape": ("n", 64, 64, 3)}, r"has inputs .*64x64x3.*N×3×H×W"),
        ({"shape": (8, 3, 64, 64)}, "N dynamic or 1"),
        ({"shape": (1, 3, 32, 32)}, "takes only 32x32"),
        ({"channels": 2}, r"gives shape \[1, 2, 64, 64\]"),
        ({"last": "Identity"}, "logits need a sigmoid"),
    ],
)
def test_an_onnx_model_of_another_convention_is_refused(tmp_path, options, message):
    with pytest.raises(WeightsError, match=message):
        exporter.export(Recipe.choose("coegnet", redness(tmp_path / "mine.onnx", **options), size=64), tmp_path / "b")


def test_only_a_cast_reads_the_uint8_frames(dino_bundle, slim_bundle):
    class NeedsTheBatch(torch.nn.Module):
        def forward(self, image):
            return torch.cat([image.float().flatten(1), torch.ones(image.shape[0], 1)], 1)

    models = [trace(NeedsTheBatch(), {"image": torch.zeros(2, 4, 4, 3, dtype=torch.uint8)}, ["prior"])]
    assert any(node.op_type == "Shape" for node in models[0].graph.node)
    models += [onnx.load(path) for bundle in (dino_bundle, slim_bundle) for path in bundle.folder.glob("*.onnx")]
    for model in models:
        onnx.checker.check_model(model)
        assert [node.op_type for node in model.graph.node if "image" in node.input] == ["Cast"]
