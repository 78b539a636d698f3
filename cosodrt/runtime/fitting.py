"""Fitting a state when the user says which object is meant, or which objects are not."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any

import numpy as np
from msgspec.structs import replace

from cosodrt.errors import InputError
from cosodrt.runtime import pointers
from cosodrt.runtime.detail.canvas import separate_things
from cosodrt.runtime.detail.views import Picture
from cosodrt.runtime.devices.cpu import downscale_frame
from cosodrt.runtime.frames import Frame
from cosodrt.runtime.originals import read_originals
from cosodrt.runtime.pointing import Pointing
from cosodrt.runtime.predictions import Observer
from cosodrt.runtime.protocols import Array, Axis
from cosodrt.runtime.state import GroupState
from cosodrt.runtime.store import Store

if TYPE_CHECKING:
    from cosodrt.runtime.pipeline import ChannelOrder, Pipeline

MAX_UNWANTED = 32


@dataclasses.dataclass(frozen=True)
class Hints:
    """What a user says about the object. The fields are the arguments of `Pipeline.fit`."""

    masks: Sequence[object] | None = None
    box: object = None
    point: object = None
    avoid: Iterable[object] | None = None

    def __post_init__(self) -> None:
        if len(given := [name for name in ("masks", "box", "point") if getattr(self, name) is not None]) > 1:
            raise InputError(f"Got {' and '.join(given)}; expected one way to point the object out. Keep one.")
        for value, kind in ((self.box, pointers.BOX), (self.point, pointers.POINT)):
            if value is not None:
                pointers.coordinates(value, *kind)
        if self.masks is not None and (not isinstance(self.masks, Sequence) or isinstance(self.masks, str)):
            raise InputError(
                f"The masks are one {type(self.masks).__name__}; expected a list, in the order of the frames. "
                "For a single mask, pass [mask]."
            )
        if isinstance(self.avoid, list | tuple) and not self.avoid:
            object.__setattr__(self, "avoid", None)

    def __bool__(self) -> bool:
        return self.avoid is not None or bool(self.pointed_at())

    def pointed_at(self) -> set[int]:
        """Return the indices of the frames in which the object is pointed out."""
        if self.box is not None or self.point is not None:
            return {0}
        return {index for index, mask in enumerate(self.masks or ()) if mask is not None}

    def mask_of(self, frame: Frame, picture: Picture, pointing: Pointing) -> np.ndarray:
        if self.box is not None:
            return pointing.mask_in_box(picture, pointers.checked_box(self.box, frame.size, frame.name))
        if self.point is not None:
            return pointing.mask_at_point(picture, pointers.checked_point(self.point, frame.size, frame.name))
        assert self.masks is not None
        return pointers.checked_mask(self.masks[frame.index], frame.size, frame.name)


def _unwanted_axes(
    pipeline: "Pipeline", pointing: Pointing, frames: Any, channel_order: "ChannelOrder", observer: Observer
) -> list[Axis]:
    axes: list[Axis] = []
    if frames is None:
        return axes
    uncounted = Observer(observer.warn, skip=observer.skip)
    for batch, encoded in pipeline.iter_encoded(frames, channel_order=channel_order, observer=uncounted):
        if len(axes) + len(batch) > MAX_UNWANTED:
            raise InputError(
                f"There are more than {MAX_UNWANTED} photographs to avoid, which is the limit. Give fewer."
            )
        with pipeline.stages.device.working():
            axes += pointing.salient_axes(encoded)
    return axes


def fit_with_hints(
    pipeline: "Pipeline", frames: Iterable[object], hints: Hints, channel_order: "ChannelOrder", observer: Observer
) -> GroupState:
    """Return the state of the object that the hints describe. Frames without a hint add their views of that object."""
    stages, device = pipeline.stages, pipeline.stages.device
    if not stages.method.has_head:
        raise InputError(f"{pipeline.model} finds only a group's common object. To point one out, use coeg-dino.")
    pointing, pointed_at, seen = Pointing(stages), hints.pointed_at(), set()
    unwanted = _unwanted_axes(pipeline, pointing, hints.avoid, channel_order, observer)
    with closing(Store(device)) as store:
        described, unmasked, individual = [], 0, bool(pointed_at)
        for batch, encoded in pipeline.iter_encoded(frames, channel_order=channel_order, observer=observer):
            seen |= {frame.index for frame in batch}
            for frame in (frame for frame in batch if frame.index in pointed_at):
                (picture,) = read_originals(pipeline.reader, channel_order == "bgr", [frame])
                with device.working(), device.uploaded([picture.pixels]) as (pixels,):
                    picture = picture._replace(pixels=pixels)
                    chunks = pointing.describe(picture, mask := hints.mask_of(frame, picture, pointing))
                    individual &= separate_things(downscale_frame(mask, stages.method.size))[0] <= 1
                    described += [tuple(map(store.put, chunk)) for chunk in chunks]
            if rows := [row for row, frame in enumerate(batch) if frame.index not in pointed_at]:
                with device.working():
                    store.add(encoded.rows(device.xp.asarray(rows)))
                unmasked += 1
        if missing := pointed_at - seen:
            index = min(missing)
            name = frames[index] if isinstance(frames, Sequence) and index < len(frames) else f"frame {index}"
            raise InputError(
                f"The object is pointed out in {name}, which is missing or unreadable. "
                "Give a readable photograph for each mask, box or point."
            )

        def masked() -> Iterator[tuple[Array, Array]]:
            return ((store.on_device(rows), store.on_device(weights)) for rows, weights in described)

        with device.working():
            if described:
                first = pointing.axis_of(masked)
                weights = [pointing.weights_along(store.batch(index), first, unwanted) for index in range(unmasked)]
                axis = pointing.axis_of(
                    lambda: itertools.chain(
                        masked(), zip((rows for rows, _ in store.descriptors()), weights, strict=True)
                    )
                )
            else:
                axis = pointing.common_axis(store.descriptors, unwanted)
            directions = device.xp.stack([one.direction for one in unwanted]) if unwanted else None
            state = GroupState.of(axis, stages.method, len(seen), device, directions)
    return replace(state, individual=individual)
