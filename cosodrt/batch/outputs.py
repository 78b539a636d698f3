"""The files that belong to a group: their names, and which of those that are there already it supersedes."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from cosodrt import results
from cosodrt.batch.groups import Group
from cosodrt.io.ownership import Claim, read_stamps
from cosodrt.masks import fold

PICTURES = ("masks", "overlays", "cutouts", "crops")
SHEETS = "sheets"
SUBFOLDERS = (*PICTURES, SHEETS)
BOXES = "boxes.json"
SHEET_IMAGES = 64


@dataclass(frozen=True)
class Wanted:
    """What to write besides the maps."""

    pictures: tuple[str, ...] = ()
    """Some of `PICTURES`; each goes to a subfolder of that name."""
    boxes: bool = False
    sheets: bool = False
    margin: int = results.MARGIN

    def subfolders(self) -> tuple[str, ...]:
        return (*self.pictures, SHEETS) if self.sheets else self.pictures


def output_names(files: Sequence[Path]) -> list[str]:
    """`stem.png`. Files that would share it, on any file system, keep their extension, then get a number."""
    stems = Counter(fold(file.stem) for file in files)
    taken = {stem for stem, count in stems.items() if count == 1}
    names = []
    for file in files:
        name, number = file.stem, 1
        if stems[fold(name)] > 1:
            name = file.name
            while fold(name) in taken:
                number += 1
                name = f"{file.name}-{number}"
            taken.add(fold(name))
        names.append(f"{name}.png")
    return names


def sheet_name(number: int) -> str:
    return f"{number + 1:03d}.png"


def _names_in(folder: str) -> list[str]:
    try:
        return os.listdir(folder)  # noqa: PTH208
    except (FileNotFoundError, NotADirectoryError):
        return []


@dataclass(frozen=True)
class Outputs:
    """Paths are plain strings here: making a `Path` for each file would take longer than writing it."""

    group: Group
    folder: Path
    wanted: Wanted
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
        """The files that may be written for single images."""
        return (self.path(subfolder, name) for subfolder in ("", *self.wanted.pictures) for name in self.names)

    def summary_paths(self) -> Iterator[str]:
        """The files that describe the whole group."""
        if self.wanted.sheets:
            yield from (self.path(SHEETS, sheet_name(n)) for n in range(-(-len(self.names) // SHEET_IMAGES)))
        if self.wanted.boxes:
            yield self.path("", BOXES)

    def paths(self) -> Iterator[str]:
        yield from self.image_paths()
        yield from self.summary_paths()

    def _existing(self) -> Iterator[tuple[str, str]]:
        """The subfolder and the name of each file that could be some run's output, whatever that run asked for."""
        top = _names_in(self._prefix or ".")
        yield from (("", name) for name in top if name == BOXES or name.lower().endswith(".png"))
        for subfolder in set(SUBFOLDERS).intersection(top):
            names = _names_in(self._prefix + subfolder)
            yield from ((subfolder, name) for name in names if name.lower().endswith(".png"))

    def superseded(self) -> set[str]:
        """Find the earlier results that this group replaces or makes stale. Raises InputError if it may not do so."""
        places = {self.path(*place): place for place in self._existing()}
        if not (found := read_stamps(places.keys() - self.inputs_inside)):
            return set()
        planned, names = set(map(fold, self.paths())), set(map(fold, self.names))
        summaries = {path for path in found if places[path][0] == SHEETS or places[path][1] == BOXES}

        def is_in_the_way(path: str) -> bool:
            # Another photograph's mask is in the way of a map of that name, even if this run writes no masks.
            is_namesake = found[path] is not None and path not in summaries and fold(places[path][1]) in names
            return is_namesake or fold(path) in planned

        return self.claim.superseded(found, list(filter(is_in_the_way, found)), summaries)
