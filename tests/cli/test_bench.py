import json
import sys

import pytest


def test_times_every_case_beside_its_baseline(cli, slim_bundle):
    run = cli(
        "bench", slim_bundle.folder, "--device", "cpu", "--groups", 2, "--frames", "40x60", "--seconds", 0, "--json"
    )
    result = json.loads(run.stdout)
    assert result["device"] == "cpu" and "numpy" in result["versions"]
    cases = [(timing["backend"], timing["span"], timing["frame"], timing["runs"]) for timing in result["timings"]]
    assert cases == [
        (backend, span, [40, 60], 3) for backend in ("onnxruntime", "pytorch+libraries") for span in ("host", "files")
    ]
    stages = {"downscale", "encoder", "pca", "superpixels", "ranking", "crf", "upscale", "other"}
    assert set(result["timings"][0]["stages_ms"]) == set(result["timings"][2]["stages_ms"]) == stages


def test_in_turn_changes_the_group_on_every_call(cli, tiny_bundle, monkeypatch):
    lengths = []
    monkeypatch.setattr(
        "cosodrt.benchmark.timing.predict_quietly", lambda _, frames, state: lengths.append(len(frames))
    )
    options = "--groups", "2,3", "--spans", "host", "--seconds", 0, "--device", "cpu", "--no-baseline", "--json"
    run = cli("bench", tiny_bundle.folder, *options, "--in-turn")
    assert lengths == [2, 3] * 4
    assert [(timing["group"], timing["runs"]) for timing in json.loads(run.stdout)["timings"]] == [(2, 3), (3, 3)]


def test_with_a_state_nothing_is_fitted(cli, tiny_bundle):
    options = "--groups", 1, "--spans", "host", "--seconds", 0, "--device", "cpu", "--no-baseline", "--json"
    (timing,) = json.loads(cli("bench", tiny_bundle.folder, *options, "--with-state").stdout)["timings"]
    assert "head" in timing["stages_ms"] and "pca" not in timing["stages_ms"]


def test_a_baseline_that_cannot_load_stops_before_anything_is_timed(cli, tiny_bundle, monkeypatch):
    monkeypatch.setattr("cosodrt.benchmark.timing.measure", lambda *_: pytest.fail("it was timed"))
    monkeypatch.setattr("cosodrt.system.extras.installed", lambda module: module != "torch")
    monkeypatch.setitem(sys.modules, "torch", None)
    run = cli("bench", tiny_bundle.folder, "--device", "cpu")
    assert run.returncode == 1 and "--no-baseline" in run.stderr


def test_prints_a_table(cli, slim_bundle):
    run = cli("bench", slim_bundle.folder, "--groups", 1, "--spans", "host", "--seconds", 0, "--no-baseline")
    assert "median ms" in run.stdout and "precision fp16" in run.stdout and "pytorch" not in run.stdout


@pytest.mark.parametrize("option", ["--groups=0", "--frames=big", "--spans=disk", "--images=absent"])
def test_bad_options_get_a_clear_error(cli, option):
    run = cli("bench", option)
    assert run.returncode == 1 and option.split("=")[1] in run.stderr
