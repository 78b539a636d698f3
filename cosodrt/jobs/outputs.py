"""The files that are written for a group, and their names."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from cosodrt import images, results
from cosodrt.errors import InputError
from cosodrt.files import write_atomically
from cosodrt.jobs.groups import Group
from cosodrt.masks import fold

PICTURES = ("masks", "overlays", "cutouts", "crops")
SHEET_IMAGES = 64


@dataclass(frozen=True)
class Wanted:
    """What to write besides the maps."""

    pictures: tuple[str, ...] = ()
    """Some of `PICTURES`; each goes to a subfolder of that name."""
    boxes: bool = False
    sheets: bool = False
    margin: int = results.MARGIN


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


@dataclass(frozen=True)
class Outputs:
    group: Group
    folder: Path
    wanted: Wanted

    @cached_property
    def names(self) -> list[str]:
        return output_names(self.group.images)

    def map(self, index: int) -> Path:
        return self.folder / self.names[index]

    def sheet(self, number: int) -> Path:
        return self.folder / "sheets" / f"{number + 1:03d}.png"

    def folders(self) -> list[Path]:
        subfolders = (*self.wanted.pictures, *["sheets"] * self.wanted.sheets)
        return [self.folder, *(self.folder / name for name in subfolders)]

    def paths(self) -> Iterator[Path]:
        """All that may be written."""
        for folder in (self.folder, *(self.folder / kind for kind in self.wanted.pictures)):
            yield from (folder / name for name in self.names)
        if self.wanted.sheets:
            yield from map(self.sheet, range(-(-len(self.names) // SHEET_IMAGES)))
        if self.wanted.boxes:
            yield self.folder / "boxes.json"

    def write_image(self, index: int, saliency: np.ndarray) -> np.ndarray | None:
        """Write one image's files, and return its part of the contact sheet if that is wanted."""
        write_atomically(self.map(index), images.encode_png(saliency))
        wanted = self.wanted
        needs_photo = wanted.sheets or set(wanted.pictures) - {"masks"}
        photo = images.read_photo(self.group.images[index]).pixels if needs_photo else np.empty(0)
        makers = {
            "masks": lambda: results.mask(saliency),
            "overlays": lambda: results.overlay(photo, saliency),
            "cutouts": lambda: results.cutout(photo, saliency),
            "crops": lambda: results.crop(photo, saliency, wanted.margin),
        }
        for kind in wanted.pictures:
            path = self.folder / kind / self.names[index]
            if (picture := makers[kind]()) is None:
                path.unlink(missing_ok=True)  # an earlier run's crop would contradict this map
            else:
                write_atomically(path, images.encode_png(picture))
        return results.sheet_column(photo, saliency) if wanted.sheets else None

    def discard(self, index: int) -> None:
        """Remove an earlier run's files for an image that this one left out."""
        for folder in (self.folder, *(self.folder / kind for kind in self.wanted.pictures)):
            if images.is_ours(path := folder / self.names[index]):
                path.unlink()

    def write_sheet(self, number: int, columns: Sequence[np.ndarray]) -> None:
        write_atomically(self.sheet(number), images.encode_png(results.join_columns(columns)))

    def write_boxes(self, entries: list[dict[str, object]]) -> None:
        write_atomically(self.folder / "boxes.json", json.dumps(entries, indent=2).encode() + b"\n")


def protect_inputs(outputs: Sequence[Outputs], inputs: Iterable[Path]) -> None:
    """Refuse to write over an input, or among inputs, where the next run would read the outputs as images."""
    inputs = list(inputs)
    homes = {folder.resolve(): folder for folder in {path.parent for path in inputs}}
    linked = {os.path.realpath(path): path for path in inputs if path.is_symlink()}
    for output in outputs:
        for folder in output.folders():
            if folder.resolve() in homes:
                raise InputError(
                    f"Outputs would go to {folder}, among the inputs, and could replace them. "
                    "Choose another folder with -o; a new one inside it will do."
                )
            if blocked := next((path for path in (folder, *folder.parents) if path.is_file()), None):
                raise InputError(f"{blocked} is a file; expected a folder for the outputs. Choose another with -o.")
        for path in output.paths() if linked else ():
            if link := linked.get(os.path.realpath(path)):
                raise InputError(f"The output {path} would replace the input {link}. Choose another folder with -o.")


def _is_foreign(path: Path) -> bool:
    if not path.stat().st_size:
        return False
    if path.suffix == ".json":
        return not re.match(rb'\[\s*\{\s*"image": ".*",\s*"width": \d+,\s*"height": \d+,\s*"box"', path.read_bytes())
    return not images.is_ours(path)


def protect_others(outputs: Iterable[Outputs]) -> None:
    """Refuse to replace what cosodrt did not write, such as a data set's own masks."""
    paths = (path for output in outputs for path in output.paths())
    if foreign := next((path for path in paths if path.is_file() and _is_foreign(path)), None):
        raise InputError(
            f"{foreign} would be replaced, and cosodrt did not write it. Choose another folder with -o, "
            "or pass --overwrite."
        )
