"""Remembering which groups are finished, so that `--resume` can skip them.

Every run leaves a record of each finished group in the cache. A record holds hashes of what went in and of what was
written, and both are computed again before a group is skipped. So a lost or stale record only ever costs time.
"""

import functools
import hashlib
import itertools
import logging
import threading
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import msgspec

from cosodrt import __version__
from cosodrt.batch.planning import Task
from cosodrt.batch.running import GroupReport, ImageReport, run_task
from cosodrt.batch.threads import file_threads
from cosodrt.errors import InputError
from cosodrt.io import cache
from cosodrt.io.files import remove_abandoned, sha256
from cosodrt.runtime.pipeline import Pipeline

logger = logging.getLogger(__name__)
_FILES_PER_JOB = 32  # Hashing fewer files than this takes less time than handing them to another thread.


class Record(msgspec.Struct, frozen=True):
    """What the cache remembers of a finished group."""

    given: str
    """A hash of the inputs' names and contents, the model and the settings."""
    written: str
    """A hash of the output files."""
    images: list[tuple[bool, float | None]]
    """For each image and each of its objects, whether its map is empty, and its presence score."""
    ambiguous: bool
    warnings: list[str]


@dataclass(frozen=True)
class Outcome:
    """What became of one group: it ran, failed or was skipped."""

    report: GroupReport
    record: Record | None = None
    """The record to save. It is None unless the group has just been finished."""
    skipped: bool = False
    removed: int = 0
    """How many stale results of earlier runs were removed."""


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


def _hash_each(paths: Iterable[Path]) -> list[str | None]:
    hashes: list[str | None] = []
    for path in paths:
        try:
            hashes.append(sha256(path))
        except OSError:
            hashes.append(None)
    return hashes


def _hash_files(paths: Sequence[Path]) -> list[str | None]:
    """Hash each file. None stands for one that is missing or unreadable."""
    if len(paths) <= _FILES_PER_JOB:
        return _hash_each(paths)
    parts = (paths[start : start + _FILES_PER_JOB] for start in range(0, len(paths), _FILES_PER_JOB))
    return [content for part in file_threads().map(_hash_each, parts) for content in part]


def _hash_inputs(pipeline: Pipeline, task: Task) -> str | None:
    """Hash everything that determines the outputs.

    The result is None if an input is unreadable, or is a pipe, which hashing would drain.
    """
    if task.reads_a_pipe or None in (contents := _hash_files([*task.group.images, *(task.priors or ())])):
        return None
    states = list(task.state.values()) if isinstance(task.state, Mapping) else task.state
    model = pipeline.stages.method, pipeline.backend, pipeline.precision, pipeline.detail
    claim, wanted = task.outputs[0].claim, task.outputs[0].wanted
    inputs = claim.inputs, [path.name for path in task.group.images], contents, pipeline.reader.bit_depth
    return _digest(__version__, model, msgspec.json.encode(states), task.object_names(), wanted, inputs)


def _is_intact(task: Task, earlier: Record) -> bool:
    """Tell whether the folders still hold what the earlier run wrote, and nothing stale from a later run."""
    paths = task.paths()
    try:
        if not all(outputs.superseded().issubset(paths) for outputs in task.places):
            return False
    except (InputError, OSError):
        return False
    return earlier.written == _digest(_hash_files(list(map(Path, paths))))


def _record_path(task: Task) -> Path:
    return cache.root() / "finished" / f"{_digest(str(task.folder.resolve()), task.outputs[0].names)}.json"


def load_record(task: Task) -> Record | None:
    """Return the record of an earlier run of this task, or None if there is no readable one."""
    try:
        return msgspec.json.decode(_record_path(task).read_bytes(), type=Record)
    except (OSError, UnicodeDecodeError, msgspec.DecodeError):
        return None


@functools.cache
def _warn_once(folder: Path, reason: str | None) -> None:
    logger.warning("Cannot note finished groups in %s (%s), so --resume will do them again.", folder, reason)


def save_record(task: Task, outcome: Outcome) -> None:
    """Save a finished group's record in the cache.

    It is written in place, which is cheaper than an atomic rename. A record that is cut short is simply not used.
    """
    if outcome.record is None:
        return
    place, record = _record_path(task), msgspec.json.encode(outcome.record)
    try:
        if not place.parent.is_dir():
            place.parent.mkdir(parents=True, exist_ok=True)
        place.write_bytes(record)
    except OSError as error:
        _warn_once(cache.root(), error.strerror)


def run_or_skip(
    pipeline: Pipeline, task: Task, earlier: Record | None, advance: Callable[[float], None] = lambda _: None
) -> Outcome:
    """Run a group, unless the `earlier` record shows that its results are up to date.

    A group in which an image was skipped does not count as finished, and gets no record.
    """
    files = task.group.images
    # The inputs are hashed first, so that a file which changes during the run is not taken for done.
    given = _hash_inputs(pipeline, task)
    if earlier and earlier.given == given and _is_intact(task, earlier):
        for folder in (folder for outputs in task.places for folder in outputs.folders()):
            remove_abandoned(folder)
        advance(len(files))
        maps = itertools.product(enumerate(files), zip(task.outputs, task.object_names(), strict=True))
        images = [
            ImageReport(str(file), outputs.map(index), *found, name)
            for ((index, file), (outputs, name)), found in zip(maps, earlier.images, strict=True)
        ]
        return Outcome(GroupReport(str(task.group), images, earlier.ambiguous, earlier.warnings), skipped=True)
    report, writer = run_task(pipeline, task, advance)
    if given is None or report.error is not None or len(report.images) < len(files) * len(task.outputs):
        return Outcome(report, removed=writer.removed)
    found = [(image.empty, image.presence) for image in report.images]
    warnings = [warning.encode(errors="backslashreplace").decode() for warning in report.warnings]
    written = _digest(list(map(writer.hashes.get, task.paths())))
    return Outcome(report, Record(given, written, found, report.ambiguous, warnings), removed=writer.removed)


def groups_at_once(on_gpu: bool) -> int:
    """Return how many groups one pipeline needs in flight, so that decoding and writing overlap with inference."""
    return 4 if on_gpu else 2


def run_here(
    pipeline: Pipeline, tasks: Sequence[Task], resume: bool, advance: Callable[[float], None] = lambda _: None
) -> Generator[Outcome, None, None]:
    """Run the tasks in this process, and yield their outcomes in order.

    Closing the iterator stops the work after the current batch.
    """
    stopped = threading.Event()

    def advance_or_stop(amount: float) -> None:
        if stopped.is_set():
            raise CancelledError
        advance(amount)

    def run(task: Task) -> Outcome:
        outcome = run_or_skip(pipeline, task, load_record(task) if resume else None, advance_or_stop)
        save_record(task, outcome)
        return outcome

    groups = ThreadPoolExecutor(groups_at_once(pipeline.stages.device.gpu is not None))
    try:
        yield from groups.map(run, tasks)
    finally:
        stopped.set()
        groups.shutdown(cancel_futures=True)
