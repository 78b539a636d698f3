"""Running one group from files to files. Decoding, inference and writing overlap."""

import collections
import itertools
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import closing
from dataclasses import dataclass, field

import numpy as np

from cosodrt import results
from cosodrt.batch.outputs import SHEET_IMAGES, Outputs
from cosodrt.batch.planning import Task
from cosodrt.batch.threads import file_threads
from cosodrt.batch.writing import GroupWriter
from cosodrt.errors import CosodrtError
from cosodrt.runtime.pipeline import Observer, Pipeline, Prediction
from cosodrt.system import memory

_ENCODE_SHARE = 0.8  # This share of an image's time passes before its map exists. It drives the progress bar.
_WAITING_PIXELS = 100_000_000  # One group's maps that are waiting to be written hold at most this many pixels.
# Handing a job to a thread costs as much Python work as writing a small map does, so one job writes several.
_JOB_MAPS, _JOB_PIXELS = 4, 1_000_000


@dataclass(frozen=True)
class ImageReport:
    """The paths of one image and of its map, with what the model found in it."""

    image: str
    map: str
    empty: bool
    presence: float | None


@dataclass
class GroupReport:
    """The results of one group. If the group failed, `error` says why."""

    group: str
    images: list[ImageReport] = field(default_factory=list)
    ambiguous: bool = False
    warnings: list[str] = field(default_factory=list)
    error: str | None = None


@dataclass(frozen=True)
class _Written:
    """An image whose own files are written. It keeps its box and its thumbnails for the summaries, but not its map."""

    index: int
    report: ImageReport
    ambiguous: bool
    box_entry: dict[str, object] | None
    sheet_column: np.ndarray | None


def _split_into_jobs(predictions: Iterator[Prediction]) -> Iterator[tuple[list[Prediction], int]]:
    """Yield the predictions a few at a time, each list with the number of pixels in its maps."""
    job: list[Prediction] = []
    pixels = 0
    for prediction in predictions:
        job.append(prediction)
        pixels += prediction.map.size
        if len(job) == _JOB_MAPS or pixels >= _JOB_PIXELS:
            yield job, pixels
            job, pixels = [], 0
    if job:
        yield job, pixels


def _write_image(writer: GroupWriter, outputs: Outputs, found: Prediction, bit_depth: int | None) -> _Written:
    file, (height, width) = outputs.group.images[found.index], found.map.shape
    box_entry: dict[str, object] | None = None
    with memory.working_on(file, height * width):
        if outputs.wanted.boxes:
            box = None if found.empty else results.box(found.map)
            box_entry = {"image": file.name, "width": width, "height": height, "box": box}
        sheet_column = writer.write_image(found.index, found.map, bit_depth)
    report = ImageReport(str(file), outputs.map(found.index), found.empty, found.presence)
    return _Written(found.index, report, found.ambiguous, box_entry, sheet_column)


def _write_on_threads(
    writer: GroupWriter, outputs: Outputs, predictions: Iterator[Prediction], bit_depth: int | None
) -> Generator[list[_Written], None, None]:
    """Yield the predictions in order, a few at a time, once their files are written."""

    def write(job: Sequence[Prediction]) -> list[_Written]:
        return [_write_image(writer, outputs, found, bit_depth) for found in job]

    threads = file_threads()
    waiting: collections.deque[tuple[Future[list[_Written]], int]] = collections.deque()
    waiting_pixels = 0
    try:
        for job, pixels in _split_into_jobs(predictions):
            waiting.append((threads.submit(write, job), pixels))
            waiting_pixels += pixels
            while len(waiting) > 2 * threads.count or waiting_pixels > _WAITING_PIXELS:
                yield waiting[0][0].result()
                waiting_pixels -= waiting.popleft()[1]
        while waiting:
            yield waiting[0][0].result()
            waiting.popleft()
    finally:
        if waiting:  # No thread may go on writing once the folder is released.
            wait([future for future, _ in waiting if not future.cancel()])


def _write_group(
    writer: GroupWriter,
    outputs: Outputs,
    jobs: Iterator[list[_Written]],
    report: GroupReport,
    advance: Callable[[float], None],
) -> None:
    """Add the written images to the report, and write the contact sheets and the boxes."""
    boxes: list[dict[str, object]] = []
    columns: list[np.ndarray] = []
    left_out = set(range(len(outputs.names)))
    for job in jobs:
        for written in job:
            if written.box_entry is not None:
                boxes.append(written.box_entry)
            if written.sheet_column is not None:
                columns.append(written.sheet_column)
                if len(columns) == SHEET_IMAGES:
                    writer.write_sheet(len(report.images) // SHEET_IMAGES, columns)
                    columns = []
            report.images.append(written.report)
            report.ambiguous = written.ambiguous
            left_out.remove(written.index)
        advance((1 - _ENCODE_SHARE) * len(job))
    writer.discard(left_out)
    if columns:
        writer.write_sheet(len(report.images) // SHEET_IMAGES, columns)
    if outputs.wanted.boxes:
        writer.write_boxes(boxes)


def _started(predictions: Iterator[Prediction]) -> Iterator[Prediction]:
    """Wait for the first prediction, and return an iterator over all of them.

    The iterator lets go of the first one when the second is requested, so that its map can be freed.
    """
    return itertools.chain(iter([next(predictions)]), predictions)


def run_task(
    pipeline: Pipeline, task: Task, advance: Callable[[float], None] = lambda _: None
) -> tuple[GroupReport, GroupWriter]:
    """Run one group, and return its report and the closed writer, which knows what was written and removed.

    A failure goes into the report, so that other groups carry on. `advance` is called with the progress, in images.
    """
    files, report = task.group.images, GroupReport(str(task.group))
    writer = GroupWriter(task.outputs, while_waiting=lambda: advance(0))
    observer = Observer(
        report.warnings.append,
        lambda count: advance(_ENCODE_SHARE * count),
        (lambda error: report.warnings.append(f"Skipped: {error}")) if task.skip_unreadable else None,
    )
    if renamed := [name for name, file in zip(task.outputs.names, files, strict=True) if name != f"{file.stem}.png"]:
        report.warnings.append(f"Some images share a name, so their maps keep the extension: {', '.join(renamed)}.")
    try:
        predictions = pipeline.iter_predict(files, state=task.state, priors=task.priors, observer=observer)
        # The writer opens after the first map, so a group that fails before then leaves earlier results as they are.
        jobs = _write_on_threads(writer, task.outputs, _started(predictions), pipeline.reader.bit_depth)
        with writer, closing(jobs):
            _write_group(writer, task.outputs, jobs, report, advance)
    except (CosodrtError, OSError) as error:
        report.error = str(error)
    except Exception as error:
        if not memory.is_exhausted(error):
            raise
        report.error = str(memory.exhausted_by(f"the group {task.group}"))
    return report, writer
