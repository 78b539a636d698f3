"""Running one group from files to files. Decoding, inference and writing overlap."""

import dataclasses
import itertools
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from cosodrt import images, results
from cosodrt.batch.outputs import SHEET_IMAGES, Outputs, read_map
from cosodrt.batch.planning import Task
from cosodrt.batch.threads import file_threads
from cosodrt.batch.writing import GroupWriter, TaskWriter
from cosodrt.errors import CosodrtError
from cosodrt.results import sheets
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
    name: str | None = None
    """The object's name, if there are several states. Each image then has one report for each."""


@dataclass
class GroupReport:
    """The results of one group. If the group failed, `error` says why."""

    group: str
    images: list[ImageReport] = field(default_factory=list)
    ambiguous: bool = False
    warnings: list[str] = field(default_factory=list)
    error: str | None = None

    def summary(self) -> dict[str, object]:
        """Return the report for JSON. Images have a `name` only if there are several objects."""
        summary = dataclasses.asdict(self)
        for image in summary["images"]:
            if image["name"] is None:
                del image["name"]
        return summary


@dataclass(frozen=True)
class _Written:
    """An image whose own files are written. It keeps its box for the summaries, but not its map."""

    index: int
    report: ImageReport
    ambiguous: bool
    box_entry: dict[str, object] | None


def _split_into_jobs(predictions: Iterator[Prediction]) -> Iterator[list[Prediction]]:
    """Yield the predictions a few at a time."""
    job: list[Prediction] = []
    pixels = 0
    for prediction in predictions:
        job.append(prediction)
        pixels += prediction.map.size
        if len(job) == _JOB_MAPS or pixels >= _JOB_PIXELS:
            yield job
            job, pixels = [], 0
    if job:
        yield job


def _write_image(writer: GroupWriter, outputs: Outputs, found: Prediction, bit_depth: int | None) -> _Written:
    file, (height, width) = outputs.group.images[found.index], found.map.shape
    box_entry: dict[str, object] | None = None
    with memory.working_on(file, height * width):
        if outputs.wanted.boxes:
            box = None if found.empty else results.box(found.map)
            box_entry = {"image": file.name, "width": width, "height": height, "box": box}
            if found.name is not None:
                box_entry["name"] = found.name
        writer.write_image(found.index, found.map, bit_depth)
    report = ImageReport(str(file), outputs.map(found.index), found.empty, found.presence, found.name)
    return _Written(found.index, report, found.ambiguous, box_entry)


def _write_on_threads(
    writers: TaskWriter, task: Task, predictions: Iterator[Prediction], bit_depth: int | None
) -> Generator[list[_Written], None, None]:
    """Yield the predictions in order, a few at a time, once their files are written."""
    places = {
        name: (writers[outputs], outputs) for name, outputs in zip(task.object_names(), task.outputs, strict=True)
    }

    def write(job: Sequence[Prediction]) -> list[_Written]:
        return [_write_image(*places[found.name], found, bit_depth) for found in job]

    def share_of_memory(job: Sequence[Prediction]) -> float:
        return sum(found.map.size for found in job) / _WAITING_PIXELS

    return file_threads().map_lazily(write, _split_into_jobs(predictions), share_of_memory)


def _write_sheets(writer: GroupWriter, reports: Sequence[ImageReport], bit_depth: int | None) -> None:
    """Write the contact sheets, whose order is known only now. The files are read again, so no thumbnail is kept."""

    def column(index: int) -> np.ndarray:
        report = reports[index]
        with read_map(report.map) as saliency:
            pixels = images.read_photo(report.image, sheets.TILE, bit_depth).pixels
            return sheets.draw_column(pixels, saliency, Path(report.image).name, report.presence)

    order = sheets.most_doubtful_first([report.presence for report in reports])
    for number, start in enumerate(range(0, len(order), SHEET_IMAGES)):
        writer.write_sheet(number, list(file_threads().map(column, order[start : start + SHEET_IMAGES])))


def _write_summaries(writer: GroupWriter, outputs: Outputs, written: Sequence[_Written], bit_depth: int | None) -> None:
    """Write the contact sheets and the boxes, and remove the earlier results of images that were left out."""
    writer.discard(set(range(len(outputs.names))).difference(one.index for one in written))
    if outputs.wanted.sheets:
        _write_sheets(writer, [one.report for one in written], bit_depth)
    if outputs.wanted.boxes:
        writer.write_boxes([one.box_entry for one in written if one.box_entry])


def _started(predictions: Iterator[Prediction]) -> Iterator[Prediction]:
    """Wait for the first prediction, and return an iterator over all of them.

    The iterator lets go of the first one when the second is requested, so that its map can be freed.
    """
    return itertools.chain(iter([next(predictions)]), predictions)


def run_task(
    pipeline: Pipeline, task: Task, advance: Callable[[float], None] = lambda _: None
) -> tuple[GroupReport, TaskWriter]:
    """Run one group, and return its report and the closed writer, which knows what was written and removed.

    A failure goes into the report, so that other groups carry on. `advance` is called with the progress, in images.
    """
    files, report = task.group.images, GroupReport(str(task.group))
    names, bit_depth = task.outputs[0].names, pipeline.reader.bit_depth
    writers = TaskWriter(task, while_waiting=lambda: advance(0))
    observer = Observer(
        report.warnings.append,
        lambda count: advance(_ENCODE_SHARE * count),
        (lambda error: report.warnings.append(f"Skipped: {error}")) if task.skip_unreadable else None,
    )
    if renamed := [name for name, file in zip(names, files, strict=True) if name != f"{file.stem}.png"]:
        report.warnings.append(f"Some images share a name, so their maps keep the extension: {', '.join(renamed)}.")
    try:
        predictions = pipeline.iter_predict(files, state=task.state, priors=task.priors, observer=observer)
        # The writer opens after the first map, so a group that fails before then leaves earlier results as they are.
        jobs = _write_on_threads(writers, task, _started(predictions), bit_depth)
        with writers, closing(jobs):
            written: dict[str | None, list[_Written]] = {name: [] for name in task.object_names()}
            for job in jobs:
                for one in job:
                    written[one.report.name].append(one)
                    report.images.append(one.report)
                    report.ambiguous |= one.ambiguous
                advance((1 - _ENCODE_SHARE) * len(job) / len(written))
            for outputs, of_one_object in zip(task.outputs, written.values(), strict=True):
                _write_summaries(writers[outputs], outputs, of_one_object, bit_depth)
    except (CosodrtError, OSError) as error:
        report.error = str(error)
    except Exception as error:
        if not memory.is_exhausted(error):
            raise
        report.error = str(memory.exhausted_by(f"the group {task.group}"))
    return report, writers
