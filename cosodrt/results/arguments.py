"""Checking the images and maps that callers give."""

import numpy as np
from PIL import Image

from cosodrt import images
from cosodrt.errors import InputError

ImageLike = images.ImageSource | Image.Image | np.ndarray


def checked_map(saliency: np.ndarray) -> np.ndarray:
    if not isinstance(saliency, np.ndarray) or saliency.ndim != 2 or saliency.dtype != np.uint8:
        found = f"{type(saliency).__name__} {getattr(saliency, 'dtype', '')} {getattr(saliency, 'shape', '')}"
        raise InputError(f"The map is {found}; expected an H×W uint8 NumPy array. For CuPy's, call .get() first.")
    return saliency


def pixels_of(image: ImageLike, saliency: np.ndarray) -> np.ndarray:
    """Return the image as an RGB array, after checking that it has the size of its map."""
    if isinstance(image, Image.Image):
        image = images.to_rgb(image, "The image")
    pixels = image if isinstance(image, np.ndarray) else images.read_photo(image).pixels
    if pixels.shape != (*checked_map(saliency).shape, 3) or pixels.dtype != np.uint8:
        raise InputError(
            f"The image is {pixels.dtype} of shape {pixels.shape}; its map needs uint8 of shape "
            f"{(*saliency.shape, 3)}. Give the image that the map was made from."
        )
    return pixels
