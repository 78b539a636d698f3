"""Time a Ray worker beside one plain process with the same cores, from files to files.

    python tools/bench_ray.py BUNDLE GROUPS

Both get all of this machine's cores, or its first GPU. Fails if the worker's steady throughput is under 90 % of the
process's. The folders of GROUPS are used in turn, and the first sixth of each run is not timed.
"""

import argparse
import itertools
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import cosodrt
from cosodrt import sample
from cosodrt.batch.groups import Group, find_groups
from cosodrt.batch.outputs import Wanted
from cosodrt.batch.planning import Task, plan_tasks
from cosodrt.batch.ray_cluster import connected
from cosodrt.batch.ray_pool import Pool
from cosodrt.batch.resume import Outcome, run_here
from cosodrt.cli.console import print_table
from cosodrt.system.resources import cores


def steady_rate(run: Callable[[Sequence[Task]], Iterable[Outcome]], groups: Sequence[Group]) -> tuple[float, float]:
    """Images a second, and the seconds to the first finished group."""
    with tempfile.TemporaryDirectory() as out:
        start, times = time.perf_counter(), []
        for outcome in run(plan_tasks(groups, Path(out), Wanted())):
            if outcome.report.error:
                sys.exit(outcome.report.error)
            times.append(time.perf_counter())
    warm = max(1, len(groups) // 6)
    return sum(len(group.images) for group in groups[warm:]) / (times[-1] - times[warm - 1]), times[0] - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("groups", type=Path, nargs="?", default=sample.IMAGES)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--images", type=int, default=5, help="in a group")
    parser.add_argument("--count", type=int, default=36, help="groups in a run")
    parser.add_argument("--repeats", type=int, default=2)
    options = parser.parse_args()

    found = zip(range(options.count), itertools.cycle(find_groups([options.groups.absolute()])))
    groups = [Group(str(number), group.images[: options.images]) for number, group in found]
    arguments = {"model": options.bundle, "device": options.device}
    pipeline = cosodrt.load(**arguments)
    plain, worker = [], []
    for _ in range(options.repeats):
        plain.append(steady_rate(lambda tasks: run_here(pipeline, tasks, False), groups))
        with connected("local"):  # each time anew, so that the plain process has no Ray beside it
            worker.append(steady_rate(lambda tasks: Pool(arguments, 1, cores()).run(tasks, False), groups))

    medians = [list(map(statistics.median, zip(*runs, strict=True))) for runs in (plain, worker)]
    print(f"{pipeline}\n{len(groups)} groups, {cores()} cores; median of {options.repeats} runs")
    names = ["One process, already loaded", "One Ray worker"]
    print_table(
        ["Run", "Images/s", "Seconds to the first group"],
        [[name, *(f"{value:.1f}" for value in row)] for name, row in zip(names, medians, strict=True)],
    )
    share = medians[1][0] / medians[0][0]
    print(f"The worker has {share:.0%} of the process's throughput.")
    sys.exit(0 if share >= 0.9 else 1)


if __name__ == "__main__":
    main()
