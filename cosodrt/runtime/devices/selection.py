"""Choosing a back end and a device. One that was asked for is never swapped for another."""

import ctypes
import re

from cosodrt.engines import library
from cosodrt.errors import DeviceError, InputError
from cosodrt.runtime.backends import onnx_runtime as onnx_runner
from cosodrt.runtime.devices.cpu import CpuDevice
from cosodrt.runtime.devices.cuda.device import CudaDevice
from cosodrt.runtime.protocols import Device
from cosodrt.system import extras

BACKENDS = ("auto", "tensorrt", "onnxruntime", "torch")
_NO_GPU = (34, 100)  # CUDA_ERROR_STUB_LIBRARY, CUDA_ERROR_NO_DEVICE


def gpu_count() -> int:
    """Asks the driver itself, so the answer does not depend on which packages are installed."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int(0)
    status = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    if status and status not in _NO_GPU:
        raise DeviceError(
            f"The NVIDIA driver does not start (CUDA error {status}). Check nvidia-smi, or use --device cpu."
        )
    return count.value


def parse_device(device: str) -> int | None:
    """A GPU's number, or None for the CPU."""
    if not (match := re.fullmatch(r"cpu|cuda(?::(\d+))?", str(device))):
        raise InputError(f"The device is '{device}'; expected auto, cpu, cuda or cuda:N.")
    return None if match[0] == "cpu" else int(match[1] or 0)


def _has_gpu_libraries(backend: str) -> bool:
    if backend == "torch":
        return extras.installed("cupy") and extras.require("torch", "export", "PyTorch").version.cuda is not None
    return "onnxruntime-gpu" in onnx_runner.distributions() or (backend == "auto" and library.is_installed())


def automatic_gpu(backend: str) -> int | None:
    """What `--device auto` means: the first GPU, if there is one and libraries for it are installed."""
    if backend == "tensorrt":
        return 0
    return 0 if _has_gpu_libraries(backend) and gpu_count() else None


def open_gpu(gpu: int) -> CudaDevice:
    if gpu >= (count := gpu_count()):
        raise DeviceError(
            f"cuda:{gpu} is not available: this machine shows {count or 'no'} NVIDIA GPU{'s' * (count > 1)}. "
            "Check nvidia-smi and CUDA_VISIBLE_DEVICES, or use --device cpu with --backend onnxruntime."
        )
    return CudaDevice(gpu)


def select(backend: str, device: str) -> tuple[str, Device]:
    if backend not in BACKENDS:
        raise InputError(f"The back end is '{backend}'; expected one of {', '.join(BACKENDS)}.")
    gpu = automatic_gpu(backend) if device == "auto" else parse_device(device)
    if backend == "tensorrt" and gpu is None:
        raise DeviceError("TensorRT runs only on a GPU. Use --device cuda, or --backend onnxruntime.")
    if backend == "auto":
        backend = "tensorrt" if gpu is not None and library.is_installed() else "onnxruntime"
    return backend, CpuDevice() if gpu is None else open_gpu(gpu)
