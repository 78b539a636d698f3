"""Arrays that are cached on disk, so that a training set need not fit in memory and loaders can share one copy."""

import hashlib
import shutil
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import numpy as np

from cosodrt.errors import InputError
from cosodrt.io.files import atomic_file


class ArrayCache:
    """A `.npy` file with one row for each sample.

    Args:
        folder: The folder that holds the file.
        prefix: The start of the file's name, which says what it holds.
        depends_on: Everything that determines the content. Its hash ends the name, so a stale file is never reused.
    """

    def __init__(self, folder: Path, prefix: str, *depends_on: object) -> None:
        self.path = folder / f"{prefix}-{hashlib.sha256(repr(depends_on).encode()).hexdigest()[:16]}.npy"

    def fill(self, count: int, rows: Iterator[np.ndarray]) -> "ArrayCache":
        """Write `count` rows and return this cache. If an earlier run wrote the file, `rows` is not consumed."""
        if self.path.exists():
            return self
        with atomic_file(self.path) as temporary, temporary.open("wb") as file:
            for index, row in enumerate(rows):
                if index == 0:
                    self._check_free_space(count * row.nbytes)
                    header = np.lib.format.header_data_from_array_1_0(row) | {"shape": (count, *row.shape)}
                    np.lib.format.write_array_header_1_0(file, header)
                file.write(row.tobytes())
        return self

    def _check_free_space(self, needed: int) -> None:
        if needed > (free := shutil.disk_usage(self.path.parent).free):
            raise InputError(
                f"{self.path} needs {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB are free. "
                "Give --cache a folder on a larger disk, or lower --views."
            )

    @cached_property
    def rows(self) -> np.ndarray:
        """The file's rows, mapped into memory for reading."""
        return np.load(self.path, mmap_mode="r")

    def __getstate__(self) -> dict[str, Path]:
        """Send only the path to a loader process, which then maps the file itself."""
        return {"path": self.path}
