"""Getting a frame's full-size pixels back after the first pass, for a second look."""

import functools
from collections.abc import Callable, Sequence

from cosodrt.errors import InputError
from cosodrt.runtime.detail.views import Picture
from cosodrt.runtime.file_reader import FILE_TYPES, FileReader
from cosodrt.runtime.frames import Frame
from cosodrt.runtime.store import Store


def keep_originals(batch: Sequence[Frame], store: Store, is_needed: Callable[[Frame], bool]) -> None:
    """Move the pixels that only these frames hold into the store, which bounds their memory, or let go of them."""
    for frame in batch:
        if not is_needed(frame):
            frame.original = frame.decoded = None
        elif frame.decoded is not None:
            store.spare_bytes -= frame.decoded.nbytes
            frame.decoded = frame.decoded if store.spare_bytes >= 0 else None
        elif frame.is_copy:
            frame.original = functools.partial(store.get, store.put(frame.original))


def read_originals(reader: FileReader, bgr: bool, frames: Sequence[Frame]) -> list[Picture]:
    """Return the frames at their full size, and let go of them. Files that were not kept are decoded again."""
    files = {
        frame.index: reader.submit_whole(frame.original)
        for frame in frames
        if isinstance(frame.original, FILE_TYPES) and frame.decoded is None
    }
    pictures = []
    for frame in frames:
        pixels = frame.original if frame.decoded is None else frame.decoded
        frame.original = frame.decoded = None
        if frame.index in files:
            pixels = files[frame.index].result().pixels
            if pixels.shape[:2] != frame.size:
                raise InputError(f"{frame.name} changed while it was being read. Run again when it is complete.")
        pictures.append(Picture(frame.name, pixels() if callable(pixels) else pixels, bgr and frame.file is None))
    return pictures
