"""Finding the groups of images in the paths on a command line."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from cosodrt import images
from cosodrt.errors import InputError, first_few
from cosodrt.io.files import real_path
from cosodrt.io.ownership import is_ours
from cosodrt.masks import normalise_name
from cosodrt.runtime.frames import check_group_size
from cosodrt.sorting.links import holds_strays
from cosodrt.video.sources import is_video

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Group:
    """The image files that are searched together for a common object."""

    name: str
    """The name of the subfolder for its outputs, masks and priors. It is empty when this is the only group."""
    images: tuple[Path, ...]
    folder: Path | None = None
    """The folder that holds the images, or None if they were named one by one."""

    def __post_init__(self) -> None:
        check_group_size(len(self.images))

    def __str__(self) -> str:
        return self.name or str(self.images[0].parent)


def _few(paths: Sequence[Path]) -> str:
    return first_few([path.name for path in paths], 5)


def _holds_maps(folder: Path) -> bool:
    """Tell whether cosodrt wrote all of a folder's images. One crop among a user's photographs is not enough."""
    verdicts = (is_ours(path) for path in folder.iterdir() if path.suffix.lower() in images.SUFFIXES)
    return next(verdicts, False) and all(verdicts)


def _without_outputs(folders: Sequence[Path], out: Path | None) -> list[Path]:
    outputs = {folder for folder in folders if real_path(folder) == out or _holds_maps(folder) or holds_strays(folder)}
    if outputs:
        logger.info("Not reading output folders: %s.", _few(sorted(outputs)))
    return [folder for folder in folders if folder not in outputs]


def _contents(folder: Path, out: Path | None) -> tuple[list[Path], list[Path]]:
    """Return a folder's images and subfolders, without the output folders of this run or of earlier ones."""
    files, subfolders = images.list_images(folder), _without_outputs(images.list_folders(folder), out)
    if files and subfolders:
        logger.warning(
            "%s holds both images and subfolders. Its own images (%d) are taken as one group; left out: %s.",
            *(folder, len(files), _few(subfolders)),
        )
    return files, subfolders


def _not_a_photograph(video: Path) -> InputError:
    return InputError(
        f"{video} is a video; expected photographs. To mark an object in a video, learn it from photographs with "
        "`cosodrt fit PHOTOS -o STATE`, then run `cosodrt stream VIDEO --state STATE`."
    )


def _nothing_in(folder: Path) -> InputError:
    if video := min(filter(is_video, folder.iterdir()), default=None):
        return _not_a_photograph(video)
    if any(map(holds_strays, images.list_folders(folder))):
        return InputError(f"{folder} holds only strays; expected a group. To use them anyway, give their own folder.")
    return InputError(
        f"{folder} holds no images; expected JPEG, PNG, WebP, TIFF or BMP files, or subfolders of them. Check the path."
    )


def _one_each(folders: Sequence[Path], out: Path | None) -> list[Group]:
    """Make one group of each folder that holds images."""
    groups = []
    for folder in folders:
        if files := _contents(folder, out)[0]:
            name = folder.resolve().name if folder.name in ("", "..") else folder.name
            groups.append(Group(name, tuple(files), folder))
        else:
            logger.warning("%s holds no images of its own, and is left out.", folder)
    if not groups:
        raise _nothing_in(folders[0])
    return groups


def find_groups(paths: Sequence[Path], out: Path | None = None, *, skip_unreadable: bool = False) -> list[Group]:
    """Sort the paths on a command line into groups.

    Image files are one group, and so is a folder of images. Several folders are one group each, and so are the
    subfolders of a folder that has no images of its own.

    Args:
        paths: Either image files or folders.
        out: The output folder, which is not taken for a group when it lies among the subfolders.
        skip_unreadable: Whether unreadable files will be skipped. A video is refused unless this is set and there are
            other files too.
    """
    out = out and real_path(out)
    for path in paths:
        if not path.exists():
            raise InputError(f"{path} does not exist. Give image files, or folders of them.")
    videos = list(filter(is_video, paths))
    if videos and (len(videos) == len(paths) or not skip_unreadable):
        raise _not_a_photograph(videos[0])
    folders = [path for path in paths if path.is_dir()]
    if not folders:
        return [Group("", tuple(dict.fromkeys(paths)))]
    if len(folders) < len(paths):
        raise InputError(
            f"{folders[0]} is a folder, among files. Give only files, as one group, or only folders, as one each."
        )
    if len(folders) > 1:
        groups = _one_each(_without_outputs(folders, out) or folders, out)
        name, count = Counter(normalise_name(group.name) for group in groups).most_common(1)[0]
        if count > 1:
            raise InputError(f"{count} folders are named '{name}' and would share their outputs. Run them separately.")
        return groups
    files, subfolders = _contents(folders[0], out)
    if not files and not subfolders:
        raise _nothing_in(folders[0])
    return [Group("", tuple(files), folders[0])] if files else _one_each(subfolders, out)


def emptied_groups(paths: Sequence[Path], out: Path, groups: Sequence[Group]) -> list[Group]:
    """Find the groups that an earlier run on the same folders may have had, and that now have no images.

    The candidates are the given folders and the subfolders of `out`. Their results would be stale beside the new ones.
    A folder that has been moved away is no input of this run, so its results stay.
    """
    if not (out.is_dir() and paths[0].is_dir()):
        return []
    if len(paths) > 1:
        candidates = {folder.name: folder for folder in paths}
    else:
        candidates = {"": paths[0]} | {folder.name: paths[0] / folder.name for folder in images.list_folders(out)}
    present = {group.name for group in groups}
    return [
        Group(name, (), folder)
        for name, folder in candidates.items()
        if name not in present and folder.is_dir() and not images.list_images(folder)
    ]
