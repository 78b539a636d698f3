"""Turning groups into tasks. Outputs that would destroy other files are refused here, before a model loads."""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from cosodrt.batch.groups import Group
from cosodrt.batch.outputs import (
    BOXES,
    COCO,
    SUBFOLDERS,
    YOLO,
    OutputOptions,
    Outputs,
    claim_for_object,
    earlier_objects,
)
from cosodrt.errors import InputError
from cosodrt.io.files import check_can_hold_outputs
from cosodrt.io.ownership import Claim, hash_of_live_source, hash_paths
from cosodrt.masks import normalise_name, pair_by_stem
from cosodrt.runtime.state import GroupState

_TAKEN_NAMES = {*SUBFOLDERS, BOXES, COCO, YOLO}


@dataclass(frozen=True)
class Task:
    """One group's work. It can be sent to another process."""

    group: Group
    folder: Path
    outputs: tuple[Outputs, ...]
    """What to write. With several states, there is one for each, in a subfolder of its name."""
    vacated: tuple[Outputs, ...]
    """The places where this run writes nothing, and where a run with other states may have left results."""
    priors: tuple[Path, ...] | None = None
    state: GroupState | Mapping[str, GroupState] | None = None
    skip_unreadable: bool = False
    reads_a_pipe: bool = False
    """Whether an input is a pipe, which can be read only once and never counts as the same as an earlier run's."""
    stale_labels: tuple[Path, ...] = ()
    """The files of an earlier run's labels that go before the first new map is written."""

    @property
    def places(self) -> list[Outputs]:
        """All that the task may change, in the order in which every run locks the folders."""
        return sorted((*self.outputs, *self.vacated), key=lambda outputs: outputs.folder)

    def paths(self) -> list[str]:
        return [path for outputs in self.outputs for path in outputs.paths()]

    def object_names(self) -> Sequence[str | None]:
        """Return the name of the object in each of `outputs`, which is None unless there are several states."""
        return list(self.state) if isinstance(self.state, Mapping) else [None]


class _Inputs:
    """The real paths of a run's input files. Each folder is listed once, which saves a system call for each file."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self.real_paths: dict[Path, str] = {}
        self.pipes: set[Path] = set()
        self.folders: set[str] = set()
        """The real paths of the folders in which the inputs were named."""
        self._by_real_folder: dict[str, dict[str, Path]] = defaultdict(dict)
        by_folder = defaultdict(list)
        for path in paths:
            by_folder[os.path.split(path)[0]].append(path)
        for folder, members in by_folder.items():
            self._add(os.path.realpath(folder), members)

    def _add(self, folder: str, paths: Sequence[Path]) -> None:
        self.folders.add(folder)
        plain = _plain_files(folder)
        for path in paths:
            if (name := path.name) in plain:
                real_folder = folder
            else:
                real_folder, name = os.path.split(os.path.realpath(path))
                if path.exists() and not path.is_file():
                    self.pipes.add(path)
            self.real_paths[path] = f"{real_folder}/{name}"
            self._by_real_folder[real_folder][name] = path

    def inside(self, folder: Path) -> dict[str, Path]:
        """Return the inputs that really lie in a folder, once links are followed, by their names there."""
        return self._by_real_folder.get(os.path.realpath(folder), {}) if os.path.lexists(folder) else {}


def _plain_files(folder: str) -> set[str]:
    """Return the names in a folder that are known to be regular files, and so neither links nor pipes."""
    try:
        with os.scandir(folder) as entries:
            return {entry.name for entry in entries if entry.is_file(follow_symlinks=False)}
    except OSError:
        return set()


def _claim(group: Group, inputs: _Inputs, overwrite: bool) -> Claim:
    """Work out which earlier results a group may replace.

    A folder counts as the same input even after photographs in it are added, edited or removed.
    """
    real_paths = [inputs.real_paths[path] for path in group.images]
    if inputs.pipes and not inputs.pipes.isdisjoint(group.images):
        return Claim(hash_of_live_source(), overwrite, tuple(hash_of_live_source() for _ in real_paths))
    given = [os.path.realpath(group.folder)] if group.folder else real_paths
    return Claim(hash_paths(given), overwrite, tuple(hash_paths([path]) for path in real_paths))


def _plan_outputs(group: Group, folder: Path, wanted: OutputOptions, inputs: _Inputs, claim: Claim) -> Outputs:
    """Return a group's outputs, or raise an InputError if they would lie among the inputs or replace one."""
    outputs = Outputs(group, folder, wanted, claim)
    inside = {
        outputs.path(subfolder, name): given
        for subfolder in ("", *SUBFOLDERS)
        for name, given in inputs.inside(folder / subfolder).items()
    }
    for place in outputs.folders() if group.images else ():
        check_can_hold_outputs(place)
        if os.path.realpath(place) in inputs.folders:
            raise InputError(
                f"Outputs would go to {place}, among the inputs, and could replace them. "
                "Choose another folder with -o; a new one inside it will do."
            )
    if inside and (path := next(filter(inside.__contains__, outputs.paths()), None)):
        raise InputError(f"The output {path} would replace the input {inside[path]}. Choose another folder with -o.")
    return Outputs(group, folder, wanted, claim, frozenset(inside))


def _check_object_names(names: Iterable[str]) -> None:
    for name in names:
        if name.startswith(".") or name.lower().endswith(".png") or normalise_name(name) in _TAKEN_NAMES:
            raise InputError(
                f"A state is named '{name}', and its folder would be hidden or clash with other outputs. "
                "Rename its file."
            )


def _plan_folders(
    group: Group, folder: Path, wanted: OutputOptions, inputs: _Inputs, claim: Claim, objects: Sequence[str]
) -> tuple[tuple[Outputs, ...], tuple[Outputs, ...]]:
    """Return a task's `outputs` and `vacated`. `objects` has the states' names if there are several."""
    written = (objects or [""]) if group.images else []
    unwritten = {"", *earlier_objects(folder, claim)}.difference(written)

    def plan(name: str, group: Group, wanted: OutputOptions) -> Outputs:
        return _plan_outputs(group, folder / name, wanted, inputs, claim_for_object(claim, name) if name else claim)

    return (
        tuple(plan(name, group, wanted) for name in written),
        tuple(plan(name, Group(group.name, ()), OutputOptions()) for name in sorted(unwritten)),
    )


def plan_tasks(
    groups: Sequence[Group],
    out: Path,
    wanted: OutputOptions,
    *,
    prior_maps: Path | None = None,
    state: GroupState | Mapping[str, GroupState] | None = None,
    skip_unreadable: bool = False,
    overwrite: bool = False,
) -> list[Task]:
    """Make one task for each group. Missing priors, and outputs that may not be written, are refused here."""
    objects = list(state) if isinstance(state, Mapping) else []
    _check_object_names(objects)
    priors = [
        tuple(pair_by_stem(group.images, prior_maps / group.name, "prior map")) if prior_maps and group.images else None
        for group in groups
    ]
    files = [(*group.images, *(maps or ())) for group, maps in zip(groups, priors, strict=True)]
    inputs = _Inputs(path for paths in files for path in paths)
    tasks = []
    for group, maps, paths in zip(groups, priors, files, strict=True):
        folder = out / group.name
        outputs, vacated = _plan_folders(group, folder, wanted, inputs, _claim(group, inputs, overwrite), objects)
        task = Task(group, folder, outputs, vacated, maps, state, skip_unreadable, not inputs.pipes.isdisjoint(paths))
        for place in () if overwrite else task.places:
            place.superseded()
        tasks.append(task)
    return tasks
