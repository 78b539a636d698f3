"""What the two formats share: the categories, the photographs and their objects."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from cosodrt import __version__, results
from cosodrt.batch.outputs import read_map
from cosodrt.batch.running import ImageReport
from cosodrt.io.ownership import Claim


def as_text(name: str) -> str:
    """Return a file's name as valid Unicode, with an escape for each byte that is not."""
    return os.fsencode(name).decode(errors="backslashreplace")


class Sample(NamedTuple):
    """One photograph of the data set."""

    photograph: Path
    group: str
    maps: Sequence[tuple[int, ImageReport]]
    """Each of its maps, with the index of that map's category."""


class Labelled(NamedTuple):
    """What a photograph's maps show."""

    size: tuple[int, int]
    """The height and width of the upright photograph."""
    objects: list[tuple[int, results.DetectedObject]]
    """Each object, with the index of its category."""


def find_objects(sample: Sample) -> Labelled:
    objects = []
    for category, report in sample.maps:
        with read_map(report.map) as saliency:
            size = saliency.shape[0], saliency.shape[1]
            objects += [] if report.empty else [(category, found) for found in results.objects(saliency)]
    return Labelled(size, objects)


@dataclass(frozen=True)
class DataSet:
    """What is known of the labels before any map exists."""

    categories: Sequence[str]
    image_root: Path
    """The folder that holds all the photographs, directly or in subfolders."""
    claim: Claim
    """The claim of the whole run, where each group has its own."""
    map_inputs: frozenset[str]
    """The hashes of inputs that the maps are stamped with."""
    model: str = ""

    @property
    def description(self) -> str:
        return (
            f"Model-labelled by cosodrt {__version__} with {as_text(self.model)}. No person has checked these labels."
        )
