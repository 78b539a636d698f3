"""The objects that a call looks for, with their axes on the device."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from cosodrt.bundle.manifest import Method
from cosodrt.errors import InputError
from cosodrt.runtime.protocols import Axis, Device
from cosodrt.runtime.state import GroupState

States = GroupState | Mapping[str, GroupState]
"""One object, or several by their names."""
MAX_OBJECTS = 64


class Target(NamedTuple):
    """One object to mark."""

    axis: Axis | None
    """Without an axis, all that is salient is marked."""
    rivals: tuple[Axis, ...] = ()
    """The axes of other objects, whose pixels this one does not get."""
    name: str | None = None

    def copy(self) -> "Target":
        """Return a target with arrays of its own, which later work on the device leaves as they are."""

        def copied(axis: Axis) -> Axis:
            return Axis(*(None if part is None else part.copy() for part in axis))

        return Target(self.axis and copied(self.axis), tuple(map(copied, self.rivals)), self.name)


def checked_states(given: object, method: Method) -> dict[str | None, GroupState]:
    """Return a caller's states by name, after checking them against the model. A single state has the name None."""
    if isinstance(given, GroupState):
        given.check(method)
        return {None: given}
    if not isinstance(given, Mapping):
        raise InputError(
            f"The state is a {type(given).__name__}; expected one from fit or GroupState.load, or a dict of them."
        )
    if not 1 <= len(given) <= MAX_OBJECTS:
        raise InputError(f"There are {len(given)} states; expected 1 to {MAX_OBJECTS}. Give that many in one call.")
    for name, state in given.items():
        if not (isinstance(name, str) and isinstance(state, GroupState)):
            raise InputError(
                f"The states hold {name!r}: a {type(state).__name__}; expected a name and a state from fit or "
                "GroupState.load."
            )
        state.check(method, f"The state '{name}'")
    return dict(given)


class ResidentTargets:
    """Holds the axes of states in arrays that keep their addresses when the states change, as CUDA graphs need."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._states: dict[str | None, GroupState] = {}
        self._targets: list[Target] = []
        self._slots: dict[tuple[int, int], Axis] = {}  # The key has the length, so a damaged state spoils no later one.

    def _put(self, slot: int, axis: Axis) -> Axis:
        given = [None if part is None else self._device.xp.array(part, np.float32) for part in axis]
        kept = self._slots.setdefault((slot, len(axis.direction)), Axis(*given))
        for array, part in zip(kept, given, strict=True):
            if array is not None:
                array[...] = part
        return kept

    def of(self, states: dict[str | None, GroupState]) -> Sequence[Target]:
        """Return the targets of these states. They are valid until the caller leaves `device.working()`."""
        if list(states.items()) != list(self._states.items()):
            self._states, device, slots = {}, self._device, itertools.count()
            own = [self._put(next(slots), state.axis(device)) for state in states.values()]
            self._targets = [
                Target(
                    own[index],
                    (
                        *own[:index],
                        *own[index + 1 :],
                        *(self._put(next(slots), axis) for axis in state.unwanted_axes(device)),
                    ),
                    name,
                )
                for index, (name, state) in enumerate(states.items())
            ]
            self._states = states
        return self._targets
