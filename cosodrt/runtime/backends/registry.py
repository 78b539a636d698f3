"""The back ends, and the choice of one with a device. A back end or device that was asked for is never replaced."""

from cosodrt.errors import DeviceError, InputError
from cosodrt.runtime.backends.onnx_runtime import OnnxRuntime
from cosodrt.runtime.backends.protocol import Backend
from cosodrt.runtime.backends.pytorch import PyTorch
from cosodrt.runtime.backends.tensorrt import TensorRT
from cosodrt.runtime.devices.selection import gpu_count, parse_device

BACKENDS: dict[str, Backend] = {backend.name: backend for backend in (TensorRT(), OnnxRuntime(), PyTorch())}
"""The back ends by name, in the order in which `--backend auto` prefers them."""


def register(backend: Backend) -> None:
    """Make a back end from outside the package known to this process."""
    BACKENDS[backend.name] = backend


def candidates(name: str) -> list[Backend]:
    """Return the back ends that a value of `--backend` allows, with the best first."""
    if name == "auto":
        return [backend for backend in BACKENDS.values() if backend.automatic]
    if name not in BACKENDS:
        raise InputError(f"The back end is '{name}'; expected one of auto, {', '.join(BACKENDS)}.")
    return [BACKENDS[name]]


def select(name: str, device: str) -> tuple[Backend, int | None]:
    """Choose where a model will run, without opening a GPU.

    Args:
        name: A back end's name, or "auto".
        device: "cpu", "cuda", "cuda:N", or "auto", which is the first GPU if there is one and its libraries are
            installed.

    Returns:
        The back end, and the GPU's number, or None for the CPU.
    """
    allowed = candidates(name)
    on_cpu = [backend for backend in allowed if backend.runs_on_cpu]
    if device != "auto":
        gpu = parse_device(device)
    else:
        has_libraries = any(backend.has_gpu_libraries() for backend in allowed)
        gpu = 0 if not on_cpu or (has_libraries and gpu_count()) else None
    if gpu is not None:
        return next((backend for backend in allowed[:-1] if backend.has_gpu_libraries()), allowed[-1]), gpu
    if not on_cpu:
        raise DeviceError(f"The {name} back end runs only on a GPU. Use --device cuda, or --backend onnxruntime.")
    return on_cpu[0], None
