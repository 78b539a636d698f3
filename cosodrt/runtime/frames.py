"""What callers give as frames, checked and gathered into batches. Files are decoded ahead, on threads."""

import collections
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from cosodrt import images
from cosodrt.errors import InputError
from cosodrt.images import Size
from cosodrt.runtime.devices.cpu import downscale_frame
from cosodrt.runtime.file_reader import FILE_TYPES, FileReader, SmallPhoto, rereadable
from cosodrt.runtime.protocols import Array, Device

MAX_GROUP = 100_000
_BATCH_PIXELS = 64_000_000  # This bounds the memory of one batch's frames and maps at their full size.
_DLPACK_CUDA = (2, 13)  # These are DLPack's codes for device memory and managed memory.


@dataclass(slots=True)
class Frame:
    index: int
    size: Size
    pixels: Array
    on_gpu: bool = False
    """Whether the caller gave it on the GPU, and so gets its map there."""
    file: str | None = None
    """The name of the file or Pillow image that it came from. Then `pixels` are RGB, at the networks' size."""
    prior: Array = None
    """The logits of a ready-made saliency map, at the networks' size."""
    original: Any = None
    """For a second look: the frame's file, its full-size array, or a function that gives that array."""
    is_copy: bool = False
    """Whether that array is held by this frame alone, and not by the caller."""
    decoded: np.ndarray | None = None
    """A small file's full-size pixels, for as long as there is room for them."""

    @property
    def name(self) -> str:
        return self.file or f"Frame {self.index}"


@dataclass(frozen=True)
class _Decoding:
    """A file that another thread is still decoding."""

    index: int
    source: images.ImageSource
    photo: Future[SmallPhoto]


def _is_on_gpu(frame: Any) -> bool:
    if hasattr(frame, "__dlpack_device__"):
        return frame.__dlpack_device__()[0] in _DLPACK_CUDA
    return hasattr(frame, "__cuda_array_interface__")


@functools.lru_cache(1024)
def _check_array(shape: tuple[int, ...], dtype: np.dtype, index: int) -> None:
    name = f"Frame {index}"
    if len(shape) != 3 or shape[2] != 3 or 0 in shape:
        raise InputError(
            f"{name} has shape {shape}; expected H×W×3. Put the channels last, repeat a grey channel, or drop alpha."
        )
    if dtype != np.uint8:
        raise InputError(f"{name} has type {dtype}; expected uint8. Scale it to 0..255 and convert it.")
    images.check_pixel_count((shape[0], shape[1]), name)


def _as_array(given: Any, name: str, device: Device) -> Array:
    """Return a caller's array or tensor as NumPy's or, if it is on the GPU, as CuPy's, without a copy."""
    given = given.detach() if hasattr(given, "detach") else given  # PyTorch exports no tensor that requires a gradient.
    if _is_on_gpu(given):
        return device.adopt(given, name)
    if not hasattr(given, "__array__") and not hasattr(given, "__array_interface__"):
        raise InputError(f"{name} is a {type(given).__name__}; expected a path or an H×W×3 uint8 array.")
    return np.asarray(given)


def _from_array(index: int, given: Any, device: Device) -> Frame:
    """Check one array. The GPU is idle while this runs on the first batch, so the usual types skip conversion."""
    pixels = given
    if not (type(given) is np.ndarray or device.owns(given)):
        pixels = _as_array(given, f"Frame {index}", device)
    _check_array(pixels.shape, pixels.dtype, index)
    return Frame(index, pixels.shape[:2], pixels, type(pixels) is not np.ndarray, original=pixels)


def _from_file(decoding: _Decoding) -> Frame:
    photo = decoding.photo.result()
    return Frame(
        decoding.index,
        photo.size,
        photo.pixels,
        file=str(decoding.source),
        original=decoding.source,
        decoded=photo.whole,
    )


def _from_pillow(index: int, image: Image.Image, reader: FileReader) -> Frame:
    pixels = reader.convert(image, name := f"Frame {index}")
    small = downscale_frame(pixels, reader.size)
    return Frame(index, (image.height, image.width), small, file=name, original=pixels, is_copy=True)


def one_for_each(frames: Iterable[object], priors: Sequence[object]) -> Iterable[object]:
    """Return the frames, and refuse them unless they are as many as the priors. A generator is checked as it runs."""

    def check(count: int) -> None:
        if count != len(priors):
            raise InputError(f"There are {len(priors)} priors for {count} frames; give one for each.")

    def counted() -> Iterator[object]:
        count = 0
        for count, frame in enumerate(frames, 1):
            check(max(count, len(priors)))
            yield frame
        check(count)

    _check_group(frames)
    if not isinstance(frames, Sequence):
        return counted()
    check(len(frames))
    return frames


def _check_group(frames: Any) -> None:
    if isinstance(frames, FILE_TYPES) or getattr(frames, "ndim", 4) != 4 or not isinstance(frames, Iterable):
        raise InputError(
            f"The frames are one {type(frames).__name__}; expected a list of paths or of H×W×3 arrays. "
            "For a single image, pass [image]."
        )
    if isinstance(frames, Sequence):
        check_group_size(len(frames))


def check_group_size(count: int) -> None:
    if count > MAX_GROUP:
        raise InputError(
            f"The group has more than {MAX_GROUP:,} images, which is the limit. "
            "Fit a state on a sample, and apply it to the rest in parts."
        )


def read_frames(
    frames: Iterable[object],
    reader: FileReader,
    device: Device,
    ahead: int,
    skip: Callable[[InputError], None] | None,
) -> Iterator[Frame]:
    """Check the caller's frames, and give them in order.

    Args:
        frames: Paths, Pillow images or arrays, or one N×H×W×3 array.
        reader: Decodes the files, on its threads.
        device: Adopts the arrays that are on a GPU.
        ahead: How many files may be decoded ahead of the caller.
        skip: If this is given, an unreadable file is passed to it and left out.
    """
    _check_group(frames)
    if hasattr(frames, "ndim") and _is_on_gpu(frames):  # One N×H×W×3 tensor is adopted as a whole.
        frames = _as_array(frames, "The batch of frames", device)
    waiting: collections.deque[Frame | _Decoding] = collections.deque()

    # A generator may refill one buffer, so its frames must be copied.
    must_copy = not (isinstance(frames, Sequence) or hasattr(frames, "ndim"))

    def release(keep: int) -> Iterator[Frame]:
        while waiting and (len(waiting) > keep or isinstance(waiting[0], Frame)):
            first = waiting.popleft()
            try:
                frame = first if isinstance(first, Frame) else _from_file(first)
            except InputError as error:
                if skip is None:
                    raise
                skip(error)
            else:
                yield frame

    try:
        for index, given in enumerate(frames):
            check_group_size(index + 1)
            if isinstance(given, FILE_TYPES):
                source = rereadable(given)
                waiting.append(_Decoding(index, source, reader.submit(source)))
            elif isinstance(given, Image.Image):
                waiting.append(_from_pillow(index, given, reader))
            else:
                frame = _from_array(index, given, device)
                if must_copy:
                    with device.working():
                        frame.pixels = frame.original = frame.pixels.copy()
                        frame.is_copy = True
                        if frame.on_gpu:
                            device.wait()
                if not waiting:
                    yield frame
                    continue
                waiting.append(frame)
            yield from release(ahead)
        yield from release(0)
    finally:
        for left in waiting:
            if isinstance(left, _Decoding):
                left.photo.cancel()


def batches(frames: Iterable[Frame], most: int) -> Iterator[list[Frame]]:
    """Gather frames into batches of at most `most`, and of fewer if the frames are very large."""
    batch: list[Frame] = []
    pixels = 0
    for frame in frames:
        batch.append(frame)
        pixels += frame.size[0] * frame.size[1]
        if len(batch) == most or pixels >= _BATCH_PIXELS:
            yield batch
            batch, pixels = [], 0
    if batch:
        yield batch


def to_image(batch: Sequence[Frame], image: Array, device: Device, bgr: bool) -> None:
    """Fill `image`, the networks' N×H×W×3 input, and let go of the frames' own pixels."""
    start = 0
    for is_array, run in itertools.groupby(batch, lambda frame: frame.file is None):
        with device.uploaded([frame.pixels for frame in run]) as pixels:
            part = image[start : (start := start + len(pixels))]
            device.operations.downscale(pixels, image.shape[1:3], bgr and is_array, part)
    for frame in batch:
        frame.pixels = None
