"""Remembering which groups are finished, so that `--resume` can skip them.

Every run leaves a record of each finished group in the cache. A record holds hashes of what went in and of what was
written, and both are computed again before a group is skipped. So a lost or stale record only ever costs time.
"""

import functools
import hashlib
import logging
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from cosodrt import __version__, cache
from cosodrt.files import PARTIAL, sha256, write_atomically
from cosodrt.jobs.outputs import Outputs
from cosodrt.jobs.running import GroupReport, ImageReport, Task, run_task
from cosodrt.runtime.pipeline import Pipeline
from cosodrt.runtime.resources import cores

logger = logging.getLogger(__name__)
_FILES_PER_THREAD = 32


class Record(msgspec.Struct, frozen=True):
    given: str
    """A hash of the inputs' names and contents, the model and the settings."""
    written: str
    """A hash of the output files."""
    images: list[tuple[bool, float | None]]
    """Whether each map is empty, and its presence."""
    ambiguous: bool
    warnings: list[str]


@dataclass(frozen=True)
class Outcome:
    report: GroupReport
    record: Record | None = None
    """Set if the group has just been finished."""
    skipped: bool = False


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


def _contents(paths: Iterable[Path]) -> list[str | None]:
    """None for a file that is missing or unreadable, and for a pipe, which hashing would drain."""

    def content(path: Path) -> str | None:
        with suppress(OSError):
            if path.is_file():
                return sha256(path)
        return None

    paths = list(paths)
    if (threads := min(cores(), len(paths) // _FILES_PER_THREAD)) < 2:
        return list(map(content, paths))
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(content, paths))


def _given(pipeline: Pipeline, task: Task) -> str | None:
    contents = _contents([*task.group.images, *(task.priors or ())])
    if None in contents:
        return None
    model = pipeline.stages.method, pipeline.backend, pipeline.precision, msgspec.json.encode(task.state)
    return _digest(__version__, model, task.outputs.wanted, [path.name for path in task.group.images], contents)


def _written(task: Task) -> str:
    return _digest(_contents(task.outputs.paths()))


def _place(task: Task) -> Path:
    return cache.root() / "finished" / f"{_digest(str(task.outputs.folder.resolve()), task.outputs.names)}.json"


def recall(task: Task) -> Record | None:
    try:
        return msgspec.json.decode(_place(task).read_bytes(), type=Record)
    except (OSError, UnicodeDecodeError, msgspec.DecodeError):
        return None


@functools.cache
def _warn_once(folder: Path, reason: str | None) -> None:
    logger.warning("Cannot note finished groups in %s (%s), so --resume will do them again.", folder, reason)


def remember(task: Task, outcome: Outcome) -> None:
    if outcome.record is not None:
        try:
            write_atomically(_place(task), msgspec.json.encode(outcome.record))
        except OSError as error:
            _warn_once(cache.root(), error.strerror)


@contextmanager
def _sweeping(outputs: Outputs) -> Iterator[None]:
    """Remove the half-written files of a killed run. One that changes during the block is a live writer's."""

    def partial() -> set[tuple[Path, int]]:
        found = set()
        for path in (path for folder in outputs.folders() for path in folder.glob(PARTIAL)):
            with suppress(OSError):
                found.add((path, path.stat().st_mtime_ns))
        return found

    before = partial()
    yield
    for path, _ in before & partial():
        with suppress(OSError):
            path.unlink()


def run_or_skip(
    pipeline: Pipeline,
    task: Task,
    earlier: Record | None,
    advance: Callable[[float], None] = lambda _: None,
    *,
    again: bool = False,
) -> Outcome:
    """Run a group, unless `earlier` still holds. A group that lost an image on the way does not count as finished.

    `again` says that a run may have been killed in this group.
    """
    files = task.group.images
    given = _given(pipeline, task)  # before the run: a file that changes during it must not pass for done
    if earlier and earlier.given == given and earlier.written == _written(task):
        advance(len(files))
        images = [
            ImageReport(str(file), str(task.outputs.map(index)), *found)
            for index, (file, found) in enumerate(zip(files, earlier.images, strict=True))
        ]
        return Outcome(GroupReport(str(task.group), images, earlier.ambiguous, earlier.warnings), skipped=True)
    with _sweeping(task.outputs) if again else nullcontext():
        report = run_task(pipeline, task, advance)
    if given is None or report.error is not None or len(report.images) < len(files):
        return Outcome(report)
    found = [(image.empty, image.presence) for image in report.images]
    warnings = [warning.encode(errors="backslashreplace").decode() for warning in report.warnings]
    return Outcome(report, Record(given, _written(task), found, report.ambiguous, warnings))


def groups_at_once(on_gpu: bool) -> int:
    """How many groups one pipeline needs in flight, so that decoding and writing overlap with inference."""
    return 4 if on_gpu else 2


def run_here(
    pipeline: Pipeline, tasks: Sequence[Task], resume: bool, advance: Callable[[float], None] = lambda _: None
) -> Generator[Outcome, None, None]:
    """Outcomes in the order of `tasks`. Closing the iterator stops the work after the present batch."""
    stopped = threading.Event()

    def advance_or_stop(amount: float) -> None:
        if stopped.is_set():
            raise CancelledError
        advance(amount)

    def run(task: Task) -> Outcome:
        outcome = run_or_skip(pipeline, task, recall(task) if resume else None, advance_or_stop, again=resume)
        remember(task, outcome)
        return outcome

    groups = ThreadPoolExecutor(groups_at_once(pipeline.stages.device.gpu is not None))
    try:
        yield from groups.map(run, tasks)
    finally:
        stopped.set()
        groups.shutdown(cancel_futures=True)
