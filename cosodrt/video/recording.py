"""Keeping a stream's results: maps as PNG files, and a video with the object tinted."""

import logging
import os
import re
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from cosodrt import images, results
from cosodrt.errors import CosodrtError, InputError
from cosodrt.files import MARK, check_ours, write_atomically
from cosodrt.images import opencv
from cosodrt.recipe import PathLike
from cosodrt.video.marking import Marked
from cosodrt.video.sources import check_encodable

logger = logging.getLogger(__name__)
_SUFFIXES = (".mp4", ".mov")  # their index comes last, so a file that was cut short cannot pass for whole
_SIGNATURE = (8 + len(MARK)).to_bytes(4, "big") + b"free" + MARK.encode()  # a box that players pass over
_OUTLINE = (255, 255, 255)


def _check_folder(folder: Path) -> None:
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(f"{nearest} is not a folder that you can write to. Choose another output.")


class MapFolder:
    """Writes `000000.png` and so on, by each frame's index."""

    def __init__(self, folder: PathLike) -> None:
        self.folder = Path(folder)
        _check_folder(self.folder)
        if taken := next((path for path in self.folder.glob("*.png") if re.fullmatch(r"\d{6,}", path.stem)), None):
            raise InputError(
                f"{self.folder} already holds numbered frames, such as {taken.name}, which the maps would replace "
                "or mix with. Choose a new or empty folder."
            )

    def write(self, marked: Marked) -> Path:
        path = self.folder / f"{marked.index:06d}.png"
        write_atomically(path, images.encode_png(marked.map))
        return path


class OverlayVideo:
    """Use it in a `with` block. However that ends, the frames written so far become a whole video at `path`."""

    def __init__(self, path: PathLike, inputs: Iterable[PathLike]) -> None:
        """`inputs` are the files that it must not replace, such as `Source.files()`."""
        self.path, self.frames = Path(path), 0
        if self.path.suffix.lower() not in _SUFFIXES or self.path.is_dir():
            raise InputError(f"The overlay is {path}; expected the name of a file ending in {' or '.join(_SUFFIXES)}.")
        for given in inputs if self.path.exists() else ():
            if self.path.samefile(given):
                raise InputError(f"The overlay {path} would replace the input {given}. Choose another name.")
        check_ours(self.path)
        check_encodable(str(self.path.absolute().parent), f"The folder of {path}")
        _check_folder(self.path.parent)
        self._cv2 = opencv()
        self._writer: Any = None

    def __enter__(self) -> "OverlayVideo":
        return self

    def _start(self, marked: Marked) -> None:
        cv2, suffix = self._cv2, self.path.suffix.lower()
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._folder = tempfile.TemporaryDirectory(".partial", ".cosodrt-", self.path.absolute().parent)
        self._partial = Path(self._folder.name, f"overlay{suffix}")  # FFmpeg picks the container by the suffix
        self._size = tuple(side + side % 2 for side in marked.map.shape[::-1])  # the codec takes even sides
        codec = cv2.VideoWriter.fourcc(*"mp4v")
        self._writer = cv2.VideoWriter(str(self._partial), cv2.CAP_FFMPEG, codec, marked.rate, self._size)
        if not self._writer.isOpened():
            raise CosodrtError(f"OpenCV cannot write {self.path}. Check the disk, and for FFmpeg in `cosodrt doctor`.")

    def write(self, marked: Marked) -> None:
        cv2 = self._cv2
        if self._writer is None:
            self._start(marked)
        picture = cv2.cvtColor(results.overlay(marked.frame, marked.map), cv2.COLOR_RGB2BGR)
        if box := marked.box:
            cv2.rectangle(picture, (box.left, box.top), (box.right - 1, box.bottom - 1), _OUTLINE, 2)
        self._writer.write(cv2.resize(picture, self._size))  # it would drop a frame of another size unannounced
        self.frames += 1

    def __exit__(self, *_: object) -> None:
        if self._writer is None:
            return
        try:
            self._writer.release()
            if self.frames:
                self._check()
                with self._partial.open("ab") as file:
                    file.write(_SIGNATURE)
                self._partial.replace(self.path)
                logger.info("Wrote %s.", self.path)
        finally:
            self._writer = None
            self._folder.cleanup()

    def _check(self) -> None:
        """OpenCV's writer reports no errors, not even a full disk."""
        written = self._cv2.VideoCapture(str(self._partial), self._cv2.CAP_FFMPEG)
        whole = written.get(self._cv2.CAP_PROP_FRAME_COUNT) >= self.frames and written.grab()
        written.release()
        if not whole:
            raise CosodrtError(f"{self.path} could not be written whole, and was not kept. Check the free disk space.")
