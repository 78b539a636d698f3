"""The one rule for what a run may replace.

A run may replace what an earlier run made from the same input paths, and it leaves nothing stale. Anything else needs
`--overwrite`. A live source is never the same input twice.

To make that possible, each result carries a stamp with hashes of the paths that it was made from. The stamp is inside
the file, so it is written together with the result and moves with it, and an output folder holds nothing but outputs.
States and bundles carry none: they are models, which `fit` and `export` replace whatever they were made from.
"""

import hashlib
import os
import re
import secrets
import zlib
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from cosodrt.errors import InputError
from cosodrt.io.files import PARTIAL, Drafts, check_can_hold_outputs, check_no_link_loop, real_path

_STAMP = re.compile(rb"cosodrt:(?P<inputs>[0-9a-f]{16}):(?P<photo>[0-9a-f]{16})?:(?P<name>[0-9a-f]{8})")
# These patterns show that cosodrt wrote a picture, a report or a list of boxes, but not from which inputs. Files of
# older releases have only these, and no stamp.
_SIGNATURE = re.compile(
    rb'Software\x00cosodrt|Written by cosodrt|\A\[\s*\{\s*"image": ".*",\s*"width": \d+,\s*"height": \d+,\s*"box"'
)
_SEARCHED_BYTES = 1 << 14  # A stamp lies this close to the start or the end of its file.
_PNG_HEADER_BYTES = 33
_PNG_CHUNK = b"coSO"  # The cases of the letters tell an editor to drop this chunk when it changes the picture.


class Stamp(NamedTuple):
    """The record, stored inside a result file, of the inputs that it was made from."""

    inputs: str
    """A hash of the run's input paths."""
    photo: str = ""
    """For a result of one photograph, a hash of that photograph's path."""

    def text(self, file_name: str) -> str:
        """Return the stamp as it is stored. It covers the file's name, so a renamed copy counts as the user's own."""
        return f"cosodrt:{self.inputs}:{self.photo}:{_name_checksum(file_name)}"


UNKNOWN_INPUTS = Stamp("")
"""The stamp that stands for a file which cosodrt wrote without recording its inputs."""

Found = Mapping[str, Stamp | None]
"""The stamps of existing files, by path. A file that cosodrt did not write has None."""


def _name_checksum(file_name: str) -> str:
    return f"{zlib.crc32(os.fsencode(file_name)):08x}"


def hash_paths(real_paths: Iterable[str]) -> str:
    """Hash paths whose links have been followed already. Their order does not matter."""
    return hashlib.sha256(os.fsencode("\0".join(sorted(real_paths)))).hexdigest()[:16]


def hash_of_live_source() -> str:
    """Return a new random hash, because a camera or a pipe never gives the same frames twice."""
    return secrets.token_hex(8)


def stamp_png(png: bytes, text: str) -> bytes:
    """Return a PNG file with a stamp's text inserted as a private chunk after its header."""
    chunk = _PNG_CHUNK + text.encode()
    length, checksum = len(text).to_bytes(4, "big"), zlib.crc32(chunk).to_bytes(4, "big")
    return b"".join((png[:_PNG_HEADER_BYTES], length, chunk, checksum, memoryview(png)[_PNG_HEADER_BYTES:]))


def _read_ends(path: str | Path) -> bytes | None:
    """Read the parts of a file that could hold a stamp. None means that it is not a readable file."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return None
    try:
        start = os.pread(descriptor, _SEARCHED_BYTES, 0)  # This fails on a pipe, so it takes nothing out of one.
        if len(start) < _SEARCHED_BYTES or _STAMP.search(start):
            return start
        return start + os.pread(descriptor, _SEARCHED_BYTES, os.fstat(descriptor).st_size - _SEARCHED_BYTES)
    except OSError:
        return None
    finally:
        os.close(descriptor)


def is_ours(path: Path) -> bool:
    """Tell whether cosodrt wrote a file, from any inputs and under any name."""
    ends = _read_ends(path) or b""
    return bool(_STAMP.search(ends) or _SIGNATURE.search(ends))


def read_stamps(paths: Iterable[str]) -> dict[str, Stamp | None]:
    """Find out what existing files were made from. Empty files are left out, as replacing them loses nothing."""
    found: dict[str, Stamp | None] = {}
    for path in paths:
        if (ends := _read_ends(path)) is None:
            found[path] = None
        elif match := _STAMP.search(ends):
            renamed = match["name"].decode() != _name_checksum(path.rpartition("/")[2])
            found[path] = None if renamed else Stamp(match["inputs"].decode(), (match["photo"] or b"").decode())
        elif ends:
            found[path] = UNKNOWN_INPUTS if _SIGNATURE.search(ends) else None
    return found


def _refusal(path: str | Path, stamp: Stamp | None, others: int = 0) -> InputError:
    if stamp is None:
        reason = "cosodrt did not write it"
    elif stamp == UNKNOWN_INPUTS:
        reason = "it does not record which inputs it was made from"
    else:
        reason = "an earlier run made it from other inputs, or from a live source"
    more = f" So would {others} more file{'s' * (others > 1)}." if others else ""
    return InputError(f"{path} would be replaced, and {reason}.{more} Choose another output, or pass --overwrite.")


@dataclass(frozen=True)
class Claim:
    """The identity of one run's inputs, which decides the existing files that the run may replace."""

    inputs: str
    """A hash of the run's input paths."""
    overwrite: bool = False
    photos: tuple[str, ...] = ()
    """A hash of each photograph's path, if the run writes results for single photographs."""

    @classmethod
    def of(cls, inputs: Iterable[Path], *, overwrite: bool = False, live: bool = False) -> "Claim":
        """Return the claim of a run on these inputs. With no inputs, or with a pipe or a device, it counts as live."""
        paths = list(inputs)
        if live or not paths or any(path.exists() and not (path.is_file() or path.is_dir()) for path in paths):
            return cls(hash_of_live_source(), overwrite)
        return cls(hash_paths(set(map(os.path.realpath, paths))), overwrite)

    def stamp(self, file_name: str) -> str:
        """Return the stamp's text for a result that was made from all the inputs."""
        return Stamp(self.inputs).text(file_name)

    def superseded(self, found: Found, in_the_way: Collection[str], summaries: Collection[str] = ()) -> set[str]:
        """Return the earlier results that this run must replace or remove, or raise an InputError if it may not.

        Args:
            found: The stamps of the existing files in the place where this run writes.
            in_the_way: Those files that this run would overwrite, or that would be mistaken for its results.
            summaries: Those files that describe all the maps of a run, and so go stale when any of the maps does.
        """
        stamped = {path: stamp for path, stamp in found.items() if stamp is not None}
        photos = set(self.photos)
        own = {path for path, stamp in stamped.items() if stamp.inputs == self.inputs or stamp.photo in photos}
        blocking = set(in_the_way) - own

        redone_runs = {stamped[path].inputs for path in own}
        displaced_runs = {stamped[path].inputs for path in blocking if path in stamped and path not in summaries}
        other_results = (stamp for path, stamp in stamped.items() if path not in own and path not in summaries)
        wholly_redone_runs = redone_runs - {stamp.inputs for stamp in other_results}
        for path in (stamped.keys() - own).intersection(summaries):
            if stamped[path].inputs in wholly_redone_runs:
                own.add(path)
                blocking.discard(path)
            elif stamped[path].inputs in redone_runs | displaced_runs:
                blocking.add(path)

        # When some of another run's results are replaced, the rest are removed, or the folder would mix two runs.
        displaced_runs.discard(UNKNOWN_INPUTS.inputs)
        displaced = {path for path, stamp in stamped.items() if stamp.inputs in displaced_runs} - own
        if blocking and not self.overwrite:
            first = min(blocking, key=lambda path: (path in summaries, path.count("/"), path))
            raise _refusal(first, found[first], len(blocking | displaced) - 1)
        return own | displaced | (blocking & stamped.keys())

    def check_file(self, path: Path) -> None:
        """Raise an InputError unless a run whose only result is this file, such as a report, may write it."""
        _check_file_place(path)
        found = read_stamps([str(path)] if os.path.lexists(path) else [])
        self.superseded(found, in_the_way=found)

    def write_file(self, path: Path, data: bytes) -> None:
        """Write a run's only result. `data` must hold the text from `stamp`.

        The file is checked again under a lock, because another run may have written it since `check_file`.
        """
        with Drafts.for_file(path) as drafts:
            self.check_file(path)
            drafts.write(path.name, data)


def _check_file_place(path: Path) -> None:
    check_no_link_loop(path)
    check_can_hold_outputs(path.parent)
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is a folder or a device; expected the name of a file. Choose another output.")


def _by_identity(paths: Iterable[Path]) -> dict[tuple[int, int], Path]:
    statuses = ((path.stat(), path) for path in paths if path.exists())
    return {(status.st_dev, status.st_ino): path for status, path in statuses}


def check_spares_inputs(outputs: Iterable[Path], inputs: Iterable[Path]) -> None:
    """Raise an InputError if an output is one of the inputs, under any name. `--overwrite` does not allow that."""
    existing = _by_identity(outputs)
    for identity, given in _by_identity(inputs if existing else ()).items():
        if output := existing.get(identity):
            raise InputError(f"The output {output} would replace the input {given}. Choose another output.")


def check_model_file(path: Path, what: str, load: Callable[[Path], object], overwrite: bool) -> None:
    """Raise an InputError unless a model's file, such as a state, may be written to `path`.

    It may replace any other file of the same type, whatever that was made from.

    Args:
        path: Where the file will go.
        what: The type of file, in words for the error.
        load: A function that reads such a file, and raises an InputError on any other.
        overwrite: Whether a file of another type may be replaced too.
    """
    _check_file_place(path)
    if overwrite or not path.exists() or not path.stat().st_size:
        return
    try:
        load(path)
    except InputError:
        raise InputError(
            f"{path} would be replaced, and it is not {what}. Choose another output, or pass --overwrite."
        ) from None


def check_whole_folder(folder: Path, what: str, index: str, listed: Callable[[], Iterable[Path]]) -> None:
    """Raise an InputError unless a folder may be replaced as a whole, which it may if it holds only our own files.

    `--overwrite` does not lift this, because one mistyped path would then delete any number of a user's files.

    Args:
        folder: The folder to replace. It may be empty or missing.
        what: What will take its place, in words for the error.
        index: The name of the file that lists the folder's contents, such as a bundle's manifest.
        listed: A function that returns the paths which that file lists.
    """
    check_no_link_loop(folder)
    check_can_hold_outputs(folder.parent)
    if not folder.exists():
        return
    if not folder.is_dir() or real_path(folder) == Path.cwd():
        raise InputError(f"{folder} is a file or the current folder, which {what} cannot replace. Name a new folder.")
    ours = {folder / index, *listed()} if (folder / index).exists() else set()
    present = (path for place in (folder, *filter(Path.is_dir, ours)) for path in place.iterdir())
    if others := [path for path in present if not (path in ours or path.name == ".DS_Store" or path.match(PARTIAL))]:
        raise InputError(
            f"{folder} holds {min(others).relative_to(folder)}, which would be lost: it is not part of {what}. "
            "Choose a new or empty folder."
        )
