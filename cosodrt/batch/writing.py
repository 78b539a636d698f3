"""Writing one group's files, in a folder that no other run writes to meanwhile."""

import hashlib
import json
import logging
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from cosodrt import images, results
from cosodrt.batch.outputs import BOXES, PICTURES, SHEETS, SUBFOLDERS, Outputs, sheet_name
from cosodrt.batch.planning import Task
from cosodrt.io.files import BusyError, Drafts, remove_abandoned, remove_if_empty
from cosodrt.io.ownership import Stamp, stamp_png

logger = logging.getLogger(__name__)
_POLL_SECONDS = 0.05


def wait_for_folder(folder: Path, while_waiting: Callable[[], None] = lambda: None) -> Drafts:
    """Wait until no other run is writing to a folder, and lock it.

    Runs that share a folder take turns, so that each sees what the other wrote before it replaces anything.
    """
    announced = False
    while True:
        try:
            return Drafts.for_folder(folder)
        except BusyError:
            if not announced:
                logger.info("Waiting for another run that is writing to %s.", folder)
                announced = True
            while_waiting()
            time.sleep(_POLL_SECONDS)


def remove_files(paths: Iterable[str | Path]) -> None:
    for path in paths:
        Path(path).unlink(missing_ok=True)


class GroupWriter:
    """Writes the files of one group, or those of one of several objects in it.

    Use it in a `with` block. On entry it locks the folder, and removes the earlier results that would be stale. Several
    threads may call `write_image` at once. `while_waiting` is called now and then while another run has the folder, and
    may raise to give up.
    """

    def __init__(self, outputs: Outputs, while_waiting: Callable[[], None] = lambda: None) -> None:
        self._outputs, self._while_waiting = outputs, while_waiting
        self._drafts: dict[str, Drafts] = {}
        self._replaceable: set[str] = set()
        self.hashes: dict[str, str] = {}
        """The SHA-256 of each file that has been written, by its path."""
        self.removed = 0
        """How many earlier results were removed, with nothing to take their place."""

    def __enter__(self) -> "GroupWriter":
        outputs = self._outputs
        with ExitStack() as stack:
            self._drafts[""] = stack.enter_context(wait_for_folder(outputs.folder, self._while_waiting))
            if superseded := outputs.superseded():
                self._clear(superseded)
            for subfolder in outputs.wanted.subfolders():
                stack.callback(remove_if_empty, outputs.folder / subfolder)
                self._drafts[subfolder] = stack.enter_context(Drafts(outputs.folder / subfolder))
            self._release = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._release.close()

    def _clear(self, superseded: set[str]) -> None:
        """Remove now whatever would contradict the new maps if this run ended halfway.

        Earlier results of the same photographs stay until new ones take their place, so a failure does not lose them.
        """
        outputs = self._outputs
        if not outputs.claim.overwrite:
            self._replaceable = superseded.intersection(outputs.image_paths())
        remove_files(superseded - self._replaceable)
        self.removed = len(superseded.difference(outputs.paths()))
        for subfolder in SUBFOLDERS if self.removed else ():
            if any(path.startswith(outputs.path(subfolder, "")) for path in superseded):
                remove_abandoned(outputs.folder / subfolder)
                remove_if_empty(outputs.folder / subfolder)

    def _write(self, subfolder: str, name: str, data: bytes) -> None:
        self._drafts[subfolder].write(name, data)
        self.hashes[self._outputs.path(subfolder, name)] = hashlib.sha256(data).hexdigest()

    def write_image(self, index: int, saliency: np.ndarray, bit_depth: int | None) -> None:
        """Write one image's map and pictures."""
        outputs, wanted = self._outputs, self._outputs.wanted
        name = outputs.names[index]
        stamp = Stamp(outputs.claim.inputs, outputs.claim.photos[index]).text(name)
        self._write("", name, stamp_png(images.encode_png(saliency), stamp))
        needs_photo = set(wanted.pictures) - {"masks"}
        file = outputs.group.images[index]
        photo = images.read_photo(file, bit_depth=bit_depth).pixels if needs_photo else np.empty(0)
        makers = {
            "masks": lambda: results.mask(saliency),
            "overlays": lambda: results.overlay(photo, saliency),
            "cutouts": lambda: results.cutout(photo, saliency),
            "crops": lambda: results.crop(photo, saliency, wanted.margin),
        }
        for subfolder in wanted.pictures:
            if (picture := makers[subfolder]()) is not None:
                self._write(subfolder, name, stamp_png(images.encode_png(picture), stamp))
            else:  # An earlier run's crop would contradict this empty map.
                remove_files(self._replaceable & {outputs.path(subfolder, name)})
            del picture  # A large one must not stay in memory while the next is made.

    def discard(self, indices: Iterable[int]) -> None:
        """Remove an earlier run's results for images that this run left out."""
        outputs = self._outputs
        paths = (outputs.path(subfolder, outputs.names[index]) for index in indices for subfolder in ("", *PICTURES))
        remove_files(self._replaceable.intersection(paths))

    def write_sheet(self, number: int, columns: Sequence[np.ndarray]) -> None:
        name = sheet_name(number)
        png = images.encode_png(results.join_columns(columns))
        self._write(SHEETS, name, stamp_png(png, self._outputs.claim.stamp(name)))

    def write_boxes(self, entries: Sequence[dict[str, object]]) -> None:
        stamp = self._outputs.claim.stamp(BOXES)
        stamped = [entry | {"stamp": stamp} for entry in entries]
        self._write("", BOXES, json.dumps(stamped, indent=2).encode() + b"\n")


class TaskWriter:
    """Opens a `GroupWriter` in each of a task's places. Use it in a `with` block."""

    def __init__(self, task: Task, while_waiting: Callable[[], None] = lambda: None) -> None:
        self._task = task
        self._by_folder = {outputs.folder: GroupWriter(outputs, while_waiting) for outputs in task.places}

    def __getitem__(self, outputs: Outputs) -> GroupWriter:
        return self._by_folder[outputs.folder]

    def __enter__(self) -> "TaskWriter":
        with ExitStack() as stack:
            for outputs in self._task.vacated:  # An object's folder goes before the one that holds it.
                stack.callback(remove_if_empty, outputs.folder)
            for writer in self._by_folder.values():
                stack.enter_context(writer)
            remove_files(self._task.stale_labels)
            self._release = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._release.close()

    @property
    def hashes(self) -> dict[str, str]:
        return {path: digest for writer in self._by_folder.values() for path, digest in writer.hashes.items()}

    @property
    def removed(self) -> int:
        return sum(writer.removed for writer in self._by_folder.values())


def remove_results(task: Task) -> int:
    """Remove the earlier results of a group that has no images any more, and return how many there were."""
    if not any(outputs.superseded() for outputs in task.places):
        return 0
    with TaskWriter(task) as writer:
        return writer.removed
