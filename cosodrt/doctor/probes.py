"""Trying each native library for real. A probe may crash or hang, so each runs in a process of its own."""

import ctypes
import json
import resource
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from cosodrt.errors import first_line

Facts = dict[str, Any]
_COMPUTE_MAJOR, _COMPUTE_MINOR = 75, 76  # CUdevice_attribute


def _driver(on_gpu: bool) -> Facts:
    from cosodrt.runtime.devices.selection import gpu_count

    if not (count := gpu_count()):
        return {"gpus": []}
    driver = ctypes.CDLL("libcuda.so.1")

    def ask(function: str, *arguments: int, kind: Any = ctypes.c_int) -> int:
        answer = kind()
        getattr(driver, function)(ctypes.byref(answer), *arguments)
        return answer.value

    def describe(device: int) -> str:
        driver.cuDeviceGetName(name := ctypes.create_string_buffer(256), len(name), device)
        major, minor = (ask("cuDeviceGetAttribute", part, device) for part in (_COMPUTE_MAJOR, _COMPUTE_MINOR))
        memory = ask("cuDeviceTotalMem_v2", device, kind=ctypes.c_size_t)
        return f"{name.value.decode()} (sm{major}{minor}, {memory / 2**30:.0f} GiB)"

    major, rest = divmod(ask("cuDriverGetVersion"), 1000)
    return {"gpus": [describe(ask("cuDeviceGet", index)) for index in range(count)], "cuda": [major, rest // 10]}


def _tensorrt(on_gpu: bool) -> Facts:
    from cosodrt.engines import library

    loaded = library.load()
    if on_gpu:
        try:
            loaded.trt.Builder(loaded.logger)
        except TypeError as error:
            raise RuntimeError(" ".join(loaded.logger.take()) or "its builder does not start") from error
    return {"version": loaded.name}


def _cupy(on_gpu: bool) -> Facts:
    import cupy

    if on_gpu:
        from cosodrt.runtime.devices.cuda.device import CudaDevice

        device = CudaDevice(0)
        with device.working():
            device.operations.downscale([cupy.zeros((4, 4, 3), "uint8")], (2, 2)).get()
    return {"version": cupy.__version__}


def _onnxruntime(on_gpu: bool) -> Facts:
    """Being listed does not mean that a provider loads, so each one that cosodrt uses runs a model."""
    import numpy as np
    import onnxruntime as ort
    from onnxruntime.datasets import get_example

    def runs(provider: str) -> bool:
        session = ort.InferenceSession(get_example("sigmoid.onnx"), providers=[provider])
        (feed,) = session.get_inputs()
        session.run(None, {feed.name: np.zeros(feed.shape, np.float32)})
        return provider in session.get_providers()

    providers = ["CPUExecutionProvider"]
    if on_gpu and "CUDAExecutionProvider" in ort.get_available_providers():
        providers.insert(0, "CUDAExecutionProvider")
        if hasattr(ort, "preload_dlls"):
            ort.preload_dlls()
    return {"version": ort.__version__, "providers": list(filter(runs, providers))}


def _opencv(on_gpu: bool) -> Facts:
    import cv2

    has_gstreamer = cv2.videoio_registry.hasBackend(cv2.CAP_GSTREAMER)
    return {"version": cv2.__version__, "video": ["GStreamer"] if has_gstreamer else []}


def _pyav(on_gpu: bool) -> Facts:
    import av

    return {"version": av.__version__, "video": ["libx264"] if "libx264" in av.codecs_available else []}


def _torch(on_gpu: bool) -> Facts:
    import torch

    return {"version": torch.__version__}


PROBES: dict[str, Callable[[bool], Facts]] = {
    "driver": _driver,
    "tensorrt": _tensorrt,
    "cupy": _cupy,
    "onnxruntime": _onnxruntime,
    "cv2": _opencv,
    "av": _pyav,
    "torch": _torch,
}


def main() -> None:
    name, on_gpu, answer = sys.argv[1:4]
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    try:
        facts = PROBES[name](on_gpu == "True")
    except Exception as error:
        facts = {"error": first_line(error).removesuffix(". Run `cosodrt doctor`, or use --device cpu")}
    Path(answer).write_text(json.dumps(facts))
