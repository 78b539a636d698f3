"""The ways of measuring that the benchmarks share."""

import multiprocessing
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

Result = TypeVar("Result")


class BenchmarkError(Exception):
    """A benchmark could not be run on its input, or it missed its target."""


def seconds_of(work: Callable[..., object], *arguments: object) -> float:
    """Call `work` with the arguments, and return how long it took."""
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def in_turns(trials: Sequence[Callable[[], Result]], repeats: int) -> list[tuple[Result, ...]]:
    """Run each trial `repeats` times, and return the results of each.

    The trials take turns, so that a change in the machine's load affects them all alike.
    """
    return list(zip(*([trial() for trial in trials] for _ in range(repeats)), strict=True))


def in_new_process(work: Callable[..., Result], *arguments: object, timeout: float | None = None) -> Result:
    """Call `work` in a process of its own, whose memory is unaffected by earlier work, and return its result.

    Raises:
        multiprocessing.TimeoutError: It took more than `timeout` seconds, and was stopped.
    """
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply_async(work, arguments).get(timeout)


def require_throughput(subject: str, rate: float, baseline: float, least_share: float) -> None:
    """Print the subject's rate as a share of the baseline's, and fail if it is under `least_share`."""
    print(f"{subject} has {rate / baseline:.0%} of the baseline's throughput.")
    if rate < least_share * baseline:
        raise BenchmarkError(f"The target is at least {least_share:.0%} of the baseline's throughput.")
