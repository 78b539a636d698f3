"""Which groups the paths on a command line hold."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from cosodrt import images
from cosodrt.errors import InputError, some
from cosodrt.masks import fold
from cosodrt.runtime.frames import check_group_size

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Group:
    name: str
    """The subfolder of its outputs, masks and priors; empty when it is the only group."""
    images: tuple[Path, ...]

    def __post_init__(self) -> None:
        check_group_size(len(self.images))

    def __str__(self) -> str:
        return self.name or str(self.images[0].parent)


def _few(paths: Sequence[Path]) -> str:
    return some([path.name for path in paths], 5)


def _holds_maps(folder: Path) -> bool:
    """Whether all of its images are ours. A crop among a user's photographs does not make them outputs."""
    files = [path for path in folder.iterdir() if path.suffix.lower() in images.SUFFIXES]
    return bool(files) and all(map(images.is_ours, files))


def _without_outputs(folders: Sequence[Path], out: Path | None) -> list[Path]:
    outputs = {folder for folder in folders if folder.resolve() == out or _holds_maps(folder)}
    if outputs:
        logger.info("Not reading output folders: %s.", _few(sorted(outputs)))
    return [folder for folder in folders if folder not in outputs]


def _contents(folder: Path, out: Path | None) -> tuple[list[Path], list[Path]]:
    """A folder's images and its subfolders, other than those of this run's outputs or an earlier one's."""
    files, subfolders = images.list_images(folder), _without_outputs(images.list_folders(folder), out)
    if files and subfolders:
        logger.warning(
            "%s holds both images and subfolders. Its own images (%d) are taken as one group; left out: %s.",
            *(folder, len(files), _few(subfolders)),
        )
    return files, subfolders


def _nothing_in(folder: Path) -> InputError:
    return InputError(
        f"{folder} holds no images; expected JPEG, PNG, WebP, TIFF or BMP files, or subfolders of them. Check the path."
    )


def _one_each(folders: Sequence[Path], out: Path | None) -> list[Group]:
    groups = []
    for folder in folders:
        if files := _contents(folder, out)[0]:
            groups.append(Group(folder.resolve().name if folder.name in ("", "..") else folder.name, tuple(files)))
        else:
            logger.warning("%s holds no images of its own, and is left out.", folder)
    if not groups:
        raise _nothing_in(folders[0])
    return groups


def find_groups(paths: Sequence[Path], out: Path | None = None) -> list[Group]:
    """Files are one group, and so is a folder of images. Several folders, or a folder of them, are one each."""
    out = out and out.resolve()
    for path in paths:
        if not path.exists():
            raise InputError(f"{path} does not exist. Give image files, or folders of them.")
    folders = [path for path in paths if path.is_dir()]
    if not folders:
        return [Group("", tuple(dict.fromkeys(paths)))]
    if len(folders) < len(paths):
        raise InputError(
            f"{folders[0]} is a folder, among files. Give only files, as one group, or only folders, as one each."
        )
    if len(folders) > 1:
        groups = _one_each(_without_outputs(folders, out) or folders, out)
        name, count = Counter(fold(group.name) for group in groups).most_common(1)[0]
        if count > 1:
            raise InputError(f"{count} folders are named '{name}' and would share their outputs. Run them separately.")
        return groups
    files, subfolders = _contents(folders[0], out)
    if not files and not subfolders:
        raise _nothing_in(folders[0])
    return [Group("", tuple(files))] if files else _one_each(subfolders, out)
