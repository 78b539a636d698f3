"""Naming a group's output files, and finding the earlier results that they replace or make stale."""

import dataclasses
import math
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from cosodrt import images, results
from cosodrt.batch.groups import Group
from cosodrt.io.ownership import Claim, hash_paths, read_stamps
from cosodrt.masks import normalise_name
from cosodrt.system import memory

PICTURES = ("masks", "overlays", "cutouts", "crops")
"""The pictures that can be made for each image besides its map. Each name is also that of a subfolder."""
SHEETS = "sheets"
SUBFOLDERS = (*PICTURES, SHEETS)
BOXES, COCO, YOLO = "boxes.json", "coco.json", "yolo"
SHEET_IMAGES = 64
"""The most images on one contact sheet."""
_SAMPLED_FILES = 16  # A folder is no object's folder if none of this many pictures in it has a stamp.


@dataclass(frozen=True)
class OutputOptions:
    """What to write besides the maps."""

    pictures: tuple[str, ...] = ()
    """The names from `PICTURES` to write. Each goes to a subfolder of that name."""
    boxes: bool = False
    sheets: bool = False
    margin: int = results.MARGIN
    """The number of pixels that a crop keeps around the box."""

    def subfolders(self) -> tuple[str, ...]:
        return (*self.pictures, SHEETS) if self.sheets else self.pictures


def output_names(files: Sequence[Path]) -> list[str]:
    """Return the output name of each file, which is normally `<stem>.png`.

    Files whose names would collide on some file system keep their extension, and get a number if they still collide.
    """
    stems = Counter(normalise_name(file.stem) for file in files)
    taken = {stem for stem, count in stems.items() if count == 1}
    names = []
    for file in files:
        name, number = file.stem, 1
        if stems[normalise_name(name)] > 1:
            name = file.name
            while normalise_name(name) in taken:
                number += 1
                name = f"{file.name}-{number}"
            taken.add(normalise_name(name))
        names.append(f"{name}.png")
    return names


@contextmanager
def read_map(path: str) -> Iterator[np.ndarray]:
    """Read back a map that a run wrote. Its image counts against the memory budget until the `with` block ends."""
    with memory.working_on(path, math.prod(images.upright_size(path))):
        with images.opened(path) as image:
            saliency = np.asarray(image)
        yield saliency


def sheet_name(number: int) -> str:
    return f"{number + 1:03d}.png"


def names_in(folder: str | Path) -> list[str]:
    try:
        return os.listdir(folder)  # noqa: PTH208
    except (FileNotFoundError, NotADirectoryError):
        return []


def claim_for_object(claim: Claim, name: str) -> Claim:
    """Return the claim on the subfolder of one of several objects.

    Its stamps differ from those of a run on the same photographs that was given this subfolder as its output. So a
    later run can tell an object's folder, which it makes stale, from the results that the user chose to keep there.
    """
    return dataclasses.replace(claim, inputs=hash_paths([claim.inputs, name]))


def earlier_objects(folder: Path, claim: Claim) -> Iterator[str]:
    """Yield the names of the objects for which an earlier run on the same inputs made subfolders."""

    def readable_names(place: Path) -> list[str]:
        return names_in(place) if os.access(place, os.R_OK) else []

    for name in (name for name in readable_names(folder) if not name.endswith(".png")):
        pictures = [file for file in readable_names(folder / name) if file.endswith(".png")][:_SAMPLED_FILES]
        stamps = (stamp for file in pictures for stamp in read_stamps([f"{folder}/{name}/{file}"]).values())
        if (first := next(filter(None, stamps), None)) and first.inputs == claim_for_object(claim, name).inputs:
            yield name


@dataclass(frozen=True)
class Outputs:
    """The output files of one group, or those of one of several objects in it.

    Their paths are plain strings, because making a `Path` for each file would take longer than writing it.
    """

    group: Group
    folder: Path
    wanted: OutputOptions
    claim: Claim
    inputs_inside: frozenset[str] = frozenset()
    """The run's inputs that lie among these outputs. They are never removed, even if cosodrt made them."""

    @cached_property
    def names(self) -> list[str]:
        return output_names(self.group.images)

    @cached_property
    def _prefix(self) -> str:
        return "" if self.folder == Path() else os.path.join(self.folder, "")  # noqa: PTH118

    def path(self, subfolder: str, name: str) -> str:
        return f"{self._prefix}{subfolder}/{name}" if subfolder else self._prefix + name

    def map(self, index: int) -> str:
        return self._prefix + self.names[index]

    def folders(self) -> list[Path]:
        return [self.folder, *(self.folder / name for name in self.wanted.subfolders())]

    def image_paths(self) -> Iterator[str]:
        """Yield the paths of the files that may be written for single images."""
        return (self.path(subfolder, name) for subfolder in ("", *self.wanted.pictures) for name in self.names)

    def summary_paths(self) -> Iterator[str]:
        """Yield the paths of the files that describe the whole group, which are the contact sheets and the boxes."""
        if self.wanted.sheets:
            yield from (self.path(SHEETS, sheet_name(n)) for n in range(-(-len(self.names) // SHEET_IMAGES)))
        if self.wanted.boxes:
            yield self.path("", BOXES)

    def paths(self) -> Iterator[str]:
        yield from self.image_paths()
        yield from self.summary_paths()

    def _existing(self) -> Iterator[tuple[str, str]]:
        """Yield the subfolder and name of each file that could be an earlier run's output, whatever its options."""
        top = names_in(self._prefix or ".")
        yield from (("", name) for name in top if name == BOXES or name.lower().endswith(".png"))
        for subfolder in set(SUBFOLDERS).intersection(top):
            names = names_in(self._prefix + subfolder)
            yield from ((subfolder, name) for name in names if name.lower().endswith(".png"))

    def superseded(self) -> set[str]:
        """Return the earlier results that this group replaces or makes stale, or raise an InputError if it may not."""
        places = {self.path(*place): place for place in self._existing()}
        if not (found := read_stamps(places.keys() - self.inputs_inside)):
            return set()
        planned, names = set(map(normalise_name, self.paths())), set(map(normalise_name, self.names))
        summaries = {path for path in found if places[path][0] == SHEETS or places[path][1] == BOXES}

        def is_in_the_way(path: str) -> bool:
            # Another photograph's mask conflicts with a new map of the same name, even if this run writes no masks.
            has_same_name = (
                found[path] is not None and path not in summaries and normalise_name(places[path][1]) in names
            )
            return has_same_name or normalise_name(path) in planned

        return self.claim.superseded(found, list(filter(is_in_the_way, found)), summaries)
