"""A stand-in for the part of CuPy that the runtime uses. It computes with NumPy, and logs all that is queued.

It lets the host code of the GPU path run, and be counted, on a CPU. Like CUDA, it replays a graph on the addresses that
were recorded, hands out dirty memory, and refuses to wait or to touch host memory while it records. All work runs at
once and in order, so it shows nothing about races, speed, or what CuPy and CUDA really accept.
"""

import contextlib
import math
from types import SimpleNamespace

import numpy as np

from tests.runtime.emulation import emulated_kernel


class Pointer:
    device_id = 0

    def __init__(self, memory):
        self.memory, self.ptr = memory, memory.ctypes.data

    def __add__(self, offset):
        return Pointer(self.memory[offset:])


def _allocate(nbytes):
    return Pointer(np.full(nbytes, 0xFF, np.uint8))


def on_host(value):
    """Replace the stand-in's arrays, also inside a list or a tuple, by NumPy's views of the same memory."""
    if isinstance(value, list | tuple):
        return type(value)(map(on_host, value))
    return value.values if isinstance(value, Array) else value


def _has_arrays(key):
    return any(isinstance(part, Array) for part in key)


class Array(np.lib.mixins.NDArrayOperatorsMixin):
    device = SimpleNamespace(id=0)

    def __init__(self, cupy, values):
        self._cupy, self.values, self.data = cupy, values, Pointer(values)

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        if not callable(attribute := getattr(self.values, name)):
            return attribute
        return lambda *arguments, **options: self._cupy.apply(getattr(np.ndarray, name), self, *arguments, **options)

    def __array_ufunc__(self, ufunc, method, *arguments, out=None):
        assert not any(isinstance(argument, np.ndarray) for argument in arguments), "CuPy takes no host operand"
        if out is None:
            return self._cupy.apply(ufunc, *arguments)
        self._cupy.queue(ufunc.__name__, lambda: ufunc(*on_host(arguments), out=on_host(out)))
        return out[0]

    def __len__(self):
        return len(self.values)

    def __getitem__(self, key):
        key = key if isinstance(key, tuple) else (key, ...)
        return (
            self._cupy.apply(np.ndarray.__getitem__, self, key)
            if _has_arrays(key)
            else Array(self._cupy, self.values[key])
        )

    def __setitem__(self, key, value):
        key = on_host(key)
        self._cupy.queue("copy", lambda: self.values.__setitem__(key, on_host(value)), self.values[key].nbytes)

    def __float__(self):
        return float(self.get())

    def __bool__(self):
        return bool(self.get())

    def fill(self, value):
        self._cupy.queue("fill", lambda: self.values.fill(value), self.values.nbytes)

    def tolist(self):
        return self.get().tolist()

    def set(self, host, stream=None):
        self._cupy.touch_host("upload")
        self.values[...] = host

    def get(self, stream=None, out=None, blocking=True):
        self._cupy.touch_host("download")
        if blocking:
            self._cupy.touch_host("wait")
        out = np.empty_like(self.values) if out is None else out
        out[...] = self.values
        return out


class Device(contextlib.nullcontext):
    compute_capability = "90"


class Event:
    done = True

    def __init__(self, cupy):
        self._cupy = cupy

    def synchronize(self):
        self._cupy.touch_host("wait")


class Stream:
    def __init__(self, cupy, ptr):
        self._cupy, self.ptr = cupy, ptr

    def __enter__(self):
        self._cupy.streams.append(self)

    def __exit__(self, *exception):
        self._cupy.streams.pop()

    def record(self, event=None):
        self._cupy.queue("event", lambda: None)
        return event or Event(self._cupy)

    def wait_event(self, event):
        self._cupy.queue("event", lambda: None)

    def synchronize(self):
        self._cupy.touch_host("wait")

    def begin_capture(self):
        self._cupy.recording = []

    def end_capture(self):
        cupy = self._cupy
        nodes, cupy.recording = cupy.recording, None
        cupy.graphs.append([(name, nbytes) for name, _, nbytes in nodes])
        return SimpleNamespace(launch=lambda stream: cupy.queue("graph", lambda: [work() for _, work, _ in nodes]))


class CuPy:
    """Put one in `sys.modules`. `queued` names what was queued, and `graphs` lists each graph's nodes and bytes."""

    ndarray = Array

    def __init__(self):
        self.queued, self.graphs, self.recording = [], [], None
        self.streams, self._allocators = [Stream(self, 0)], [_allocate]

        def stream(non_blocking):
            return Stream(self, id(object()))

        stream.null = self.streams[0]
        self.linalg = SimpleNamespace(solve=lambda *system: self.apply(np.linalg.solve, *system))
        self.cuda = SimpleNamespace(
            Device=Device,
            Stream=stream,
            Event=lambda disable_timing: Event(self),
            get_current_stream=lambda: self.streams[-1],
            alloc=_allocate,
            alloc_pinned_memory=bytearray,
            get_allocator=lambda: self._allocators[-1],
            using_allocator=self._using_allocator,
            driver=SimpleNamespace(ctxGetCurrent=lambda: 1, ctxSetCurrent=lambda context: None),
            runtime=SimpleNamespace(
                getDeviceProperties=lambda index: {"name": b"stand-in"},
                getDeviceCount=lambda: 1,
                getDevice=lambda: 0,
                setDevice=lambda index: None,
            ),
        )

    @contextlib.contextmanager
    def _using_allocator(self, allocator):
        self._allocators.append(allocator)
        try:
            yield
        finally:
            self._allocators.pop()

    def queue(self, name, work, nbytes=0):
        if self.recording is None:
            self.queued.append(name)
            with np.errstate(all="ignore"):
                work()
        else:
            self.recording.append((name, work, nbytes))

    def touch_host(self, name):
        if self.recording is not None:
            raise RuntimeError(f"no {name} is permitted while a stream is capturing")
        self.queued.append(name)

    def apply(self, function, *arguments, **options):
        """Call a NumPy function. A view costs nothing, and any other result is queued work on new memory."""
        with np.errstate(all="ignore"):
            result = np.asarray(function(*on_host(arguments), **options))
        if any(isinstance(one, Array) and np.may_share_memory(result, one.values) for one in arguments):
            return Array(self, result)
        out = self.empty(result.shape, result.dtype)
        self.queue(
            function.__name__, lambda: np.copyto(out.values, function(*on_host(arguments), **options)), out.nbytes
        )
        return out

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        attribute = getattr(np, name)
        return (
            attribute
            if isinstance(attribute, type)
            else lambda *given, **options: self.apply(attribute, *given, **options)
        )

    def empty(self, shape, dtype):
        nbytes = math.prod(np.atleast_1d(shape).astype(int)) * np.dtype(dtype).itemsize
        return Array(self, self._allocators[-1](nbytes).memory[:nbytes].view(dtype).reshape(shape))

    def empty_like(self, other):
        return self.empty(other.shape, other.dtype)

    def take(self, source, indices, axis=None):
        """CuPy wraps indices that are out of range, as they are while a graph is only being recorded."""
        return self.apply(np.take, source, indices, axis, mode="wrap")

    def flatnonzero(self, values):
        """The length of the result has to reach the host."""
        self.touch_host("wait")
        return self.apply(np.flatnonzero, values)

    def array(self, source, dtype=None):
        if not isinstance(source, Array):
            self.touch_host("upload")
        return self.apply(np.array, source, dtype)

    def asarray(self, source):
        return source if isinstance(source, Array) else self.array(source)

    def asnumpy(self, array):
        return array.get()

    def from_dlpack(self, tensor):
        self.queued.append("adoption")
        return Array(self, tensor.values)

    def RawModule(self, code, options):
        def get_function(name):
            kernel = emulated_kernel(code, name)
            return lambda grid, block, arguments: self.queue(name, lambda: kernel(grid, block, on_host(arguments)))

        return SimpleNamespace(get_function=get_function)
