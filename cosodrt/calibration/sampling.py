"""Which images set the ranges, and which measure the loss."""

import itertools
import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cosodrt.batch.groups import Group
from cosodrt.errors import InputError
from cosodrt.runtime.file_reader import FileReader

FEWEST = 4
_BATCH = 6  # enough for a group's axis to be steady
Batch = tuple[Path, ...]


class Split(NamedTuple):
    """Each batch is part of one group, and runs as a group of its own."""

    ranges: list[Batch]
    checks: list[Batch]

    @property
    def held_out(self) -> bool:
        return self.checks != self.ranges


def count(batches: Sequence[Batch]) -> int:
    return sum(map(len, batches))


def frames(paths: Sequence[Path], reader: FileReader) -> Iterator[np.ndarray]:
    """Yield the files' pixels at the networks' size, so that their maps have that size too."""
    return (reader.submit(path).result().pixels for path in paths)


def _batches(groups: Sequence[Group]) -> Iterator[Batch]:
    """The groups take turns, in a fixed random order, so that a sample of any length is spread over them."""
    shuffler, dealt = random.Random(0), []
    for group in shuffler.sample(groups, len(groups)):
        paths, parts = shuffler.sample(group.images, len(group.images)), max(len(group.images) // _BATCH, 1)
        dealt.append([tuple(paths[part::parts]) for part in range(parts)])
    return filter(None, itertools.chain.from_iterable(itertools.zip_longest(*dealt)))


def split(groups: Sequence[Group], most: int) -> Split:
    """Hold out about a third of at most `most` images. If that is too few, all of them serve both ends."""
    if (given := min(count([group.images for group in groups]), most)) < FEWEST:
        raise InputError(
            f"Calibration got {given} image{'s' * (given != 1)}; expected at least {FEWEST}. "
            "Give about a hundred like those that the model will see. They need no labels."
        )
    ranges: list[Batch] = []
    checks: list[Batch] = []
    for batch in _batches(groups):
        if not (room := most - count(ranges) - count(checks)):
            break
        (checks if count(ranges) >= FEWEST and 2 * count(checks) < count(ranges) else ranges).append(batch[:room])
    return Split(ranges, checks) if count(checks) >= FEWEST else Split(ranges + checks, ranges + checks)
