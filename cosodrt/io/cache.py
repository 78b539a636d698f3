"""The user's cache folder.

Everything in it can be made again. A cache that already holds what a run needs may be read-only.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock


def root() -> Path:
    """Return the cache's folder, which may not exist yet: $COSODRT_CACHE, or else `cosodrt` in the XDG cache folder."""
    if chosen := os.environ.get("COSODRT_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "cosodrt"


def folder(name: str) -> Path:
    """Return a folder of the cache to write into, or raise an OSError that says how to get one."""
    path, remedy = root() / name, "Set COSODRT_CACHE to a writable folder."
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OSError(f"Cannot make the cache folder {path} ({error.strerror}). {remedy}") from error
    if not os.access(path, os.W_OK):
        raise OSError(f"Cannot write to the cache folder {path}, which is read-only. {remedy}")
    return path


def scratch_folder() -> Path | None:
    """Return where large temporary files go, as the `dir` that `tempfile` takes.

    The cache comes first, because the system's temporary folder may lie in memory.
    """
    with suppress(OSError):
        return folder("spill")
    return None


@contextmanager
def lock(name: str) -> Iterator[None]:
    """Lock a cache entry while it is made, so that a second process waits for it instead of making it too.

    Where no lock is available, as in a read-only cache, the block runs without one. That is safe, since every entry is
    written atomically.
    """
    with ExitStack() as held:
        with suppress(OSError):
            held.enter_context(FileLock(folder("locks") / f"{name}.lock"))
        yield
