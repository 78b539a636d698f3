"""The probes, which each load and try one native library. One may crash or hang, so each runs in its own process."""

import ctypes
import pkgutil
import resource
import sys
from pathlib import Path
from typing import Any

import msgspec

from cosodrt.errors import first_line
from cosodrt.system.diagnosis import Probed

LIBRARIES = ("cupy", "cv2", "av")
"""The modules that are probed besides the back ends. Each has a function of its name below."""
_COMPUTE_MAJOR, _COMPUTE_MINOR = 75, 76  # These values of CUdevice_attribute ask for the compute capability.


def driver(on_gpu: bool) -> Probed:
    """Ask the CUDA driver for its version and its GPUs."""
    from cosodrt.runtime.devices.selection import gpu_count

    if not (count := gpu_count()):
        return Probed()
    library = ctypes.CDLL("libcuda.so.1")

    def ask(function: str, *arguments: int, ctype: Any = ctypes.c_int) -> int:
        answer = ctype()
        getattr(library, function)(ctypes.byref(answer), *arguments)
        return answer.value

    def describe(device: int) -> str:
        library.cuDeviceGetName(name := ctypes.create_string_buffer(256), len(name), device)
        major, minor = (ask("cuDeviceGetAttribute", part, device) for part in (_COMPUTE_MAJOR, _COMPUTE_MINOR))
        memory = ask("cuDeviceTotalMem_v2", device, ctype=ctypes.c_size_t)
        return f"{name.value.decode()} (sm{major}{minor}, {memory / 2**30:.0f} GiB)"

    major, rest = divmod(ask("cuDriverGetVersion"), 1000)
    return Probed(gpus=tuple(describe(ask("cuDeviceGet", index)) for index in range(count)), cuda=(major, rest // 10))


def cupy(on_gpu: bool) -> Probed:
    """Import CuPy and, if there is a GPU, run one of our kernels on it."""
    import cupy

    if on_gpu:
        from cosodrt.runtime.devices.cuda.device import CudaDevice

        device = CudaDevice(0)
        with device.working():
            device.operations.downscale([cupy.zeros((4, 4, 3), "uint8")], (2, 2)).get()
    return Probed(version=cupy.__version__)


def cv2(on_gpu: bool) -> Probed:
    """Import OpenCV, and report whether it has GStreamer."""
    import cv2

    has_gstreamer = cv2.videoio_registry.hasBackend(cv2.CAP_GSTREAMER)
    return Probed(version=cv2.__version__, video=("GStreamer",) if has_gstreamer else ())


def av(on_gpu: bool) -> Probed:
    """Import PyAV, and report whether it has the H.264 encoder."""
    import av

    return Probed(version=av.__version__, video=("libx264",) if "libx264" in av.codecs_available else ())


def main() -> None:
    """Run the probe that `machine.probe` names, and write what it found to a file."""
    name, on_gpu, answer = sys.argv[1:4]
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    try:
        target = pkgutil.resolve_name(name)
        found = (target().probe if isinstance(target, type) else target)(on_gpu == "True")
    except Exception as error:
        found = Probed(first_line(error).removesuffix(". Run `cosodrt doctor`, or use --device cpu"))
    Path(answer).write_bytes(msgspec.json.encode(found))
