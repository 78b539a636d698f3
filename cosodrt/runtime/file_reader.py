"""Reading a pipeline's image files at the networks' size. Photographs are decoded on threads."""

import functools
import math
import os
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from cosodrt import images, masks
from cosodrt.errors import InputError
from cosodrt.images import Photo, Size
from cosodrt.runtime.devices.cpu import downscale_frame
from cosodrt.system import memory
from cosodrt.system.resources import cores

FILE_TYPES = (str, os.PathLike, images.EncodedImage)
_DECODERS = 16
_MOST_KEPT_PIXELS = 1_500_000


class SmallPhoto(NamedTuple):
    """A file's pixels at the networks' size."""

    pixels: np.ndarray
    size: Size
    """The height and width of the upright image at full resolution."""
    whole: np.ndarray | None
    """The full-size pixels, if they were decoded anyway and are few. A second look then need not decode them again."""


@functools.cache
def _pool(process: int, threads: int) -> ThreadPoolExecutor:
    """Return this process's pool of threads. A forked child needs its own, as it has none of its parent's threads."""
    return ThreadPoolExecutor(threads, "cosodrt-decode")


def rereadable(source: images.ImageSource) -> images.ImageSource:
    """Read a pipe into memory, because a second look at its image would otherwise wait for more."""
    with suppress(OSError):  # Decoding reports a file that cannot be read.
        if not isinstance(source, images.EncodedImage) and Path(source).is_fifo():
            return images.EncodedImage(Path(source).read_bytes(), os.fspath(source))
    return source


class FileReader:
    """Turns files and Pillow images into RGB pixels at `size`, the networks' input size.

    `bit_depth` and `threads` are those of `cosodrt.load`.
    """

    def __init__(self, size: Size, bit_depth: int | None = None, threads: int | None = None) -> None:
        self.size, self.bit_depth = size, bit_depth
        self.threads = min(threads or cores(), _DECODERS)

    def submit(self, source: images.ImageSource) -> Future[SmallPhoto]:
        """Start decoding a file on another thread. Large files take turns, so that they fit in memory."""
        return _pool(os.getpid(), self.threads).submit(self._read, source)

    def submit_whole(self, source: images.ImageSource) -> Future[Photo]:
        """Do what `submit` does, but keep the image's full size."""
        return _pool(os.getpid(), self.threads).submit(images.read_photo, source, None, self.bit_depth)

    def _read(self, source: images.ImageSource) -> SmallPhoto:
        pixels, size = images.read_photo(source, self.size, self.bit_depth)
        is_worth_keeping = pixels.shape[:2] == size and math.prod(size) <= _MOST_KEPT_PIXELS
        return SmallPhoto(downscale_frame(pixels, self.size), size, pixels if is_worth_keeping else None)

    def convert(self, image: Image.Image, name: str) -> np.ndarray:
        """Return a Pillow image's RGB pixels at their full size, as they are in memory: they are not turned upright."""
        if not (image.height and image.width):
            raise InputError(f"{name} has {image.width}×{image.height} pixels; expected at least one.")
        images.check_pixel_count((image.height, image.width), name)
        with memory.working_on(name, image.height * image.width):
            return images.to_rgb(image, name, self.bit_depth)

    def read_prior(self, given: object, name: str) -> np.ndarray:
        """Read a ready-made saliency map, from a file or an array, as logits."""
        if isinstance(given, FILE_TYPES):
            given = masks.read_map(given, self.bit_depth, as_prior=True)
        grey = np.asarray(given)
        if grey.ndim != 2 or grey.dtype != np.uint8 or not grey.size:
            raise InputError(
                f"The prior of {name} is {grey.dtype} of shape {grey.shape}; expected a path or an H×W uint8 array."
            )
        grey = downscale_frame(grey, self.size).astype(np.float32)
        return np.log((grey + 0.01) / (255.01 - grey))
