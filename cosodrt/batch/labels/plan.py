"""Planning a run's labels, and deciding which earlier ones it replaces or makes stale."""

import dataclasses
import itertools
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from cosodrt.batch.labels import coco, yolo
from cosodrt.batch.labels.dataset import DataSet, Sample, as_text
from cosodrt.batch.labels.index import read_record
from cosodrt.batch.outputs import COCO, YOLO
from cosodrt.batch.planning import Task
from cosodrt.batch.running import GroupReport
from cosodrt.batch.writing import remove_files, wait_for_folder
from cosodrt.errors import InputError
from cosodrt.io.files import check_can_hold_outputs, remove_abandoned, remove_if_empty
from cosodrt.io.ownership import Claim, check_spares_inputs, read_stamps
from cosodrt.masks import normalise_name

_EDITED = "it has been edited since cosodrt wrote it"


def _image_root(paths: Sequence[Path]) -> Path:
    """Return the one folder that was given, or else the deepest folder that holds all the given paths."""
    absolute = [Path(os.path.abspath(path)) for path in paths]  # noqa: PTH100 - Links must stay as they were given.
    if len(paths) == 1 and paths[0].is_dir():
        return absolute[0]
    return Path(os.path.commonpath([path.parent for path in absolute]))


class Labels:
    """The labels of one run. Every run has them, because one that writes none still makes earlier ones stale.

    Making them raises an InputError if they would replace files that they may not.

    Args:
        paths: The inputs, as the command line gave them.
        out: The output folder.
        tasks: All the run's tasks, including those of emptied groups.
        states: The states' names, which are the categories. With no state, each group is a category.
        formats: Those of `COCO` and `YOLO` that are wanted.
        overwrite: Whether other runs' labels, and files that cosodrt did not write, may be replaced.
    """

    def __init__(
        self,
        paths: Sequence[Path],
        out: Path,
        tasks: Sequence[Task],
        states: Sequence[str],
        formats: Sequence[str],
        overwrite: bool,
    ) -> None:
        self._out, self._formats, self._has_states = out, formats, bool(states)
        self._tasks = [task for task in tasks if task.outputs]
        self._places = [place for task in tasks for place in task.places]
        self._indexes = {COCO: out / COCO, YOLO: out / YOLO / yolo.INDEX}
        self.written = [self._indexes[name] for name in formats]
        """The files to give a trainer."""
        root = _image_root(paths)
        self.dataset = DataSet(
            [as_text(name) for name in states or [task.group.name or root.name or "object" for task in self._tasks]],
            root,
            Claim.of(paths, overwrite=overwrite),
            frozenset(outputs.claim.inputs for task in self._tasks for outputs in task.outputs),
        )
        self._stems: dict[tuple[str, Path], str] = {}
        if YOLO in formats:
            photographs = [(task.group.name, file) for task in self._tasks for file in task.group.images]
            self._stems = dict(zip(photographs, yolo.stems(photographs), strict=True))
        if formats:
            self._check_possible()
        # These are the hashes of the inputs of the runs whose labels go. `_goes` adds to them.
        self._replaced_runs = {self.dataset.claim.inputs}
        self.stale_indexes = tuple(path for path in self._superseded() if path in self._indexes.values())
        """The earlier `coco.json` and `data.yaml`, if they must go before any map changes."""

    def _check_possible(self) -> None:
        for task in self._tasks:
            if task.reads_a_pipe:
                raise InputError("An input is a pipe, and labels need photographs that stay. Save it as a file first.")
            if normalise_name(task.group.name) in self._formats:
                raise InputError(f"The maps of {task.group.folder} would go where the labels go. Rename that folder.")
        for name in (yolo.IMAGES, yolo.LABELS) if YOLO in self._formats else ():
            check_can_hold_outputs(self._out / YOLO / name)

    def _require_overwrite(self, path: Path, reason: str) -> None:
        if not self.dataset.claim.overwrite:
            raise InputError(f"{path} would be lost, and {reason}. Choose another output, or pass --overwrite.")

    def _goes(self, index: Path, wanted: bool) -> bool:
        """Tell whether an existing `coco.json` or `data.yaml` goes. If it must but may not, raise an InputError."""
        if not (stamp := read_stamps([str(index)]).get(str(index))):
            if wanted:
                self.dataset.claim.check_file(index)
            return wanted
        described, edited = read_record(index)
        is_redone = described and described <= {place.claim.inputs for place in self._places}
        if not (is_redone or stamp.inputs in self._replaced_runs):
            if not (wanted or self._changes_any(described)):
                return False
            self._require_overwrite(index, "it labels other inputs than this run's")
        if edited:
            self._require_overwrite(index, _EDITED)
        self._replaced_runs.add(stamp.inputs)
        return True

    def _changes_any(self, map_inputs: set[str]) -> bool:
        stamps = (stamp for place in self._places for stamp in read_stamps(place.superseded()).values())
        return any(stamp and stamp.inputs in map_inputs for stamp in stamps)

    def _superseded(self) -> list[Path]:
        """Return the files of earlier labels that this run replaces or removes, in the order to remove them in."""
        superseded = [
            index
            for name, index in self._indexes.items()
            if os.path.lexists(index) and self._goes(index, name in self._formats)
        ]
        planned = set(map(normalise_name, self._stems.values()))
        for path, inputs, edited in yolo.existing_files(self._out / YOLO):
            is_own = inputs in self._replaced_runs
            # Another run's files would join the new data set with their old class numbers, whatever their names.
            if is_own or normalise_name(path.stem) in planned or (inputs and planned):
                if edited or not is_own:
                    self._require_overwrite(path, _EDITED if edited else "cosodrt did not make it from these inputs")
                superseded.append(path)
        check_spares_inputs(superseded, (file for task in self._tasks for file in task.group.images))
        return superseded

    def _samples(self, reports: Sequence[GroupReport]) -> list[Sample]:
        samples = []
        for number, (task, report) in enumerate(zip(self._tasks, reports, strict=True)):
            categories = range(len(task.outputs)) if self._has_states else [number]
            for file, maps in itertools.groupby([] if report.error else report.images, lambda one: one.image):
                samples.append(Sample(Path(file), task.group.name, list(zip(categories, maps, strict=True))))
        return samples

    def write(
        self, reports: Sequence[GroupReport], model: str, bit_depth: int | None, advance: Callable[[float], None]
    ) -> int:
        """Replace the earlier labels by those of the groups that did not fail.

        Returns:
            How many earlier files were removed with nothing to take their place.
        """
        if not (self._formats or self.stale_indexes or (self._out / YOLO).is_dir()):
            return 0
        dataset, samples = dataclasses.replace(self.dataset, model=model), self._samples(reports)
        with wait_for_folder(self._out):
            superseded = self._superseded()  # Another run may have written labels since this one began.
            remove_files(superseded)
            if COCO in self._formats:
                coco.write(self._out / COCO, dataset, samples, advance)
            if YOLO in self._formats:
                named = [(sample, self._stems[sample.group, sample.photograph]) for sample in samples]
                yolo.write(self._out / YOLO, dataset, named, bit_depth, advance)
            elif any(self._out / YOLO in path.parents for path in (*superseded, *self.stale_indexes)):
                for name in (yolo.IMAGES, yolo.LABELS, ""):
                    remove_abandoned(self._out / YOLO / name)
                    remove_if_empty(self._out / YOLO / name)
            return sum(not path.exists() for path in {*superseded, *self.stale_indexes})
