"""Keeping a group's tensors and frames until they are decoded: on the device, then in host memory, then on disk."""

import tempfile
from collections.abc import Iterator
from typing import IO

import numpy as np

from cosodrt.io import cache
from cosodrt.runtime.protocols import Array, Device
from cosodrt.runtime.tensors import Encoded

DEVICE_BYTES = 256 << 20
HOST_BYTES = 768 << 20
SPARE_BYTES = 128 << 20


class Store:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._batches: list[Encoded] = []  # An array that is on disk is replaced by its position in the file.
        self._bytes = 0
        self.spare_bytes = SPARE_BYTES
        """How much more the group may hold of what could be made again, and so is not worth moving to disk."""
        self._file: IO[bytes] | None = None

    def add(self, encoded: Encoded) -> None:
        self._batches.append(encoded.converted(self.put))

    def put(self, tensor: Array) -> Array | int:
        """Keep an array, and return what `get` takes. The caller holds `device.working()`."""
        self._bytes += tensor.nbytes
        if self._bytes <= DEVICE_BYTES:
            return tensor
        tensor = self._device.download(tensor)
        if self._bytes <= DEVICE_BYTES + HOST_BYTES:
            return tensor
        if self._file is None:
            # The file has no name, so even a killed process leaves nothing. /tmp is avoided, as it may be in memory.
            self._file = tempfile.TemporaryFile(dir=cache.scratch_folder())  # noqa: SIM115
        position = self._file.seek(0, 2)
        np.save(self._file, tensor)
        return position

    def get(self, kept: Array | int) -> Array:
        """Return an array that was put here. It may be on the host."""
        if isinstance(kept, int):
            assert self._file is not None
            self._file.seek(kept)
            kept = np.load(self._file)
        return kept

    def on_device(self, kept: Array | int) -> Array:
        """Return an array that was put here, on the device."""
        return self._device.xp.asarray(self.get(kept))

    def batch(self, index: int) -> Encoded:
        """Return one of the batches that were added, on the device."""
        return self._batches[index].converted(self.on_device)

    def descriptors(self) -> Iterator[tuple[Array, Array]]:
        """Go through the batches, and bring only what the PCA needs to the device."""
        return ((self.on_device(batch.descriptors), self.on_device(batch.saliency)) for batch in self._batches)

    def close(self) -> None:
        self._batches.clear()
        if self._file:
            self._file.close()
