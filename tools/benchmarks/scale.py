"""Measures time and memory as a group grows, and memory over many calls. Each case runs in a process of its own."""

import collections
import itertools
import time
from pathlib import Path

import psutil

import cosodrt
from benchmarks.measuring import in_new_process
from cosodrt import images
from cosodrt.benchmark.profiling import predict_quietly
from cosodrt.benchmark.timing import gpu_megabytes, peak_megabytes, read_photos
from cosodrt.cli.console import print_table
from cosodrt.runtime.pipeline import QUIET

_REPORTS = 5
_LARGEST_SMALL_GROUP = 3


def _one_group(model: str, photos: Path, count: int) -> list[list[str]]:
    """Predict one group of `count` images, and return a row with the time and the peak memory."""
    pipeline, files = cosodrt.load(model), list(itertools.islice(itertools.cycle(images.list_images(photos)), count))
    predict_quietly(pipeline, files[: pipeline.max_batch])
    start = time.perf_counter()
    collections.deque(pipeline.iter_predict(files, observer=QUIET), 0)
    figures = time.perf_counter() - start, peak_megabytes(), gpu_megabytes(pipeline.stages.device)
    return [[f"A group of {count:,}", *(f"{figure:.1f}" for figure in figures)]]


def _many_calls(model: str, photos: Path, count: int) -> list[list[str]]:
    """Predict `count` groups, each with other images and another size, and return rows with the memory in use."""
    pipeline, frames, rows = cosodrt.load(model), itertools.cycle(read_photos(photos, 50)), []
    start = time.perf_counter()
    for call in range(1, count + 1):
        predict_quietly(pipeline, list(itertools.islice(frames, 1 + call % _LARGEST_SMALL_GROUP)))
        if call % max(1, count // _REPORTS) == 0:
            host = psutil.Process().memory_info().rss / 1e6
            figures = time.perf_counter() - start, host, gpu_megabytes(pipeline.stages.device)
            rows.append([f"After {call:,} calls", *(f"{figure:.1f}" for figure in figures)])
    return rows


def run(model: str, photos: Path, group_sizes: list[int], calls: int) -> None:
    """Print the time and memory for one group of each size, and then for this many calls with small groups."""
    rows = [row for size in group_sizes for row in in_new_process(_one_group, model, photos, size)]
    if calls:
        rows += in_new_process(_many_calls, model, photos, calls)
    print_table(["case", "seconds", "host MB", "GPU MB, whole card"], rows)
