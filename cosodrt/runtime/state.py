"""What was learnt from a group, small enough to send to another machine."""

import itertools
import os
from collections.abc import Iterable
from pathlib import Path

import msgspec
import numpy as np
from msgspec.structs import asdict

from cosodrt.bundle.manifest import Method
from cosodrt.errors import InputError
from cosodrt.io.files import write_atomically
from cosodrt.masks import normalise_name
from cosodrt.runtime.protocols import Array, Axis, Device

_FORMAT = 2
"""The newest format. A state with nothing unwanted is saved in format 1, which earlier releases read too."""
_UNWANTED_LENGTH = 0.9
"""Unwanted axes are shortened to this, so that a doubtful object stays with the one that is wanted."""
_MAX_BYTES = 1 << 20
_FLOAT_BYTES = 4
_FIT_AGAIN = "Copy the file again, or run `cosodrt fit` again."


class GroupState(msgspec.Struct, frozen=True, kw_only=True):
    """A group's axis, as `Pipeline.fit` returns it. Only a pipeline with the same model and weights takes it."""

    format: int = 1
    model: str
    fingerprint: str
    images: int
    ambiguous: bool
    typical: float
    direction: bytes
    """The axis as little-endian float32 values. `centre` has the same form."""
    centre: bytes | None
    unwanted: bytes | None = None
    """The axes of objects that must not be marked, one after another."""
    individual: bool = False
    """Whether one particular thing was pointed out. In a video, others of its kind are then left out."""

    def __repr__(self) -> str:
        return f"<GroupState of {self.images} images for {self.model}>"

    @property
    def length(self) -> int:
        """How many values the axis has."""
        return len(self.direction) // _FLOAT_BYTES

    @classmethod
    def of(cls, axis: Axis, method: Method, images: int, device: Device, unwanted: Array = None) -> "GroupState":
        def pack(vector: Array) -> bytes:
            return device.download(vector).astype("<f4").tobytes()

        return cls(
            format=1 if unwanted is None else _FORMAT,
            model=method.model,
            fingerprint=method.fingerprint,
            images=images,
            ambiguous=images > 1 and bool(axis.ambiguous),
            typical=float(axis.typical),
            direction=pack(axis.direction),
            centre=None if axis.centre is None else pack(axis.centre),
            unwanted=None if unwanted is None else pack(unwanted),
        )

    def check(self, method: Method, title: str = "The state") -> None:
        """Refuse a state that was fitted with another model or other weights."""
        if not method.takes_states_of(self.fingerprint):
            raise InputError(
                f"{title} was fitted with {self.model} (weights {self.fingerprint[:12]}), but this is "
                f"{method.model} (weights {method.fingerprint[:12]}). Use that model, or fit again with this one."
            )
        if method.grouping and method.grouping.centre != (self.centre is not None):
            fault = "lacks the centre that {} needs" if self.centre is None else "has a centre, and {} uses none"
            raise InputError(f"{title} is damaged: it {fault.format(self.model)}. {_FIT_AGAIN}")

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

    def unwanted_axes(self, device: Device) -> list[Axis]:
        """Return the axes of the objects that must not be marked."""
        own = self.axis(device)
        return [own._replace(direction=device.xp.asarray(_UNWANTED_LENGTH * row)) for row in self._unwanted_rows()]

    def _unwanted_rows(self) -> np.ndarray:
        return np.frombuffer(self.unwanted or b"", "<f4").reshape(-1, max(self.length, 1))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the state to a JSON file of a few kB, which appears whole or not at all."""
        fields = {
            name: value for name, value in asdict(self).items() if value or name not in ("unwanted", "individual")
        }
        write_atomically(Path(path), msgspec.json.format(msgspec.json.encode(fields)) + b"\n")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "GroupState":
        """Return the state in a file from `save` or `cosodrt fit`. Any other file raises an InputError."""
        try:
            with Path(path).open("rb") as file:
                state = msgspec.json.decode(file.read(_MAX_BYTES).decode("utf-8-sig"), type=cls)
            if state.format > _FORMAT:
                raise ValueError(f"its format is {state.format}, and this cosodrt reads up to {_FORMAT}")
            for length in map(np.linalg.norm, [np.frombuffer(state.direction, "<f4"), *state._unwanted_rows()]):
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


def load_named(paths: Iterable[str | os.PathLike[str]]) -> dict[str, GroupState]:
    """Return the states in files, by the files' stems. States with one name, or of different models, are refused."""
    files: dict[str, Path] = {}
    for path in map(Path, paths):
        if (other := files.setdefault(normalise_name(path.stem), path)) is not path:
            raise InputError(
                f"The states {other} and {path} both give an object the name '{path.stem}'; expected a name of its "
                "own for each. Rename one of the files, or leave it out."
            )
    states = {path: GroupState.load(path) for path in files.values()}
    for (path, state), (other_path, other_state) in itertools.pairwise(states.items()):
        if state.model != other_state.model:
            raise InputError(
                f"The state {path} is of {state.model}, and {other_path} of {other_state.model}; expected states of "
                "the same model and weights. Fit one of them again."
            )
    return {path.stem: state for path, state in states.items()}


def named_if_several(states: dict[str, GroupState]) -> GroupState | dict[str, GroupState] | None:
    """Return several states as they are, and a single one without its name, so that its results carry no name."""
    return states if len(states) > 1 else next(iter(states.values()), None)
