"""Anyone's group model, given as one ONNX file, runs with its whole group in one batch."""

import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import cosodrt
from cosodrt import sample, video
from cosodrt.errors import InputError, NumericalError
from cosodrt.loading import open_model
from cosodrt.runtime.reference import check_reference
from tests.export.graphs import half_tensors_of, parse
from tests.export.group_models import PEER, frames_of, saved

RED = "g (float[{batch}, 3, h, w] x) => ({outputs}) <int64[1] c = {{0}}, float k = {{{gain}}}> {{ {nodes} }}"


def red_model(batch="n", outputs="float[n, 1, h, w] y", gain=1, nodes="r = Gather <axis = 1> (x, c) y = Mul (r, k)"):
    return parse(RED.format(batch=batch, outputs=outputs, gain=gain, nodes=nodes))


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("COSODRT_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def peer(tmp_path):
    return saved(parse(PEER, opset=13), tmp_path / "peer.onnx")


@pytest.fixture
def pipeline(peer):
    return cosodrt.load(peer, map_output="prior", device="cpu")


def test_the_group_is_neither_padded_nor_split(pipeline, monkeypatch):
    monkeypatch.setattr("cosodrt.runtime.frames._BATCH_PIXELS", 1)  # Other models split a group of large frames.
    maps = pipeline.predict(iter(frames_of(range(10, 140, 10))))
    assert np.shape(maps) == (13, 32, 48) and np.unique(maps).tolist() == [70] and maps.presence == [None] * 13
    assert np.unique(pipeline.predict(frames_of([255]))).tolist() == [255]


def test_a_group_past_the_limit_is_refused_without_being_read(pipeline, peer):
    with pytest.raises(InputError, match="has 21 images; expected at most 20"):
        pipeline.predict(["absent.jpg"] * 21)
    with pytest.raises(InputError, match="has at least 21 images"):
        pipeline.predict(itertools.cycle(frames_of([1])))
    assert len(cosodrt.load(peer, map_output="prior", max_batch=21).predict(frames_of(range(21)))) == 21


def test_a_runner_with_a_shorter_batch_does_not_split_the_group(pipeline):
    pipeline.stages.runners["model"].max_batch = 2
    with pytest.raises(InputError, match="has 3 images; expected at most 2"):
        pipeline.predict(frames_of([1, 2, 3]))


def test_an_engines_check_runs_the_stored_group_unchanged(pipeline, peer):
    runner, bundle = pipeline.stages.runners["model"], open_model(peer, map_output="prior")
    runner.profile_batches = [5]
    check_reference(bundle, "model", runner, pipeline.stages.device, "engine")
    other = cosodrt.load(peer, map_output="green", device="cpu").stages.runners["model"]
    with pytest.raises(NumericalError, match="differs from the ONNX file's"):
        check_reference(bundle, "model", other, pipeline.stages.device, "engine")


def test_a_model_whose_tracing_fixed_the_group_at_two_is_refused(tmp_path):
    nodes = "r = Gather <axis = 1> (x, c) two = Constant <value = int64[2] {0, 1}> () y = Gather <axis = 0> (r, two)"
    with pytest.raises(cosodrt.CosodrtError, match=r"gives shape \[2, 1, 32, 32\] for an input of shape \[3,"):
        cosodrt.load(saved(red_model(nodes=nodes), tmp_path / "two.onnx"), size=32, device="cpu")


def test_a_model_that_fails_on_one_group_size_says_so(tmp_path):
    nodes = "r = Gather <axis = 1> (x, c) i = Constant <value = int64[1] {1}> () s = Gather (r, i) y = Mul (r, s)"
    pipeline = cosodrt.load(saved(red_model(nodes=nodes), tmp_path / "pairs.onnx"), size=32, device="cpu")
    with pytest.raises(InputError, match="fails on a group of 1"):
        pipeline.predict(frames_of([9]))


def test_an_engine_fits_the_group_of_its_check_and_verify_refuses_the_bundle(cli, peer):
    pytest.importorskip("tensorrt_rtx")
    built = cli("build-engine", peer, "--map-output", "prior", "--target", "sm86", "--max-batch", 1)
    assert (engine := Path(built.stdout.strip())).name.endswith("-b2.engine")
    assert "has no PyTorch model" in cli("verify", engine.parents[1]).stderr
    assert "cosodrt export coeg-dino -o" in cli("build-engine", "coeg-dino", "--target", "sm86").stderr


def test_predict_takes_the_chosen_output(cli, peer, tmp_path):
    Image.fromarray(frames_of([200])[0]).resize((96, 70)).save(photo := tmp_path / "a.png")
    for output, level in (("green", 7), ("prior", 200)):
        done = cli("predict", photo, "-o", tmp_path / "maps", "--model", peer, "--map-output", output, "--resume")
        assert done.returncode == 0
        assert np.array_equal(Image.open(tmp_path / "maps/a.png"), np.full((70, 96), level))


def test_a_changed_file_is_read_again_and_an_open_size_can_be_chosen(tmp_path):
    for gain, level in ((1, 200), (0.5, 100)):
        pipeline = cosodrt.load(saved(red_model(gain=gain), tmp_path / "m.onnx"), size="40x64", device="cpu")
        assert pipeline.size == (40, 64) and np.unique(pipeline.predict(frames_of([200]))).tolist() == [level]


def test_an_fp32_file_can_run_in_fp16(tmp_path):
    path = saved(red_model(gain=0.5), tmp_path / "m.onnx")
    bundle = open_model(path, 32, "fp16")
    assert half_tensors_of(onnx.load(bundle.folder / "model.onnx"))
    pipeline = cosodrt.load(path, size=32, precision="fp16", device="cpu")
    assert "fp16" in pipeline.precision and np.unique(pipeline.predict(frames_of([200]))).tolist() == [100]


def test_our_own_file_gives_the_maps_and_the_presence_of_its_bundle(tiny_file, tiny, cups):
    found, expected = cosodrt.load(tiny_file, device="cpu").predict(cups), tiny.with_detail("off").predict(cups)
    assert max(np.abs(one.astype(int) - other).max() for one, other in zip(found, expected, strict=True)) <= 1
    np.testing.assert_allclose(found.presence, expected.presence, atol=0.01)


def test_build_engine_takes_the_file(cli, peer):
    pytest.importorskip("tensorrt_rtx")
    options = "--map-output", "prior", "--target", "sm86"
    assert Path(cli("build-engine", peer, *options).stdout.strip()).stat().st_size
    assert "up to date" in cli("build-engine", "--model", peer, *options).stderr


def test_bench_times_a_file_alone_or_beside_our_model(cli, peer, tiny_bundle):
    options = "--map-output", "prior", "--groups", 2, "--spans", "host", "--seconds", 0, "--device", "cpu", "--json"

    def models(*arguments):
        return [timing["model"] for timing in json.loads(cli("bench", *arguments, *options).stdout)["timings"]]

    assert models("--model", peer) == ["peer.onnx-prior"]
    assert models(tiny_bundle.folder, "--peer", peer, "--no-baseline") == ["coeg-dino", "peer.onnx-prior"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("peer.onnx --groups 21", "expected at most 20"),
        ("--peer peer.onnx --groups 9 --max-batch 8", "expected at most 8"),
        ("--peer peer.onnx --with-state", "no state"),
        ("--peer peer.onnx --backend torch", "no form in PyTorch"),
        ("--peer absent.onnx", "expected an ONNX file"),
        ("peer.onnx --backend torch", "no form in PyTorch"),
        ("peer.onnx --weights peer.onnx", "holds its own weights"),
        ("peer.onnx --precision int8", "is in fp32"),
        ("peer.onnx --size 64", "takes only 32x48"),
        ("coeg-dino", "outputs of an ONNX file"),
    ],
)
def test_options_that_do_not_fit_are_refused_before_any_timing(cli, peer, monkeypatch, arguments, message):
    monkeypatch.chdir(peer.parent)
    monkeypatch.setattr("cosodrt.benchmark.timing.measure", lambda *_: pytest.fail("it was timed"))
    done = cli("bench", *arguments.split(), "--map-output", "prior", "--device", "cpu")
    assert done.returncode == 1 and message in " ".join(done.stderr.split())


def test_it_neither_fits_nor_streams(pipeline):
    with pytest.raises(InputError, match="gives no state"):
        pipeline.fit(frames_of([1, 2]))
    with pytest.raises(InputError, match="not a stream"):
        video.stream(pipeline, "clip.mp4", None)


@pytest.mark.parametrize(
    ("model", "found", "expected"),
    [
        (parse(PEER, opset=13), "it has prior, green", "--map-output"),
        (red_model(batch=5), "batch fixed at 5", "dynamic batch"),
        (red_model(gain=9), "gives values from", "0 to 1"),
        (red_model(outputs="float[n, 3, h, w] y", nodes="y = Mul (x, k)"), "gives shape [2, 3, 256, 256]", "N×1×H×W"),
        (red_model(outputs="int64[4] y", nodes="y = Shape (x)"), "%y[INT64, 4]", "float32 output"),
        (
            red_model(
                outputs="float[n, 1, h, w] y, float[n, 1, h, w] presence",
                nodes="y = Gather <axis = 1> (x, c) presence = Neg (y)",
            ),
            "'presence' as float32 of shape [2, 1, 256, 256]",
            "one float32 for each",
        ),
        (
            parse("g (uint8[n, 8, 8, 3] x) => (float[n, 8, 8, 3] y) { y = Cast <to = 1> (x) }"),
            "%x[UINT8, nx8x8x3]",
            "N×3×H×W",
        ),
        (None, "is not a whole ONNX model", "N×3×H×W"),
    ],
    ids=["outputs", "batch", "logits", "channels", "type", "presence", "input", "photograph"],
)
def test_a_file_of_another_form_is_refused(cli, tmp_path, model, found, expected):
    path = saved(model, tmp_path / "m.onnx") if model else shutil.copy(sample.IMAGES / "cat.jpg", tmp_path / "m.onnx")
    done = cli("predict", sample.IMAGES, "-o", tmp_path / "maps", "--model", path)
    message = " ".join(done.stderr.split())
    assert done.returncode == 1 and found in message and expected in message
    assert not (tmp_path / "maps").exists() and not list(tmp_path.glob("cache/bundles/*"))
