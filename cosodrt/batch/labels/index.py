"""The first line of `coco.json` and `data.yaml`, which records where the labels came from.

Besides the usual stamp, it has the hashes of the maps' inputs, which tell a later run whether it makes the labels
stale. It also has a checksum of the other lines. People correct labels, and a later run must not undo that unasked.
"""

import hashlib
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from cosodrt.batch.labels.dataset import DataSet
from cosodrt.io.files import atomic_file

_RECORD = re.compile(rb" maps:(?P<maps>[0-9a-f:]+) sum:(?P<sum>[0-9a-f]{64})")


def write_index(path: Path, dataset: DataSet, first_line: Callable[[str], str], rest: Iterable[str]) -> None:
    """Write the file atomically, a piece of `rest` at a time. `first_line` puts the record's text into a line."""
    checksum = hashlib.sha256()

    def header() -> bytes:
        maps = ":".join(sorted(dataset.map_inputs))
        return first_line(f"{dataset.claim.stamp(path.name)} maps:{maps} sum:{checksum.hexdigest()}").encode() + b"\n"

    with atomic_file(path) as draft, draft.open("wb") as file:
        file.write(header())  # This keeps the place, as every checksum has the same length.
        for piece in map(str.encode, rest):
            checksum.update(piece)
            file.write(piece)
        file.seek(0)
        file.write(header())


class Record(NamedTuple):
    """What an existing file says of itself."""

    map_inputs: set[str]
    edited: bool


def read_record(path: Path) -> Record:
    """Read the record of a file that has a stamp."""
    checksum = hashlib.sha256()
    with path.open("rb") as file:
        if not (match := _RECORD.search(file.readline())):
            return Record(set(), edited=True)
        for line in file:
            checksum.update(line)
    return Record(set(match["maps"].decode().split(":")), checksum.hexdigest() != match["sum"].decode())
