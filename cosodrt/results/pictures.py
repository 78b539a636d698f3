"""Crops and overlays."""

import numpy as np
from PIL import Image

from cosodrt.errors import InputError
from cosodrt.results.arguments import ImageLike, pixels_of
from cosodrt.results.boxes import box

MARGIN = 60
"""The default number of pixels that a crop keeps around the box."""
Colour = tuple[int, int, int]
TINTS = (0, 255, 120), (255, 60, 160), (40, 150, 255), (255, 200, 0), (170, 90, 255), (255, 110, 30)
"""Colours that tell several objects apart."""
_BAND_PIXELS = 1 << 22  # Pillow works on copies, so a larger picture is tinted in bands of rows.


def crop(image: ImageLike, saliency: np.ndarray, margin: int = MARGIN) -> np.ndarray | None:
    """Crop an image to the object's box.

    Args:
        image: The image that the map was made from.
        saliency: Its H×W uint8 map.
        margin: How many pixels to keep on each side of the box, as far as the image reaches.

    Returns:
        A new RGB uint8 array, or None if the map is empty.
    """
    if margin < 0:
        raise InputError(f"The margin is {margin}; expected 0 or more pixels.")
    if (found := box(saliency)) is None:
        return None
    rows = slice(max(found.top - margin, 0), found.bottom + margin)
    return pixels_of(image, saliency)[rows, max(found.left - margin, 0) : found.right + margin].copy()


def overlay(image: ImageLike, saliency: np.ndarray, tint: Colour = TINTS[0]) -> np.ndarray:
    """Tint the object.

    Args:
        image: The image that the map was made from.
        saliency: Its H×W uint8 map. The higher the value, the stronger the tint.
        tint: The RGB colour, which is green by default.

    Returns:
        A new H×W×3 RGB uint8 array.
    """
    pixels = pixels_of(image, saliency)
    tinted, rows = np.empty(pixels.shape, np.uint8), _BAND_PIXELS // saliency.shape[1] or 1
    for top in range(0, len(pixels), rows):
        band = Image.fromarray(pixels[top : top + rows])
        band.paste(tint, mask=Image.fromarray(saliency[top : top + rows] // 2))
        tinted[top : top + rows] = np.asarray(band)
    return tinted
