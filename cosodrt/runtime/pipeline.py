"""The pipeline, which takes a caller's frames through the stages in batches, and returns their maps."""

import copy
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import closing
from typing import Literal, overload

import numpy as np

from cosodrt.errors import InputError
from cosodrt.runtime import frames as reading
from cosodrt.runtime.delivery import Collect, Delivery, FirstPass
from cosodrt.runtime.detail.levels import Detail, choose_detail
from cosodrt.runtime.detail.tracking import Tracker
from cosodrt.runtime.file_reader import FileReader
from cosodrt.runtime.fitting import Hints, fit_with_hints
from cosodrt.runtime.frames import Frame
from cosodrt.runtime.originals import keep_originals, read_originals
from cosodrt.runtime.predictions import LOGGING, QUIET, Maps, Observer, Prediction
from cosodrt.runtime.protocols import Array, Axis
from cosodrt.runtime.stages import Stages, group_too_large
from cosodrt.runtime.state import GroupState
from cosodrt.runtime.store import Store
from cosodrt.runtime.targets import ResidentTargets, States, Target, checked_states
from cosodrt.runtime.tensors import Encoded

ChannelOrder = Literal["rgb", "bgr"]
_Flagged = tuple[list[Frame], Array]  # This is a batch, and which of its frames gave finite outputs.
_LONE = "A group of one image has nothing to compare with, so its map is the prior alone: all that is salient."
_AMBIGUOUS = (
    "The group is ambiguous: its images have no object in common, or two that are about equally common, and the maps "
    "may mark anything. Add images that show only the one you want, or point it out with `cosodrt fit`."
)


class Pipeline:
    """A loaded model. Get one from `cosodrt.load`. Several threads may call it."""

    def __init__(
        self,
        stages: Stages,
        backend: str,
        precision: str,
        max_batch: int,
        reader: FileReader | None = None,
        detail: Detail = "off",
    ) -> None:
        self.stages, self.backend, self.precision, self.max_batch = stages, backend, precision, max_batch
        self.model, self.size, self.device = stages.method.model, stages.method.size, stages.device.name
        self.reader, self.detail = reader or FileReader(self.size), detail
        self.uses_graphs = all(runner.can_be_recorded for runner in stages.runners.values())
        """Whether the first pass over one batch is replayed as one CUDA graph."""
        self._identity = object()  # It tells this pipeline's CUDA graphs from others on the same device.
        self._resident = ResidentTargets(stages.device)
        self._delivery = Delivery(stages, max_batch, detail, self.reader.threads)

    def __str__(self) -> str:
        size = f"{self.size[0]}x{self.size[1]}"
        return f"{self.model} at {size}: back end {self.backend}, device {self.device}, precision {self.precision}"

    def with_stages(self, stages: Stages) -> "Pipeline":
        """Return a pipeline that runs other stages without CUDA graphs, so that they can wait for the device."""
        twin = Pipeline(stages, self.backend, self.precision, self.max_batch, self.reader, self.detail)
        twin.uses_graphs = False
        return twin

    def with_detail(self, detail: str) -> "Pipeline":
        """Return a pipeline that shares these networks and their CUDA graphs, and has another level of detail."""
        twin = copy.copy(self)
        twin.detail = choose_detail(detail, self.stages.method)
        twin._delivery = Delivery(self.stages, self.max_batch, twin.detail, self.reader.threads)
        return twin

    def summary(self) -> dict[str, object]:
        """Return the model, size, back end, device, precision and level of detail, for JSON."""
        return {name: getattr(self, name) for name in ("model", "size", "backend", "device", "precision", "detail")}

    def check_group_size(self, count: int) -> None:
        """Refuse a group of `count` images if the model takes its whole group in one batch, and that is too many."""
        if self.stages.takes_whole_group and count > self.max_batch:
            raise group_too_large(count, self.max_batch)

    @overload
    def predict(
        self,
        frames: Iterable[object],
        *,
        channel_order: ChannelOrder = "rgb",
        state: GroupState | None = None,
        priors: Sequence[object] | None = None,
    ) -> Maps: ...

    @overload
    def predict(
        self,
        frames: Iterable[object],
        *,
        channel_order: ChannelOrder = "rgb",
        state: Mapping[str, GroupState],
        priors: Sequence[object] | None = None,
    ) -> dict[str, Maps]: ...

    def predict(
        self,
        frames: Iterable[object],
        *,
        channel_order: ChannelOrder = "rgb",
        state: States | None = None,
        priors: Sequence[object] | None = None,
    ) -> Maps | dict[str, Maps]:
        """Mark the object that the frames have in common: one H×W uint8 map each, which the caller owns.

        Args:
            frames: Paths, or H×W×3 uint8 arrays of any sizes, on the host or the GPU.
            channel_order: Of the arrays; "bgr" for OpenCV's.
            state: From `fit`. Marks that group's object, in each frame on its own. With a dict of states by name, all
                those objects are marked, and a pixel goes to one of them at most.
            priors: For CoEG-Net: a ready-made saliency map for each frame, as a path or H×W uint8 array.

        Returns:
            The maps in the frames' order, each at its frame's size, and on the GPU if its frame was. With a dict of
            states, a dict of such maps by name.
        """
        found = list(self.iter_predict(frames, channel_order=channel_order, state=state, priors=priors))
        if isinstance(state, Mapping):
            return {name: Maps(found[index :: len(state)]) for index, name in enumerate(state)}
        return Maps(found)

    def iter_predict(
        self,
        frames: Iterable[object],
        *,
        channel_order: ChannelOrder = "rgb",
        state: States | None = None,
        priors: Sequence[object] | None = None,
        observer: Observer = LOGGING,
        tracker: Tracker | None = None,
    ) -> Iterator[Prediction]:
        """Do what `predict` does, but give one `Prediction` at a time, for groups that do not fit in memory.

        It takes the arguments of `predict`, and an `observer` that is told of warnings and progress. With a dict of
        states, each frame gives one prediction for each object, in the dict's order. `cosodrt.video.stream` passes
        each frame of a video with the same states and the same `tracker`, which remembers the frame before.
        """
        states = None if state is None else checked_states(state, self.stages.method)
        batches = self._read(frames, channel_order, priors, observer)
        bgr = channel_order == "bgr"
        if states or self.stages.method.grouping is None:
            for batch in batches:
                yield from self._run_batch(batch, bgr, observer, states, tracker=tracker)()
            return
        first = list(itertools.islice(batches, 2))
        if len(first) == len(first[0]) == 1:
            observer.warn(_LONE)
        if len(first) == 1:
            predictions = self._run_batch(first[0], bgr, observer, fit=len(first[0]) > 1)()
        else:
            predictions = self._run_group(itertools.chain(first, batches), bgr, observer)
        for number, prediction in enumerate(predictions):
            if number == 0 and prediction.ambiguous:
                observer.warn(_AMBIGUOUS)
            yield prediction

    def iter_encoded(
        self, frames: Iterable[object], *, channel_order: ChannelOrder = "rgb", observer: Observer = LOGGING
    ) -> Iterator[tuple[list[Frame], Encoded]]:
        """Run only the encode stage, and give each batch of frames with its tensors, which are on the device."""
        for batch in self._read(frames, channel_order, None, observer):
            with self.stages.device.working():
                encoded = self._encode(batch, channel_order == "bgr")
                self._check_finite([(batch, encoded.finite)])
            observer.encoded(len(batch))
            yield batch, encoded

    def fit(
        self,
        frames: Iterable[object],
        *,
        channel_order: ChannelOrder = "rgb",
        priors: Sequence[object] | None = None,
        observer: Observer = LOGGING,
        masks: Sequence[object] | None = None,
        box: Sequence[float] | str | None = None,
        point: Sequence[float] | str | None = None,
        avoid: Iterable[object] | None = None,
    ) -> GroupState:
        """Learn the frames' common object, so that `predict(..., state=state)` finds it in other frames.

        It takes the arguments of `iter_predict`. With `coeg-dino`, the others say which object is meant, and then one
        frame is enough.

        Args:
            masks: The object's mask in the first frames, in their order: each a path, an H×W array or None.
            box: Its left, top, right and bottom in the first frame, in pixels.
            point: The x and y of a pixel on it in the first frame.
            avoid: Frames whose salient objects must not be marked.

        Returns:
            A state of a few kB, which can be saved.
        """
        method, device = self.stages.method, self.stages.device
        if self.stages.takes_whole_group:
            raise InputError(f"{self.model} is one graph, which gives no state. Fit with a model's name or a bundle.")
        if method.grouping is None:
            raise InputError(f"{self.model} looks at single images, so it has nothing to fit. Use a group model.")
        if hints := Hints(masks, box, point, avoid):
            if priors is not None:
                raise InputError("Priors are for CoEG-Net, and pointing an object out for coeg-dino. Leave one out.")
            state = fit_with_hints(self, frames, hints, channel_order, observer)
        else:
            with closing(Store(device)) as store:
                batches = self._read(frames, channel_order, priors, observer)
                group, axis = self._fit_group(batches, channel_order == "bgr", observer, store, to_decode=False)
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

    def _encode(self, batch: list[Frame], bgr: bool) -> Encoded:
        image = self.stages.device.xp.empty((len(batch), *self.size, 3), np.uint8)
        reading.to_image(batch, image, self.stages.device, bgr)
        return self.stages.encode(image, self._priors(batch))

    def _decode(self, encoded: Encoded, target: Target) -> FirstPass:
        decoded = self.stages.decode(encoded, target.axis, target.rivals)
        return FirstPass(target, decoded.map, decoded.attention, self.stages.report(decoded, target.axis))

    def _run_batch(
        self,
        batch: list[Frame],
        bgr: bool,
        observer: Observer,
        states: dict[str | None, GroupState] | None = None,
        fit: bool = False,
        tracker: Tracker | None = None,
    ) -> Collect:
        """Queue all stages for one batch. With `fit`, the batch is the whole group, and gives the axis."""
        stages, device, given = self.stages, self.stages.device, list(states.values()) if states else []
        with device.working():
            image = device.buffer(stages.image_name, (self.max_batch, *self.size, 3), "uint8")[: len(batch)]
            reading.to_image(batch, image, device, bgr)
            priors, resident = self._priors(batch), self._resident.of(states) if states else ()

            def work() -> list[FirstPass]:
                encoded = stages.encode(image, priors)
                for state in given:
                    state.check_length(encoded.descriptors)
                targets = resident or [Target(stages.fit_batch(encoded) if fit else None)]
                return [self._decode(encoded, target) for target in targets]

            if self.uses_graphs and priors is None:
                layout = tuple((state.length, len(state.unwanted or b"")) for state in given)
                passes = device.replay((self._identity, len(batch), fit, layout), work)
                if resident:  # A graph gives back the targets that it was recorded with, under their names of then.
                    passes = [one._replace(target=target) for one, target in zip(passes, resident, strict=True)]
            else:
                passes = work()
            collect = self._delivery.start(batch, passes, functools.partial(read_originals, self.reader, bgr), tracker)
        observer.encoded(len(batch))
        return collect

    def _fit_group(
        self, batches: Iterable[list[Frame]], bgr: bool, observer: Observer, store: Store, to_decode: bool = True
    ) -> tuple[list[_Flagged], Axis]:
        """Encode every batch into the store, and find the group's axis."""
        device, group = self.stages.device, []
        for batch in batches:
            with device.working():
                store.add(encoded := self._encode(batch, bgr))
                keep_originals(batch, store, lambda frame: to_decode and self._delivery.looks_again_at(frame))
            group.append((batch, encoded.finite))
            observer.encoded(len(batch))
        with device.working():
            return group, self.stages.fit(store.descriptors)

    def _run_group(self, batches: Iterable[list[Frame]], bgr: bool, observer: Observer) -> Iterator[Prediction]:
        """Run a group of several batches. The device decodes the next batch while the caller takes this one."""
        device, originals = self.stages.device, functools.partial(read_originals, self.reader, bgr)
        with closing(Store(device)) as store:
            group, axis = self._fit_group(batches, bgr, observer, store)
            with device.working():
                self._check_finite(group)  # One bad image spoils the axis, and so the maps of all batches.
            queued: list[Collect] = []
            for index, (batch, _) in enumerate(group):
                with device.working():
                    queued.append(
                        self._delivery.start(batch, [self._decode(store.batch(index), Target(axis))], originals)
                    )
                if index:
                    yield from queued.pop(0)()
            yield from queued.pop()()

    def _check_finite(self, batches: Iterable[_Flagged]) -> None:
        for batch, flags in batches:
            self.stages.check_finite([frame.name for frame in batch], flags)


def predict_quietly(pipeline: Pipeline, frames: Iterable[object], state: States | None = None) -> list[Prediction]:
    """Predict without warning that the group is ambiguous or has one image, for callers that run it many times."""
    return list(pipeline.iter_predict(frames, state=state, observer=QUIET))
