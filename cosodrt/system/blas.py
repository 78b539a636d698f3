"""Holding NumPy's BLAS to one thread for a while.

Its idle threads spin after each product, and so take cores from the network that runs next. The products between the
networks are too small to gain from threads anyway.
"""

import functools
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import threadpoolctl


@functools.cache
def _libraries() -> threadpoolctl.ThreadpoolController:
    return threadpoolctl.ThreadpoolController().select(user_api="blas")


class _SharedLimit:
    """The limit holds for the whole process, so the last thread to leave lifts it."""

    def __init__(self) -> None:
        self._lock, self._holders, self._limit = threading.Lock(), 0, ExitStack()

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            if not self._holders:
                self._limit.enter_context(_libraries().limit(limits=1))
            self._holders += 1
        try:
            yield
        finally:
            with self._lock:
                self._holders -= 1
                if not self._holders:
                    self._limit.close()


on_one_thread = _SharedLimit()
