"""Measures what `cosodrt group` takes beyond encoding, and compares it with the encoding itself.

A few photographs are encoded, and their descriptors are varied to stand for many. Each round over them gets its own
noise, and rotating the channels makes new classes, so that there are many groups.
"""

import dataclasses
import itertools
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import cosodrt
from benchmarks.measuring import BenchmarkError
from cosodrt import images
from cosodrt.benchmark.timing import peak_megabytes
from cosodrt.cli.console import print_table
from cosodrt.io.ownership import Claim
from cosodrt.models.coeg_dino.folding import WIDTH
from cosodrt.runtime.arrays import unit_length
from cosodrt.runtime.tensors import Encoded
from cosodrt.sorting.grouping import sort_encoded
from cosodrt.sorting.links import SortedFolder

_MOST_PHOTOS, _ROTATIONS, _NOISE = 100, 50, 0.02
_MOST_SECONDS, _MOST_MEGABYTES = 60, 2000


def _varied(originals: list[Encoded], count: int, seconds: list[float]) -> Iterator[tuple[range, Encoded]]:
    """Yield batches with `count` different images in all, and append the CPU time of making each to `seconds`."""
    random, done = np.random.default_rng(0), 0
    for number, original in enumerate(itertools.cycle(originals)):
        if done == count:
            return
        start = time.process_time()
        batch = original.converted(lambda array, left=count - done: array[:left].copy())
        appearance, places = batch.descriptors[..., :WIDTH], range(done, done := done + len(batch.image))
        noise = random.normal(0, _NOISE, (len(places), 1, 1, WIDTH))
        appearance[...] = np.roll(appearance, number // len(originals) % _ROTATIONS, 3) + noise
        batch.image[:, 0] = random.integers(256, size=batch.image[:, 0].shape)  # Copies would be sorted only once.
        batch = dataclasses.replace(batch, descriptors=unit_length(np, batch.descriptors))
        seconds.append(time.process_time() - start)
        yield places, batch


def run(model: str, photos: Path, count: int) -> None:
    """Sort `count` images on the CPU, link them, and print the CPU time and the whole process's peak memory."""
    pipeline, files = cosodrt.load(model, device="cpu"), images.list_images(photos)[:_MOST_PHOTOS]
    start = time.process_time()
    originals = [encoded.converted(np.copy) for _, encoded in pipeline.iter_encoded(files)]
    encoding, making = (time.process_time() - start) / len(files) * count, []

    start = time.process_time()
    result = sort_encoded(_varied(originals, count, making), pipeline.stages.device)
    with tempfile.TemporaryDirectory() as out:
        names = [photos / f"{number}.jpg" for number in range(count)]
        groups, strays = [[names[i] for i in group] for group in result.groups], [names[i] for i in result.strays]
        SortedFolder(Path(out), names, Claim.of([photos])).write(groups, strays)
        seconds, megabytes = time.process_time() - start - sum(making), peak_megabytes()

    rows = [
        [f"Encoding {count:,} images, estimated from {len(files)}", f"{encoding:.1f}", ""],
        [f"Sorting them into {len(groups)} groups, and linking", f"{seconds:.1f}", f"{megabytes:.0f}"],
    ]
    print_table(["case", "CPU seconds", "peak MB"], rows)
    if seconds > _MOST_SECONDS or megabytes > _MOST_MEGABYTES:
        raise BenchmarkError(f"The target is at most {_MOST_SECONDS} seconds and {_MOST_MEGABYTES} MB.")
