"""The pipeline, which takes a caller's frames through the stages in batches, and returns their maps."""

import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from contextlib import closing
from dataclasses import dataclass
from typing import Literal

import numpy as np

from cosodrt.bundle.contract import Role
from cosodrt.errors import InputError, NumericalError
from cosodrt.runtime import frames as reading
from cosodrt.runtime.file_reader import FileReader
from cosodrt.runtime.frames import Frame
from cosodrt.runtime.presence import presence_of, strength_of
from cosodrt.runtime.protocols import Array, Axis
from cosodrt.runtime.stages import Report, Stages, group_too_large
from cosodrt.runtime.state import GroupState
from cosodrt.runtime.store import Store

logger = logging.getLogger(__name__)
ChannelOrder = Literal["rgb", "bgr"]
_Flagged = tuple[list[Frame], Array]  # This is a batch, and which of its frames gave finite outputs.
_Collect = Callable[[], list["Prediction"]]  # This waits for a batch that has been queued.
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
    """The H×W uint8 map, at the frame's size. It is on the GPU if the frame was."""
    empty: bool
    """Whether less than 0.5 % of the map is marked."""
    presence: float | None
    """How surely the image holds the group's object, from 0 to 1. It is None for models that cannot tell."""
    ambiguous: bool
    """Whether the group has two objects that are about equally common."""


class Maps(list[Array]):
    """A list with one map for each frame. `empty`, `presence` and `ambiguous` are those of `Prediction`."""

    def __init__(self, predictions: Sequence[Prediction] = ()) -> None:
        super().__init__(prediction.map for prediction in predictions)
        self.empty = [prediction.empty for prediction in predictions]
        self.presence = [prediction.presence for prediction in predictions]
        self.ambiguous = any(prediction.ambiguous for prediction in predictions)


@dataclass(frozen=True)
class Observer:
    """Callbacks that follow one call. By default, warnings are logged, and an unreadable file fails the group."""

    warn: Callable[[str], None] = logger.warning
    encoded: Callable[[int], None] = lambda count: None
    """Called with the length of each batch that has been encoded."""
    skip: Callable[[InputError], None] | None = None
    """If set, unreadable files are passed to it and left out."""


QUIET = Observer(warn=lambda message: None)
"""An observer that does not warn about a lone image or an ambiguous group."""


class Pipeline:
    """A loaded model. Get one from `cosodrt.load`. Several threads may call it."""

    def __init__(
        self,
        stages: Stages,
        backend: str,
        precision: str,
        max_batch: int,
        reader: FileReader | None = None,
        detail: str = "off",
    ) -> None:
        self.detail = detail
        self.stages, self.backend, self.precision, self.max_batch = stages, backend, precision, max_batch
        self.model, self.size, self.device = stages.method.model, stages.method.size, stages.device.name
        self.reader = reader or FileReader(self.size)
        self.uses_graphs = all(runner.can_be_recorded for runner in stages.runners.values())
        """Whether a call on one batch is replayed as one CUDA graph."""
        self._identity = object()  # It tells this pipeline's CUDA graphs from others on the same device.
        self._state: GroupState | None = None
        self._state_axes: dict[int, Axis] = {}  # One for each length, so a damaged state spoils no later one.

    def __str__(self) -> str:
        size = f"{self.size[0]}x{self.size[1]}"
        return f"{self.model} at {size}: back end {self.backend}, device {self.device}, precision {self.precision}"

    def with_stages(self, stages: Stages) -> "Pipeline":
        """Return a pipeline that runs other stages without CUDA graphs, so that they can wait for the device."""
        twin = Pipeline(stages, self.backend, self.precision, self.max_batch, self.reader, self.detail)
        twin.uses_graphs = False
        return twin

    def summary(self) -> dict[str, object]:
        """Return the model, size, back end, device and precision, for JSON."""
        return {name: getattr(self, name) for name in ("model", "size", "backend", "device", "precision")}

    def check_group_size(self, count: int) -> None:
        """Refuse a group of `count` images if the model takes its whole group in one batch, and that is too many."""
        if self.stages.takes_whole_group and count > self.max_batch:
            raise group_too_large(count, self.max_batch)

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

        Returns:
            The maps in the frames' order, each at its frame's size, and on the GPU if its frame was.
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
        """Do what `predict` does, but give one `Prediction` at a time, for groups that do not fit in memory.

        It takes the arguments of `predict`, and an `observer` that is told of warnings and progress.
        """
        if state is not None:
            if not isinstance(state, GroupState):
                raise InputError(f"The state is a {type(state).__name__}; expected one from fit or GroupState.load.")
            if state is not self._state:
                state.check(self.stages.method)
        batches = self._read(frames, channel_order, priors, observer)
        bgr = channel_order == "bgr"
        if state is not None or self.stages.method.grouping is None:
            for batch in batches:
                yield from self._run_batch(batch, bgr, observer, state)()
            return
        first = list(itertools.islice(batches, 2))
        if len(first) == 1:
            collects: Iterable[_Collect] = [self._run_batch(first[0], bgr, observer, fit=len(first[0]) > 1)]
        else:
            collects = self._run_group(itertools.chain(first, batches), bgr, observer)
        if len(first) == len(first[0]) == 1:
            observer.warn(_LONE)
        for index, collect in enumerate(collects):
            predictions = collect()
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
        """Learn the frames' common object, so that `predict(..., state=state)` finds it in other frames.

        It takes the arguments of `iter_predict`, and returns a state of a few kB, which can be saved.
        """
        method, device = self.stages.method, self.stages.device
        if self.stages.takes_whole_group:
            raise InputError(f"{self.model} is one graph, which gives no state. Fit with a model's name or a bundle.")
        if method.grouping is None:
            raise InputError(f"{self.model} looks at single images, so it has nothing to fit. Use a group model.")
        with closing(Store(device)) as store:
            batches = self._read(frames, channel_order, priors, observer)
            group, axis = self._fit_group(batches, channel_order == "bgr", observer, store)
        with device.working():
            self._check_finite(group)
            state = GroupState.of(axis, method, sum(len(batch) for batch, _ in group), device)
        if state.ambiguous:
            observer.warn(_AMBIGUOUS)
        return state

    def _read(
        self, frames: Iterable[object], channel_order: str, priors: Sequence[object] | None, observer: Observer
    ) -> Iterator[list[Frame]]:
        """Check the caller's frames, and gather them into batches."""
        device = self.stages.device
        if channel_order not in ("rgb", "bgr"):
            raise InputError(f"channel_order is {channel_order!r}; expected 'rgb' or 'bgr'.")
        if priors is not None:
            if not self.stages.method.has_gate:
                raise InputError(f"{self.model} takes no prior maps. Use coegnet or coegnet-slim.")
            priors = list(priors)
            frames = reading.one_for_each(frames, priors)
        if isinstance(frames, Sized) and observer.skip is None:
            self.check_group_size(len(frames))
        batch: list[Frame] = []
        read = reading.read_frames(frames, self.reader, device, 4 * self.max_batch, observer.skip)
        for batch in self._batches(read):
            if priors is not None:
                for frame in batch:
                    frame.prior = self.reader.read_prior(priors[frame.index], frame.name)
            yield batch
        if not batch:
            raise InputError("The group has no readable frames; expected at least one.")

    def _batches(self, frames: Iterable[Frame]) -> Iterable[list[Frame]]:
        if not self.stages.takes_whole_group:
            return reading.batches(frames, self.max_batch)
        group = list(itertools.islice(frames, self.max_batch + 1))
        if len(group) > self.max_batch:
            raise group_too_large(f"at least {len(group)}", self.max_batch)
        return [group] if group else []

    def _priors(self, batch: list[Frame]) -> Array | None:
        """Return the batch's ready-made priors on the device, if it has any."""
        if batch[0].prior is None:
            return None
        logits = self.stages.device.xp.asarray(np.stack([frame.prior for frame in batch]))
        for frame in batch:
            frame.prior = None
        return logits

    def _axis_of(self, state: GroupState) -> Axis:
        """Return the state's axis in arrays that keep their addresses when the state changes, as CUDA graphs need."""
        if state is not self._state:
            xp, self._state = self.stages.device.xp, None
            given = [None if part is None else xp.array(part, np.float32) for part in state.axis(self.stages.device)]
            for kept, part in zip(self._state_axes.setdefault(state.length, Axis(*given)), given, strict=True):
                if kept is not None:
                    kept[...] = part
            self._state = state
        return self._state_axes[state.length]

    def _run_batch(
        self, batch: list[Frame], bgr: bool, observer: Observer, state: GroupState | None = None, fit: bool = False
    ) -> _Collect:
        """Queue all stages for one batch. With `fit`, the batch is the whole group, and gives the axis."""
        stages, device = self.stages, self.stages.device
        with device.working():
            image = device.buffer(stages.image_name, (self.max_batch, *self.size, 3), "uint8")[: len(batch)]
            reading.to_image(batch, image, device, bgr)
            priors, given_axis = self._priors(batch), None if state is None else self._axis_of(state)

            def work() -> tuple[Array, Array]:
                encoded = stages.encode(image, priors)
                if state is not None:
                    state.check_length(encoded.descriptors)
                axis = stages.fit_batch(encoded) if fit else given_axis
                decoded = stages.decode(encoded, axis)
                return decoded.map, stages.report(decoded, axis)

            if self.uses_graphs and priors is None:
                maps, report = device.replay((self._identity, len(batch), fit, state and state.length), work)
            else:
                maps, report = work()
            collect = self._deliver(batch, maps, report)
        observer.encoded(len(batch))
        return collect

    def _fit_group(
        self, batches: Iterable[list[Frame]], bgr: bool, observer: Observer, store: Store
    ) -> tuple[list[_Flagged], Axis]:
        """Encode every batch into the store, and find the group's axis."""
        stages, device, group = self.stages, self.stages.device, []
        for batch in batches:
            with device.working():
                image = device.xp.empty((len(batch), *self.size, 3), np.uint8)
                reading.to_image(batch, image, device, bgr)
                store.add(encoded := stages.encode(image, self._priors(batch)))
            group.append((batch, encoded.finite))
            observer.encoded(len(batch))
        with device.working():
            return group, stages.fit(store.descriptors)

    def _run_group(self, batches: Iterable[list[Frame]], bgr: bool, observer: Observer) -> Iterator[_Collect]:
        """Run a group of several batches. The device decodes the next batch while the caller takes this one."""
        stages, device = self.stages, self.stages.device
        with closing(Store(device)) as store:
            group, axis = self._fit_group(batches, bgr, observer, store)
            with device.working():
                self._check_finite(group)  # One bad image spoils the axis, and so the maps of all batches.
            queued: list[_Collect] = []
            for index, (batch, _) in enumerate(group):
                with device.working():
                    decoded = stages.decode(store.batch(index), axis)
                    queued.append(self._deliver(batch, decoded.map, stages.report(decoded, axis)))
                if index:
                    yield queued.pop(0)
            yield queued.pop()

    def _deliver(self, batch: list[Frame], small_maps: Array, rows: Array) -> _Collect:
        sizes, on_gpu = [frame.size for frame in batch], [frame.on_gpu for frame in batch]
        delivered = self.stages.device.deliver(small_maps, sizes, on_gpu, rows)

        def collect() -> list[Prediction]:
            maps, rows = delivered()
            report = Report(*rows.tolist())
            if not all(report.finite):
                self._check_finite([(batch, np.array(report.finite))])
            ambiguous = bool(report.ambiguous[0])
            return [
                Prediction(
                    frame.index, saliency, strength_of(area, self.size[0] * self.size[1]) < 1, presence, ambiguous
                )
                for frame, saliency, area, presence in zip(
                    batch, maps, report.evidence, self._presence(report), strict=True
                )
            ]

        return collect

    def _presence(self, report: Report) -> list[float | None]:
        if self.stages.method.has_head:
            return presence_of(
                np, strength_of(np.array(report.evidence), self.size[0] * self.size[1]), np.array(report.closeness)
            ).tolist()
        return report.closeness if Role.PRESENCE in self.stages.roles.values() else [None] * len(report.evidence)

    def _check_finite(self, batches: Iterable[_Flagged]) -> None:
        for batch, flags in batches:
            for frame, finite in zip(batch, flags.tolist(), strict=True):
                if not finite:
                    remedy = "Check the weights" if self.precision == "fp32" else "Use --precision fp32"
                    raise NumericalError(f"{frame.name} made the network give NaN or infinity. {remedy}.")


def predict_quietly(pipeline: Pipeline, frames: Iterable[object], state: GroupState | None = None) -> list[Prediction]:
    """Predict without warning that the group is ambiguous or has one image, for callers that run it many times."""
    return list(pipeline.iter_predict(frames, state=state, observer=QUIET))
