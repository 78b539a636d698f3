"""PyTorch's results for a user's images, as files that a machine without PyTorch can read."""

import json
import shutil
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from cosodrt.batch.groups import Group
from cosodrt.bundle.manifest import File, Method, Record
from cosodrt.errors import InputError
from cosodrt.io.files import atomic_folder, sha256
from cosodrt.io.ownership import Claim, check_whole_folder
from cosodrt.runtime.detail.levels import Detail
from cosodrt.verification.image_tensors import read_tensors, write_tensors
from cosodrt.verification.preprocessing import Sample

INDEX = "reference.json"
_FORMAT = 1
_REMEDY = "Copy the whole folder again, or record it again with --save-reference."


@dataclass(frozen=True)
class RecordedGroup:
    group: Group
    """This gives the images their names. Its paths need not exist on this machine."""
    photos: Sequence[Path]
    tensors: Sequence[Path]
    """For each image, the file of its `ImageTensors`."""
    second_looks: Mapping[int, Path]
    """The final map of each image that got a second look, as a PNG file, by the image's place in the group."""


@dataclass(frozen=True)
class Recording:
    origin: str
    sample: Sample
    groups: Sequence[Group]
    recorded: Iterable[RecordedGroup]
    """One for each of `groups`. It may be made on demand, and last only until the next is asked for."""
    detail: Detail


class _Image(Record, frozen=True):
    name: str
    photo: File
    tensors: File
    second_look: File | None = None


class _Group(Record, frozen=True):
    name: str
    images: list[_Image]


class _Index(Record, frozen=True):
    format: int
    method: Method
    sample: File
    groups: list[_Group]
    stamp: str = ""
    """Records which inputs it was made from, for a later run that would replace it."""
    detail: Detail = "off"

    def files(self) -> list[File]:
        entries = (image for group in self.groups for image in group.images)
        files = (file for image in entries for file in (image.photo, image.tensors, image.second_look))
        return [self.sample, *filter(None, files)]


def _read_index(folder: Path) -> _Index:
    if not (folder / INDEX).is_file():
        raise InputError(f"{folder} has no {INDEX}; expected a folder that `verify --save-reference` wrote.")
    try:
        # The standard library's JSON keeps file names that are not UTF-8.
        index = msgspec.convert(json.loads((folder / INDEX).read_bytes()), _Index)
    except (ValueError, msgspec.ValidationError) as error:
        raise InputError(f"{folder / INDEX} is damaged ({error}). {_REMEDY}") from error
    if index.format != _FORMAT:
        raise InputError(f"{folder} has format {index.format}; this cosodrt reads {_FORMAT}. Record it again.")
    if not index.groups or not all(group.images for group in index.groups):
        raise InputError(f"{folder / INDEX} is damaged (it lists no images). {_REMEDY}")
    return index


def check_output(folder: Path, claim: Claim) -> None:
    """Refuse a folder that holds anything but a reference which `claim` may replace."""
    check_whole_folder(
        folder, "a reference", INDEX, lambda: [folder / file.name for file in _read_index(folder).files()]
    )
    claim.check_file(folder / INDEX)


def save(recording: Recording, method: Method, folder: Path, claim: Claim) -> None:
    """Write a folder that needs nothing else: it holds a copy of each photograph."""
    check_output(folder, claim)
    with atomic_folder(folder) as draft:

        def keep(source: Path, name: str) -> File:
            return File(name, sha256(shutil.copyfile(source, draft / name)))

        groups = []
        for number, one in enumerate(recording.recorded):
            entries = []
            for place, (photo, tensors) in enumerate(zip(one.photos, one.tensors, strict=True)):
                stem = f"{number}-{place}"
                final = keep(one.second_looks[place], f"{stem}.png") if place in one.second_looks else None
                entries.append(_Image(photo.name, keep(photo, f"{stem}.photo"), keep(tensors, f"{stem}.npz"), final))
            groups.append(_Group(one.group.name, entries))
        write_tensors(draft / "sample.npz", recording.sample)
        sample = File("sample.npz", sha256(draft / "sample.npz"))
        index = _Index(_FORMAT, method, sample, groups, claim.stamp(INDEX), recording.detail)
        (draft / INDEX).write_text(json.dumps(msgspec.to_builtins(index), indent=2))
        check_output(folder, claim)


def identity(method: Method) -> tuple[object, ...]:
    """Return what a bundle must have in common with a recording to be compared with it. Its precision may differ."""
    return method.fingerprint, method.size, method.grouping, method.refinement


def _describe(method: Method) -> str:
    ranking, crf = ("on" if used else "off" for used in (method.refinement.use_ranking, method.refinement.use_crf))
    return (
        f"{method.model} (weights {method.fingerprint[:12]}) at {method.size[0]}x{method.size[1]} "
        f"with ranking {ranking} and the CRF {crf}"
    )


def _check_same_images(index: _Index, given: Sequence[Group], folder: Path) -> None:
    recorded = sorted(sorted(image.photo.sha256 for image in group.images) for group in index.groups)
    if recorded != sorted(sorted(map(sha256, group.images)) for group in given):
        raise InputError(
            f"{folder} was recorded from other images or groups than these. "
            "Leave the images out, as it has its own copies, or record it again."
        )


def load(folder: Path, method: Method, given: Sequence[Group] = ()) -> Recording:
    """Open a saved recording. It must be whole, be made with `method`, and hold the `given` groups if there are any."""
    index = _read_index(folder)
    if identity(index.method) != identity(method):
        now = _describe(method) if _describe(method) != _describe(index.method) else "that, with other settings"
        raise InputError(
            f"{folder} was recorded for {_describe(index.method)}, but this is {now}. "
            "Use the same bundle and switches, or record it again."
        )
    for file in index.files():
        if not (folder / file.name).is_file() or sha256(folder / file.name) != file.sha256:
            raise InputError(f"{folder / file.name} is missing or damaged. {_REMEDY}")
    if given:
        _check_same_images(index, given, folder)
    groups = [
        RecordedGroup(
            Group(group.name, tuple(Path(image.name) for image in group.images)),
            [folder / image.photo.name for image in group.images],
            [folder / image.tensors.name for image in group.images],
            {place: folder / image.second_look.name for place, image in enumerate(group.images) if image.second_look},
        )
        for group in index.groups
    ]
    origin = f"FP32 PyTorch, recorded in {folder.resolve().name}"
    sample = read_tensors(folder / index.sample.name)
    return Recording(origin, sample, [one.group for one in groups], groups, index.detail)
