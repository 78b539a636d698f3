"""Turning an 8-bit image of any mode and colour profile into the RGB pixels that a viewer shows."""

import functools
import io
from collections.abc import Iterator

import numpy as np
from PIL import Image, ImageCms

_BAND_PIXELS = 1 << 21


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

    The result is None if the profile is sRGB already, as most are, or is so broken that a viewer would ignore it too.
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


def srgb_bands(image: Image.Image) -> Iterator[np.ndarray]:
    """Yield the pixels of `to_srgb` in bands of rows, from the top. Each step of the conversion copies just a band."""
    rows = _BAND_PIXELS // image.width or 1
    for top in range(0, image.height, rows):
        yield _convert(image.crop((0, top, image.width, min(top + rows, image.height))))


def to_srgb(image: Image.Image) -> np.ndarray:
    """Return H×W×3 uint8 pixels in sRGB, with transparent parts laid on white."""
    if image.width * image.height <= _BAND_PIXELS:
        return _convert(image)
    pixels, top = np.empty((image.height, image.width, 3), np.uint8), 0
    for band in srgb_bands(image):
        pixels[top : top + len(band)] = band
        top += len(band)
    return pixels
