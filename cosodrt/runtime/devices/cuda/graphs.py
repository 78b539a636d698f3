"""CUDA graphs: work that was recorded once, and is then queued again with a single call."""

import logging
import os
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

from cosodrt.errors import EngineError, first_line

logger = logging.getLogger(__name__)
Result = TypeVar("Result")
RECORDING = threading.Lock()
"""Held while any stream records, as a wait for the whole device then fails on every thread."""
_ALIGNMENT = 512


def padded_length(count: int, most: int) -> int:
    """Return the batch length to which `count` images are padded: 1, 2, 3, 4, 6, 8, 12, 16, 24, … or `most`."""
    step = 1 << max(0, (count - 1).bit_length() - 2)
    return min(most, -(-count // step) * step)


def _aligned(nbytes: int) -> int:
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT


class Graphs:
    """The graphs of one device, whose `working()` the caller holds.

    A graph keeps the addresses that it was recorded with. So the arrays that recorded work allocates are cut from
    one block, the arena. All graphs share it, because they run in turn on one stream.
    """

    def __init__(self, cupy: Any, stream: Any) -> None:
        self._cupy, self._stream = cupy, stream
        self._enabled = os.environ.get("COSODRT_GRAPHS") != "0"
        # While a blocking stream records, other threads' work on the default stream fails. These two are kept,
        # since TensorRT remembers the stream on which it last ran.
        self._recorder, self._branch = cupy.cuda.Stream(non_blocking=True), cupy.cuda.Stream(non_blocking=True)
        self._graphs: dict[Hashable, tuple[Any, Any]] = {}
        self._recordable: dict[Hashable, bool] = {}
        self._arena = cupy.cuda.alloc(_ALIGNMENT)
        self._arena_bytes = self._used_bytes = 0
        self._recording = self._branched = False
        self.inside = False
        """Whether the caller is part of the work that was given to `run`."""
        self.replays = 0
        """How often a graph has been launched."""

    def run(self, key: Hashable, work: Callable[[], Result]) -> Result:
        """Queue `work`, and return its arrays, which are valid until the next call.

        The first call with a key runs the work plainly, so that it can load what it needs. The second records it,
        and later ones only launch the graph. So the work must be the same for the same key, must read only arrays
        that stay where they are, and must neither wait for the device nor copy from the host.
        """
        if self.inside:
            return work()
        if key not in self._graphs:
            self.inside = True
            try:
                if key not in self._recordable:
                    return self._run_first(key, work)
                if not (self._recordable[key] and self._record(key, work)):
                    return work()
            finally:
                self.inside = False
        graph, result = self._graphs[key]
        graph.launch(self._stream)
        self.replays += 1
        return result

    def _run_first(self, key: Hashable, work: Callable[[], Result]) -> Result:
        """Run the work, and make the arena large enough for all that it allocated."""
        allocate, self._used_bytes = self._cupy.cuda.get_allocator(), 0

        def counting(nbytes: int) -> Any:
            self._used_bytes += _aligned(nbytes)
            return allocate(nbytes)

        with self._cupy.cuda.using_allocator(counting):
            result = work()
        if self._enabled and self._used_bytes > self._arena_bytes:
            self._graphs.clear()  # They point into the old arena, and are recorded again when they are next needed.
            self._arena, self._arena_bytes = allocate(self._used_bytes), self._used_bytes
        self._recordable[key] = self._enabled
        return result

    def _from_arena(self, nbytes: int) -> Any:
        """Allocate from the arena. No byte is given out twice in a graph, so branches cannot overwrite each other."""
        start, self._used_bytes = self._used_bytes, self._used_bytes + _aligned(nbytes)
        if self._used_bytes > self._arena_bytes:
            raise RuntimeError("the work allocated more than in its first run")
        return self._arena + start

    def _record(self, key: Hashable, work: Callable[[], object]) -> bool:
        self._stream.synchronize()  # TensorRT needs the first run to have finished.
        self._used_bytes = 0
        try:
            with RECORDING, self._recorder, self._cupy.cuda.using_allocator(self._from_arena):
                self._recorder.begin_capture()
                self._recording = True
                try:
                    result = work()
                    self.join()
                finally:
                    self._recording = self._branched = False
                    graph = self._recorder.end_capture()
        except (EngineError, RuntimeError) as error:
            logger.warning("Running without a CUDA graph, which is slower: %s.", first_line(error))
            self._recordable[key] = False
            return False
        self._graphs[key] = graph, result
        return True

    def beside(self) -> AbstractContextManager[object]:
        """In a graph, the block runs beside the work that follows it, until `join`. Otherwise it runs in order."""
        return self._on_branch() if self._recording else nullcontext()

    @contextmanager
    def _on_branch(self) -> Iterator[None]:
        self._branch.wait_event(self._recorder.record())
        self._branched = True
        with self._branch:
            yield

    def join(self) -> None:
        """Make later work wait for all that was queued in `beside` blocks."""
        if self._branched:
            self._recorder.wait_event(self._branch.record())
            self._branched = False
