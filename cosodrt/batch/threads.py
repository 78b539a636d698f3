"""The threads that hash and write files for all of a process's groups."""

import collections
import functools
import os
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TypeVar

from cosodrt.system.resources import cores

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class FileThreads(ThreadPoolExecutor):
    """A pool with one thread for each core. Its jobs must never wait for one another."""

    def __init__(self) -> None:
        self.count = cores()
        super().__init__(self.count, "cosodrt-files")

    def map_lazily(
        self,
        work: Callable[[_Item], _Result],
        items: Iterable[_Item],
        weight: Callable[[_Item], float] = lambda item: 0,
    ) -> Generator[_Result, None, None]:
        """Yield the results in order, as `map` does, but take only a few items ahead of the caller.

        No further item is taken while the `weight` of the waiting ones adds up to more than 1. Closing the iterator
        waits for the jobs that have begun, so that no thread goes on writing once a folder is released.
        """
        waiting: collections.deque[tuple[Future[_Result], float]] = collections.deque()
        try:
            for item in items:
                waiting.append((self.submit(work, item), weight(item)))
                while len(waiting) > 2 * self.count or sum(share for _, share in waiting) > 1:
                    yield waiting[0][0].result()
                    waiting.popleft()
            while waiting:
                yield waiting[0][0].result()
                waiting.popleft()
        finally:
            if waiting:
                wait([future for future, _ in waiting if not future.cancel()])


@functools.cache
def _threads_of(process: int) -> FileThreads:
    return FileThreads()


def file_threads() -> FileThreads:
    """Return this process's pool. Each process has its own, because a forked child has none of its parent's threads."""
    return _threads_of(os.getpid())
