"""Writing a sorted folder: a subfolder of symbolic links for each group, and one for the strays.

A link cannot carry a stamp, so `links.json` holds the stamp, and lists each link with its target. Only symbolic links
are ever removed, so no photograph can be lost, wherever it lies.
"""

import json
import logging
import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from cosodrt import images
from cosodrt.errors import InputError, first_few
from cosodrt.io.files import Drafts, real_path, remove_if_empty
from cosodrt.io.ownership import Claim, is_ours
from cosodrt.masks import normalise_name

logger = logging.getLogger(__name__)
RECORD = "links.json"
STRAYS = "strays"
_SUBFOLDER = re.compile(rf"group-\d+|{STRAYS}")
_Link = tuple[str, str]  # This is a link's path within the sorted folder, and its target.


def holds_strays(folder: Path) -> bool:
    """Tell whether a folder holds the strays of a sorted folder, which have no object in common."""
    return folder.name == STRAYS and is_ours(folder.parent / RECORD)


def group_names(count: int) -> list[str]:
    """Return the names of the groups' subfolders. They are equally long, so that they sort by number."""
    digits = max(2, len(str(count)))
    return [f"group-{number:0{digits}d}" for number in range(1, count + 1)]


def link_names(files: Sequence[Path]) -> list[str]:
    """Return a name for each file's link. It is the file's own, with a number if an earlier file has it already."""
    wanted = [Path(file.name.lstrip(".")) for file in files]  # Other commands would pass over a hidden link.
    reserved = {normalise_name(name.name) for name in wanted}
    last_numbers: dict[str, int] = {}
    names = []
    for name in wanted:
        key, unique = normalise_name(name.name), name.name
        number = last_numbers.get(key, 0) + 1
        if number > 1:
            while normalise_name(unique := f"{name.stem}-{number}{name.suffix}") in reserved:
                number += 1
            reserved.add(normalise_name(unique))
        last_numbers[key] = number
        names.append(unique)
    return names


@dataclass(frozen=True)
class SortedFolder:
    """The folder into which one run links its files."""

    folder: Path
    files: Sequence[Path]
    claim: Claim

    def check(self) -> None:
        """Raise an InputError unless this run may write the folder, however the files come to be sorted."""
        self._superseded()

    def write(self, groups: Sequence[Iterable[Path]], strays: Iterable[Path]) -> None:
        """Link the files into their subfolders, in place of an earlier run's links."""
        members = dict(zip(group_names(len(groups)), groups, strict=True)) | {STRAYS: strays}
        links = {
            (f"{subfolder}/{self._names[file]}", os.path.realpath(file))
            for subfolder, files in members.items()
            for file in files
        }
        with Drafts.for_folder(self.folder) as drafts:
            earlier = self._superseded()  # The folder may have changed since `check`.
            self._record(drafts, earlier | links)  # If this run is killed, the next one still knows every link.
            for path, _ in earlier - links:
                (self.folder / path).unlink()
            for path, target in links - earlier:
                (self.folder / path).parent.mkdir(exist_ok=True)
                (self.folder / path).symlink_to(target)
            self._record(drafts, links)
            for subfolder in self._subfolders():
                remove_if_empty(subfolder)
        self._warn_of_other_images({path for path, _ in links})

    @cached_property
    def _names(self) -> Mapping[Path, str]:
        return dict(zip(self.files, link_names(self.files), strict=True))

    def _record(self, drafts: Drafts, links: Collection[_Link]) -> None:
        record = {"stamp": self.claim.stamp(RECORD), "links": sorted(links)}
        drafts.write(RECORD, json.dumps(record, indent=1).encode())

    def _recorded(self) -> set[_Link]:
        """Return the links that an earlier run made. If their record is missing or damaged, none count as ours."""
        if is_ours(self.folder / RECORD):
            with suppress(ValueError, LookupError, TypeError):
                return {(path, target) for path, target in json.loads((self.folder / RECORD).read_bytes())["links"]}
        return set()

    def _subfolders(self) -> list[Path]:
        """Return the existing subfolders that have the name of a group or of the strays."""
        subfolders = [path for path in self.folder.glob("*") if _SUBFOLDER.fullmatch(path.name)]
        for path in subfolders:
            if path.is_symlink() or not path.is_dir():
                raise InputError(
                    f"{path} is a file or a link; expected a folder for links. Move it away, or choose another output."
                )
        return subfolders

    def _entries(self) -> dict[str, Path]:
        """Return everything inside those subfolders, by its path within the sorted folder."""
        return {f"{folder.name}/{path.name}": path for folder in self._subfolders() for path in folder.iterdir()}

    def _check_spares_inputs(self) -> None:
        out = real_path(self.folder)
        for parent in {file.parent for file in self.files}:
            if real_path(parent).is_relative_to(out):
                raise InputError(
                    f"The output {self.folder} holds the photographs in {parent}; expected a folder for links only. "
                    "Choose another folder with -o; a new one inside it will do."
                )

    def _superseded(self) -> set[_Link]:
        """Return the links that this run replaces or removes, or raise an InputError if it may not."""
        self._check_spares_inputs()
        self.claim.check_file(self.folder / RECORD)
        recorded, names = self._recorded(), set(map(normalise_name, self._names.values()))
        superseded = set()
        for name, path in sorted(self._entries().items()):
            link = (name, os.readlink(path)) if path.is_symlink() else None  # noqa: PTH115 - Path would tidy it.
            if link not in recorded and normalise_name(path.name) not in names:
                continue
            if link is None:
                raise InputError(
                    f"{path} has the name of a link that this run makes, and is not a link, so even --overwrite "
                    "does not replace it. Move it away, or choose another output."
                )
            if link not in recorded and not self.claim.overwrite:
                raise InputError(
                    f"{path} would be replaced, and cosodrt did not put it there. "
                    "Choose another output, or pass --overwrite."
                )
            superseded.add(link)
        return superseded

    def _warn_of_other_images(self, own: Collection[str]) -> None:
        if others := sorted(
            name for name, path in self._entries().items() if name not in own and images.is_image(path)
        ):
            logger.warning(
                "%s also holds images that this run did not sort, which may not match the groups beside them: %s.",
                *(self.folder, first_few(others)),
            )
