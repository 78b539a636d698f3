"""Saving a stream's maps as PNG files."""

import dataclasses
import os
import re
import weakref
from collections.abc import Iterable
from pathlib import Path

from cosodrt import images
from cosodrt.errors import InputError
from cosodrt.io.files import Drafts, check_can_hold_outputs
from cosodrt.io.ownership import Claim, check_spares_inputs, read_stamps, stamp_png
from cosodrt.models.recipe import PathLike
from cosodrt.video.streaming import FrameResult

_MAP_NAME = re.compile(r"\d{6,}\.png", re.IGNORECASE)


def check_writable(folder: Path) -> None:
    """Refuse a folder that cannot be written, before any time goes into loading a model and starting a camera."""
    check_can_hold_outputs(folder)
    nearest = next(filter(Path.exists, (folder, *folder.absolute().parents)))
    if not os.access(nearest, os.W_OK):
        raise InputError(f"{nearest} is not a folder that you can write to. Choose another output.")


class MapFolder:
    """Saves each frame's map as a PNG file that is named after the frame's index, such as `000000.png`.

    The maps of a named object go into a subfolder of its name. Use it in a `with` block. From the first map on,
    other runs cannot write to the folder until this object is closed or garbage-collected.
    """

    def __init__(
        self, folder: PathLike, inputs: Iterable[PathLike] = (), *, live: bool = False, overwrite: bool = False
    ) -> None:
        """Check that the folder may be written.

        Writing the first map removes all the maps that an earlier run made here from the same `inputs`.

        Args:
            folder: Where the maps go.
            inputs: The files that the maps are made from, such as `VideoSource.files()`. They are never replaced.
            live: Whether the frames come from a live source, which is never the same as an earlier run's.
            overwrite: Also replace other numbered frames.
        """
        self.folder, self._inputs = Path(folder), list(map(Path, inputs))
        self._claim = Claim.of(self._inputs, live=live, overwrite=overwrite)
        self._drafts: Drafts | None = None
        self._settings, self._named = {"live": live, "overwrite": overwrite}, dict[str, MapFolder]()
        check_writable(self.folder)
        self._superseded()

    def of_object(self, name: str) -> "MapFolder":
        """Return the subfolder for a named object's maps, after checking that it may be written."""
        if name in ("", "..") or Path(name).name != name:
            raise InputError(f"The object's name is {name!r}; expected one that can name a folder. Rename its state.")
        if name not in self._named:
            self._named[name] = MapFolder(self.folder / name, self._inputs, **self._settings)
        return self._named[name]

    def _superseded(self) -> set[str]:
        """Return the existing maps that this run must remove, or raise an InputError if it may not.

        Every numbered PNG file counts, because it would be mistaken for one of this run's maps if it stayed.
        """
        frames = [path for path in self.folder.glob("*") if _MAP_NAME.fullmatch(path.name)]
        check_spares_inputs(frames, self._inputs)
        found = read_stamps(map(str, frames))
        return self._claim.superseded(found, in_the_way=found)

    def _take_folder(self) -> Drafts:
        """Lock the folder, and remove the earlier maps."""
        drafts = Drafts.for_folder(self.folder)
        self._release = weakref.finalize(self, drafts.close)
        try:
            for path in self._superseded():  # Another run may have written here since the first look.
                Path(path).unlink(missing_ok=True)
        except BaseException:
            self._release()
            raise
        return drafts

    def write(self, result: FrameResult) -> Path:
        """Save the map of one result of `stream`, and return the file's path."""
        if result.name is not None:
            return self.of_object(result.name).write(dataclasses.replace(result, name=None))
        if self._drafts is None:
            self._drafts = self._take_folder()
        name = f"{result.index:06d}.png"
        self._drafts.write(name, stamp_png(images.encode_png(result.map), self._claim.stamp(name)))
        return self.folder / name

    def close(self) -> None:
        """Unlock the folder, so that other runs can write to it."""
        for subfolder in self._named.values():
            subfolder.close()
        if self._drafts is not None:
            self._release()

    def __enter__(self) -> "MapFolder":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
