"""The CUDA kernels, compiled for the CPU and driven by the very code that launches them on a GPU."""

import ctypes
import functools
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from cosodrt.runtime.devices.cpu import CpuDevice
from cosodrt.runtime.devices.cuda.kernels.launcher import Launcher
from cosodrt.runtime.devices.cuda.kernels.operations import KernelOperations


@functools.cache
def _compile(source):
    barriers = str("__syncthreads" in source).lower()
    exports = "".join(f"EXPORT({name}, {barriers})\n" for name in re.findall(r"__global__ void (\w+)", source))
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder) / "kernels.so"
        header = Path(__file__).with_name("cuda.h")
        command = [
            "g++",
            "-std=c++17",
            "-O2",
            "-U_FORTIFY_SOURCE",
            "-shared",
            "-fPIC",
            "-fno-gnu-unique",  # Otherwise, programs of different widths would use one copy of a shared array.
            "-include",
            header,
            "-xc++",
            "-",
            "-o",
            library,
        ]
        subprocess.run(command, input=source + exports, text=True, check=True)
        return ctypes.CDLL(str(library))


def emulated_kernel(source, name):
    def launch(grid, block, arguments):
        shape = np.array([(*grid, 1, 1)[:3], (*block, 1, 1)[:3]], np.uint32)
        assert shape.all() and shape[1].prod() <= 1024 and shape[0, 1:].max() <= 65535, "CUDA refuses this launch"
        arrays = [isinstance(value, np.ndarray) and not value.dtype.names for value in arguments]
        assert all(value.flags.c_contiguous for value in arguments)
        cells = [np.array(v.ctypes.data if array else v) for v, array in zip(arguments, arrays, strict=True)]
        types = [("*" * array + v.dtype.str[1:]).encode() for v, array in zip(arguments, arrays, strict=True)]
        status = getattr(_compile(source), f"launch_{name}")(
            (ctypes.c_void_p * len(cells))(*(cell.ctypes.data for cell in cells)),
            (ctypes.c_char_p * len(types))(*types),
            len(cells),
            ctypes.c_void_p(shape.ctypes.data),
        )
        assert status == 0, f"{name}: " + ("", f"wrong argument types {types}", "a divergent barrier")[status]

    return launch


class _Poisoned:
    """NumPy, except that `empty` is full of rubbish, as a GPU's pooled memory is."""

    def __getattr__(self, name):
        return getattr(np, name)

    def empty(self, shape, dtype):
        return np.full(shape, np.nan if np.dtype(dtype).kind == "f" else np.iinfo(dtype).max, dtype)

    def empty_like(self, other):
        return self.empty(other.shape, other.dtype)


class EmulatedDevice(CpuDevice):
    name = "emulated"

    def __init__(self):
        super().__init__()
        kernel = functools.cache(lambda program, name: emulated_kernel(program.source(), name))
        self.operations = KernelOperations(Launcher(_Poisoned(), kernel, lambda array: array.ctypes.data))
