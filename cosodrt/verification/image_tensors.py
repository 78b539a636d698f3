"""One image's tensors at every stage, as they are compared and as a saved reference stores them."""

import io
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cosodrt.runtime.protocols import Array, Axis, Tensors
from cosodrt.runtime.stages import Stages
from cosodrt.runtime.tensors import Decoded

_PREFIX = "network."
"""In a file, this marks a network's tensor whose name is also that of a field below."""
_FIELDS = ("map", "attention", "gate", "axis")


def write_tensors(path: Path, tensors: Mapping[str, np.ndarray]) -> None:
    with path.open("wb") as file:
        np.savez(file, **tensors)  # type: ignore[arg-type]


def read_tensors(path: Path) -> dict[str, np.ndarray]:
    return dict(np.load(io.BytesIO(path.read_bytes()), allow_pickle=False))


@dataclass(frozen=True)
class ImageTensors:
    """All arrays are on the host, and have no batch axis. Those that the model or the image lacks are None."""

    networks: Tensors
    """The inputs and outputs of the networks, by name."""
    map: Array
    attention: Array = None
    gate: Array = None
    axis: Array = None
    """The direction of the group's axis, if the image has a group."""

    @classmethod
    def of_batch(cls, stages: Stages, decoded: Decoded, axis: Axis | None) -> list["ImageTensors"]:
        """Download a decoded batch, and return the tensors of each of its images."""
        download, count = stages.device.download, len(decoded.map)
        networks = {name: download(tensor) for name, tensor in stages.by_name(decoded).items()}
        maps, attention, gates = (
            [None] * count if part is None else list(download(part))
            for part in (decoded.map, decoded.attention, decoded.gate)
        )
        direction = None if axis is None else download(axis.direction)
        return [
            cls(
                {name: tensor[index] for name, tensor in networks.items()},
                maps[index],
                attention[index],
                gates[index],
                direction,
            )
            for index in range(count)
        ]

    def save(self, path: Path) -> None:
        own = {name: array for name in _FIELDS if (array := getattr(self, name)) is not None}
        networks = {_PREFIX * (name in _FIELDS) + name: tensor for name, tensor in self.networks.items()}
        write_tensors(path, networks | own)

    @classmethod
    def load(cls, path: Path) -> "ImageTensors":
        stored = read_tensors(path)
        networks = stored | {name.removeprefix(_PREFIX): stored[name] for name in stored if name.startswith(_PREFIX)}
        return cls(networks, **{name: stored[name] for name in _FIELDS if name in stored})
