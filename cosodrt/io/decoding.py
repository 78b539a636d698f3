"""Decoding an opened image file into upright pixels, with Pillow or OpenCV, whichever suits the file."""

from types import ModuleType
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageFile

from cosodrt.errors import InputError
from cosodrt.io import colours, depth
from cosodrt.io.depth import DeepImage
from cosodrt.system import extras

_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = (5, 6, 7, 8)  # These orientations swap the width and the height.
_JPEG_END = b"\xff\xd9"


def opencv() -> ModuleType:
    """Import OpenCV, or raise an error that says how to install it."""
    return extras.require("cv2", "cpu", "Handling images, unless OpenCV is JetPack's (use --system-site-packages),")


def _orientation(image: Image.Image) -> int:
    """Return the EXIF orientation, which is 1 for an upright image.

    `ImageOps.exif_transpose` is avoided because it also rewrites the other tags, and fails on some cameras' odd ones.
    """
    try:
        return image.getexif().get(ExifTags.Base.Orientation, 1)
    except SyntaxError:  # Pillow raises this when the block is not valid EXIF.
        return 1


def _turn(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Return an upright view of pixels that are stored with this EXIF orientation."""
    rows = -1 if orientation in (3, 4, 6, 7) else 1
    columns = -1 if orientation in (2, 3, 7, 8) else 1
    flipped = pixels[::rows, ::columns]
    return flipped.swapaxes(0, 1) if orientation in _SIDEWAYS else flipped


def _content(image: ImageFile.ImageFile) -> bytes:
    """Return all the bytes of an image's file. Call it before loading the image, which releases the file."""
    assert image.fp is not None
    image.fp.seek(0)
    return image.fp.read()


def _decode_with_opencv(content: bytes, flags: int) -> np.ndarray:
    pixels = opencv().imdecode(np.frombuffer(content, np.uint8), flags)
    if pixels is None:
        raise ValueError("its pixels are damaged or cut short")
    return pixels


def _tiff_tag(image: Image.Image, tag: ExifTags.Base, default: Any = None) -> Any:
    return getattr(image, "tag_v2", {}).get(tag, default)


def _declared_white(image: ImageFile.ImageFile) -> int:
    """Return the largest value that a sample can have by the file's header, or 255 if it has no more than 8 bits.

    AVIF and HEIC count as 8-bit, because their decoders scale them by the depth that they declare.
    """
    if image.format == "TIFF":
        bits = max(_tiff_tag(image, ExifTags.Base.BitsPerSample, (1,)))
        is_signed = bits == 16 and _tiff_tag(image, ExifTags.Base.SampleFormat, (1,))[0] == 2
        return 2 ** (min(max(bits, 8), 16) - is_signed) - 1
    if image.format not in ("PNG", "PPM"):
        return 255
    decoder, _, _, arguments = image.tile[0]
    if decoder.startswith("ppm") and isinstance(arguments, tuple):  # These end with the maximum from the header.
        return max(arguments[-1], 255)
    return 65535 if depth.is_deep(image) or ";16" in str(arguments) else 255


def _load_with_opencv(image: ImageFile.ImageFile, white: int) -> DeepImage:
    """Decode samples of more than 8 bits as they are stored. For colour, Pillow would keep only the high bytes."""
    stored = np.atleast_3d(_decode_with_opencv(_content(image), opencv().IMREAD_UNCHANGED))
    alpha = stored[..., 3] if image.has_transparency_data else None
    premultiplied = _tiff_tag(image, ExifTags.Base.ExtraSamples) == (1,)
    return DeepImage(stored[..., 2::-1], white, alpha, premultiplied, image.info.get("icc_profile"))


def _load_planar_tiff(image: ImageFile.ImageFile, name: object) -> None:
    """Load a 16-bit TIFF with a plane for each colour, which OpenCV scrambles.

    Pillow reads the high bytes of a compressed one, and those suffice if the picture fills its range.
    """
    is_compressed = _tiff_tag(image, ExifTags.Base.Compression, 1) != 1
    if not is_compressed or depth.is_nearly_black(np.asarray(image)[..., :3], 255):
        raise InputError(f"{name} is a 16-bit TIFF with a plane for each colour, which cannot be read. Save it as PNG.")


def _is_boolean_array(image: Image.Image) -> bool:
    """Tell whether it is a boolean array that tifffile saved, which stores True as 1 but declares 0 to be white."""
    tag = ExifTags.Base
    if image.mode != "1" or _tiff_tag(image, tag.PhotometricInterpretation) != 0:
        return False
    software, description = (str(_tiff_tag(image, name)) for name in (tag.Software, tag.ImageDescription))
    return software.startswith("tifffile") or description.startswith('{"shape":')


def load_deep_colour(image: ImageFile.ImageFile, name: object) -> DeepImage | None:
    """Decode an image whose samples Pillow would cut to 8 bits, or return None if Pillow can load it.

    The image must not have been loaded yet. As in Pillow, a TIFF comes upright, and a PNG as it is stored.
    """
    white = _declared_white(image)
    if white > 255 and _tiff_tag(image, ExifTags.Base.PhotometricInterpretation) == 0 and image.mode != "F":
        raise InputError(f"{name} is a 16-bit TIFF with 0 as white, which cannot be read. Save it as PNG.")
    is_rescaled_by_pillow = image.format == "PPM" and white < 65535
    if white > 255 and (image.mode in ("RGB", "RGBA") or is_rescaled_by_pillow):
        if _tiff_tag(image, ExifTags.Base.PlanarConfiguration) != 2:
            return _load_with_opencv(image, white)
        _load_planar_tiff(image, name)
    return None


def load(image: ImageFile.ImageFile, name: object) -> Image.Image | DeepImage:
    """Decode an opened image's pixels with all their bits, and turn them upright."""
    white = _declared_white(image)
    if deep := load_deep_colour(image, name):
        orientation = _orientation(image) if image.format == "PNG" else 1
        alpha = None if deep.alpha is None else _turn(deep.alpha, orientation)
        return deep._replace(samples=_turn(deep.samples, orientation), alpha=alpha)
    image.load()  # This turns a TIFF upright, and drops its tag.
    loaded = Image.fromarray(~np.asarray(image)) if _is_boolean_array(image) else image
    if (orientation := _orientation(image)) in _UPRIGHT:
        loaded = loaded.transpose(_UPRIGHT[orientation])
    return DeepImage.from_pillow(loaded, white) if depth.is_deep(loaded) else loaded


def is_turned(image: Image.Image) -> bool:
    """Tell whether the image is stored rotated or mirrored."""
    return _orientation(image) in _UPRIGHT


def is_sideways(image: Image.Image) -> bool:
    """Tell whether turning the image upright swaps its width and height."""
    return _orientation(image) in _SIDEWAYS


def is_plain_jpeg(image: ImageFile.ImageFile) -> bool:
    """Tell whether it is an upright JPEG whose colours need no conversion, and that has its end marker.

    Only such a file may go to `read_plain_jpeg`. Some versions of OpenCV would silently fill in a truncated one.
    """
    return (
        image.format == "JPEG"
        and not is_turned(image)
        and image.mode in ("RGB", "L")
        and not colours.profile_transform(image.info.get("icc_profile"), image.mode)
        and _content(image).endswith(_JPEG_END)
    )


def read_plain_jpeg(image: ImageFile.ImageFile, reduction: int) -> np.ndarray:
    """Decode a JPEG at 1/`reduction` of its size with OpenCV, which gives the same pixels as Pillow.

    OpenCV releases the GIL throughout. Pillow holds it while it copies its pixels into an array, which limits how many
    files a second all threads together can read.
    """
    cv2 = opencv()
    flags = cv2.IMREAD_IGNORE_ORIENTATION
    if reduction > 1:
        flags |= getattr(cv2, f"IMREAD_REDUCED_GRAYSCALE_{reduction}")  # This sets the scale, and no colour flag.
    if hasattr(cv2, "IMREAD_COLOR_RGB"):  # It came with OpenCV 4.11.
        pixels = _decode_with_opencv(_content(image), flags | cv2.IMREAD_COLOR_RGB)
    else:
        pixels = cv2.cvtColor(_decode_with_opencv(_content(image), flags | cv2.IMREAD_COLOR), cv2.COLOR_BGR2RGB)
    pixels.flags.writeable = False  # Pillow's arrays are read-only too, so callers see no difference between formats.
    return pixels
