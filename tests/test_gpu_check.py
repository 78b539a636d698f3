"""tools/gpu-check: its kit, its choice of steps, and its report."""

import os
import subprocess
import sys

import psutil
import pytest
from gpu_check import CHECKOUT, kit, running
from gpu_check.steps import Step, all_steps
from gpu_check.workspace import Workspace


def python(code):
    return [(sys.executable, "-c", code)]


@pytest.fixture
def space(tmp_path):
    return Workspace(tmp_path / "work", "cuda")


@pytest.fixture
def packed(tmp_path, monkeypatch):
    """A kit of several parts, and the bytes of the one file in it."""
    monkeypatch.setattr(kit, "PART_BYTES", 8192)
    for name in ("content", "kit"):
        (tmp_path / name).mkdir()
    (tmp_path / "content/weights").write_bytes(content := bytes(range(256)) * 100)
    kit.write_parts(tmp_path / "content", tmp_path / "kit", "core")
    return tmp_path / "kit", content


def test_a_kit_is_unpacked_from_its_parts_once(packed, space):
    folder, content = packed
    parts = list(folder.glob("*.part"))
    assert len(parts) > 3 and all(part.stat().st_size <= 8192 for part in parts)
    kit.unpack(folder, space.kit)
    for part in parts:
        part.unlink()
    kit.unpack(folder, space.kit)
    assert (space.kit / "core/weights").read_bytes() == content


def test_a_damaged_part_is_named(packed, space):
    (packed[0] / "core.01.part").write_bytes(b"cut short")
    with pytest.raises(SystemExit, match=r"core\.01\.part is missing or damaged"):
        kit.unpack(packed[0], space.kit)


def test_a_crash_or_a_hang_hides_no_later_step_and_leaves_no_process(space, tmp_path):
    hang = (
        "import subprocess, sys, time\n"
        "child = subprocess.Popen([sys.executable, '-c', 'import time; time.sleep(600)'])\n"
        f"open({str(tmp_path / 'pid')!r}, 'w').write(str(child.pid))\n"
        "try: time.sleep(600)\n"
        "except KeyboardInterrupt: print('what', 'was found so far')"
    )
    steps = [
        Step("crash", python("import os; os.abort()")),
        Step("hang", python(hang), seconds=3),
        Step("dependent", python("print('never', 'printed')"), after=("crash",)),
        Step("absent", [("no-such-program",)]),
        Step("fine", python("print('the last', 'log')")),
    ]
    assert not running.Runner(space, jobs=1, time_scale=1).run(steps)
    running.write_report(space, steps, report := tmp_path / "report.txt")
    assert [running.earlier_result(space, step.name).verdict for step in steps] == [
        "failed with status -6",
        "stopped after 3 s",
        "not run, as crash did not pass",
        "not run, as no-such-program is not installed",
        "passed",
    ]
    text = report.read_text()
    assert "the last log" in text and "what was found so far" in text and "never printed" not in text
    child = int((tmp_path / "pid").read_text())
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE


def test_a_step_brings_those_that_prepare_for_it_until_they_have_passed(space):
    steps = [Step("export", python("")), Step("verify", python(""), after=("export",)), Step("other", python(""))]
    assert running.choose(steps, ["ver*"], space) == steps[:2]
    assert running.Runner(space, jobs=2, time_scale=1).run(steps[:2])
    assert running.choose(steps, ["ver*"], space) == steps[1:2]
    with pytest.raises(SystemExit, match=r"No step matches 'bench'.*export, verify, other"):
        running.choose(steps, ["bench"], space)


def test_the_first_pass_goes_from_the_kernels_to_the_benchmark(space):
    names = [step.name for step in running.choose(all_steps(space), [], space)]
    assert list(dict.fromkeys(name.partition("-")[0] for name in names)) == [
        *("doctor", "kernels", "tests", "export", "verify", "bench")
    ]


def test_a_skipped_gpu_test_has_not_passed(space):
    command = sys.executable, "-m", "pytest", "-m", "gpu", "tests/runtime/test_transfers.py"
    hidden = {**space.environment(), "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": os.environ.get("PYTHONPATH", "")}
    result = subprocess.run(command, cwd=CHECKOUT, env=hidden, capture_output=True, text=True)
    assert result.returncode == 1 and "A GPU test may not be skipped here" in result.stdout
