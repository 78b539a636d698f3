"""Measures `predict --cutouts` on one large photograph, beside `predict` alone. Each run has a process of its own."""

import contextlib
import io
import math
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from benchmarks.measuring import BenchmarkError, in_new_process, in_turns, seconds_of
from cosodrt import sample
from cosodrt.benchmark.timing import peak_megabytes
from cosodrt.cli import app
from cosodrt.cli.console import print_table

_PHOTO = sample.IMAGES / "cat.jpg"
_MOST_SECONDS: dict[float, float] = {12: 2}
"""The target, by megapixels, for the time that a cut-out adds."""
_MOST_MEGABYTES: dict[float, float] = {100: 3000}
"""The target, by megapixels, for the memory of the whole command."""


def _write_photo(path: Path, megapixels: float) -> None:
    """Enlarge a sample photograph and add a camera's noise, without which its PNG would be too easy to compress."""
    small = cv2.imread(str(_PHOTO))
    scale = math.sqrt(megapixels * 1e6 / math.prod(small.shape[:2]))
    large = cv2.resize(small, None, fx=scale, fy=scale, interpolation=cv2.INTER_CUBIC)
    cv2.imwrite(str(path), cv2.add(large, np.random.default_rng(0).integers(0, 10, large.shape, np.uint8)))


class _Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float


def _predict(photo: Path, model: str, *options: str) -> _Cost:
    """Run the command. Its cost includes loading the model, but not starting Python."""
    with tempfile.TemporaryDirectory() as out, contextlib.redirect_stderr(io.StringIO()):
        arguments, start = ["predict", str(photo), "-o", out, "--model", model, *options], time.process_time()
        seconds = seconds_of(partial(app, arguments, standalone_mode=False))
        return _Cost(seconds, time.process_time() - start, peak_megabytes())


def run(model: str, sizes: list[float], repeats: int) -> None:
    """Print the time and memory for a photograph of each of these sizes in megapixels."""
    rows, missed = [], False
    in_new_process(_predict, _PHOTO, model)  # The model may have to be built.
    with tempfile.TemporaryDirectory() as folder:
        for size in sizes:
            in_new_process(_write_photo, photo := Path(folder, "photo.jpg"), size)
            trials = [partial(in_new_process, _predict, photo, model, *options) for options in ([], ["--cutouts"])]
            plain, cut = (_Cost(*np.median(runs, 0)) for runs in in_turns(trials, repeats))
            for name, cost in (("predict", plain), ("predict --cutouts", cut)):
                rows.append([name, f"{size:g}", *map(format, cost, (".2f", ".2f", ".0f"))])
            missed |= cut.seconds - plain.seconds > _MOST_SECONDS.get(size, math.inf)
            missed |= cut.megabytes > _MOST_MEGABYTES.get(size, math.inf)
    print_table(["Command", "Megapixels", "Seconds", "CPU seconds", "Peak MB"], rows)
    if missed:
        raise BenchmarkError("The target is at most 2 s more for a cut-out at 12 megapixels, and at most 3 GB at 100.")
