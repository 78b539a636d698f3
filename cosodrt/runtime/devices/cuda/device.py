"""A GPU as a `Device`: CuPy's arrays, one stream for all work, and the kernels."""

import functools
import re
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np

from cosodrt.errors import DeviceError, InputError, first_line
from cosodrt.images import Size
from cosodrt.runtime.devices.cuda.graphs import RECORDING, Graphs
from cosodrt.runtime.devices.cuda.kernels import OPTIONS, Kernel, Program
from cosodrt.runtime.devices.cuda.kernels.launcher import Launcher
from cosodrt.runtime.devices.cuda.kernels.operations import KernelOperations
from cosodrt.runtime.devices.cuda.transfers import Layout, Transfers
from cosodrt.runtime.protocols import Array, Result
from cosodrt.system import extras

# These are the words of the CUDA runtime, the driver and cuBLAS.
_OUT_OF_MEMORY = re.compile("out of memory|ALLOC_FAILED")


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
        except Exception as error:  # CuPy, its loader and NVRTC each have their own exceptions.
            raise DeviceError(
                f"CuPy does not work on cuda:{index} ({first_line(error)}). Run `cosodrt doctor`, or use --device cpu."
            ) from error

    def _start(self, index: int) -> None:
        import cupy

        self.xp = cupy
        cupy.cuda.runtime.getDeviceCount()  # This starts the driver, whose own calls fail until then.
        self._device, self._context = cupy.cuda.Device(index), None
        with self._selected():
            # A blocking stream also waits for the default one, which most callers' frames come from.
            self._stream = cupy.cuda.Stream(non_blocking=False)
            self._context = cupy.cuda.driver.ctxGetCurrent()
            with self._stream:
                self._transfers, self.graphs = Transfers(cupy, self._stream), Graphs(cupy, self._stream)
        self._callers_stream = cupy.cuda.Stream.null
        self._buffers: dict[tuple[str, tuple[int, ...], str], Array] = {}
        self.stream: int | None = self._stream.ptr
        self.product = cupy.cuda.runtime.getDeviceProperties(index)["name"].decode()
        self.architecture = f"sm{self._device.compute_capability}"
        self.name = f"cuda:{index} ({self.product})"

        module = functools.cache(lambda program: cupy.RawModule(code=program.source(), options=OPTIONS))

        @functools.cache
        def kernel(program: Program, name: str) -> Kernel:
            return module(program).get_function(name)

        self.operations = KernelOperations(Launcher(cupy, kernel, lambda array: array.data.ptr, self.graphs.beside))
        with self.working():  # NVRTC and cuBLAS load on first use, which should not be in the middle of a job.
            square = cupy.ones((8, 8), np.float32)
            float((square @ square).sum())

    def _check_context(self, callers: int) -> None:
        """Refuse a thread that has its own CUDA context, whose memory CuPy and TensorRT could not use."""
        driver, runtime = self.xp.cuda.driver, self.xp.cuda.runtime
        runtime.setDevice(runtime.getDevice())
        if driver.ctxGetCurrent() != callers:
            driver.ctxSetCurrent(callers)
            raise DeviceError(
                "This thread has a CUDA context of its own; expected the GPU's primary one. "
                "Import pycuda.autoprimaryctx instead of pycuda.autoinit."
            )

    def _selected(self) -> AbstractContextManager[object]:
        """Make this the thread's current GPU, and afterwards the one that the thread used before, if it used any."""
        callers = self.xp.cuda.driver.ctxGetCurrent()
        if not callers:  # Going back to the default, GPU 0, would open a context there, which takes memory.
            self._device.use()
        elif callers != self._context:
            self._check_context(callers)
            return self._device
        return nullcontext()

    @contextmanager
    def working(self) -> Iterator[None]:
        with self._lock, self._selected():
            if (callers := self.xp.cuda.get_current_stream()).ptr != self.stream:
                self._callers_stream = callers
                self._follow_caller()
            try:
                with self._stream:
                    yield
            except (MemoryError, RuntimeError) as error:
                if not isinstance(error, MemoryError) and not _OUT_OF_MEMORY.search(str(error)):
                    raise
                raise DeviceError(
                    f"{self.name} ran out of memory ({first_line(error)}). Lower --max-batch or --size."
                ) from error

    def _follow_caller(self) -> None:
        """Order our later work after all that the caller has queued so far on CuPy's current stream."""
        if self._callers_stream.ptr:
            self._stream.wait_event(self._callers_stream.record())

    def owns(self, array: Any) -> bool:
        return type(array) is self.xp.ndarray and array.data.device_id == self.gpu

    def adopt(self, frame: Any, name: str) -> Array:
        cupy = self.xp
        if not isinstance(frame, cupy.ndarray):
            with self.working():
                frame = self._view(frame)
        if frame.device.id != self.gpu:
            raise InputError(f"{name} is on cuda:{frame.device.id}, but the pipeline is on cuda:{self.gpu}. Move it.")
        return frame

    def _view(self, frame: Any) -> Array:
        """Return another library's GPU array as CuPy's, with our stream ordered after the one that produced it.

        DLPack and the CUDA array interface both name that stream. PyCUDA leaves it out, so we wait for the whole GPU.
        """
        if hasattr(frame, "__dlpack__"):
            return self.xp.from_dlpack(frame)
        if frame.__cuda_array_interface__.get("stream") is None:
            with RECORDING:
                self._device.synchronize()
        return self.xp.asarray(frame)

    def uploaded(self, frames: Sequence[Array]) -> AbstractContextManager[Sequence[Array]]:
        return self._transfers.uploaded(frames)

    def buffer(self, name: str, shape: tuple[int, ...], dtype: str) -> Array:
        if (key := (name, shape, dtype)) not in self._buffers:
            self._buffers[key] = self.xp.zeros(shape, dtype)
        return self._buffers[key]

    def replay(self, key: Hashable, work: Callable[[], Result]) -> Result:
        return self.graphs.run(key, work)

    def beside(self) -> AbstractContextManager[object]:
        return self.graphs.beside()

    def join(self) -> None:
        self.graphs.join()

    def deliver(
        self, maps: Array, sizes: Sequence[Size], on_gpu: Sequence[bool], report: Array
    ) -> Callable[[], tuple[Sequence[Array], np.ndarray]]:
        cupy = self.xp
        # CuPy reuses a dropped array's memory on the stream that allocated it. So maps that stay on the GPU are
        # allocated on the caller's stream, where the caller may still be reading one that it has dropped.
        with self._callers_stream:
            staying = [cupy.empty(size, np.uint8) for size, stays in zip(sizes, on_gpu, strict=True) if stays]
        self._follow_caller()
        layout = Layout([size for size, stays in zip(sizes, on_gpu, strict=True) if not stays])
        block = cupy.empty(layout.nbytes, np.uint8)

        def in_order(leaving: Sequence[Array]) -> list[Array]:
            sources = iter(leaving), iter(staying)
            return [next(sources[stays]) for stays in on_gpu]

        self.operations.upscale(maps, sizes, in_order(layout.views(block)))
        downloaded = self._transfers.download(report, block, layout, in_use=staying)

        def collect() -> tuple[Sequence[Array], np.ndarray]:
            rows, on_host = downloaded()
            return in_order(on_host), rows

        return collect

    def wait(self) -> None:
        self._stream.synchronize()

    def download(self, array: Array) -> np.ndarray:
        return self.xp.asnumpy(array)
