"""From a caller's frames to their maps."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from cosodrt.errors import InputError, NumericalError
from cosodrt.runtime import frames as reading
from cosodrt.runtime.file_reader import FileReader
from cosodrt.runtime.frames import Frame
from cosodrt.runtime.protocols import Array, Axis, Tensors
from cosodrt.runtime.stages import EMPTY_SHARE, Stages, presence
from cosodrt.runtime.state import GroupState
from cosodrt.runtime.store import Store

logger = logging.getLogger(__name__)
ChannelOrder = Literal["rgb", "bgr"]
_Flagged = tuple[list[Frame], Array]  # a batch, and which of its frames gave finite outputs
_FOR_PRESENCE = ("marked", "attention", "weights")
_LONE = "A group of one image has nothing to compare with, so its map is the prior alone: all that is salient."
_AMBIGUOUS = (
    "The group is ambiguous: two objects are about equally common, and the maps may mark either. "
    "Add images that show only the one you want."
)


@dataclass(frozen=True)
class Prediction:
    index: int
    """The frame's place in the input."""
    map: Array
    """H×W uint8 at the frame's size; on the GPU if the frame was."""
    empty: bool
    presence: float | None
    """From 0 to 1: how surely the image holds the group's object. None for models that cannot tell."""
    ambiguous: bool
    """Whether the group has two objects that are about equally common."""


class Maps(list[Array]):
    """One map for each frame, with what else was learnt."""

    def __init__(self, predictions: Sequence[Prediction] = ()) -> None:
        super().__init__(prediction.map for prediction in predictions)
        self.empty = [prediction.empty for prediction in predictions]
        self.presence = [prediction.presence for prediction in predictions]
        self.ambiguous = any(prediction.ambiguous for prediction in predictions)


@dataclass(frozen=True)
class Observer:
    """Follows one call. The default logs warnings, and lets an unreadable file fail the group."""

    warn: Callable[[str], None] = logger.warning
    encoded: Callable[[int], None] = lambda count: None
    """Called with the length of each batch that has been encoded."""
    skip: Callable[[InputError], None] | None = None
    """If set, unreadable files are passed to it and left out."""


QUIET = Observer(warn=lambda message: None)
"""For callers to whom a lone image or an ambiguous group is beside the point."""


class Pipeline:
    """A loaded model. Get one from `cosodrt.load`. Several threads may call it."""

    def __init__(
        self, stages: Stages, backend: str, precision: str, max_batch: int, reader: FileReader | None = None
    ) -> None:
        self.stages, self.backend, self.precision, self.max_batch = stages, backend, precision, max_batch
        self.model, self.size, self.device = stages.method.model, stages.method.size, stages.device.name
        self.reader = reader or FileReader(self.size)

    def __str__(self) -> str:
        size = f"{self.size[0]}x{self.size[1]}"
        return f"{self.model} at {size}: back end {self.backend}, device {self.device}, precision {self.precision}"

    def summary(self) -> dict[str, object]:
        """What runs, for JSON."""
        return {name: getattr(self, name) for name in ("model", "size", "backend", "device", "precision")}

    def predict(
        self,
        frames: Iterable[object],
        *,
        channel_order: ChannelOrder = "rgb",
        state: GroupState | None = None,
        priors: Sequence[object] | None = None,
    ) -> Maps:
        """Mark the object that the frames have in common: one H×W uint8 map each, which the caller owns.

        Args:
            frames: Paths, or H×W×3 uint8 arrays of any sizes, on the host or the GPU.
            channel_order: Of the arrays; "bgr" for OpenCV's.
            state: From `fit`. Marks that group's object, in each frame on its own.
            priors: For CoEG-Net: a ready-made saliency map for each frame, as a path or H×W uint8 array.
        """
        return Maps(list(self.iter_predict(frames, channel_order=channel_order, state=state, priors=priors)))

    def iter_predict(
        self,
        frames: Iterable[object],
        *,
        channel_order: ChannelOrder = "rgb",
        state: GroupState | None = None,
        priors: Sequence[object] | None = None,
        observer: Observer = Observer(),
    ) -> Iterator[Prediction]:
        """`predict`, one frame at a time, for groups whose frames or maps do not fit in memory."""
        device, axis = self.stages.device, None
        if state is not None:
            if not isinstance(state, GroupState):
                raise InputError(f"The state is a {type(state).__name__}; expected one from fit or GroupState.load.")
            state.check(self.stages.method)
            with device.working():
                axis = state.axis(device)
        encoded = self._encode(frames, channel_order, priors, observer)
        if state is not None or self.stages.method.grouping is None:
            for batch, tensors in encoded:
                if state is not None:
                    state.check_length(tensors["descriptors"])
                yield from self._decode(batch, tensors, axis)()
            return
        with closing(Store(device)) as store:
            group = self._keep(encoded, store)
            if sum(len(batch) for batch, _ in group) == 1:
                observer.warn(_LONE)
            else:
                axis = self._fit(store)

            def queue(index: int) -> Callable[[], list[Prediction]]:
                with device.working():
                    tensors = store.chunk(index)
                return self._decode(group[index][0], tensors, axis, () if index else group)

            collect = queue(0)
            for index in range(len(group)):
                waiting = collect
                if index + 1 < len(group):  # the device decodes it while the caller takes this batch
                    collect = queue(index + 1)
                predictions = waiting()
                if index == 0 and predictions[0].ambiguous:
                    observer.warn(_AMBIGUOUS)
                yield from predictions

    def fit(
        self,
        frames: Iterable[object],
        *,
        channel_order: ChannelOrder = "rgb",
        priors: Sequence[object] | None = None,
        observer: Observer = Observer(),
    ) -> GroupState:
        """Learn the frames' common object, so that `predict(..., state=state)` finds it in other frames."""
        method, device = self.stages.method, self.stages.device
        if method.grouping is None:
            raise InputError(f"{self.model} looks at single images, so it has nothing to fit. Use a group model.")
        with closing(Store(device)) as store:
            group = self._keep(self._encode(frames, channel_order, priors, observer), store)
            axis = self._fit(store)
        with device.working():
            self._check_finite(group)
            state = GroupState.of(axis, method, sum(len(batch) for batch, _ in group), device)
        if state.ambiguous:
            observer.warn(_AMBIGUOUS)
        return state

    def _encode(
        self,
        frames: Iterable[object],
        channel_order: str,
        priors: Sequence[object] | None,
        observer: Observer,
    ) -> Iterator[tuple[list[Frame], Tensors]]:
        device, grouping = self.stages.device, self.stages.method.grouping
        if channel_order not in ("rgb", "bgr"):
            raise InputError(f"channel_order is {channel_order!r}; expected 'rgb' or 'bgr'.")
        if priors is not None:
            if grouping is None or grouping.decoder != "gate":
                raise InputError(f"{self.model} takes no prior maps. Use coegnet or coegnet-slim.")
            priors = list(priors)
            frames = reading.one_for_each(frames, priors)
        batch: list[Frame] = []
        read = reading.read_frames(frames, self.reader, device, 4 * self.max_batch, observer.skip)
        for batch in reading.batches(read, self.max_batch):
            logits = None
            if priors is not None:
                logits = np.stack([self.reader.read_prior(priors[frame.index], frame.name) for frame in batch])
            with device.working():
                image = reading.to_image(batch, self.size, device, channel_order == "bgr")
                tensors = self.stages.encode(image, None if logits is None else device.xp.asarray(logits))
            observer.encoded(len(batch))
            yield batch, tensors
        if not batch:
            raise InputError("The group has no readable frames; expected at least one.")

    def _keep(self, encoded: Iterable[tuple[list[Frame], Tensors]], store: Store) -> list[_Flagged]:
        group = []
        for batch, tensors in encoded:
            with self.stages.device.working():
                store.add(tensors)
            group.append((batch, tensors["finite"]))
        return group

    def _fit(self, store: Store) -> Axis:
        with self.stages.device.working():
            return self.stages.fit(store.descriptors)

    def _decode(
        self, batch: list[Frame], encoded: Tensors, axis: Axis | None, unchecked: Sequence[_Flagged] = ()
    ) -> Callable[[], list[Prediction]]:
        """Queue the work. Only what is returned waits for the device, so it checks `unchecked` batches too."""
        device = self.stages.device
        with device.working():
            tensors = self.stages.decode(encoded, axis)
            maps = device.operations.enlarge(tensors["map"], [frame.size for frame in batch])
            flagged = [*unchecked, (batch, tensors["finite"])]
            wanted: dict[object, Any] = {("finite", index): flags for index, (_, flags) in enumerate(flagged)}
            wanted |= {index: maps[index] for index, frame in enumerate(batch) if not frame.on_gpu}
            wanted |= {name: tensors[name] for name in (_FOR_PRESENCE if "logit" in tensors else ["marked"])}
            wanted |= (
                {"typical": None, "ambiguous": False}
                if axis is None
                else {"typical": axis.typical, "ambiguous": axis.ambiguous}
            )
            fetched = device.fetch(wanted)

        def collect() -> list[Prediction]:
            found = fetched()
            self._check_finite((frames, found["finite", index]) for index, (frames, _) in enumerate(flagged))
            areas = found["marked"] / (self.size[0] * self.size[1])
            scores = [None] * len(batch)
            if "weights" in found:
                scores = presence(areas, found["attention"], found["weights"], found["typical"]).tolist()
            return [
                Prediction(
                    frame.index, found.get(index, maps[index]), area < EMPTY_SHARE, score, bool(found["ambiguous"])
                )
                for index, (frame, area, score) in enumerate(zip(batch, areas.tolist(), scores, strict=True))
            ]

        return collect

    def _check_finite(self, batches: Iterable[_Flagged]) -> None:
        for batch, flags in batches:
            for frame, finite in zip(batch, flags.tolist(), strict=True):
                if not finite:
                    remedy = "Check the weights" if self.precision == "fp32" else "Use --precision fp32"
                    raise NumericalError(f"{frame.name} made the network give NaN or infinity. {remedy}.")
