"""Running one group from files to files. Decoding, inference and writing overlap."""

import collections
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from cosodrt import results
from cosodrt.errors import CosodrtError
from cosodrt.jobs.groups import Group
from cosodrt.jobs.outputs import SHEET_IMAGES, Outputs, Wanted, protect_inputs
from cosodrt.masks import pair_by_stem
from cosodrt.runtime.pipeline import Observer, Pipeline, Prediction
from cosodrt.runtime.resources import cores
from cosodrt.runtime.state import GroupState

_ENCODE_SHARE = 0.8  # of an image's time, for the progress bar
_WAITING_PIXELS = 100_000_000  # in one group's maps that are yet to be written


@dataclass(frozen=True)
class Task:
    """One group's work. It can be sent to another process."""

    outputs: Outputs
    priors: tuple[Path, ...] | None = None
    state: GroupState | None = None
    skip_unreadable: bool = False

    @property
    def group(self) -> Group:
        return self.outputs.group


@dataclass(frozen=True)
class ImageReport:
    image: str
    map: str
    empty: bool
    presence: float | None


@dataclass
class GroupReport:
    group: str
    images: list[ImageReport] = field(default_factory=list)
    ambiguous: bool = False
    warnings: list[str] = field(default_factory=list)
    error: str | None = None


def plan_tasks(
    groups: Sequence[Group],
    out: Path,
    wanted: Wanted,
    *,
    prior_maps: Path | None = None,
    state: GroupState | None = None,
    skip_unreadable: bool = False,
) -> list[Task]:
    """Missing priors, and outputs that would land on inputs, are refused here, before a model loads."""
    tasks = []
    for group in groups:
        priors = tuple(pair_by_stem(group.images, prior_maps / group.name, "prior map")) if prior_maps else None
        tasks.append(Task(Outputs(group, out / group.name, wanted), priors, state, skip_unreadable))
    inputs = (path for task in tasks for path in (*task.group.images, *(task.priors or ())))
    protect_inputs([task.outputs for task in tasks], inputs)
    return tasks


def _written(outputs: Outputs, predictions: Iterator[Prediction]) -> Iterator[tuple[Prediction, np.ndarray | None]]:
    """Each prediction once its files are written, in order, with its part of the contact sheet."""
    waiting: collections.deque[tuple[Prediction, Future[np.ndarray | None]]] = collections.deque()
    with ThreadPoolExecutor(cores()) as writers:
        for prediction in predictions:
            waiting.append((prediction, writers.submit(outputs.write_image, prediction.index, prediction.map)))
            while len(waiting) > 4 * cores() or sum(held.map.size for held, _ in waiting) > _WAITING_PIXELS:
                first, column = waiting.popleft()
                yield first, column.result()
        yield from ((prediction, column.result()) for prediction, column in waiting)


def _run(pipeline: Pipeline, task: Task, report: GroupReport, advance: Callable[[float], None]) -> None:
    outputs, files = task.outputs, task.group.images
    observer = Observer(
        report.warnings.append,
        lambda count: advance(_ENCODE_SHARE * count),
        (lambda error: report.warnings.append(f"Skipped: {error}")) if task.skip_unreadable else None,
    )
    if renamed := [name for name, file in zip(outputs.names, files, strict=True) if name != f"{file.stem}.png"]:
        report.warnings.append(f"Some images share a name, so their maps keep the extension: {', '.join(renamed)}.")
    boxes: list[dict[str, object]] = []
    columns: list[np.ndarray] = []
    left_out = set(range(len(files)))
    predictions = pipeline.iter_predict(files, state=task.state, priors=task.priors, observer=observer)
    for prediction, column in _written(outputs, predictions):
        file, (height, width) = files[prediction.index], prediction.map.shape
        if outputs.wanted.boxes:
            box = None if prediction.empty else results.box(prediction.map)
            boxes.append({"image": file.name, "width": width, "height": height, "box": box})
        if column is not None:
            columns = [*columns, column] if len(columns) < SHEET_IMAGES else [column]
            if len(columns) == SHEET_IMAGES:
                outputs.write_sheet(len(report.images) // SHEET_IMAGES, columns)
        written = str(outputs.map(prediction.index))
        report.images.append(ImageReport(str(file), written, prediction.empty, prediction.presence))
        report.ambiguous = prediction.ambiguous
        left_out.remove(prediction.index)
        advance(1 - _ENCODE_SHARE)
    for index in left_out:
        outputs.discard(index)
    if len(columns) % SHEET_IMAGES:
        outputs.write_sheet(len(report.images) // SHEET_IMAGES, columns)
    if outputs.wanted.boxes:
        outputs.write_boxes(boxes)


def run_task(pipeline: Pipeline, task: Task, advance: Callable[[float], None] = lambda _: None) -> GroupReport:
    """A failure is in the report, so that other groups carry on. `advance` counts images."""
    report = GroupReport(str(task.group))
    try:
        _run(pipeline, task, report, advance)
    except (CosodrtError, OSError) as error:
        report.error = str(error)
    return report
