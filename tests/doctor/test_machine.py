import json
import sys

import pytest

from cosodrt.doctor import machine
from cosodrt.runtime.devices.selection import gpu_count
from cosodrt.system import extras
from cosodrt.system.diagnosis import CacheUsage, Machine, Probed

PROBES = "cosodrt.doctor.probes"


@pytest.fixture
def shadow(tmp_path, monkeypatch):
    """Puts a module of this source in front of an installed one."""
    monkeypatch.syspath_prepend(tmp_path)

    def put(module, source):
        (tmp_path / f"{module}.py").write_text(source)

    return put


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("import ctypes; ctypes.string_at(0)", "it crashed (Segmentation fault)"),
        ("import os; os.write(2, b'bad \\xff CPU'); os.abort()", "it crashed (Aborted): bad � CPU"),
        ("import os; os._exit(0)", "it ended its process (status 0)"),
        ("print('noise'); raise OSError('libGL.so.1 is missing')", "libGL.so.1 is missing"),
    ],
)
def test_a_library_that_fails_on_import_is_survived(shadow, source, said):
    shadow("cv2", source)
    assert machine.probe(f"{PROBES}:cv2", False, 60).error == said


def test_a_library_that_hangs_is_given_up(shadow):
    shadow("cv2", "import time; time.sleep(600)")
    assert machine.probe(f"{PROBES}:cv2", False, 0.3).error == "it gave no answer in 0.3 seconds"


def test_a_jetsons_release_is_read():
    text = "# R36 (release), REVISION: 4.3, GCID: 38968081, BOARD: generic, EABI: aarch64\n"
    assert machine.jetson_release(text) == (36, 4, 3)
    assert machine.jetson_release("") is None


def test_doctor_reports_real_libraries_and_real_faults(cli, shadow, tmp_path, monkeypatch):
    shadow("torch", "import os; os.abort()")
    for name in ("cupy_cuda11x", "cupy_cuda12x"):
        (folder := tmp_path / f"{name}-13.0.dist-info").mkdir()
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: 13.0\n")
    (tmp_path / "damaged-1.dist-info").mkdir()
    monkeypatch.setenv("COSODRT_CACHE", str(tmp_path / "torch.py/cache"))
    done = cli("doctor", "--json")
    report = json.loads(done.stdout)
    found = {finding["topic"]: finding for finding in report["findings"]}
    assert (done.returncode, report["ok"]) == (1, False)
    assert "CPUExecutionProvider" in found["ONNX Runtime"]["detail"]
    assert "GStreamer" in found["OpenCV"]["detail"]
    assert ("with an H.264 encoder" if extras.installed("av") else "not installed") in found["PyAV"]["detail"]
    assert sys.executable in found["Python"]["detail"]
    assert "crashed" in found["PyTorch"]["detail"]
    assert "uninstall -y cupy-cuda11x cupy-cuda12x" in found["Clashes"]["fix"]
    assert "Not a directory" in found["Cache"]["detail"]


def test_every_library_that_is_installed_here_is_found_to_work():
    probed = machine.examine().probed
    assert set(filter(extras.installed, ("onnxruntime", "torch", "cv2"))) <= probed.keys()
    assert {name: found.error for name, found in probed.items() if found.error} == {}


def test_doctor_prints_each_mend_and_fails_only_on_a_problem(cli, monkeypatch, tmp_path):
    probed = {"driver": Probed(), "cv2": Probed(), "onnxruntime": Probed()}
    facts = Machine("3.12", probed, {}, CacheUsage(tmp_path, 0, 1 << 40))
    monkeypatch.setattr("cosodrt.doctor.machine.examine", lambda timeout: facts)
    assert cli("doctor").returncode == 0
    del probed["onnxruntime"]
    done = cli("doctor")
    assert done.returncode == 1
    assert done.stdout.endswith('  # ONNX Runtime\n  pip install ".[cpu]"\n')


@pytest.mark.gpu
def test_the_gpu_is_described_and_runs_a_kernel():
    assert len(machine.probe(f"{PROBES}:driver", False, 60).gpus) == gpu_count()
    assert machine.probe(f"{PROBES}:cupy", True, 60).error is None
