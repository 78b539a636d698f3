"""Running steps in processes of their own, each with a time limit, and writing the report."""

import contextlib
import fnmatch
import json
import os
import platform
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO

from gpu_check import CHECKOUT
from gpu_check.steps import Step
from gpu_check.workspace import Workspace

PASSED = "passed"
_SECONDS_TO_REPORT = 3  # for a command that has been interrupted, in which pytest prints the failures so far


@dataclass(frozen=True)
class Result:
    verdict: str
    seconds: float
    built: str
    """The name of the workspace's folder of bundles when the step ran."""

    def __str__(self) -> str:
        return f"{self.verdict} ({self.seconds:.0f} s)"


def earlier_result(space: Workspace, name: str) -> Result | None:
    path = space.logs / f"{name}.json"
    return Result(**json.loads(path.read_text())) if path.is_file() else None


def choose(steps: Sequence[Step], patterns: Sequence[str], space: Workspace) -> list[Step]:
    """The steps that match a pattern, or the first pass, with the steps that must still prepare for them."""
    names = [step.name for step in steps]
    chosen = set() if patterns else {step.name for step in steps if step.first_pass}
    for pattern in patterns:
        if not (matches := fnmatch.filter(names, "*" if pattern == "all" else pattern)):
            sys.exit(f"No step matches '{pattern}'; expected all, or some of: {', '.join(names)}.")
        chosen.update(matches)
    for step in reversed(steps):
        for name in step.after if step.name in chosen else ():
            earlier = earlier_result(space, name)
            if not (earlier and earlier.verdict == PASSED and earlier.built == space.built.name):
                chosen.add(name)
    return [step for step in steps if step.name in chosen]


class Runner:
    """Runs up to `jobs` steps at once. `time_scale` multiplies every time limit."""

    def __init__(self, space: Workspace, jobs: int, time_scale: float) -> None:
        self._space, self._jobs, self._time_scale = space, jobs, time_scale
        self._processes: set[subprocess.Popen[bytes]] = set()
        self._results: dict[str, Future[Result]] = {}
        self._stopped = False

    def _end(self, process: subprocess.Popen[bytes]) -> None:
        """End a command together with all the processes that it started."""
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, signal.SIGINT)
            process.wait(_SECONDS_TO_REPORT)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)

    def _verdict(self, step: Step, log: IO[str]) -> str:
        for name in step.after:
            if name in self._results and self._results[name].result().verdict != PASSED:
                return f"not run, as {name} did not pass"
        limit = step.seconds * self._time_scale
        deadline = time.monotonic() + limit
        options = {"cwd": CHECKOUT, "env": self._space.environment(step.site), "start_new_session": True}
        for command in ([str(part) for part in command] for command in step.commands):
            if self._stopped:
                return "interrupted"
            print("$", shlex.join(command), file=log, flush=True)
            try:
                process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, **options)
            except FileNotFoundError:
                return f"not run, as {command[0]} is not installed"
            self._processes.add(process)
            try:
                if status := process.wait(deadline - time.monotonic()):
                    return f"failed with status {status}"
            except subprocess.TimeoutExpired:
                return f"stopped after {limit:.0f} s"
            finally:
                self._end(process)
                self._processes.discard(process)
        return PASSED

    def _run(self, step: Step) -> Result:
        wait([self._results[name] for name in step.after if name in self._results])
        started, record = time.monotonic(), self._space.logs / f"{step.name}.json"
        record.unlink(missing_ok=True)
        with record.with_suffix(".log").open("w") as log:
            verdict = self._verdict(step, log)
        result = Result(verdict, time.monotonic() - started, self._space.built.name)
        record.write_text(json.dumps(asdict(result)))
        print(f"{step.name}: {result}", flush=True)
        return result

    def run(self, steps: Sequence[Step]) -> bool:
        """Return whether every step passed."""
        for folder in (self._space.logs, self._space.built):
            folder.mkdir(parents=True, exist_ok=True)
        pool = ThreadPoolExecutor(self._jobs)
        try:
            for step in steps:
                if step.alone:
                    wait(self._results.values())
                self._results[step.name] = pool.submit(self._run, step)
            return {result.result().verdict for result in self._results.values()} == {PASSED}
        finally:
            self._stopped = True
            for process in list(self._processes):
                self._end(process)
            pool.shutdown(cancel_futures=True)


def write_report(space: Workspace, steps: Sequence[Step], path: Path) -> None:
    """Write the latest verdict and the whole log of every step that has started in this workspace."""
    verdicts, logs = [], []
    for step in steps:
        if (log := space.logs / f"{step.name}.log").is_file():
            result = earlier_result(space, step.name)
            verdicts.append(f"{step.name:<28}{result or 'unfinished'}")
            logs.append(f"\n===== {step.name} =====\n{log.read_text(errors='replace')}")
    header = f"cosodrt GPU check on {space.device}, {platform.platform()}, Python {platform.python_version()}\n"
    path.write_text("\n".join([header, *verdicts, *logs]), "utf-8")
