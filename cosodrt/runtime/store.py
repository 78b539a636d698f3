"""Keeps what encode gave until decode needs it: on the device, then in host memory, then on disk."""

import tempfile
from collections.abc import Iterator, Mapping
from typing import IO

import numpy as np

from cosodrt.io import cache
from cosodrt.runtime.protocols import Array, Device, Tensors

DEVICE_BYTES = 256 << 20
HOST_BYTES = 768 << 20


class Store:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._chunks: list[dict[str, Array | int]] = []  # an int is a place in the file
        self._bytes = 0
        self._file: IO[bytes] | None = None

    def add(self, tensors: Mapping[str, Array]) -> None:
        self._bytes += sum(tensor.nbytes for tensor in tensors.values())
        self._chunks.append({name: self._put(tensor) for name, tensor in tensors.items()})

    def _put(self, tensor: Array) -> Array | int:
        if self._bytes <= DEVICE_BYTES:
            return tensor
        tensor = self._device.download(tensor)
        if self._bytes <= DEVICE_BYTES + HOST_BYTES:
            return tensor
        if self._file is None:  # nameless, so not even a kill leaves it behind; /tmp may be memory
            self._file = tempfile.TemporaryFile(dir=cache.scratch_folder())  # noqa: SIM115
        place = self._file.seek(0, 2)
        np.save(self._file, tensor)
        return place

    def _get(self, kept: Array | int) -> Array:
        if isinstance(kept, int):
            assert self._file is not None
            self._file.seek(kept)
            kept = np.load(self._file)
        return self._device.xp.asarray(kept)

    def chunk(self, index: int) -> Tensors:
        return {name: self._get(kept) for name, kept in self._chunks[index].items()}

    def descriptors(self) -> Iterator[tuple[Array, Array]]:
        """A pass over what fit needs."""
        return ((self._get(chunk["descriptors"]), self._get(chunk["weights"])) for chunk in self._chunks)

    def close(self) -> None:
        self._chunks.clear()
        if self._file:
            self._file.close()
