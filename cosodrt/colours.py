"""Turning an 8-bit image of any mode and colour profile into the RGB pixels that a viewer shows."""

import functools
import io

import numpy as np
from PIL import Image, ImageCms

_BAND_PIXELS = 1 << 22  # A larger image is converted in bands of rows, as each step makes a copy of what it converts.


@functools.lru_cache(16)
def _transform_to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None
    trial = Image.frombytes(mode, (16, 16), np.random.default_rng(0).bytes(1024))
    change = np.asarray(transform.apply(trial), int) - np.asarray(trial.convert("RGB"))
    return transform if np.abs(change).mean() > 1 else None


def profile_transform(profile: object, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return the transform from an ICC profile to sRGB.

    There is none for sRGB itself, which most profiles are, nor for a profile that a viewer would ignore too.
    """
    return _transform_to_srgb(profile, mode) if isinstance(profile, bytes) else None


def _convert(image: Image.Image) -> np.ndarray:
    profile = image.info.get("icc_profile")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if image.mode not in ("RGB", "L", "CMYK"):
        image = image.convert("RGB")
    if transform := profile_transform(profile, image.mode):
        image = transform.apply(image)
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def to_srgb(image: Image.Image) -> np.ndarray:
    """Return H×W×3 uint8 pixels in sRGB, with transparent parts laid on white."""
    width, height = image.size
    if width * height <= _BAND_PIXELS:
        return _convert(image)
    pixels, rows = np.empty((height, width, 3), np.uint8), _BAND_PIXELS // width or 1
    for top in range(0, height, rows):
        pixels[top : top + rows] = _convert(image.crop((0, top, width, min(top + rows, height))))
    return pixels
