"""Opening ONNX Runtime's sessions with the settings that cosodrt's graphs need."""

import itertools
import mmap
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from cosodrt.runtime.backends.onnx_runtime import CPU_PROVIDER
from cosodrt.system import extras
from cosodrt.system.forking import never_freed_by_children
from cosodrt.system.resources import cores

_MOST_LANES = 4


def open_session(ort: Any, model: Path | bytes, provider: object, threads: int) -> Any:
    options = ort.SessionOptions()
    options.log_severity_level = 4  # Errors arrive as exceptions.
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")  # The next stage needs the cores.
    # Its own fusion of Q/DQ quantises biases too, and saturates on x86 processors without VNNI. See `IntegerQdq`.
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    # Before an FP8 pair, the first of these rewrites drops the ReLU, and the second may fail.
    unsound = ["ReluQuantRewrite", "ClipQuantRewrite"]
    return ort.InferenceSession(model, options, [provider], enable_fallback=False, disabled_optimizers=unsound)


def require_onnxruntime(feature: str) -> Any:
    return extras.require("onnxruntime", "cpu", feature)


class CpuSession:
    """An ONNX Runtime session on the CPU that also works in a forked child, which opens one with its own threads."""

    def __init__(self, model: Path | bytes, threads: int | None = None) -> None:
        self._threads = threads or cores()
        self._open(model)
        self._graph: bytes | mmap.mmap
        if isinstance(model, bytes):
            self._graph = model
        else:  # A mapping takes no memory until it is read, and outlives a file that is replaced or deleted.
            with model.open("rb") as file:
                self._graph = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def _open(self, model: Path | bytes) -> None:
        session = open_session(require_onnxruntime("Running ONNX graphs"), model, CPU_PROVIDER, self._threads)
        self._session, self._process = never_freed_by_children(session), os.getpid()
        self._lanes: list[Any] = []

    def get_inputs(self) -> list[Any]:
        return self._session.get_inputs()

    def _reopen_in_a_child(self) -> None:
        if self._process != os.getpid():
            self._open(self._graph[:])

    def run(self, outputs: Sequence[str] | None, feed: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        self._reopen_in_a_child()
        return self._session.run(outputs, feed)

    def run_each(self, outputs: Sequence[str], feeds: Sequence[Mapping[str, np.ndarray]]) -> list[list[np.ndarray]]:
        """Run several small feeds side by side, in sessions that divide the threads between them.

        That is quicker than giving all threads to each feed in turn, as they then wait for one another at every layer.
        """
        self._reopen_in_a_child()
        lanes = min(self._threads, _MOST_LANES)
        beside = len(feeds) // lanes * lanes if lanes > 1 else 0
        if beside and not self._lanes:
            ort, graph = require_onnxruntime("Running ONNX graphs"), self._graph[:]
            sessions = (open_session(ort, graph, CPU_PROVIDER, self._threads // lanes) for _ in range(lanes))
            self._lanes = list(map(never_freed_by_children, sessions))

        def run_lane(lane: int) -> list[list[np.ndarray]]:
            return [self._lanes[lane].run(outputs, feed) for feed in feeds[lane:beside:lanes]]

        with ThreadPoolExecutor(lanes) as pool:
            waves = zip(*pool.map(run_lane, range(lanes if beside else 0)), strict=True)
        return [*itertools.chain.from_iterable(waves), *(self._session.run(outputs, feed) for feed in feeds[beside:])]
