"""Times the default model of this checkout on the CPU, in turns with that of another checkout."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.measuring import BenchmarkError, in_turns, require_throughput
from cosodrt import images
from cosodrt.runtime.devices.cpu import downscale_frame

_THIS_CHECKOUT = Path(__file__).parents[2]
_SIZE = (256, 256)


@contextmanager
def _worker(checkout: Path, frames: Path, options: dict[str, int], cache: Path) -> Iterator[Callable[[], Any]]:
    """Load a checkout's default model in a process of its own, and yield a function that times one prediction."""
    command = [sys.executable, Path(__file__).with_name("checkout_worker.py"), frames, json.dumps(options)]
    environment = os.environ | {"PYTHONPATH": str(checkout), "COSODRT_CACHE": str(cache)}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment) as worker:

        def answer() -> Any:
            if not (line := worker.stdout.readline()):
                raise BenchmarkError(f"The default model of {checkout} did not run. Its error is above.")
            return json.loads(line)

        def predict() -> Any:
            print(file=worker.stdin, flush=True)
            return answer()

        package, description = answer()
        if Path(package).resolve().parents[1] != checkout:
            raise BenchmarkError(f"Python imported {package} in place of {checkout}. Use an environment without it.")
        print(f"{checkout}: {description}")
        yield predict


def run(other: Path, photos: Path, count: int, threads: int | None, repeats: int, target: float) -> None:
    if not (other / "cosodrt/__init__.py").is_file():
        raise BenchmarkError(f"{other} has no cosodrt/__init__.py; expected the root of a checkout.")
    checkouts, options = [other.resolve(), _THIS_CHECKOUT.resolve()], {"threads": threads} if threads else {}
    pictures = [downscale_frame(images.read_photo(file).pixels, _SIZE) for file in images.list_images(photos)[:count]]
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as workers:
        np.save(frames := Path(scratch, "frames.npy"), np.resize(pictures, (count, *_SIZE, 3)))
        trials = [
            workers.enter_context(_worker(checkout, frames, options, Path(scratch, f"cache{index}")))
            for index, checkout in enumerate(checkouts)
        ]
        medians = np.median(in_turns(trials, repeats), 1)
    print(f"{count} frames of {_SIZE[0]}x{_SIZE[1]}, the median of {repeats} runs:")
    for checkout, (seconds, processor_seconds) in zip(checkouts, medians, strict=True):
        print(f"{seconds:7.3f} s, {processor_seconds:7.3f} s of processor time: {checkout}")
    require_throughput("This checkout", 1 / medians[1, 0], 1 / medians[0, 0], target)
