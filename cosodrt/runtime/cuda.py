"""A GPU: CuPy's arrays, one stream for all work, and the kernels."""

import functools
import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np

from cosodrt import extras
from cosodrt.errors import DeviceError, InputError, first_line
from cosodrt.runtime.graphs import RECORDING, replayed
from cosodrt.runtime.kernels import OPTIONS, Kernel, Program
from cosodrt.runtime.kernels.launcher import Launcher
from cosodrt.runtime.kernels.operations import KernelOperations
from cosodrt.runtime.protocols import Array, Key
from cosodrt.runtime.transfers import Transfers

_OUT_OF_MEMORY = re.compile("out of memory|ALLOC_FAILED")  # as the runtime, the driver and cuBLAS put it


class CudaDevice:
    def __init__(self, index: int) -> None:
        if not extras.installed("cupy"):
            raise DeviceError(
                "A GPU needs CuPy, which is not installed. Install the 'tensorrt', 'rtx', 'ort-gpu' or 'jetson' "
                'extra, as in pip install ".[tensorrt]", or use --device cpu.'
            )
        self.gpu: int | None = index
        self._lock = threading.RLock()
        try:
            self._start(index)
        except DeviceError:
            raise
        except Exception as error:  # CuPy, its loader and NVRTC each have their own types
            raise DeviceError(
                f"CuPy does not work on cuda:{index} ({first_line(error)}). Run `cosodrt doctor`, or use --device cpu."
            ) from error

    def _start(self, index: int) -> None:
        import cupy

        self.xp = cupy
        self._check_context()
        self._device = cupy.cuda.Device(index)
        with self._device:
            # A blocking stream also waits for the default one, which most callers' frames come from.
            self._stream = cupy.cuda.Stream(non_blocking=False)
            self._transfers = Transfers(cupy, self._stream)
        self.stream: int | None = self._stream.ptr
        self.product = cupy.cuda.runtime.getDeviceProperties(index)["name"].decode()
        self.architecture = f"sm{self._device.compute_capability}"
        self.name = f"cuda:{index} ({self.product})"

        module = functools.cache(lambda program: cupy.RawModule(code=program.source(), options=OPTIONS))

        @functools.cache
        def kernel(program: Program, name: str) -> Kernel:
            return module(program).get_function(name)

        self.operations = KernelOperations(
            Launcher(cupy, kernel, lambda array: array.data.ptr, functools.partial(replayed, cupy))
        )
        with self.working():  # NVRTC and cuBLAS load on first use; better here than in the middle of a job
            square = cupy.ones((8, 8), np.float32)
            float((square @ square).sum())

    def _check_context(self) -> None:
        """CuPy and TensorRT live in the GPU's primary context, where memory of another context is invalid."""
        driver, runtime = self.xp.cuda.driver, self.xp.cuda.runtime
        if callers := driver.ctxGetCurrent():
            runtime.setDevice(runtime.getDevice())
            if driver.ctxGetCurrent() != callers:
                driver.ctxSetCurrent(callers)
                raise DeviceError(
                    "This thread has a CUDA context of its own; expected the GPU's primary one. "
                    "Import pycuda.autoprimaryctx instead of pycuda.autoinit."
                )

    @contextmanager
    def working(self) -> Iterator[None]:
        cupy = self.xp
        self._check_context()
        with self._lock, self._device:
            callers = cupy.cuda.get_current_stream()
            if callers.ptr not in (0, self.stream):
                self._stream.wait_event(callers.record())
            try:
                with self._stream:
                    yield
            except (MemoryError, RuntimeError) as error:
                if not isinstance(error, MemoryError) and not _OUT_OF_MEMORY.search(str(error)):
                    raise
                raise DeviceError(
                    f"{self.name} ran out of memory ({first_line(error)}). Lower --max-batch or --size."
                ) from error

    def adopt(self, frame: Any, name: str) -> Array:
        cupy = self.xp
        if not isinstance(frame, cupy.ndarray):
            with self.working():
                frame = self._view(frame)
        if frame.device.id != self.gpu:
            raise InputError(f"{name} is on cuda:{frame.device.id}, but the pipeline is on cuda:{self.gpu}. Move it.")
        return frame

    def _view(self, frame: Any) -> Array:
        """Both protocols order our stream after the one that the producer names. PyCUDA names none."""
        if hasattr(frame, "__dlpack__"):
            return self.xp.from_dlpack(frame)
        if frame.__cuda_array_interface__.get("stream") is None:
            with RECORDING:
                self._device.synchronize()
        return self.xp.asarray(frame)

    def uploaded(self, arrays: Sequence[Array]) -> AbstractContextManager[list[Array]]:
        return self._transfers.uploaded(arrays)

    def fetch(self, values: Mapping[Key, Any]) -> Callable[[], dict[Key, Any]]:
        return self._transfers.fetch(values)

    def wait(self) -> None:
        self._stream.synchronize()

    def download(self, array: Array) -> np.ndarray:
        return self.xp.asnumpy(array)
