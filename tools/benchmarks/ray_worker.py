"""Compares one Ray worker with one plain process, from image files to map files.

Both get all of this machine's cores, or its first GPU. The worker should reach 90 % of the process's throughput.
"""

import itertools
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

import cosodrt
from benchmarks.measuring import BenchmarkError, in_turns, require_throughput
from cosodrt.batch.groups import Group, find_groups
from cosodrt.batch.outputs import OutputOptions
from cosodrt.batch.planning import Task, plan_tasks
from cosodrt.batch.ray_cluster import connected
from cosodrt.batch.ray_pool import Pool
from cosodrt.batch.resume import Outcome, run_here
from cosodrt.cli.console import print_table
from cosodrt.system.resources import cores

_LEAST_SHARE = 0.9


class _Speed(NamedTuple):
    images_per_second: float
    """The throughput after the first sixth of the groups, which warm the run up."""
    seconds_to_first_group: float


def _measure(run_tasks: Callable[[Sequence[Task]], Iterable[Outcome]], groups: Sequence[Group]) -> _Speed:
    with tempfile.TemporaryDirectory() as out:
        start, finish_times = time.perf_counter(), []
        for outcome in run_tasks(plan_tasks(groups, Path(out), OutputOptions())):
            if outcome.report.error:
                raise BenchmarkError(outcome.report.error)
            finish_times.append(time.perf_counter())
    warm_up = max(1, len(groups) // 6)
    timed_images = sum(len(group.images) for group in groups[warm_up:])
    return _Speed(timed_images / (finish_times[-1] - finish_times[warm_up - 1]), finish_times[0] - start)


def run(bundle: Path, device: str, folder: Path, group_size: int, count: int, repeats: int) -> None:
    """Print the speed of both on `count` groups, for which the groups in `folder` are used in turn."""
    if count < 2:
        raise BenchmarkError(f"--count is {count}; expected at least 2, because the first group is not timed.")
    found = itertools.islice(itertools.cycle(find_groups([folder.absolute()])), count)
    groups = [Group(str(number), group.images[:group_size]) for number, group in enumerate(found)]
    arguments = {"model": bundle, "device": device}
    pipeline = cosodrt.load(**arguments)

    def in_this_process() -> _Speed:
        return _measure(lambda tasks: run_here(pipeline, tasks, False), groups)

    def in_a_worker() -> _Speed:
        # The cluster is started for each run, so that it takes no time from the plain process.
        with connected("local"):
            return _measure(lambda tasks: Pool(arguments, 1, cores()).run(tasks, False), groups)

    plain, worker = (_Speed(*np.median(runs, axis=0)) for runs in in_turns([in_this_process, in_a_worker], repeats))
    print(f"{pipeline}\n{len(groups)} groups, {cores()} cores; median of {repeats} runs")
    speeds = {"One process, already loaded": plain, "One Ray worker": worker}
    rows = ([name, *(f"{value:.1f}" for value in speed)] for name, speed in speeds.items())
    print_table(["Run", "Images/s", "Seconds to the first group"], rows)
    require_throughput("The worker", worker.images_per_second, plain.images_per_second, _LEAST_SHARE)
