"""Time and memory as a group grows, and memory as calls go on. Each case has a process of its own.

    python tools/bench_scale.py BUNDLE PHOTOS --groups 100 1000 10000 --calls 10000

PHOTOS is a folder of images, which are repeated as needed.
"""

import argparse
import collections
import itertools
import multiprocessing
import time
from pathlib import Path

import psutil

import cosodrt
from cosodrt import images
from cosodrt.benchmark.profiling import predict_quietly
from cosodrt.benchmark.timing import gpu_megabytes, peak_megabytes, read_photos
from cosodrt.cli.console import print_table
from cosodrt.runtime.pipeline import QUIET

REPORTS, LARGEST_CALL = 5, 3


def one_group(model: str, photos: Path, count: int) -> list[list[str]]:
    pipeline, files = cosodrt.load(model), list(itertools.islice(itertools.cycle(images.list_images(photos)), count))
    predict_quietly(pipeline, files[: pipeline.max_batch])
    start = time.perf_counter()
    collections.deque(pipeline.iter_predict(files, observer=QUIET), 0)
    figures = time.perf_counter() - start, peak_megabytes(), gpu_megabytes(pipeline.stages.device)
    return [[f"A group of {count:,}", *(f"{figure:.1f}" for figure in figures)]]


def many_calls(model: str, photos: Path, count: int) -> list[list[str]]:
    """The group and its length change on every call. Host memory is what is in use, not the peak."""
    pipeline, frames, rows = cosodrt.load(model), itertools.cycle(read_photos(photos, 50)), []
    start = time.perf_counter()
    for call in range(1, count + 1):
        predict_quietly(pipeline, list(itertools.islice(frames, 1 + call % LARGEST_CALL)))
        if call % max(1, count // REPORTS) == 0:
            host = psutil.Process().memory_info().rss / 1e6
            figures = time.perf_counter() - start, host, gpu_megabytes(pipeline.stages.device)
            rows.append([f"After {call:,} calls", *(f"{figure:.1f}" for figure in figures)])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("photos", type=Path)
    parser.add_argument("--groups", type=int, nargs="*", default=[100, 1000])
    parser.add_argument("--calls", type=int, default=0)
    options, rows = parser.parse_args(), []
    for case, count in [*((one_group, count) for count in options.groups), (many_calls, options.calls)]:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            rows += pool.apply(case, (options.model, options.photos, count))
    print_table(["case", "seconds", "host MB", "GPU MB, whole card"], rows)


if __name__ == "__main__":
    main()
