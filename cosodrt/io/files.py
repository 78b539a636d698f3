"""Writing files and folders atomically, so that they appear whole or not at all, and hashing files.

Everything is first written under a hidden name beside its final one, and then renamed. The hidden names of one writer
share a token, and the writer holds a lock on a file with that token. The system releases the lock when the process
ends, however it ends, so the next writer in that folder can tell a killed run's leftovers from work in progress.
"""

import errno
import fcntl
import hashlib
import itertools
import os
import re
import secrets
import shutil
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from cosodrt.errors import InputError

PARTIAL = ".cosodrt-*.partial"
"""The names of files and folders that are still being written, as a glob."""
_PARTIAL_NAME = re.compile(r"\.cosodrt-(?P<token>\w+)(\.\w+)?\.partial")
_WHOLE_FOLDER = "folder"
_BLOCK_BYTES = 1 << 20


class BusyError(InputError):
    """Another run, which is still alive, is writing the same output."""


def sha256(path: Path) -> str:
    """Hash a file's content. It makes as few system calls as it can, since `predict` hashes every photograph."""
    digest = hashlib.sha256()
    descriptor = os.open(path, os.O_RDONLY)
    try:
        while block := os.read(descriptor, _BLOCK_BYTES):
            digest.update(block)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        os.close(descriptor)
    return digest.hexdigest()


def real_path(path: Path) -> Path:
    """Follow every symbolic link. Unlike `Path.resolve`, this does not raise on a loop of links."""
    return Path(os.path.realpath(path))


def check_no_link_loop(path: Path) -> None:
    try:
        path.stat()
    except OSError as error:
        if error.errno == errno.ELOOP:
            raise InputError(
                f"{path} leads into a loop of symbolic links; expected a file or a folder. "
                "Mend or remove the link, or give another path."
            ) from error


def check_can_hold_outputs(folder: Path) -> None:
    """Refuse a folder that is not there and cannot be made, because a file or a broken link is in its way."""
    check_no_link_loop(folder)
    nearest = next(filter(os.path.lexists, (folder, *folder.absolute().parents)))
    if not nearest.is_dir():
        what = "a file" if nearest.exists() else "a symbolic link that leads nowhere"
        raise InputError(f"{nearest} is {what}; expected a folder for the outputs. Choose another output.")


def remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _hidden_name(token: str, part: object) -> str:
    return f".cosodrt-{token}.{part}.partial"


class _Lock:
    """An exclusive lock on a hidden file that exists only while it is needed."""

    def __init__(self, folder: Path, token: str) -> None:
        """Take the lock, or raise BlockingIOError if another writer holds it."""
        self.path = folder / _hidden_name(token, "lock")
        while True:
            self._descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
            try:
                fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self.enforced = True
            except BlockingIOError:
                os.close(self._descriptor)
                raise
            except OSError:  # Some network file systems have no locks. Writing must work there all the same.
                self.enforced = False
                return
            # The last holder may have removed the file after we opened it, and then our lock would stop nobody.
            with suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(self._descriptor), self.path.stat()):
                    return
            os.close(self._descriptor)

    def release(self) -> None:
        with suppress(OSError):
            self.path.unlink()
        os.close(self._descriptor)


def _discard(path: Path) -> None:
    """Remove a hidden file or folder. An old folder that was set aside, and never replaced, goes back to its place."""
    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)
        return
    if path.name.endswith(".previous.partial"):
        for previous in path.iterdir():
            if not os.path.lexists(place := path.with_name(previous.name)):
                previous.rename(place)
    shutil.rmtree(path, ignore_errors=True)


def _partial_files(folder: Path) -> dict[str, list[Path]]:
    """List the hidden files in a folder, by their writer's token."""
    found = defaultdict(list)
    with suppress(OSError):
        for name in os.listdir(folder):  # noqa: PTH208 - A folder may hold a million maps, and Path is slow to make.
            if match := _PARTIAL_NAME.fullmatch(name):
                found[match["token"]].append(folder / name)
    return found


def _discard_all(paths: list[Path], lock: _Lock) -> None:
    for path in paths:
        if path != lock.path:
            with suppress(OSError):  # It may be another user's.
                _discard(path)


def remove_abandoned(folder: Path, held: _Lock | None = None) -> None:
    """Remove what killed writers left in a folder. `held` is a lock that the caller has only just taken."""
    for token, paths in _partial_files(folder).items():
        if held and held.enforced and held.path in paths:
            _discard_all(paths, held)
            continue
        with suppress(OSError):
            lock = _Lock(folder, token)
            if lock.enforced:  # Without locks, a dead writer cannot be told from a live one.
                _discard_all(paths, lock)
            lock.release()


class Drafts:
    """Manages one writer's drafts in a folder: the hidden files that are renamed into place once they are complete.

    It creates the folder if need be, and removes the drafts of killed runs. Close it when the writing is done.
    """

    def __init__(self, folder: Path, token: str | None = None) -> None:
        """Lock `token` in the folder, or raise BusyError if another writer has it. By default, the token is new."""
        self.folder, self._token = folder, token or secrets.token_hex(6)
        self._numbers = itertools.count(secrets.randbits(48))  # Names must differ even where there are no locks.
        self._prefix = f"{folder}/"
        if not folder.is_dir():
            check_can_hold_outputs(folder)
            folder.mkdir(parents=True, exist_ok=True)
        try:
            self._lock = _Lock(folder, self._token)
        except BlockingIOError:
            raise BusyError(
                f"Another run is writing the same output in {folder}. Wait until it ends, or choose another output."
            ) from None
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(folder)) from error
        remove_abandoned(folder, self._lock)

    @classmethod
    def for_folder(cls, folder: Path) -> "Drafts":
        """Return drafts that lock out every other run that writes maps to the same folder."""
        return cls(folder, _WHOLE_FOLDER)

    @classmethod
    def for_file(cls, path: Path) -> "Drafts":
        """Return drafts that lock out every other run that writes the same file."""
        return cls(path.parent, hashlib.sha256(os.fsencode(path.name)).hexdigest()[:12])

    @property
    def lock_file(self) -> Path:
        return self._lock.path

    def hidden_path(self, part: str) -> Path:
        """Return the path of a draft. `part` is a word that tells this writer's drafts apart."""
        return self.folder / _hidden_name(self._token, part)

    def write(self, name: str, data: bytes) -> None:
        """Write a file in this folder atomically, in four system calls. Several threads may call it at once."""
        temporary, path = self._prefix + _hidden_name(self._token, next(self._numbers)), self._prefix + name
        try:
            descriptor = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, 0o666)
            try:
                rest = memoryview(data)
                while rest:
                    rest = rest[os.write(descriptor, rest) :]
            finally:
                os.close(descriptor)
            os.replace(temporary, path)  # noqa: PTH105
        except BaseException as error:
            Path(temporary).unlink(missing_ok=True)
            if isinstance(error, OSError):
                raise OSError(error.errno, error.strerror, path) from error
            raise

    def close(self) -> None:
        self._lock.release()

    def __enter__(self) -> "Drafts":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block succeeds, and is removed if it raises."""
    with Drafts(path.parent) as drafts:
        temporary = drafts.hidden_path("new")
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


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yield an empty folder that replaces `path`, with everything in it, if the block succeeds."""
    check_no_link_loop(path)
    path = real_path(path)
    with Drafts(path.parent) as drafts:
        temporary, previous = drafts.hidden_path("new"), drafts.hidden_path("previous")
        try:
            temporary.mkdir()
            yield temporary
            if path.exists():
                previous.mkdir()
                path.rename(previous / path.name)
            temporary.rename(path)
        finally:
            _discard(previous)
            _discard(temporary)
