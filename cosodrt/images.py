"""Finding, decoding and encoding image files. Every command reads pixels through `decode`."""

import functools
import io
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageCms, PngImagePlugin, UnidentifiedImageError

from cosodrt import extras
from cosodrt.errors import CosodrtError, InputError, first_line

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
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_WHITES = (255, 1023, 4095, 65535)  # cameras keep 8, 10 or 12 bits in 16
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


def opencv() -> ModuleType:
    return extras.require("cv2", "cpu", "Handling images, unless OpenCV is JetPack's (use --system-site-packages),")


def is_image(path: Path) -> bool:
    """Whether a folder's entry counts as an image. A broken link does, so that it is reported."""
    if path.name.startswith(".") or path.is_dir():
        return False
    if (suffix := path.suffix.lower()) in _UNREAD_SUFFIXES:
        logger.warning("Passing over %s, whose format cannot be read. Convert it to JPEG to include it.", path)
        return False
    return suffix in SUFFIXES or (path.is_file() and _header(path, ("JPEG", "PNG", "WEBP")) is not None)


def _header(path: Path, formats: tuple[str, ...] | None = None) -> dict[Any, Any] | None:
    """The metadata before the pixels; None if the file is no image."""
    try:
        with Image.open(path, formats=formats or _formats()) as image:
            return image.info
    except Image.DecompressionBombError:
        return {}
    except Exception:  # Pillow's readers raise many types on damaged data
        return None


def is_ours(path: Path) -> bool:
    """Whether it is an image that cosodrt wrote."""
    return (_header(path) or {}).get("Software") == _SOFTWARE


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
    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]


@contextmanager
def opened(source: Source) -> Iterator[Image.Image]:
    """An image of which only the header has been read. Any failure inside the block names the file."""
    try:
        # Given a path, Pillow maps an uncompressed TIFF into memory, and scrambles one that lies on its side.
        with (
            io.BytesIO(source.data) if isinstance(source, Encoded) else Path(source).open("rb") as file,
            Image.open(file, formats=_formats()) as image,
        ):
            check_pixel_count((image.height, image.width), source)
            yield image
    except (CosodrtError, MemoryError):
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
        raise InputError(f"Cannot read {source}: {first_line(error)}. Replace or remove it.") from error


def _orientation(image: Image.Image) -> int:
    """Not `ImageOps.exif_transpose`: that also rewrites the other tags, and fails on cameras' odd ones."""
    try:
        return image.getexif().get(ExifTags.Base.Orientation, 1)
    except SyntaxError:  # Pillow's word for a block that is not EXIF
        return 1


def _check_tiff(image: Image.Image, name: object) -> None:
    """Pillow decodes two rare layouts wrongly, with no error."""
    tags, tag = getattr(image, "tag_v2", {}), ExifTags.Base
    planar = tags.get(tag.PlanarConfiguration) == 2 and tags.get(tag.Compression, 1) == 1 and image.mode == "RGB"
    if 16 in tags.get(tag.BitsPerSample, ()) and (planar or tags.get(tag.PhotometricInterpretation) == 0):
        layout = "a plane for each colour" if planar else "0 as white"
        raise InputError(f"{name} is a 16-bit TIFF with {layout}, which cannot be read. Save it as PNG.")


def decode(source: Source, needed: Size | None = None) -> tuple[Image.Image, Size]:
    """An upright image in its file's own mode, and its full upright size.

    With `needed`, a large JPEG is decoded at a fraction of its size that still leaves enough pixels.
    """
    with opened(source) as image:
        whole = image.size
        if needed:
            image.draft(None, (_OVERSAMPLING * max(needed),) * 2)
        reduced = image.size != whole
        _check_tiff(image, source)
        image.load()  # this turns a TIFF upright, and drops its tag
        orientation = _orientation(image)
        width, height = whole if reduced else image.size
        upright = image.transpose(_UPRIGHT[orientation]) if orientation in _UPRIGHT else image
        return upright, (width, height) if orientation in (5, 6, 7, 8) else (height, width)


def to_8_bits(image: Image.Image, name: object, whites: Sequence[int] = (65535,)) -> Image.Image:
    """Rescale deep grey images, which Pillow's `convert` would clip. Integers take the first white that covers them."""
    if not image.mode.startswith(("I", "F")):
        return image
    values = np.asarray(image, np.float32)
    low, high = values.min(), values.max()
    white = 1 if image.mode == "F" else next((white for white in whites if high <= white), whites[-1])
    if not (low >= 0 and high <= white):
        raise InputError(
            f"{name} has values from {low:g} to {high:g}; expected 0 to {white}. Save it with 8 or 16 bits."
        )
    return Image.fromarray(np.rint(values * (255 / white)).astype(np.uint8))


@functools.lru_cache(16)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None for sRGB itself, which most profiles are, and for one that a viewer would ignore too."""
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None
    trial = Image.frombytes(mode, (16, 16), np.random.default_rng(0).bytes(1024))
    change = np.asarray(transform.apply(trial), int) - np.asarray(trial.convert("RGB"))
    return transform if np.abs(change).mean() > 1 else None


def to_rgb(image: Image.Image, name: object) -> np.ndarray:
    """As a viewer shows it: in sRGB, with transparent parts laid on white."""
    profile, image = image.info.get("icc_profile"), to_8_bits(image, name, _WHITES)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if image.mode not in ("RGB", "L", "CMYK"):
        image = image.convert("RGB")
    if isinstance(profile, bytes) and (transform := _to_srgb(profile, image.mode)):
        image = transform.apply(image)
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def read_photo(source: Source, needed: Size | None = None) -> Photo:
    image, size = decode(source, needed)
    return Photo(to_rgb(image, source), size)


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
