"""The threads that hash and write files for all of a process's groups."""

import functools
import os
from concurrent.futures import ThreadPoolExecutor

from cosodrt.system.resources import cores


class FileThreads(ThreadPoolExecutor):
    """A pool with one thread for each core. Its jobs must never wait for one another."""

    def __init__(self) -> None:
        self.count = cores()
        super().__init__(self.count, "cosodrt-files")


@functools.cache
def _threads_of(process: int) -> FileThreads:
    return FileThreads()


def file_threads() -> FileThreads:
    """Return this process's pool. Each process has its own, because a forked child has none of its parent's threads."""
    return _threads_of(os.getpid())
