"""Copies between the host and a GPU, through pinned memory, so that neither waits for the other."""

import collections
import itertools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from cosodrt.runtime.protocols import Array

_ALIGNMENT = 256
# Several threads share a large copy, because one core is slower than the bus.
_COPY_THREADS, _BYTES_FOR_A_THREAD = 4, 1 << 20
_BYTES_AHEAD = 64 << 20


class Layout:
    """Where uint8 arrays of some shapes lie in one block of bytes."""

    def __init__(self, shapes: Sequence[tuple[int, ...]]) -> None:
        self._shapes, self._lengths = shapes, list(map(math.prod, shapes))
        self.starts = [0, *itertools.accumulate(-(-length // _ALIGNMENT) * _ALIGNMENT for length in self._lengths)]
        """The offset of each array, and then the end of the block."""
        self.nbytes = self.starts[-1]

    def views(self, block: Array) -> list[Array]:
        parts = zip(self.starts, self._lengths, self._shapes, strict=False)
        return [block[start : start + length].reshape(shape) for start, length, shape in parts]


def start_copying(
    targets: Sequence[np.ndarray], sources: Sequence[np.ndarray], helpers: Executor
) -> Iterator[tuple[int, int]]:
    """Share out the copies among threads. Iterating waits for each share, and gives its first and last index + 1."""
    count = len(sources)
    shares = max(1, min(_COPY_THREADS, count, sum(source.nbytes for source in sources) // _BYTES_FOR_A_THREAD))

    def copy(share: int) -> tuple[int, int]:
        first, end = share * count // shares, (share + 1) * count // shares
        for index in range(first, end):
            np.copyto(targets[index], sources[index])
        return first, end

    others = helpers.map(copy, range(1, shares))
    return itertools.chain(map(copy, [0]), others)


class _Held(NamedTuple):
    """Arrays that queued work still uses. Their pools would hand them out again as soon as they were dropped."""

    finished: Any
    nbytes: int
    arrays: object


class Transfers:
    """For one device, whose `working()` the caller holds."""

    def __init__(self, cupy: Any, stream: Any) -> None:
        self._cupy, self._stream, self._uploading = cupy, stream, cupy.cuda.Stream(non_blocking=True)
        self._held: collections.deque[_Held] = collections.deque()
        self._held_lock = threading.Lock()  # Downloads are collected outside `working()`.
        self._helpers = ThreadPoolExecutor(_COPY_THREADS - 1, "cosodrt-copy")

    def _pinned(self, nbytes: int) -> np.ndarray:
        return np.frombuffer(self._cupy.cuda.alloc_pinned_memory(nbytes), np.uint8, nbytes)

    def _mark(self, stream: Any) -> Any:
        return stream.record(self._cupy.cuda.Event(disable_timing=True))

    def _hold(self, arrays: object, nbytes: int = 0) -> Any:
        """Keep `arrays` until the work queued so far has finished, and return the event that marks this."""
        self._held.append(held := _Held(self._mark(self._stream), nbytes, arrays))
        return held.finished

    def _release(self, room: int = 0) -> None:
        """Drop what is no longer in use. With `room`, also wait until so many more bytes may be held."""
        with self._held_lock:
            held = self._held
            while held:
                if not held[0].finished.done:
                    if not room or room + sum(one.nbytes for one in held) <= _BYTES_AHEAD:
                        return
                    held[0].finished.synchronize()
                held.popleft()

    def _upload(self, hosts: Sequence[np.ndarray]) -> tuple[np.ndarray, list[Array]]:
        """Send arrays to the GPU on a stream of their own, so that the copies overlap with work on earlier batches."""
        layout = Layout([array.shape for array in hosts])
        pinned = self._pinned(layout.nbytes)
        with self._uploading:  # A block from the other stream's pool might still be in use there.
            block = self._cupy.empty(layout.nbytes, np.uint8)
        for first, end in start_copying(layout.views(pinned), hosts, self._helpers):
            share = slice(layout.starts[first], layout.starts[end])
            block[share].set(pinned[share], self._uploading)
        self._stream.wait_event(self._mark(self._uploading))
        return pinned, layout.views(block)

    @contextmanager
    def uploaded(self, frames: Sequence[Array]) -> Iterator[Sequence[Array]]:
        """Give the uint8 frames on the GPU, and hold them until the work that is queued in the block has finished."""
        nbytes, pinned = sum([frame.size for frame in frames]), None
        self._release(room=nbytes)
        if hosts := [frame for frame in frames if isinstance(frame, np.ndarray)]:
            pinned, views = self._upload(hosts)
            arrived = iter(views)
            frames = [next(arrived) if isinstance(frame, np.ndarray) else frame for frame in frames]
        try:
            yield frames
        finally:
            self._hold((pinned, frames), nbytes)

    def download(
        self, report: Array, block: Array, layout: Layout, in_use: object
    ) -> Callable[[], tuple[np.ndarray, list[np.ndarray]]]:
        """Start copying a float32 `report`, and the maps that `layout` places in `block`. `in_use` is held meanwhile.

        The function that is returned waits for the copies, and gives arrays that belong to the caller.
        """
        pinned = self._pinned(layout.nbytes + report.nbytes)
        staged_report = pinned[layout.nbytes :].view(np.float32).reshape(report.shape)
        report.get(self._stream, out=staged_report, blocking=False)
        if layout.nbytes:
            block.get(self._stream, out=pinned[: layout.nbytes], blocking=False)
        arrived = self._hold((pinned, in_use))

        def collect() -> tuple[np.ndarray, list[np.ndarray]]:
            staged = layout.views(pinned)
            # Filling new arrays makes the system provide their pages now, while the GPU is still busy.
            maps = [np.full(view.shape, 0, np.uint8) for view in staged]
            arrived.synchronize()
            if maps:
                list(start_copying(maps, staged, self._helpers))
            self._release()
            return staged_report.copy(), maps

        return collect
