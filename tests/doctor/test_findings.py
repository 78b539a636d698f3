from dataclasses import replace
from pathlib import Path

import pytest

from cosodrt.doctor.findings import judge
from cosodrt.system.diagnosis import CacheUsage, Machine, Probed

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
LAPTOP = Machine(
    "3.12",
    {"driver": Probed(), "onnxruntime": Probed(version="1.32", providers=(CPU,)), "cv2": Probed(video=("FFmpeg",))},
    {"numpy": "2.4.0", "onnxruntime": "1.32", "opencv-python-headless": "5.1"},
    CacheUsage(Path("cache"), 0, 50 << 30),
)


def changed(machine, probed=(), packages=(), **fields):
    """None removes an entry."""

    def merge(old, new):
        return {name: value for name, value in (old | dict(new)).items() if value is not None}

    return replace(machine, probed=merge(machine.probed, probed), packages=merge(machine.packages, packages), **fields)


GPU = Probed(gpus=("RTX (sm89, 24 GiB)",), cuda=(13, 0))
DESKTOP = changed(
    LAPTOP,
    {"driver": GPU, "tensorrt": Probed(), "cupy": Probed()},
    {"cupy-cuda13x": "14"},
    driver="580",
    has_gpu_backend=True,
)
ORT = changed(DESKTOP, {"tensorrt": None}, {"onnxruntime": None, "onnxruntime-gpu": "1.32"})
JETSON = changed(
    DESKTOP,
    {"driver": Probed(gpus=("Orin",), cuda=(12, 6)), "onnxruntime": None, "cv2": Probed(video=("GStreamer",))},
    {"numpy": "1.26.4", "cupy-cuda12x": "13.6"} | dict.fromkeys(DESKTOP.packages.keys() - {"numpy"}),
    jetson=(36, 4, 3),
)


@pytest.mark.parametrize(
    "machine",
    [
        LAPTOP,
        DESKTOP,
        JETSON,
        changed(LAPTOP, {"driver": GPU}),
        changed(ORT, {"onnxruntime": Probed(providers=(CUDA, CPU))}),
        changed(JETSON, packages={"numpy": "2.4.0"}, jetson=(38, 2)),
    ],
)
def test_a_sound_machine_has_no_problem(machine):
    assert [finding for finding in judge(machine) if finding.fix] == []


@pytest.mark.parametrize(
    ("machine", "said", "fix"),
    [
        (changed(LAPTOP, {"onnxruntime": None}, {"onnxruntime": None}), "not installed", 'pip install ".[cpu]"'),
        (changed(LAPTOP, packages={"opencv-python": "4"}), "overwrite", "-y opencv-python opencv-python-headless &&"),
        (changed(LAPTOP, packages={"onnxruntime-gpu": "1"}), "overwrite", 'onnxruntime-gpu && pip install ".[cpu]"'),
        (changed(LAPTOP, {"torch": Probed("it crashed")}), "it crashed", ".[export]"),
        (changed(LAPTOP, {"driver": Probed("CUDA error 803")}), "803", "reboot"),
        (changed(LAPTOP, driver="580", visible=""), "CUDA_VISIBLE_DEVICES=''", "unset"),
        (changed(LAPTOP, cache=CacheUsage(Path("cache"), 0, 1 << 20)), "too little", "COSODRT_CACHE"),
        (ORT, "CUDA provider does not load", 'onnxruntime-gpu && pip install ".[ort-gpu]"'),
        (changed(DESKTOP, {"cupy": None}), "not installed", ".[tensorrt]"),
        (changed(DESKTOP, {"cupy": None}, {"tensorrt-rtx": "1.7"}), "not installed", ".[rtx]"),
        (changed(DESKTOP, packages={"cupy-cuda12x": "13"}), "overwrite", "-y cupy-cuda12x cupy-cuda13x &&"),
        (changed(DESKTOP, {"driver": Probed(gpus=("T4",), cuda=(12, 2))}), "too old for cupy-cuda13x", "drivers"),
        (changed(JETSON, jetson=(36, 3, 0)), "older than JetPack 6.1", "sdkmanager"),
        (changed(JETSON, {"tensorrt": None}), "not installed", "--system-site-packages"),
        (changed(JETSON, {"driver": Probed()}), "cannot reach", "usermod"),
        (changed(JETSON, packages={"numpy": "2.2.6"}), "need NumPy 1", ".[jetson]"),
        (changed(JETSON, {"cv2": Probed()}, {"opencv-python": "4"}), "hides JetPack's", "uninstall -y opencv-python"),
    ],
)
def test_a_fault_is_named_once_with_its_mend(machine, said, fix):
    (problem,) = [finding for finding in judge(machine) if finding.fix]
    assert said in problem.detail
    assert fix in problem.fix


@pytest.mark.parametrize(
    ("found", "is_problem"),
    [(None, False), (Probed(video=("libx264",)), False), (Probed(), True), (Probed(error="it crashed"), True)],
)
def test_pyav_may_be_absent_but_not_broken(found, is_problem):
    (finding,) = (finding for finding in judge(changed(LAPTOP, {"av": found})) if finding.topic == "PyAV")
    assert (".[video]" in (finding.fix or "")) == is_problem
