"""How much of the machine this process may use.

A container shows its programs all of the host's cores and memory, and sets its real limits in Linux's control groups.
"""

import functools
import math
import os
import resource
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import threadpoolctl

from cosodrt.errors import InputError

_MEMBERSHIP = Path("/proc/self/cgroup")
_CONTROL_GROUPS = Path("/sys/fs/cgroup")
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "OPENCV_FOR_THREADS_NUM")

_chosen_threads: int | None = None


def _control_groups(controller: str) -> Iterator[Path]:
    """Yield the folders of this process's control group and of those above it, whose limits all apply.

    Inside a container only the topmost of these folders may exist.
    """
    try:
        lines = _MEMBERSHIP.read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, name = line.split(":", 2)
        if not controllers:  # Version 2 has one tree for all controllers.
            tree = _CONTROL_GROUPS
        elif controller in controllers.split(","):
            tree = _CONTROL_GROUPS / controller
        else:
            continue
        group = PurePosixPath(name.lstrip("/"))
        yield from (tree / folder for folder in (group, *group.parents))


def _numbers(*files: Path) -> list[int]:
    """Return the positive numbers in those files that exist. "No limit" is written as "max" or -1, and is left out."""
    words = []
    for file in files:
        with suppress(OSError):
            words += file.read_text().split()
    return [int(word) for word in words if word.isdecimal() and int(word)]


@functools.cache
def _cpu_quota() -> int | None:
    """Return the cores' worth of time that the control groups allow, rounded up, or None if there is no quota."""
    quotas = []
    for group in _control_groups("cpu"):
        numbers = _numbers(group / "cpu.max", group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us")
        if len(numbers) == 2:
            time, period = numbers
            quotas.append(math.ceil(time / period))
    return min(quotas, default=None)


def _visible_cores() -> int:
    return len(os.sched_getaffinity(0))


def cores() -> int:
    """Return how many threads should compute at once: the number chosen, or the cores that this process may use."""
    return _chosen_threads or min(_visible_cores(), _cpu_quota() or sys.maxsize)


@functools.cache
def memory() -> int:
    """Return the most bytes of memory that this process may use."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    limits += [resource.getrlimit(rlimit)[0] for rlimit in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    for group in _control_groups("memory"):
        limits += _numbers(group / "memory.max", group / "memory.limit_in_bytes")
    return min(limit for limit in limits if limit > 0)


def check_threads(threads: int | None) -> None:
    if threads is not None and not (isinstance(threads, int) and threads >= 1):
        raise InputError(f"The number of threads is {threads!r}; expected 1 or more. Leave it out to use every core.")


def choose_threads(threads: int | None) -> None:
    """Set the number of threads for all the work of this process. None means one for each core that it may use."""
    global _chosen_threads
    check_threads(threads)
    _chosen_threads = threads
    limit_library_threads()


def limit_library_threads() -> None:
    """Hold BLAS, OpenMP, OpenCV and PyTorch to `cores()`. By themselves they start a thread for every visible core.

    A library that is set lower already stays so.
    """
    most = cores()
    if most >= _visible_cores():
        return

    # Libraries that are loaded later read these variables. Most fall back on OpenMP's if their own is not set.
    fallback = os.environ.get("OMP_NUM_THREADS", "")
    for name in _THREAD_VARIABLES:
        present = os.environ.get(name, fallback)
        os.environ[name] = present if present.isdecimal() and 0 < int(present) < most else str(most)

    if (torch := sys.modules.get("torch")) and torch.get_num_threads() > most:
        torch.set_num_threads(most)
    if (cv2 := sys.modules.get("cv2")) and cv2.getNumThreads() > most:
        cv2.setNumThreads(most)
    for library in threadpoolctl.ThreadpoolController().lib_controllers:
        if library.num_threads > most:
            library.set_num_threads(most)
