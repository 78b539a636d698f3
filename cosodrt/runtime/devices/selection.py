"""Finding and opening the CPU or a GPU."""

import ctypes
import re
from typing import TYPE_CHECKING

from cosodrt.errors import DeviceError, InputError

if TYPE_CHECKING:
    from cosodrt.runtime.devices.cuda.device import CudaDevice
    from cosodrt.runtime.protocols import Device

_NO_GPU = (34, 100)  # These are CUDA_ERROR_STUB_LIBRARY and CUDA_ERROR_NO_DEVICE.


def gpu_count() -> int:
    """Ask the driver itself for the number of GPUs, so that the answer does not depend on the installed packages."""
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
    """Return the number of the GPU that a value of `--device` names, or None for the CPU."""
    if not (match := re.fullmatch(r"cpu|cuda(?::(\d+))?", str(device))):
        raise InputError(f"The device is '{device}'; expected auto, cpu, cuda or cuda:N.")
    return None if match[0] == "cpu" else int(match[1] or 0)


def open_gpu(gpu: int) -> "CudaDevice":
    """Open the GPU with this number, or raise a DeviceError that says what the machine has."""
    from cosodrt.runtime.devices.cuda.device import CudaDevice

    if gpu >= (count := gpu_count()):
        raise DeviceError(
            f"cuda:{gpu} is not available: this machine shows {count or 'no'} NVIDIA GPU{'s' * (count > 1)}. "
            "Check nvidia-smi and CUDA_VISIBLE_DEVICES, or use --device cpu with --backend onnxruntime."
        )
    return CudaDevice(gpu)


def open_device(gpu: int | None) -> "Device":
    """Open the GPU with this number or, for None, the CPU."""
    from cosodrt.runtime.devices.cpu import CpuDevice

    return CpuDevice() if gpu is None else open_gpu(gpu)
