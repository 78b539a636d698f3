"""From facts about a machine to findings. `pip install` commands are for the cosodrt checkout."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from cosodrt import __version__
from cosodrt.doctor.machine import Machine

_JETPACK_6_1, _JETPACK_7 = (36, 4), (38,)  # as releases of Jetson Linux
_LEAST_FREE = 1 << 30
_JETPACK = "sudo apt install nvidia-jetpack && python3 -m venv --system-site-packages .venv"
_RIVALS = {
    "ONNX Runtime": r"onnxruntime(-gpu)?",
    "OpenCV": r"opencv(-contrib)?-python(-headless)?",
    "CuPy": r"cupy(-cuda\w+)?",
    "TensorRT": r"tensorrt-cu\d+",
}
"""The distributions that a pattern matches write to one folder."""


@dataclass(frozen=True)
class Finding:
    topic: str
    detail: str
    fix: str | None = None
    """A command. Only a problem has one."""


def _named(machine: Machine, pattern: str) -> list[str]:
    return sorted(name for name in machine.packages if re.fullmatch(pattern, name))


def _has_gpu(machine: Machine) -> bool:
    return bool(machine.probed["driver"].gpus)


def _on_jetpack_6(machine: Machine) -> bool:
    return machine.jetson is not None and machine.jetson < _JETPACK_7


def _reinstall(names: list[str], wanted: str) -> str:
    return f"pip uninstall -y {' '.join(names)} && " * bool(names) + f'pip install "{wanted}"'


def _remedy(machine: Machine, topic: str) -> str:
    """Replaces whatever is installed of a library by what suits the machine."""
    names = _named(machine, r"tensorrt.*" if topic == "TensorRT" else _RIVALS[topic])
    rtx = "tensorrt-rtx" in machine.packages and "tensorrt" not in machine.packages
    gpu_extra = ".[rtx]" if rtx else ".[ort-gpu]" if "onnxruntime-gpu" in machine.packages else ".[tensorrt]"
    if topic == "ONNX Runtime":
        return _reinstall(names, ".[ort-gpu]" if "onnxruntime-gpu" in names and _has_gpu(machine) else ".[cpu]")
    if topic == "CuPy":
        jetson_wheel = ".[jetson]" if _on_jetpack_6(machine) else "cupy-cuda13x"
        return _reinstall(names, jetson_wheel if machine.jetson else gpu_extra)
    if machine.jetson:
        return f"pip uninstall -y {' '.join(names)}; " * bool(names) + _JETPACK
    return _reinstall(names, "opencv-python-headless" if topic == "OpenCV" else ".[rtx]" if rtx else ".[tensorrt]")


def _jetson(machine: Machine) -> Iterator[Finding]:
    if machine.jetson is None:
        yield Finding("Jetson", "no")
        return
    release = f"Jetson Linux {'.'.join(map(str, machine.jetson))}"
    if machine.jetson < _JETPACK_6_1:
        detail = f"{release} is older than JetPack 6.1, the first with TensorRT 10.3. Flash JetPack 6.1 or later"
        yield Finding("Jetson", detail, "sdkmanager  # NVIDIA's flashing tool, on a PC")
    else:
        yield Finding("Jetson", release)
    if _on_jetpack_6(machine) and not (numpy := machine.packages.get("numpy", "1.")).startswith("1."):
        yield Finding("Jetson", f"NumPy is {numpy}, and JetPack 6's libraries need NumPy 1", 'pip install ".[jetson]"')
    opencv, wheels = machine.probed.get("cv2"), _named(machine, _RIVALS["OpenCV"])
    if wheels and opencv and "GStreamer" not in opencv.video:
        yield Finding("Jetson", "pip's OpenCV hides JetPack's, and its cameras", _remedy(machine, "OpenCV"))


def _gpu(machine: Machine) -> Iterator[Finding]:
    driver = machine.probed["driver"]
    groups = "sudo usermod -aG video,render $USER && sudo reboot"
    if driver.error:
        yield Finding("GPU", driver.error, groups if machine.jetson else "nvidia-smi || sudo reboot")
    elif driver.gpus:
        yield from (Finding("GPU", f"cuda:{index} {gpu}") for index, gpu in enumerate(driver.gpus))
    elif machine.visible is not None and (machine.driver or machine.jetson):
        yield Finding("GPU", f"none, with CUDA_VISIBLE_DEVICES={machine.visible!r}", "unset CUDA_VISIBLE_DEVICES")
    elif machine.jetson:
        yield Finding("GPU", "CUDA cannot reach the Jetson's GPU", groups)
    else:
        yield Finding("GPU", "none that CUDA can reach")
    parts = [machine.driver, driver.cuda and f"for CUDA up to {driver.cuda[0]}.{driver.cuda[1]}"]
    yield Finding("Driver", ", ".join(filter(None, parts)) or "none")
    built_for = {name: int(match[1]) for name in machine.packages if (match := re.search(r"-cu(?:da)?(1\d)x?$", name))}
    if driver.cuda and (newer := sorted(name for name, major in built_for.items() if major > driver.cuda[0])):
        if machine.jetson:
            fix = _reinstall(newer, ".[jetson]")
        else:
            fix = "sudo ubuntu-drivers install && sudo reboot  # or your system's way to a newer NVIDIA driver"
        yield Finding("Driver", f"it is too old for {', '.join(newer)}", fix)


def _libraries(machine: Machine) -> Iterator[Finding]:
    probed = machine.probed
    gpu_backend = _has_gpu(machine) and ("tensorrt" in probed or "onnxruntime-gpu" in machine.packages)
    for topic, module, needed in (
        ("TensorRT", "tensorrt", machine.jetson is not None),
        ("CuPy", "cupy", gpu_backend or machine.jetson is not None),
        ("ONNX Runtime", "onnxruntime", not gpu_backend and machine.jetson is None),
        ("OpenCV", "cv2", True),
    ):
        if (found := probed.get(module)) is None:
            yield Finding(topic, "not installed", _remedy(machine, topic) if needed else None)
        elif found.error:
            yield Finding(topic, f"does not work: {found.error}", _remedy(machine, topic))
        elif module == "onnxruntime":
            yield Finding(topic, f"{found.version}; runs with {', '.join(found.providers)}")
            if gpu_backend and "onnxruntime-gpu" in machine.packages and "CUDAExecutionProvider" not in found.providers:
                yield Finding(topic, "its CUDA provider does not load", _remedy(machine, topic))
        elif module == "cv2":
            yield Finding(topic, f"{found.version}; {'with' if 'GStreamer' in found.video else 'no'} GStreamer")
        else:
            yield Finding(topic, found.version + ("" if _has_gpu(machine) else "; imports, not tried on a GPU"))
    if _has_gpu(machine) and not gpu_backend and not machine.jetson:
        yield Finding("Back end", 'the GPU is idle, as only the CPU has a back end; see pip install ".[tensorrt]"')
    if (torch := probed.get("torch")) is None:
        yield Finding("PyTorch", "not installed; ready bundles run without it")
    elif torch.error:
        yield Finding("PyTorch", f"does not work: {torch.error}", _reinstall(["torch"], ".[export]"))
    else:
        yield Finding("PyTorch", torch.version)


def _pyav(machine: Machine) -> Finding:
    """Only video files need PyAV, so it is no problem to be without it."""
    if (found := machine.probed.get("av")) is None:
        return Finding("PyAV", 'not installed; for video files and overlays, see pip install ".[video]"')
    if found.error:
        return Finding("PyAV", f"does not work: {found.error}", _reinstall(["av"], ".[video]"))
    if "libx264" not in found.video:
        return Finding("PyAV", f"{found.version} has no H.264 encoder for overlays", _reinstall(["av"], ".[video]"))
    return Finding("PyAV", f"{found.version}; with an H.264 encoder")


def _clashes(machine: Machine) -> Iterator[Finding]:
    clashes = {topic: names for topic, pattern in _RIVALS.items() if len(names := _named(machine, pattern)) > 1}
    for topic, names in clashes.items():
        yield Finding("Clashes", f"{' and '.join(names)} overwrite each other", _remedy(machine, topic))
    if not clashes:
        yield Finding("Clashes", "none")


def _cache(machine: Machine) -> Finding:
    cache, elsewhere = machine.cache, 'export COSODRT_CACHE="$HOME/cosodrt-cache"  # or any folder of yours with room'
    if cache.error:
        return Finding("Cache", f"{cache.folder} cannot be written: {cache.error}", elsewhere)
    detail = f"{cache.folder}; {cache.used / 2**20:,.0f} MiB used, {cache.free / 2**30:,.1f} GiB free"
    if cache.free < _LEAST_FREE:
        return Finding("Cache", f"{detail}, too little for a model and its engines", elsewhere)
    return Finding("Cache", detail)


def judge(machine: Machine) -> list[Finding]:
    return [
        Finding("cosodrt", __version__),
        Finding("Python", machine.python),
        Finding("NumPy", machine.packages.get("numpy", "unknown")),
        *_jetson(machine),
        *_gpu(machine),
        *_libraries(machine),
        _pyav(machine),
        *_clashes(machine),
        _cache(machine),
    ]
