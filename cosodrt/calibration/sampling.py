"""Dividing the user's images into those that set the ranges and those that measure the loss."""

import itertools
import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cosodrt.batch.groups import Group
from cosodrt.errors import InputError
from cosodrt.runtime.file_reader import FileReader

MIN_IMAGES = 4
_SUBGROUP_SIZE = 6  # This many images are enough for a steady principal axis.
Subgroup = tuple[Path, ...]
"""Some images of one group, which run through the pipeline as a group of their own."""


class Split(NamedTuple):
    """The images that calibration uses."""

    calibration: list[Subgroup]
    """These set the ranges."""
    validation: list[Subgroup]
    """These measure the loss."""

    @property
    def held_out(self) -> bool:
        """Whether the loss is measured on other images than those that set the ranges."""
        return self.validation != self.calibration


def count_images(subgroups: Sequence[Subgroup]) -> int:
    """Return the number of images in all of the subgroups."""
    return sum(map(len, subgroups))


def frames(paths: Sequence[Path], reader: FileReader) -> Iterator[np.ndarray]:
    """Yield the files' pixels at the networks' size, so that their maps have that size too."""
    return (reader.submit(path).result().pixels for path in paths)


def _subgroups(groups: Sequence[Group]) -> Iterator[Subgroup]:
    """Yield a subgroup of each group in turn, in a fixed random order, so that any sample is spread over the groups."""
    shuffler, divided = random.Random(0), []
    for group in shuffler.sample(groups, len(groups)):
        paths, parts = shuffler.sample(group.images, len(group.images)), max(len(group.images) // _SUBGROUP_SIZE, 1)
        divided.append([tuple(paths[part::parts]) for part in range(parts)])
    return filter(None, itertools.chain.from_iterable(itertools.zip_longest(*divided)))


def split(groups: Sequence[Group], max_images: int) -> Split:
    """Draw a fixed sample of the images, and hold out about a third of it for validation.

    Args:
        groups: The user's images.
        max_images: The largest size of the sample.

    Returns:
        The two sets. If too few images could be held out, both sets are the whole sample.

    Raises:
        InputError: There are fewer than `MIN_IMAGES` images.
    """
    if (given := min(count_images([group.images for group in groups]), max_images)) < MIN_IMAGES:
        raise InputError(
            f"Calibration got {given} image{'s' * (given != 1)}; expected at least {MIN_IMAGES}. "
            "Give about a hundred like those that the model will see. They need no labels."
        )
    calibration: list[Subgroup] = []
    validation: list[Subgroup] = []
    for subgroup in _subgroups(groups):
        calibrating, validating = count_images(calibration), count_images(validation)
        if not (room := max_images - calibrating - validating):
            break
        hold_out = calibrating >= MIN_IMAGES and 2 * validating < calibrating
        (validation if hold_out else calibration).append(subgroup[:room])
    if count_images(validation) < MIN_IMAGES:
        return Split(calibration + validation, calibration + validation)
    return Split(calibration, validation)
