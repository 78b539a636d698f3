"""What was learnt from a group, small enough to send to another machine."""

import os
from pathlib import Path

import msgspec
import numpy as np

from cosodrt.bundle.manifest import Method
from cosodrt.errors import InputError
from cosodrt.io.files import write_atomically
from cosodrt.runtime.protocols import Array, Axis, Device

_FORMAT = 1
_MAX_BYTES = 1 << 20
_FLOAT_BYTES = 4
_FIT_AGAIN = "Copy the file again, or run `cosodrt fit` again."


class GroupState(msgspec.Struct, frozen=True, kw_only=True):
    """A group's axis, as `Pipeline.fit` returns it. Only a pipeline with the same model and weights takes it."""

    format: int = _FORMAT
    model: str
    fingerprint: str
    images: int
    ambiguous: bool
    typical: float
    direction: bytes
    """The axis as little-endian float32 values. `centre` has the same form."""
    centre: bytes | None

    def __repr__(self) -> str:
        return f"<GroupState of {self.images} images for {self.model}>"

    @property
    def length(self) -> int:
        """How many values the axis has."""
        return len(self.direction) // _FLOAT_BYTES

    @classmethod
    def of(cls, axis: Axis, method: Method, images: int, device: Device) -> "GroupState":
        def pack(vector: Array) -> bytes:
            return device.download(vector).astype("<f4").tobytes()

        return cls(
            model=method.model,
            fingerprint=method.fingerprint,
            images=images,
            ambiguous=images > 1 and bool(axis.ambiguous),
            typical=float(axis.typical),
            direction=pack(axis.direction),
            centre=None if axis.centre is None else pack(axis.centre),
        )

    def check(self, method: Method) -> None:
        """Refuse a state that was fitted with another model or other weights."""
        if not method.takes_states_of(self.fingerprint):
            raise InputError(
                f"The state was fitted with {self.model} (weights {self.fingerprint[:12]}), but this is "
                f"{method.model} (weights {method.fingerprint[:12]}). Use that model, or fit again with this one."
            )
        if method.grouping and method.grouping.centre != (self.centre is not None):
            fault = "lacks the centre that {} needs" if self.centre is None else "has a centre, and {} uses none"
            raise InputError(f"The state is damaged: it {fault.format(self.model)}. {_FIT_AGAIN}")

    def check_length(self, descriptors: Array) -> None:
        """Refuse an axis of another length than the descriptors, which only the networks' outputs tell."""
        if self.length != (needed := descriptors.shape[-1]):
            raise InputError(
                f"The state is damaged: its axis has {self.length} values, and {self.model} needs {needed}. "
                f"{_FIT_AGAIN}"
            )

    def axis(self, device: Device) -> Axis:
        def unpack(data: bytes) -> Array:
            return device.xp.asarray(np.frombuffer(data, "<f4"))

        centre = None if self.centre is None else unpack(self.centre)
        return Axis(unpack(self.direction), centre, self.typical, self.ambiguous)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the state to a JSON file of a few kB, which appears whole or not at all."""
        write_atomically(Path(path), msgspec.json.format(msgspec.json.encode(self)) + b"\n")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "GroupState":
        """Return the state in a file from `save` or `cosodrt fit`. Any other file raises an InputError."""
        try:
            with Path(path).open("rb") as file:
                state = msgspec.json.decode(file.read(_MAX_BYTES).decode("utf-8-sig"), type=cls)
            if state.format > _FORMAT:
                raise ValueError(f"its format is {state.format}, and this cosodrt reads up to {_FORMAT}")
            length = np.linalg.norm(np.frombuffer(state.direction, "<f4"))
            if not (abs(length - 1) < 1e-3 or length == 0):
                raise ValueError("its axis is not of unit length")
            if state.centre is not None and len(state.centre) != len(state.direction):
                raise ValueError("its centre and its axis differ in length")
            if state.centre is not None and not np.isfinite(np.frombuffer(state.centre, "<f4")).all():
                raise ValueError("its centre is not finite")
        except (OSError, ValueError, msgspec.DecodeError) as error:
            raise InputError(
                f"{path} is not a usable group state ({error}). Give a file from `cosodrt fit` or `GroupState.save`."
            ) from error
        return state
