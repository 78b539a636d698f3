"""Keeping a stream's maps as PNG files."""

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
from cosodrt.video.marking import Marked

_MAP_NAME = re.compile(r"\d{6,}\.png", re.IGNORECASE)


def check_writable(folder: Path) -> None:
    """Refuse a folder now, so that the mistake does not show only after a model has loaded and a camera has started."""
    check_can_hold_outputs(folder)
    nearest = next(filter(Path.exists, (folder, *folder.absolute().parents)))
    if not os.access(nearest, os.W_OK):
        raise InputError(f"{nearest} is not a folder that you can write to. Choose another output.")


class MapFolder:
    """Writes `000000.png` and so on, by each frame's index. Other runs are kept out until it is closed or dropped."""

    def __init__(
        self, folder: PathLike, inputs: Iterable[PathLike] = (), *, live: bool = False, overwrite: bool = False
    ) -> None:
        """The first map takes the place of all that an earlier run made here from the same `inputs`.

        Args:
            folder: Where the maps go.
            inputs: The files that the maps are made from, such as `Source.files()`. They are never replaced.
            live: Whether the frames come from a live source, which is never the same as an earlier run's.
            overwrite: Also replace other numbered frames.
        """
        self.folder, self._inputs = Path(folder), list(map(Path, inputs))
        self._claim = Claim.of(self._inputs, live=live, overwrite=overwrite)
        self._drafts: Drafts | None = None
        check_writable(self.folder)
        self._superseded()

    def _superseded(self) -> set[str]:
        """Every numbered frame is in the way, as it would pass for one of this run's maps if it stayed."""
        frames = [path for path in self.folder.glob("*") if _MAP_NAME.fullmatch(path.name)]
        check_spares_inputs(frames, self._inputs)
        found = read_stamps(map(str, frames))
        return self._claim.superseded(found, in_the_way=found)

    def _take_folder(self) -> Drafts:
        drafts = Drafts.for_folder(self.folder)
        self._release = weakref.finalize(self, drafts.close)
        try:
            for path in self._superseded():  # Another run may have written here since the first look.
                Path(path).unlink(missing_ok=True)
        except BaseException:
            self._release()
            raise
        return drafts

    def write(self, marked: Marked) -> Path:
        if self._drafts is None:
            self._drafts = self._take_folder()
        name = f"{marked.index:06d}.png"
        self._drafts.write(name, stamp_png(images.encode_png(marked.map), self._claim.stamp(name)))
        return self.folder / name

    def close(self) -> None:
        if self._drafts is not None:
            self._release()

    def __enter__(self) -> "MapFolder":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
