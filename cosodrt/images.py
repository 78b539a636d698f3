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
"""Height, then width."""

MAX_PIXELS, MAX_SIDE = 160_000_000, 1_000_000  # libpng writes no longer side
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF", "HEIF")
_HEIC_SUFFIXES = {".heic", ".heif"}
SUFFIXES = _HEIC_SUFFIXES | {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff"),
    *(".bmp", ".gif", ".ppm", ".pgm", ".avif"),
}
_UNREAD_SUFFIXES = {".jp2", ".jxl", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2", ".psd", ".exr"}
_SOFTWARE = "cosodrt"
_PNG_HEADER = 33  # bytes, to the end of the chunk that must come first
_MOST_PNG_TEXT = 256 << 20  # In bytes. Photoshop can write over 100 MB of a file's history into it.
# Pillow holds an image in blocks of 16 MB. The C library keeps freed blocks of up to 32 MB for the thread that used
# them, so each thread would go on holding the memory of its largest image.
_PILLOW_BLOCK = 64 << 20
_HUGE_PIXELS = 32_000_000
_JPEG_SUFFIXES = (".jpg", ".jpeg")
_OVERSAMPLING = 2  # a reduced JPEG keeps this many pixels per needed one, for the antialiasing filter


@dataclass(frozen=True)
class Encoded:
    """The bytes of an image file, with a name for messages."""

    data: bytes
    name: str

    def __str__(self) -> str:
        return self.name


Source = str | os.PathLike[str] | Encoded


class Photo(NamedTuple):
    pixels: np.ndarray
    """H×W×3 RGB uint8, upright; smaller than `size` if the file was decoded reduced."""
    size: Size
    """The upright size of the whole image."""


def is_image(path: Path) -> bool:
    """Whether a folder's entry counts as an image. A broken link does, so that it is reported."""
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
    except Exception:  # Pillow's readers raise many types on damaged data
        return False


def list_images(folder: Path) -> list[Path]:
    return sorted(filter(is_image, folder.iterdir()))


def list_folders(folder: Path) -> list[Path]:
    """Subfolders, without the hidden ones and those that archivers and file servers add."""
    return sorted(
        path
        for path in folder.iterdir()
        if path.is_dir() and not path.name.startswith(".") and path.name not in ("__MACOSX", "@eaDir")
    )


def check_pixel_count(size: Size, name: object) -> None:
    if size[0] * size[1] > MAX_PIXELS:
        raise InputError(
            f"{name} has {size[1]}×{size[0]} pixels; the limit is {MAX_PIXELS // 10**6} megapixels. "
            "Scale it down first."
        )
    if max(size) > MAX_SIDE:
        raise InputError(f"{name} has {size[1]}×{size[0]} pixels; the limit is {MAX_SIDE:,} a side. Cut it into parts.")


@functools.cache
def _formats() -> list[str]:
    """Pillow's decoders for photographs. Others, such as EPS, can start external programs."""
    if extras.installed("pillow_heif"):
        extras.require("pillow_heif", "heic", "Reading HEIC").register_heif_opener()
    # By default Pillow takes a PNG with more than a megabyte of compressed text for an attack.
    PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, _MOST_PNG_TEXT)
    PngImagePlugin.MAX_TEXT_MEMORY = max(PngImagePlugin.MAX_TEXT_MEMORY, _MOST_PNG_TEXT)
    Image.core.set_block_size(max(Image.core.get_block_size(), _PILLOW_BLOCK))
    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]


def _open_file(source: Source) -> IO[bytes]:
    """Pillow gets an open file, because given a path it maps an uncompressed TIFF and scrambles one on its side."""
    if isinstance(source, Encoded):
        return io.BytesIO(source.data)
    if str(source).lower().endswith(_JPEG_SUFFIXES):
        # One read in place of several, as a thread has to queue for the interpreter's lock again after each.
        with io.FileIO(source) as file:
            return io.BytesIO(file.readall())
    return Path(source).open("rb")


@contextmanager
def opened(source: Source) -> Iterator[ImageFile.ImageFile]:
    """An image of which only the header has been read. Any failure inside the block names the file."""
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
    except Exception as error:  # Pillow's decoders raise many types on damaged data
        if memory.is_exhausted(error):
            raise memory.exhausted_by(source) from error
        raise InputError(f"Cannot read {source}: {first_line(error)}. Replace or remove it.") from error


@contextmanager
def decoded(source: Source) -> Iterator[Image.Image | DeepImage]:
    """Yield a file's upright image in its own mode. Other large images wait while the block holds this one."""
    with opened(source) as image, memory.room_for(image.width * image.height):
        yield decoding.load(image, source)


def upright_size(source: Source) -> Size:
    with opened(source) as image:
        if image.format == "TIFF":  # Versions of Pillow differ in whether they turn its size before it is loaded.
            image.load()
        return (image.width, image.height) if decoding.is_sideways(image) else (image.height, image.width)


def _to_8_bits(image: Image.Image | DeepImage, name: object, bit_depth: int | None) -> Image.Image:
    if isinstance(image, Image.Image) and depth.is_deep(image):
        image = DeepImage.from_pillow(image)
    return depth.photograph_to_8_bits(image, name, bit_depth) if isinstance(image, DeepImage) else image


def to_rgb(image: Image.Image, name: object, bit_depth: int | None = None) -> np.ndarray:
    """Return H×W×3 uint8 pixels as a viewer shows them: in sRGB, with transparent parts laid on white."""
    return colours.to_srgb(_to_8_bits(image, name, bit_depth))


def _to_photo(image: Image.Image, needed: Size | None) -> Photo:
    """Convert an upright 8-bit image. A huge one is narrowed band by band, so that it is never in memory twice.

    Averaging along the rows now, and along the columns later, gives what averaging areas would.
    """
    size = image.height, image.width
    if needed is None or image.height * image.width <= _HUGE_PIXELS:
        return Photo(colours.to_srgb(image), size)
    cv2, width = opencv(), min(image.width, _OVERSAMPLING * needed[1])
    bands = [cv2.resize(band, (width, len(band)), interpolation=cv2.INTER_AREA) for band in colours.srgb_bands(image)]
    return Photo(np.concatenate(bands), size)


def read_photo(source: Source, needed: Size | None = None, bit_depth: int | None = None) -> Photo:
    """Read a photograph as upright RGB pixels.

    Args:
        source: A path, or a file's bytes.
        needed: If given, the size that the caller will downscale it to. A large file may then give fewer pixels.
        bit_depth: How many bits hold the picture, if the file has more than 8. By default, all that it declares.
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
    PngImagePlugin.putchunk(chunk := io.BytesIO(), b"tEXt", f"Software\0{_SOFTWARE}".encode())
    return chunk.getvalue()


def encode_png(pixels: np.ndarray) -> bytes:
    """A PNG file of a grey, RGB or RGBA uint8 array, compressed for speed and signed as ours."""
    cv2 = opencv()  # twice as fast as Pillow, which tries five filters on each row
    if pixels.ndim == 3:
        pixels = cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR if pixels.shape[2] == 3 else cv2.COLOR_RGBA2BGRA)
    plain = cv2.imencode(".png", pixels)[1].data
    return b"".join((plain[:_PNG_HEADER], _signature(), plain[_PNG_HEADER:]))
