import itertools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from msgspec.structs import replace
from PIL import Image

import cosodrt
from cosodrt import images, masks, sample
from cosodrt.errors import InputError, NumericalError
from cosodrt.evaluation import metrics
from cosodrt.runtime import frames, store
from cosodrt.runtime.pipeline import Pipeline
from cosodrt.runtime.protocols import Runner
from cosodrt.runtime.stages import Stages

TRUTH = [masks.read_mask(path) for path in images.list_images(sample.MASKS)]
CAT = np.s_[60:140, 260:350]  # the other salient object in the third picture


@pytest.fixture(scope="module", params=["dino", "slim"])
def pipeline(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def maps(pipeline, cups):
    return pipeline.predict(cups)


def largest_difference(first, second):
    return max(np.abs(a.astype(int) - b).max() for a, b in zip(first, second, strict=True))


def variant(pipeline, max_batch=None, runners=None, **switches):
    stages = pipeline.stages
    method = replace(stages.method, refinement=replace(stages.method.refinement, **switches))
    stages = Stages(method, runners or stages.runners, stages.device)
    return Pipeline(
        stages, pipeline.backend, pipeline.precision, max_batch or pipeline.max_batch, detail=pipeline.detail
    )


def test_marks_the_common_object_and_not_the_other(maps, cups):
    assert [(found.shape, found.dtype) for found in maps] == [(cup.shape[:2], np.uint8) for cup in cups]
    assert metrics.mean(map(metrics.score, maps, TRUTH)).summary()["s"] > 0.85
    assert maps[2][CAT].mean() < 10
    assert not maps.ambiguous and not any(maps.empty)


def test_order_batches_and_spilling_change_nothing(pipeline, maps, cups, monkeypatch):
    monkeypatch.setattr(store, "DEVICE_BYTES", 1)
    monkeypatch.setattr(store, "HOST_BYTES", 2_000_000)
    order = [3, 0, 4, 2, 1]
    shuffled = variant(pipeline, max_batch=2).predict(cups[index] for index in order)
    assert largest_difference(shuffled, [maps[index] for index in order]) <= 1


def test_every_form_of_frame_gives_the_same_map(pipeline, maps, cups):
    files = images.list_images(sample.IMAGES)
    bgr = [cup[..., ::-1] for cup in cups]
    given = [str(files[0]), np.asfortranarray(bgr[1]), images.EncodedImage(files[2].read_bytes(), "cat"), bgr[3]]
    found = pipeline.predict([*given, Image.fromarray(cups[4]).convert("RGBA")], channel_order="bgr")
    assert largest_difference(found, maps) <= 1


def test_a_generator_may_reuse_its_buffer(slim, cups):
    buffer, pair = np.empty_like(cups[1]), cups[1:3]

    def camera():
        for frame in pair:
            buffer[:] = frame
            yield buffer

    for priors in (None, TRUTH[1:3]):
        assert largest_difference(slim.predict(camera(), priors=priors), slim.predict(pair, priors=priors)) == 0


def test_a_lone_image_keeps_every_salient_object(pipeline, cups, caplog):
    (found,) = pipeline.predict([cups[2]])
    assert found[CAT].mean() > 128 and found[TRUTH[2] > 0].mean() > 128
    assert "group of one" in caplog.text


def test_an_evenly_split_group_is_called_ambiguous(pipeline, cups, caplog):
    cats, cup = cups[2][10:190, 205:], cups[3]
    assert pipeline.predict([cats, cats[:, ::-1], cup, cup[:, ::-1]]).ambiguous
    assert "ambiguous" in caplog.text


@pytest.mark.parametrize("grey", [0, 255])
@pytest.mark.filterwarnings("error")
def test_blank_images_give_finite_maps(pipeline, grey):
    found = pipeline.predict([np.full((1, 1, 3), grey, np.uint8), np.full((40, 900, 3), grey, np.uint8)])
    assert [each.shape for each in found] == [(1, 1), (40, 900)]
    assert all(score is None or 0 <= score <= 1 for score in found.presence)


def test_identical_images_keep_their_object(pipeline, cups):
    first, second = pipeline.predict([cups[3]] * 2)
    assert np.array_equal(first, second)
    assert metrics.score(first, TRUTH[3]).summary()["s"] > 0.9


def test_presence_singles_out_a_stranger(dino, cups):
    found = dino.predict([*cups[2:], cups[2][10:190, 205:]])
    assert min(found.presence[:3]) > 0.8 and found.presence[3] < 0.5
    assert found.empty == [False, False, False, True]


def test_ranking_and_the_crf_each_act(slim, cups):
    switches = itertools.product([True, False], repeat=2)
    results = [variant(slim, use_ranking=ranking, use_crf=crf).predict(cups[:3]) for ranking, crf in switches]
    assert all(largest_difference(*pair) > 30 for pair in itertools.combinations(results, 2))


def test_ready_made_priors_replace_the_networks(slim, cups):
    priors = [truth.copy() for truth in TRUTH]
    priors[2][CAT], priors[3][:] = 255, 0
    found = slim.predict(cups, priors=priors)
    assert metrics.score(found[0], TRUTH[0]).summary()["s"] > 0.97
    assert found[2][CAT].mean() < 10 and not found[3].any()


def test_a_saved_state_gives_the_groups_maps_frame_by_frame(pipeline, maps, cups, tmp_path):
    pipeline.fit(cups).save(tmp_path / "state.json")
    state = cosodrt.GroupState.load(tmp_path / "state.json")
    assert (tmp_path / "state.json").stat().st_size < 8000
    assert largest_difference(pipeline.predict([cups[2]], state=state), maps[2:3]) <= 1


def test_a_state_is_refused_by_another_model_or_when_damaged(dino, slim, cups, tmp_path):
    state = slim.fit(cups[:2])
    with pytest.raises(InputError, match=r"fitted with coegnet-slim .* but this is coeg-dino"):
        dino.predict(cups, state=state)
    replace(state, direction=state.direction[:400]).save(tmp_path / "short.json")
    (tmp_path / "cut.json").write_text('{"format": 1, "mod')
    for name in ("short.json", "cut.json", "absent.json"):
        with pytest.raises(InputError, match=f"{name} is not a usable group state"):
            cosodrt.GroupState.load(tmp_path / name)


def test_threads_share_a_pipeline_and_keep_their_maps(slim, cups):
    groups = [cups[:2], cups[2:4], cups[3:]]
    expected = [[found.copy() for found in slim.predict(group)] for group in groups]
    with ThreadPoolExecutor(3) as pool:
        assert list(map(largest_difference, list(pool.map(slim.predict, groups)), expected)) == [0, 0, 0]


@pytest.mark.parametrize(("tensor", "value"), [("prior", np.inf), ("prior", np.nan), ("descriptors", np.inf)])
@pytest.mark.filterwarnings("error")
def test_a_non_finite_output_names_its_image(slim, tensor, value):
    calls = itertools.count()

    class Overflowing(Runner):
        inner = slim.stages.runners["encoder"]
        signature = inner.signature

        def run(self, inputs):
            outputs = self.inner.run(inputs)
            if next(calls) == 1:
                outputs[tensor][0, 5, 5] = value
            return outputs

    with pytest.raises(NumericalError, match=r"badge\.jpg made the network give NaN or infinity"):
        variant(slim, 1, {"encoder": Overflowing()}).predict(images.list_images(sample.IMAGES)[:2])


GOOD = np.zeros((8, 8, 3), np.uint8)


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        ([], {}, "no readable frames"),
        (GOOD, {}, r"pass \[image\]"),
        ("photo.jpg", {}, r"pass \[image\]"),
        ([GOOD, GOOD / 255], {}, "Frame 1 has type float64; expected uint8"),
        ([GOOD[..., 0]], {}, r"shape \(8, 8\); expected H×W×3"),
        ([np.zeros((8, 8, 4), np.uint8)], {}, "drop alpha"),
        ([GOOD[:0]], {}, "shape"),
        ([None], {}, "Frame 0 is a NoneType"),
        (["absent.jpg"], {}, "absent.jpg"),
        ([np.broadcast_to(GOOD[:1, :1], (20_000, 20_000, 3))], {}, "limit is 160 megapixels"),
        ([GOOD] * (frames.MAX_GROUP + 1), {}, "more than 100,000 images"),
        ([GOOD], {"channel_order": "rgba"}, "expected 'rgb' or 'bgr'"),
        ([GOOD], {"state": "cup.json"}, r"GroupState\.load"),
        (iter([GOOD] * 2), {"priors": [GOOD[..., 0]]}, "1 priors for 2 frames"),
        ([GOOD], {"priors": []}, "0 priors for 1 frames"),
        ([GOOD], {"priors": [GOOD]}, "prior of Frame 0"),
        ([type("OnGpu", (), {"__cuda_array_interface__": {}})()], {}, "is on a GPU, but the pipeline runs on the CPU"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_frames_get_a_clear_error(slim, given, options, message):
    with pytest.raises(InputError, match=message):
        slim.predict(given, **options)


def test_importing_turns_off_onnx_runtimes_telemetry(monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    script = "import os, cosodrt; print(os.environ['ORT_DISABLE_TELEMETRY'])"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "1\n"


def test_the_runtime_never_imports_pytorch(slim_bundle):
    script = (
        "import sys, cosodrt.cli; assert 'numpy' not in sys.modules\n"
        "from cosodrt import images, sample\n"
        "cosodrt.load(sys.argv[1], device='cpu').predict(images.list_images(sample.IMAGES)[:2])\n"
        "print([name for name in sys.modules if name.startswith(('torch', 'cosodrt.export', 'cosodrt.training'))])"
    )
    run = subprocess.run([sys.executable, "-c", script, slim_bundle.folder], capture_output=True, text=True)
    assert run.stdout.strip() == "[]", run.stderr
