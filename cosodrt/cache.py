"""The user's cache folder. All in it can be made again."""

import os
from pathlib import Path

from filelock import BaseFileLock, FileLock


def root() -> Path:
    if chosen := os.environ.get("COSODRT_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "cosodrt"


def folder(name: str) -> Path:
    path = root() / name
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        message = f"Cannot make the cache folder {path} ({error.strerror}). Set COSODRT_CACHE to a writable folder."
        raise OSError(message) from error
    return path


def lock(name: str) -> BaseFileLock:
    """Held while an entry is made, so that a second process waits for it instead of making it too."""
    return FileLock(folder("locks") / f"{name}.lock")
