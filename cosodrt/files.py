"""Files and folders that appear whole or not at all, and their hashes."""

import hashlib
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from cosodrt.errors import InputError

PARTIAL = ".cosodrt-*.partial"
"""The names of files and folders that are still being written, as a glob."""
MARK = "Written by cosodrt"
"""In a report, a chart or a video, it lets a later run replace the file."""
_MARK_WITHIN = 1 << 14  # bytes of either end


def sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def _hidden_sibling(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.with_name(PARTIAL.replace("*", secrets.token_hex(6)))


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block ends well, and vanishes if not."""
    temporary = _hidden_sibling(path)
    try:
        yield temporary
        temporary.replace(path)
    except OSError as error:
        if error.errno and error.filename in (None, str(temporary)):
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise
    finally:
        temporary.unlink(missing_ok=True)


def write_atomically(path: Path, data: bytes | memoryview) -> None:
    with atomic_file(path) as temporary:
        temporary.write_bytes(data)


def check_ours(path: Path) -> None:
    """A file may be replaced only if it is empty, or bears the `MARK`."""
    if not path.is_file() or not (size := path.stat().st_size):
        return
    with path.open("rb") as file:
        start = file.read(_MARK_WITHIN)
        file.seek(max(0, size - _MARK_WITHIN))
        if MARK.encode() not in start + file.read():
            raise InputError(f"{path} would be replaced, and cosodrt did not write it. Remove it, or name a new file.")


def check_replaceable(folder: Path, what: str, index: str, listed: Callable[[], Iterable[Path]]) -> None:
    """A folder may be replaced only if it is empty, or holds just a file named `index` and what that has `listed`."""
    if not folder.exists():
        return
    if not folder.is_dir() or folder.resolve() == Path.cwd():
        raise InputError(f"{folder} is a file or the current folder, which {what} cannot replace. Name a new folder.")
    ours = {folder / index, *listed()} if (folder / index).exists() else set()
    present = (path for place in (folder, *filter(Path.is_dir, ours)) for path in place.iterdir())
    if others := [path for path in present if not (path in ours or path.name == ".DS_Store" or path.match(PARTIAL))]:
        raise InputError(
            f"{folder} holds {min(others).relative_to(folder)}, which would be lost: it is not part of {what}. "
            "Choose a new or empty folder."
        )


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yield an empty folder that takes the place of `path`, and of all in it, if the block ends well."""
    path = path.resolve()
    temporary, previous = _hidden_sibling(path), _hidden_sibling(path)
    temporary.mkdir()
    try:
        yield temporary
        if path.exists():
            path.rename(previous)
        temporary.rename(path)
    finally:
        if previous.exists() and not path.exists():
            previous.rename(path)
        shutil.rmtree(temporary, ignore_errors=True)
        shutil.rmtree(previous, ignore_errors=True)
