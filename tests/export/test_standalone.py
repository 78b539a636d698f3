"""A standalone file gives the maps of `predict` in plain ONNX Runtime, and TensorRT builds it."""

import dataclasses
import json
import shutil
from unittest import mock

import msgspec
import numpy as np
import onnx
import onnxruntime
import pytest
from safetensors.torch import save_file
from torch import nn

import cosodrt
from cosodrt.bundle.contract import Role
from cosodrt.bundle.manifest import Network, Refinement, TensorSpec
from cosodrt.engines import library
from cosodrt.engines.builder import BuildSettings, Target, build_plan
from cosodrt.errors import InputError, NumericalError
from cosodrt.export import standalone
from cosodrt.export.rounding import emulate_half
from cosodrt.models import registry
from cosodrt.models.onnx_file import as_planes, sample_frames
from cosodrt.models.spec import ModelSpec, saliency_model
from tests import toy_model
from tests.export.graphs import half_tensors_of, operators, run

# These operators of the steps are all in the list of those that TensorRT 10.3's parser supports.
PARSED = {
    *("Add", "ArgMax", "Cast", "Clip", "Concat", "Div", "Exp", "Expand", "Gather", "Greater", "GreaterOrEqual"),
    *("Identity", "Less", "Log", "MatMul", "Max", "Min", "Mul", "Neg", "Pow", "ReduceSum", "Reshape", "Shape"),
    *("Slice", "Sqrt", "Squeeze", "Sub", "Tanh", "Transpose", "Unsqueeze", "Where"),
}


def open_plainly(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options)


def engine_of(path):
    """Build the file as it is, as `trtexec` would."""
    pytest.importorskip("tensorrt_rtx")
    network = Network(None, None, {"image": TensorSpec((-1, 3, 56, 56), "float32", Role.IMAGE)}, {}, 1)
    return build_plan(path, network, Target.absent(library.load(rtx_only=True), "sm86"), BuildSettings(4))


def assert_matches(outputs, expected):
    maps, presence = outputs
    assert np.abs(255 * maps[:, 0] - expected).max() <= 2
    np.testing.assert_allclose(presence, expected.presence, atol=0.01)


@pytest.fixture(scope="module")
def frames():
    """The sample group, and then a black frame."""
    return np.concatenate([sample_frames((56, 56), 5), np.zeros((1, 56, 56, 3), np.uint8)])


@pytest.fixture(scope="module")
def session(tiny_file):
    return open_plainly(tiny_file)


@pytest.fixture
def state_file(tiny, frames, tmp_path):
    tiny.fit(frames[:5], avoid=[frames[2][:32, 28:]]).save(tmp_path / "cup.json")
    return tmp_path / "cup.json"


@pytest.fixture
def toy_weights(tmp_path):
    save_file(toy_model.toy_weights(), tmp_path / "toy.safetensors")
    with mock.patch.dict(registry.MODELS):
        yield tmp_path / "toy.safetensors"


def test_the_file_has_the_documented_form(session):
    assert [(end.name, end.type, end.shape) for end in (*session.get_inputs(), *session.get_outputs())] == [
        ("image", "tensor(float)", ["batch", 3, 56, 56]),
        ("map", "tensor(float)", ["batch", 1, 56, 56]),
        ("presence", "tensor(float)", ["batch"]),
    ]


@pytest.mark.parametrize("rows", [[3], [5], [1, 4], [5, 5], [0, 1, 2, 3, 4, 5]], ids=str)
def test_a_group_of_any_size_matches_predict(session, tiny, frames, rows):
    assert_matches(session.run(None, {"image": as_planes(frames[rows])}), tiny.predict(frames[rows]))


def test_the_steps_add_only_operators_that_tensorrt_10_3_parses(tiny_file, tiny_bundle):
    model = onnx.load(tiny_file)
    of_networks = {name for path in tiny_bundle.folder.glob("*.onnx") for name in operators(onnx.load(path))}
    assert set(operators(model)) - of_networks <= PARSED
    assert [(each.domain, each.version) for each in model.opset_import] == [("", 19)] and not model.functions


def test_with_a_state_each_frame_is_marked_on_its_own(cli, tiny, frames, state_file, tiny_file, tmp_path):
    out = shutil.copy(tiny_file, tmp_path / "cup.onnx")  # An earlier standalone file may be replaced.
    options = "--size", 56, "--precision", "fp32", "--state", state_file, "--json"
    assert json.loads(cli("export", "--standalone", "-o", out, *options).stdout)["outputs"] == ["map", "presence"]
    session, state = open_plainly(out), cosodrt.GroupState.load(state_file)
    for group in (frames, frames[2:3]):
        assert_matches(session.run(None, {"image": as_planes(group)}), tiny.predict(group, state=state))


def test_in_fp16_the_pca_stays_fp32_and_tensorrt_builds_it(cli, toy_weights, frames, tmp_path):
    registry.register(toy_model.SPEC)
    out = tmp_path / "toy.onnx"
    assert cli("export", "toy", "--weights", toy_weights, "--size", 56, "--standalone", "-o", out).returncode == 0
    model = onnx.load(out)
    half = half_tensors_of(model)
    assert half and all(name.startswith(("encoder/", "head/")) for name in half)
    maps, _ = run(emulate_half(model), image=as_planes(frames))
    expected = cosodrt.load("toy", weights=toy_weights, size=56, backend="torch", device="cpu").predict(frames)
    assert np.abs(255 * maps[:, 0] - expected).mean() < 0.5

    assert engine_of(out).nbytes


def test_tensorrt_builds_the_default_models_file(tiny_file):
    assert engine_of(tiny_file).nbytes > 0.9 * tiny_file.stat().st_size


def test_the_terms_that_keep_the_pca_from_dividing_by_zero_are_in_the_graph(tiny_file):
    scalars = {onnx.numpy_helper.to_array(one).item() for one in onnx.load(tiny_file).graph.initializer if not one.dims}
    assert {np.float32(1e-12).item(), np.float32(1e-30).item()} <= scalars


class Redness(nn.Module):
    def forward(self, image):
        pixels = image.float()
        return (pixels[..., 0] - pixels[..., 2]) / 20


def test_a_model_of_single_images_has_a_map_without_its_crf(cli, toy_weights, frames, tmp_path):
    spec = ModelSpec(name="red", assemble=saliency_model(lambda *_: Redness()), weights="any", size=(56, 56))
    registry.register(dataclasses.replace(spec, refinement=Refinement(use_crf=True)))
    out = tmp_path / "red.onnx"
    done = cli("export", "red", "--weights", toy_weights, "--standalone", "--precision", "fp32", "-o", out)
    assert "without the CRF" in done.stderr
    (maps,) = open_plainly(out).run(None, {"image": as_planes(frames)})
    logits = (frames[..., 0].astype(float) - frames[..., 2]) / 20
    np.testing.assert_allclose(maps[:, 0], 1 / (1 + np.exp(-logits)), atol=1e-5)


def test_a_graph_that_fails_its_check_leaves_the_earlier_file(tiny_bundle, tiny_file, tmp_path, monkeypatch):
    wrong = onnx.load(tiny_file)
    next(node for node in reversed(wrong.graph.node) if node.op_type == "Tanh").op_type = "Sin"
    monkeypatch.setattr(standalone, "_graph", lambda *_: wrong)
    (out := tmp_path / "model.onnx").write_bytes(b"earlier")
    with pytest.raises(NumericalError, match="differ from predict's"):
        standalone.export(tiny_bundle, out, overwrite=True)
    assert list(tmp_path.iterdir()) == [out] and out.read_bytes() == b"earlier"


def test_a_state_of_the_wrong_length_is_refused(tiny_bundle, state_file, tmp_path):
    state = msgspec.structs.replace(cosodrt.GroupState.load(state_file), direction=np.float32([1, 0]).tobytes())
    with pytest.raises(InputError, match="axis has 2 values"):
        standalone.export(tiny_bundle, tmp_path / "model.onnx", state)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("coegnet-slim --standalone -o new.onnx", "coegnet-slim cannot be one graph"),
        ("--standalone --crf -o new.onnx", "neither ranking nor the CRF"),
        ("--state cup.json -o new", "Add --standalone"),
        ("--standalone --state other.json -o new.onnx", "fitted with coeg-dino (weights 000000000000)"),
        ("egnet --weights theirs.onnx --standalone --state cup.json -o new.onnx", "takes no state"),
        ("--standalone -o theirs.onnx", "not a standalone file that cosodrt wrote"),
        ("--standalone --state cup.json -o cup.json --overwrite", "would replace the input"),
        ("egnet --weights theirs.onnx --standalone -o theirs.onnx --overwrite", "would replace the input"),
        ("--standalone -o .", "is a folder"),
    ],
)
def test_bad_input_is_refused_before_any_work(cli, tiny_bundle, state_file, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("cosodrt.loading.cached_bundle", lambda *_: pytest.fail("it was exported"))
    msgspec.structs.replace(cosodrt.GroupState.load(state_file), fingerprint="0" * 64).save("other.json")
    shutil.copy(tiny_bundle.folder / "head.onnx", "theirs.onnx")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    done = cli("export", *arguments.split())
    assert done.returncode == 1 and message in " ".join(done.stderr.split())
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
