"""Finding, decoding and encoding image files. Every command reads pixels through `read_photo` or `decoded`."""

import functools
import io
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from PIL import Image, ImageFile, PngImagePlugin, UnidentifiedImageError

from cosodrt.errors import CosodrtError, InputError, first_line
from cosodrt.io import colours, decoding, depth
from cosodrt.io.decoding import opencv
from cosodrt.io.depth import DeepImage
from cosodrt.system import extras, memory

logger = logging.getLogger(__name__)
Size = tuple[int, int]
"""A size in pixels, as (height, width)."""

MAX_PIXELS, MAX_SIDE = 160_000_000, 1_000_000  # libpng cannot write an image with a longer side.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF", "HEIF")
_HEIC_SUFFIXES = {".heic", ".heif"}
SUFFIXES = _HEIC_SUFFIXES | {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff"),
    *(".bmp", ".gif", ".ppm", ".pgm", ".avif"),
}
_UNREAD_SUFFIXES = {".jp2", ".jxl", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2", ".psd", ".exr"}
_SOFTWARE = "cosodrt"
_PNG_HEADER = 33  # The signature and the header chunk, which must come first in a PNG file, take this many bytes.
_MOST_PNG_TEXT = 256 << 20  # In bytes. Photoshop can write over 100 MB of a file's history into it.
# Pillow holds an image in blocks of 16 MB. The C library keeps freed blocks of up to 32 MB for the thread that used
# them, so each thread would go on holding the memory of its largest image.
_PILLOW_BLOCK = 64 << 20
_HUGE_PIXELS = 32_000_000
_JPEG_SUFFIXES = (".jpg", ".jpeg")
_OVERSAMPLING = 2  # A JPEG that is decoded at reduced size keeps this many times the needed side, for antialiasing.


@dataclass(frozen=True)
class EncodedImage:
    """The bytes of an image file in memory, with a name to use in error messages."""

    data: bytes
    name: str

    def __str__(self) -> str:
        return self.name


ImageSource = str | os.PathLike[str] | EncodedImage
"""An image file, given by its path or as its bytes."""


class Photo(NamedTuple):
    """A decoded photograph."""

    pixels: np.ndarray
    """The upright H×W×3 RGB uint8 pixels. They are fewer than `size` says if the file was decoded at reduced size."""
    size: Size
    """The height and width of the upright image at full resolution."""


def is_image(path: Path) -> bool:
    """Tell whether a folder's entry counts as an image, by its extension or else by its first bytes.

    A broken link with an image's extension counts, so that reading it reports the fault. Hidden files do not count. A
    known format that cannot be read, such as camera raw, is skipped with a warning.
    """
    if path.name.startswith(".") or path.is_dir():
        return False
    if (suffix := path.suffix.lower()) in _UNREAD_SUFFIXES:
        logger.warning("Passing over %s, whose format cannot be read. Convert it to JPEG to include it.", path)
        return False
    return suffix in SUFFIXES or (path.is_file() and _starts_like_a_photograph(path))


def _starts_like_a_photograph(path: Path) -> bool:
    _formats()  # This sets Pillow up.
    try:
        with Image.open(path, formats=("JPEG", "PNG", "WEBP")):
            return True
    except Image.DecompressionBombError:
        return True
    except Exception:  # Pillow's readers raise many types of exception on damaged data.
        return False


def list_images(folder: Path) -> list[Path]:
    """Return the image files directly inside a folder, sorted by name. `is_image` decides which files count."""
    return sorted(filter(is_image, folder.iterdir()))


def list_folders(folder: Path) -> list[Path]:
    """Return the sorted subfolders, without the hidden ones and those that archivers and file servers add."""
    return sorted(
        path
        for path in folder.iterdir()
        if path.is_dir() and not path.name.startswith(".") and path.name not in ("__MACOSX", "@eaDir")
    )


def check_pixel_count(size: Size, name: object) -> None:
    """Raise an InputError that mentions `name` if an image of this size exceeds `MAX_PIXELS` or `MAX_SIDE`."""
    if size[0] * size[1] > MAX_PIXELS:
        raise InputError(
            f"{name} has {size[1]}×{size[0]} pixels; the limit is {MAX_PIXELS // 10**6} megapixels. "
            "Scale it down first."
        )
    if max(size) > MAX_SIDE:
        raise InputError(f"{name} has {size[1]}×{size[0]} pixels; the limit is {MAX_SIDE:,} a side. Cut it into parts.")


@functools.cache
def _formats() -> list[str]:
    """Set Pillow up, and return the formats that it may decode. Others, such as EPS, can start external programs."""
    if extras.installed("pillow_heif"):
        extras.require("pillow_heif", "heic", "Reading HEIC").register_heif_opener()
    # By default Pillow takes a PNG with more than a megabyte of compressed text for an attack.
    PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, _MOST_PNG_TEXT)
    PngImagePlugin.MAX_TEXT_MEMORY = max(PngImagePlugin.MAX_TEXT_MEMORY, _MOST_PNG_TEXT)
    Image.core.set_block_size(max(Image.core.get_block_size(), _PILLOW_BLOCK))
    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]


def _open_file(source: ImageSource) -> IO[bytes]:
    """Open the file for Pillow, which must not be given a path.

    Given a path, Pillow maps an uncompressed TIFF into memory, and scrambles it if it is stored rotated.
    """
    if isinstance(source, EncodedImage):
        return io.BytesIO(source.data)
    if str(source).lower().endswith(_JPEG_SUFFIXES):
        # The file is read in one call, because a thread has to wait for the GIL again after each read.
        with io.FileIO(source) as file:
            return io.BytesIO(file.readall())
    return Path(source).open("rb")


@contextmanager
def opened(source: ImageSource) -> Iterator[ImageFile.ImageFile]:
    """Open an image and read only its header.

    Args:
        source: A path, or a file's bytes.

    Yields:
        The Pillow image, whose pixels are not decoded yet.

    Raises:
        InputError: The file is unreadable or too large. A failure inside the `with` block is reported in the same way,
            with the file's name.
    """
    try:
        with _open_file(source) as file, Image.open(file, formats=_formats()) as image:
            check_pixel_count((image.height, image.width), source)
            yield image
    except CosodrtError:
        raise
    except Image.DecompressionBombError as error:
        raise InputError(
            f"{source} is over the limit of {MAX_PIXELS // 10**6} megapixels. Scale it down first."
        ) from error
    except UnidentifiedImageError as error:
        if Path(str(source)).suffix.lower() in _HEIC_SUFFIXES:
            extras.require("pillow_heif", "heic", f"Reading {source}")
        raise InputError(
            f"{source} is not a readable image; expected JPEG, PNG, WebP, TIFF or BMP. Replace or remove it."
        ) from error
    except Exception as error:  # Pillow's decoders raise many types of exception on damaged data.
        if memory.is_exhausted(error):
            raise memory.exhausted_by(source) from error
        raise InputError(f"Cannot read {source}: {first_line(error)}. Replace or remove it.") from error


@contextmanager
def decoded(source: ImageSource) -> Iterator[Image.Image | DeepImage]:
    """Decode an image without converting its colours or its bit depth.

    The image counts against the process's memory budget until the `with` block ends, so threads that need other large
    images may have to wait.

    Args:
        source: A path, or a file's bytes.

    Yields:
        The upright image. It is a `DeepImage` if it has more than 8 bits a sample, and otherwise a Pillow image.
    """
    with opened(source) as image, memory.room_for(image.width * image.height):
        yield decoding.load(image, source)


def upright_size(source: ImageSource) -> Size:
    """Return an image file's height and width after its EXIF orientation is applied."""
    with opened(source) as image:
        # Versions of Pillow differ in whether they apply the orientation to the size before loading.
        if image.format == "TIFF":
            image.load()
        return (image.width, image.height) if decoding.is_sideways(image) else (image.height, image.width)


def _to_8_bits(image: Image.Image | DeepImage, name: object, bit_depth: int | None) -> Image.Image:
    if isinstance(image, Image.Image) and depth.is_deep(image):
        image = DeepImage.from_pillow(image)
    return depth.photograph_to_8_bits(image, name, bit_depth) if isinstance(image, DeepImage) else image


def to_rgb(image: Image.Image, name: object, bit_depth: int | None = None) -> np.ndarray:
    """Convert a Pillow image to the pixels that a viewer shows: in sRGB, with transparent parts laid on white.

    Args:
        image: An image of any mode. Its EXIF orientation is not applied. 16-bit colour keeps its bits unless the image
            has been loaded, which makes Pillow drop the low byte.
        name: What to call the image in an error message.
        bit_depth: How many bits hold the picture, if the image has more than 8.

    Returns:
        An H×W×3 RGB uint8 array.
    """
    deep = None
    if isinstance(image, ImageFile.ImageFile) and image.tile and image.fp and image.tell() == 0:
        deep = decoding.load_deep_colour(image, name)  # It reads the file's first page, which has not been loaded yet.
    return colours.to_srgb(_to_8_bits(deep or image, name, bit_depth))


def _to_photo(image: Image.Image, needed: Size | None) -> Photo:
    """Convert an upright 8-bit image to a `Photo`.

    If the caller needs only a small size, a huge image is downscaled in width one band of rows at a time, so that it is
    never in memory twice. Averaging along the rows now, and along the columns later, equals area averaging.
    """
    size = image.height, image.width
    if needed is None or image.height * image.width <= _HUGE_PIXELS:
        return Photo(colours.to_srgb(image), size)
    cv2, width = opencv(), min(image.width, _OVERSAMPLING * needed[1])
    bands = [cv2.resize(band, (width, len(band)), interpolation=cv2.INTER_AREA) for band in colours.srgb_bands(image)]
    return Photo(np.concatenate(bands), size)


def read_photo(source: ImageSource, needed: Size | None = None, bit_depth: int | None = None) -> Photo:
    """Read a photograph as upright RGB pixels.

    Args:
        source: A path, or a file's bytes.
        needed: If given, the size that the caller will downscale it to. A large file may then give fewer pixels.
        bit_depth: How many bits hold the picture, if the file has more than 8. By default, all that it declares.

    Returns:
        The sRGB pixels, with transparent parts laid on white, and the size of the image at full resolution.

    Raises:
        InputError: The file is unreadable or too large, or seems to use fewer bits than it declares.
    """
    with opened(source) as image:
        width, height = image.size
        if needed:
            image.draft(None, (_OVERSAMPLING * max(needed),) * 2)
        is_reduced = image.size != (width, height)
        with memory.room_for(image.width * image.height):
            if decoding.is_plain_jpeg(image):
                return Photo(decoding.read_plain_jpeg(image, round(width / image.width)), (height, width))
            photo = _to_photo(_to_8_bits(decoding.load(image, source), source, bit_depth), needed)
        if not is_reduced:
            return photo
        return Photo(photo.pixels, (width, height) if decoding.is_sideways(image) else (height, width))


@functools.cache
def _signature() -> bytes:
    """Return the PNG text chunk that names cosodrt as the software that wrote a file."""
    PngImagePlugin.putchunk(chunk := io.BytesIO(), b"tEXt", f"Software\0{_SOFTWARE}".encode())
    return chunk.getvalue()


def encode_png(pixels: np.ndarray) -> bytes:
    """Encode an image as PNG, with fast compression and a text chunk that names cosodrt as its writer.

    Args:
        pixels: A uint8 array that is H×W for grey, H×W×3 for RGB or H×W×4 for RGBA.

    Returns:
        The bytes of the file.
    """
    cv2 = opencv()  # OpenCV is twice as fast here as Pillow, which tries five filters on each row.
    if pixels.ndim == 3:
        pixels = cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR if pixels.shape[2] == 3 else cv2.COLOR_RGBA2BGRA)
    plain = cv2.imencode(".png", pixels)[1].data
    return b"".join((plain[:_PNG_HEADER], _signature(), plain[_PNG_HEADER:]))
