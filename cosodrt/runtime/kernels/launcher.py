"""Calling a kernel with Python's numbers and the device's arrays."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from cosodrt.runtime.kernels import THREADS, Kernel, Program
from cosodrt.runtime.protocols import Array

_SCALARS = {int: np.int32, float: np.float32}


@dataclass(frozen=True)
class Launcher:
    xp: Any
    kernel: Callable[[Program, str], Kernel]
    address: Callable[[Array], int]
    """Of an array's first element."""
    replayed: Callable[[Callable[[], None]], Callable[[], None]] = lambda queue: queue
    """Makes a fixed series of launches cheaper to repeat."""

    def __call__(
        self, program: Program, name: str, grid: tuple[int, ...], *values: Any, threads: int = THREADS
    ) -> None:
        """Arrays must be contiguous, and of the types that the kernel declares."""
        typed = tuple(_SCALARS[type(value)](value) if type(value) in _SCALARS else value for value in values)
        self.kernel(program, name)(grid, (threads,), typed)
