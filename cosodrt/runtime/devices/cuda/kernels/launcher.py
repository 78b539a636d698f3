"""Calling a kernel with Python's numbers and the device's arrays."""

import array
import functools
import itertools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from cosodrt.runtime.devices.cuda.kernels import TABLE_ROWS, THREADS, Kernel, Program
from cosodrt.runtime.protocols import Array

_SCALARS = {int: np.int32, float: np.float32}


@functools.cache
def _table_type(fields: int) -> np.dtype:
    return np.dtype([("rows", np.int64, (TABLE_ROWS * fields,))])


def table(rows: Sequence[tuple[int, ...]]) -> np.ndarray:
    """Pack up to `TABLE_ROWS` rows of 64-bit integers into one kernel argument, which needs no upload of its own."""
    packed = array.array("q", itertools.chain.from_iterable(rows)).tobytes()
    dtype = _table_type(len(rows[0]))
    return np.frombuffer(packed.ljust(dtype.itemsize, b"\0"), dtype)


@dataclass(frozen=True)
class Launcher:
    xp: Any
    kernel: Callable[[Program, str], Kernel]
    address: Callable[[Array], int]
    """This gives the address of an array's first element."""
    beside: Callable[[], AbstractContextManager[object]] = nullcontext
    """This is the device's `beside`."""

    def __call__(
        self, program: Program, name: str, grid: tuple[int, ...], *values: Any, threads: int = THREADS
    ) -> None:
        """Launch a kernel. Arrays must be contiguous and of its declared types, and a `table` is passed by value."""
        typed = tuple(_SCALARS[type(value)](value) if type(value) in _SCALARS else value for value in values)
        self.kernel(program, name)(grid, (threads,), typed)
