"""CUDA graphs: a series of launches on fixed buffers, queued again with one call."""

import logging
import os
import threading
from collections.abc import Callable
from typing import Any

from cosodrt.errors import EngineError, first_line

logger = logging.getLogger(__name__)
RECORDING = threading.Lock()
"""Held while any stream records, as a wait for the whole device then fails on every thread."""


def padded_length(count: int, most: int) -> int:
    """The batch that runs `count` images: 1, 2, 3, 4, 6, 8, 12, 16, 24 and so on, up to `most`."""
    step = 1 << max(0, (count - 1).bit_length() - 2)
    return min(most, -(-count // step) * step)


class Replay:
    """Calls `queue`, which must put the same work on CuPy's current stream each time, and allocate nothing.

    The first call lets it load what it needs. The second records it, unless it is not `capturable`.
    """

    def __init__(self, cupy: Any, queue: Callable[[], None], capturable: Callable[[], bool]) -> None:
        self.graph: Any = None  # first, so that it is freed before what it refers to
        self._cupy, self._queue, self._capturable, self._calls = cupy, queue, capturable, 0

    def __call__(self) -> None:
        self._calls += 1
        if self._calls == 2 and self._capturable():
            self.graph = self._capture()
        if self.graph is None:
            self._queue()
        else:
            self.graph.launch()

    def _capture(self) -> Any:
        # While a blocking stream records, other threads' work on the default stream fails.
        with RECORDING, self._cupy.cuda.Stream(non_blocking=True) as recorder:
            recorder.begin_capture()
            try:
                try:
                    self._queue()
                finally:
                    graph = recorder.end_capture()
            except (EngineError, RuntimeError) as error:
                logger.debug("Running without a CUDA graph: %s", first_line(error))
                return None
        return graph


def replayed(cupy: Any, queue: Callable[[], None], capturable: Callable[[], bool] = lambda: True) -> Callable[[], None]:
    return queue if os.environ.get("COSODRT_GRAPHS") == "0" else Replay(cupy, queue, capturable)
