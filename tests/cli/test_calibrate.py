import json
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from PIL import Image

import cosodrt
from cosodrt import images, masks, sample
from cosodrt.bundle.folder import open_bundle
from cosodrt.errors import NumericalError
from cosodrt.evaluation.metrics import score
from cosodrt.models.recipe import Recipe
from cosodrt.passes.at_load import widen
from cosodrt.runtime.backends.onnx_runtime.runners import CpuRunner
from cosodrt.runtime.backends.onnx_runtime.sessions import CpuSession
from cosodrt.runtime.reference import check_reference, reference_errors
from cosodrt.system import progress
from tests.calibration.small import small_bundle, small_graph


@pytest.fixture
def bundle(tmp_path):
    return small_bundle(tmp_path / "bundle", small_graph())


@pytest.fixture
def photos(tmp_path, cups):
    """Twenty different images."""
    (folder := tmp_path / "photos").mkdir()
    for index in range(20):
        Image.fromarray(np.rot90(cups[index % 5][::4, ::4], index // 5)).save(folder / f"{index}.png")
    return folder


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_the_sensitive_layer_alone_is_not_quantised(cli, tmp_path, photos, precision):
    source, out = small_bundle(tmp_path / "bundle", small_graph(), precision), tmp_path / "int8"
    before = contents(source)
    result = json.loads(cli("calibrate", source, photos, "-o", out, "--json").stdout)
    assert result["networks"] == {"saliency": {"quantised": 2, "sensitive": ["b"]}}
    assert result["quantised_work"] == pytest.approx(2 / 3)
    assert result["held_out"]
    assert result["range_images"] + result["check_images"] == 20
    assert 0 < result["loss"]["s"] <= result["tolerance"]
    assert open_bundle(out).network("saliency").sensitive == ("b",)
    assert contents(source) == before


def test_every_long_step_counts_its_work_and_the_table_names_no_layer(cli, tmp_path, bundle, photos, monkeypatch):
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_REPORTS", 0)
    done = cli("calibrate", bundle, photos, "-o", tmp_path / "int8")
    for line in ("1 of 13 images measured", "1 of 1 groups run through the quantised graphs", "2 of 3 layers tried"):
        assert line in done.stderr
    assert done.stdout.splitlines()[1].split() == ["saliency", "2", "1"]


def test_few_images_are_flagged_and_pytorch_is_not_needed(tmp_path):
    source = small_bundle(tmp_path / "bundle", small_graph(sensitive=False))
    code = "import sys; sys.modules['torch'] = None; from cosodrt.cli import main; main()"
    command = [sys.executable, "-c", code, "calibrate", source, sample.IMAGES, "-o", tmp_path / "int8"]
    done = subprocess.run([*command, "--tolerance", "0.1"], capture_output=True, text=True, check=True)
    assert "too few images to hold some out" in done.stderr
    assert done.stdout.splitlines()[1].split() == ["saliency", "3", "0"]


def test_refusals_change_nothing(cli, tmp_path, bundle, photos):
    out, link = tmp_path / "int8", tmp_path / "link"
    assert cli("calibrate", bundle, photos, "-o", out).returncode == 0
    link.symlink_to(bundle)
    (shutil.copytree(photos, tmp_path / "damaged") / "3.png").write_bytes(b"no picture")
    (tmp_path / "grey").mkdir()
    for index in range(4):
        Image.new("RGB", (32, 32), (128, 128, 128)).save(tmp_path / "grey" / f"{index}.png")
    before = contents(tmp_path)
    for arguments, message in [
        ((out, photos, "-o", tmp_path / "again"), "is int8 already"),
        ((bundle, photos, "-o", bundle), "is the bundle to calibrate"),
        ((bundle, photos, "-o", link), "is the bundle to calibrate"),
        ((bundle, photos, "-o", bundle / "int8"), "lies inside it"),
        ((bundle, photos, "-o", photos), "would be lost"),
        ((bundle, photos / "0.png", "-o", out), "got 1 image; expected at least 4"),
        ((bundle, tmp_path / "damaged", "-o", out), "3.png"),
        ((bundle, tmp_path / "grey", "-o", out), "Give more varied images"),
        ((bundle, photos, "-o", out, "--tolerance", "nan"), "The tolerance is nan"),
        ((bundle, photos, "-o", out, "--tolerance", "1e-9"), "Even with only 1 of 3 layers"),
    ]:
        done = cli("calibrate", *arguments)
        assert (done.returncode, done.stdout) == (1, "")
        assert message in done.stderr
        assert contents(tmp_path) == before


def with_halved_ranges(bundle, name):
    """Return a runner for a faulty copy of a quantised network, which clips each layer's input at half its range."""
    network = bundle.network(name)
    model = onnx.load(bundle.path(network.file))
    scales = {node.input[1] for node in model.graph.node if node.op_type == "QuantizeLinear"}
    for weight in model.graph.initializer:
        if weight.name in scales and not weight.dims:
            weight.CopyFrom(numpy_helper.from_array(np.asarray(numpy_helper.to_array(weight) / 2), weight.name))
    return CpuRunner(CpuSession(widen(model.SerializeToString())), network)


@pytest.mark.parametrize(
    ("model", "options", "layers", "max_errors", "target"),
    [
        ("dino", ["int8"], 40, {"encoder": 0.17, "head": 0.02}, "sm86"),
        ("slim", ["fp8", "--tolerance", "0.05"], 27, {"encoder": 0.1}, "sm89"),
    ],
    ids=["dino-int8", "slim-fp8-throughout"],
)
def test_a_real_model_loses_no_more_than_reported_and_builds(
    cli, request, tmp_path, cups, model, options, layers, max_errors, target
):
    source, out = request.getfixturevalue(f"{model}_bundle"), tmp_path / "quantised"
    done = cli("calibrate", source.folder, sample.IMAGES, "-o", out, "--json", "--precision", *options)
    result = json.loads(done.stdout)
    assert sum(network["quantised"] for network in result["networks"].values()) >= layers

    written, pipeline = open_bundle(out), cosodrt.load(out, device="cpu")
    assert written.manifest.precision == options[0]
    assert written.manifest.reference == source.manifest.reference
    assert Recipe.of_bundle(written).weights.parent == out
    device = pipeline.stages.device
    for name, runner in pipeline.stages.runners.items():
        # The tolerance is derived from the error, so comparing the two would prove nothing. The error is held to a
        # fixed limit, and the tolerance must be tight enough to catch a fault.
        assert max(reference_errors(written, runner, device).values()) < max_errors[name]
        with pytest.raises(NumericalError, match=f"The {name} graph was rejected"):
            check_reference(written, name, with_halved_ranges(written, name), device, "graph")

    truths = [masks.read_map(path) for path in images.list_images(sample.MASKS)]
    before, after = (
        np.mean([score(*pair).s for pair in zip(each.predict(cups), truths, strict=True)])
        for each in (request.getfixturevalue(model), pipeline)
    )
    assert before - after <= result["loss"]["s"] <= result["tolerance"]

    pytest.importorskip("tensorrt_rtx")
    assert cli("build-engine", out, "--target", target).returncode == 0
    assert len(list(out.glob("engines/*.engine"))) == len(written.manifest.networks)
