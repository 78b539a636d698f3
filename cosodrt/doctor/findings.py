"""Drawing findings from the facts about a machine. Their `pip install` commands are run in the cosodrt checkout."""

import re
from collections.abc import Iterator

from cosodrt import __version__
from cosodrt.runtime.backends.registry import BACKENDS
from cosodrt.system.diagnosis import CLASHES, Finding, Machine

_JETPACK_6_1, _JETPACK_7 = (36, 4), (38,)  # These are releases of Jetson Linux.
_LEAST_FREE = 1 << 30  # The cache's disk should have at least this many bytes free.
_OPENCV_PACKAGES, _CUPY_PACKAGES = r"opencv(-contrib)?-python(-headless)?", r"cupy(-cuda\w+)?"


def _on_jetpack_6(machine: Machine) -> bool:
    return machine.jetson is not None and machine.jetson < _JETPACK_7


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
    opencv = machine.probed.get("cv2")
    if machine.named(_OPENCV_PACKAGES) and opencv and "GStreamer" not in opencv.video:
        remedy = machine.return_to_jetpack(_OPENCV_PACKAGES)
        yield Finding("Jetson", "pip's OpenCV hides JetPack's, and its cameras", remedy)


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
            fix = machine.reinstall("|".join(map(re.escape, newer)), ".[jetson]")
        else:
            fix = "sudo ubuntu-drivers install && sudo reboot  # or your system's way to a newer NVIDIA driver"
        yield Finding("Driver", f"it is too old for {', '.join(newer)}", fix)


def _backends(machine: Machine) -> Iterator[Finding]:
    for backend in BACKENDS.values():
        yield from backend.diagnose(machine)
    if machine.has_gpu and not machine.uses_gpu and not machine.jetson:
        yield Finding("Back end", 'the GPU is idle, as only the CPU has a back end; see pip install ".[tensorrt]"')


def _cupy(machine: Machine) -> Iterator[Finding]:
    if machine.jetson:
        wanted = ".[jetson]" if _on_jetpack_6(machine) else "cupy-cuda13x"
    else:
        wanted = (
            ".[rtx]" if machine.has_only_rtx else ".[ort-gpu]" if machine.named("onnxruntime-gpu") else ".[tensorrt]"
        )
    remedy = machine.reinstall(_CUPY_PACKAGES, wanted)
    yield machine.library_finding("CuPy", "cupy", remedy, needed=machine.uses_gpu or bool(machine.jetson), for_gpu=True)
    yield from machine.clashes(_CUPY_PACKAGES, remedy)


def _opencv(machine: Machine) -> Iterator[Finding]:
    if machine.jetson:
        remedy = machine.return_to_jetpack(_OPENCV_PACKAGES)
    else:
        remedy = machine.reinstall(_OPENCV_PACKAGES, "opencv-python-headless")
    if (found := machine.probed.get("cv2")) is None or found.error:
        yield machine.library_finding("OpenCV", "cv2", remedy, needed=True)
    else:
        yield Finding("OpenCV", f"{found.version}; {'with' if 'GStreamer' in found.video else 'no'} GStreamer")
    yield from machine.clashes(_OPENCV_PACKAGES, remedy)


def _pyav(machine: Machine) -> Finding:
    """Report on PyAV. Only video files need it, so its absence does not count as a problem."""
    if (found := machine.probed.get("av")) is None:
        return Finding("PyAV", 'not installed; for video files and overlays, see pip install ".[video]"')
    if found.error:
        return Finding("PyAV", f"does not work: {found.error}", machine.reinstall("av", ".[video]"))
    if "libx264" not in found.video:
        return Finding(
            "PyAV", f"{found.version} has no H.264 encoder for overlays", machine.reinstall("av", ".[video]")
        )
    return Finding("PyAV", f"{found.version}; with an H.264 encoder")


def _cache(machine: Machine) -> Finding:
    cache, elsewhere = machine.cache, 'export COSODRT_CACHE="$HOME/cosodrt-cache"  # or any folder of yours with room'
    if cache.error:
        return Finding("Cache", f"{cache.folder} cannot be written: {cache.error}", elsewhere)
    detail = f"{cache.folder}; {cache.used / 2**20:,.0f} MiB used, {cache.free / 2**30:,.1f} GiB free"
    if cache.free < _LEAST_FREE:
        return Finding("Cache", f"{detail}, too little for a model and its engines", elsewhere)
    return Finding("Cache", detail)


def judge(machine: Machine) -> list[Finding]:
    """Return all findings about a machine, in the order in which they are shown."""
    libraries = [*_backends(machine), *_cupy(machine), *_opencv(machine), _pyav(machine)]
    clashes = [finding for finding in libraries if finding.topic == CLASHES]
    return [
        Finding("cosodrt", __version__),
        Finding("Python", machine.python),
        Finding("NumPy", machine.packages.get("numpy", "unknown")),
        *_jetson(machine),
        *_gpu(machine),
        *(finding for finding in libraries if finding.topic != CLASHES),
        *(clashes or [Finding(CLASHES, "none")]),
        _cache(machine),
    ]
