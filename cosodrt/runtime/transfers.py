"""Copies between the host and a GPU, through pinned memory, so that neither waits for the other."""

import collections
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from cosodrt.runtime.protocols import Array, Key

_ALIGNMENT = 256
_PACKERS, _BYTES_FOR_EACH = 4, 1 << 20  # one core copies more slowly than the bus
_BYTES_AHEAD = 64 << 20


class Layout:
    """Where some arrays lie in one block of bytes."""

    def __init__(self, arrays: Sequence[Array]) -> None:
        ends = list(itertools.accumulate(-(-array.nbytes // _ALIGNMENT) * _ALIGNMENT for array in arrays))
        self._parts = [
            (at, array.nbytes, array.dtype, array.shape) for at, array in zip([0, *ends], arrays, strict=False)
        ]
        self.nbytes = ends[-1]

    def views(self, block: Array) -> list[Array]:
        return [block[at : at + nbytes].view(dtype).reshape(shape) for at, nbytes, dtype, shape in self._parts]


def copy_each(targets: Sequence[np.ndarray], sources: Sequence[np.ndarray], helpers: Executor) -> None:
    shares = max(1, min(_PACKERS, len(sources), sum(source.nbytes for source in sources) // _BYTES_FOR_EACH))

    def copy(share: int) -> None:
        for target, source in zip(targets[share::shares], sources[share::shares], strict=True):
            np.copyto(target, source)

    others = helpers.map(copy, range(1, shares))
    copy(0)
    list(others)


class _Upload(NamedTuple):
    """Holds its blocks, which CuPy's pools would otherwise hand out while they are still read."""

    used: Any
    pinned: np.ndarray
    block: Array


class Transfers:
    """For one device, whose `working()` the caller holds."""

    def __init__(self, cupy: Any, stream: Any) -> None:
        self._cupy, self._stream, self._uploading = cupy, stream, cupy.cuda.Stream(non_blocking=True)
        self._uploads: collections.deque[_Upload] = collections.deque()
        self._downloads: list[tuple[Any, np.ndarray]] = []  # likewise held, as a caller may never collect one
        self._helpers = ThreadPoolExecutor(_PACKERS - 1, "cosodrt-copy")

    def _pinned(self, nbytes: int) -> np.ndarray:
        return np.frombuffer(self._cupy.cuda.alloc_pinned_memory(nbytes), np.uint8, nbytes)

    def _mark(self, stream: Any) -> Any:
        return stream.record(self._cupy.cuda.Event(disable_timing=True))

    def _make_room(self, nbytes: int) -> None:
        uploads = self._uploads
        while uploads and (uploads[0].used.done or nbytes + sum(one.pinned.size for one in uploads) > _BYTES_AHEAD):
            uploads[0].used.synchronize()
            uploads.popleft()

    @contextmanager
    def uploaded(self, arrays: Sequence[Array]) -> Iterator[list[Array]]:
        """The host's arrays go in one copy, on a stream of their own, while earlier batches still run."""
        hosts = [array for array in arrays if isinstance(array, np.ndarray)]
        if not hosts:
            yield list(arrays)
            return
        layout = Layout(hosts)
        self._make_room(layout.nbytes)
        pinned = self._pinned(layout.nbytes)
        copy_each(layout.views(pinned), hosts, self._helpers)
        with self._uploading:  # a block of the other stream's pool may still be in use there
            block = self._cupy.empty(layout.nbytes, np.uint8)
        block.set(pinned, self._uploading)
        self._stream.wait_event(self._mark(self._uploading))
        try:
            arrived = iter(layout.views(block))
            yield [next(arrived) if isinstance(array, np.ndarray) else array for array in arrays]
        finally:
            self._uploads.append(_Upload(self._mark(self._stream), pinned, block))

    def fetch(self, values: Mapping[Key, Any]) -> Callable[[], dict[Key, Any]]:
        arrays = {key: value for key, value in values.items() if isinstance(value, self._cupy.ndarray)}
        rest = {key: value for key, value in values.items() if key not in arrays}
        layout = Layout(list(arrays.values()))
        pinned = self._pinned(layout.nbytes)
        staged = layout.views(pinned)
        for array, place in zip(arrays.values(), staged, strict=True):
            array.get(self._stream, out=place, blocking=False)
        arrived = self._mark(self._stream)
        self._downloads = [(event, block) for event, block in self._downloads if not event.done] + [(arrived, pinned)]

        def collect() -> dict[Key, Any]:
            owned = [np.empty_like(place) for place in staged]
            arrived.synchronize()
            copy_each(owned, staged, self._helpers)
            return rest | dict(zip(arrays, owned, strict=True))

        return collect
