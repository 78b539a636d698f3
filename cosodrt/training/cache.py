"""Arrays on disk, so that a training set need not fit in memory and loader processes share one copy."""

import hashlib
import shutil
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import numpy as np

from cosodrt.errors import InputError
from cosodrt.io.files import atomic_file


class Shelf:
    """One row for each sample, in a `.npy` file that is named after all that its content depends on."""

    def __init__(self, folder: Path, kind: str, *depends_on: object) -> None:
        self.path = folder / f"{kind}-{hashlib.sha256(repr(depends_on).encode()).hexdigest()[:16]}.npy"

    def fill(self, count: int, rows: Iterator[np.ndarray]) -> "Shelf":
        """Write the rows, unless an earlier run has."""
        if self.path.exists():
            return self
        with atomic_file(self.path) as temporary, temporary.open("wb") as file:
            for index, row in enumerate(rows):
                if index == 0:
                    self._check_room(count * row.nbytes)
                    header = np.lib.format.header_data_from_array_1_0(row) | {"shape": (count, *row.shape)}
                    np.lib.format.write_array_header_1_0(file, header)
                file.write(row.tobytes())
        return self

    def _check_room(self, needed: int) -> None:
        if needed > (free := shutil.disk_usage(self.path.parent).free):
            raise InputError(
                f"{self.path} needs {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB are free. "
                "Give --cache a folder on a larger disk, or lower --views."
            )

    @cached_property
    def rows(self) -> np.ndarray:
        return np.load(self.path, mmap_mode="r")

    def __getstate__(self) -> dict[str, Path]:
        return {"path": self.path}
