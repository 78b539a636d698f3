"""Cutting an object out of its photograph."""

import numpy as np

from cosodrt.results.arguments import ImageLike, pixels_of
from cosodrt.results.boxes import mask


def cutout(image: ImageLike, saliency: np.ndarray) -> np.ndarray:
    """Cut the object out of an image.

    Every pixel outside the mask becomes transparent black. Even a nearly transparent pixel would keep its whole colour
    in the file, and anyone could recover the background from it.

    Args:
        image: The image that the map was made from.
        saliency: Its H×W uint8 map.

    Returns:
        An H×W×4 RGBA uint8 array, whose opacity inside the mask is the map.
    """
    layer = np.dstack([pixels_of(image, saliency), saliency])
    layer &= mask(saliency)[..., None]
    return layer
