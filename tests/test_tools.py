"""The maintainers' scripts use the package's internals, so these tests run the quick ones on the sample group."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from benchmarks.measuring import BenchmarkError, in_turns, require_throughput
from benchmarks.multiply_adds import multiply_adds

from cosodrt import sample
from tests.calibration.small import small_bundle, small_graph

TOOLS = Path(__file__).parents[1] / "tools"


def run(script, *arguments):
    command = [sys.executable, TOOLS / script, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.fixture
def labelled_set(tmp_path):
    shutil.copytree(sample.IMAGES, tmp_path / "image" / "cups")
    shutil.copytree(sample.MASKS, tmp_path / "gt" / "cups")
    return tmp_path


def test_the_ablation_treats_parts_as_large_as_the_group_like_the_whole_group(tiny_bundle, labelled_set):
    result = run("ablate.py", tiny_bundle.folder, labelled_set)
    assert result.returncode == 0, result.stderr
    rows = dict(line.strip("| ").split(" | ") for line in result.stdout.splitlines()[2:])
    assert rows["Groups of 5"] == rows["Whole groups (default)"] != rows["Groups of 1"]


def test_the_sample_group_is_counted_as_unambiguous(dino_bundle, labelled_set):
    result = run("ambiguity.py", dino_bundle.folder, labelled_set)
    assert result.returncode == 0, result.stderr
    assert "Whole groups 0 of 1" in " ".join(result.stdout.split())


def test_a_state_is_scored_on_scenes(tiny_bundle, labelled_set):
    result = run("score_states.py", "scenes", labelled_set, labelled_set, "--model", tiny_bundle.folder, "--detail=off")
    assert re.search(r"off +\d of 5 +0 of 0", result.stdout), result.stderr


def test_a_benchmark_runs_its_cases_in_other_processes(tiny_bundle):
    result = run("benchmark", "scale", tiny_bundle.folder, sample.IMAGES, "--groups", 7, "--calls", 2)
    assert result.returncode == 0, result.stderr
    cases = [line.split("  ")[0] for line in result.stdout.splitlines()[1:]]
    assert cases == ["A group of 7", "After 1 calls", "After 2 calls"]


def test_multiply_adds_are_counted_from_the_graph(tmp_path):
    per_pixel = 9 * 16 * (3 + 3 * 16) + 16
    assert multiply_adds(small_bundle(tmp_path / "bundle", small_graph())) == {"saliency": 32 * 32 * per_pixel}


def test_a_benchmark_explains_bad_input(tmp_path):
    result = run("benchmark", "evaluate", tmp_path / "absent", sample.MASKS)
    assert result.returncode == 1
    assert result.stderr.startswith("Error: ") and "absent" in result.stderr


def test_trials_take_turns():
    clock = iter(range(6))
    assert in_turns([clock.__next__, clock.__next__], 3) == [(0, 2, 4), (1, 3, 5)]


def test_a_missed_target_fails():
    require_throughput("The worker", 9.5, 10, 0.9)
    with pytest.raises(BenchmarkError, match="at least 90%"):
        require_throughput("The worker", 8.5, 10, 0.9)
