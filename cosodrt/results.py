"""Turning a saliency map into masks, boxes, crops, overlays, cut-outs and contact sheets.

In every function, `image` is a path, a Pillow image or an H×W×3 RGB uint8 array, and `saliency` is its H×W uint8 map,
at the size of the upright image. All arrays are NumPy arrays on the host.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from cosodrt import images
from cosodrt.errors import InputError
from cosodrt.runtime.stages import EMPTY_SHARE

ImageLike = images.ImageSource | Image.Image | np.ndarray
MARGIN = 60
"""The default number of pixels that a crop keeps around the box."""
_TINT = (0, 255, 120)
_TILE, _GAP, _COLUMNS = 200, 4, 8
_BAND_PIXELS = 1 << 22  # Pillow works on copies, so a larger picture is tinted in bands of rows.


class Box(NamedTuple):
    """A bounding box in the upright image's pixels. `right` and `bottom` are exclusive, as in a slice."""

    left: int
    top: int
    right: int
    bottom: int


def _checked(saliency: np.ndarray) -> np.ndarray:
    if not isinstance(saliency, np.ndarray) or saliency.ndim != 2 or saliency.dtype != np.uint8:
        found = f"{type(saliency).__name__} {getattr(saliency, 'dtype', '')} {getattr(saliency, 'shape', '')}"
        raise InputError(f"The map is {found}; expected an H×W uint8 NumPy array. For CuPy's, call .get() first.")
    return saliency


def _pixels(image: ImageLike, saliency: np.ndarray) -> np.ndarray:
    """Return the image as an RGB array, after checking that it has the size of its map."""
    if isinstance(image, Image.Image):
        image = images.to_rgb(image, "The image")
    pixels = image if isinstance(image, np.ndarray) else images.read_photo(image).pixels
    if pixels.shape != (*_checked(saliency).shape, 3) or pixels.dtype != np.uint8:
        raise InputError(
            f"The image is {pixels.dtype} of shape {pixels.shape}; its map needs uint8 of shape "
            f"{(*saliency.shape, 3)}. Give the image that the map was made from."
        )
    return pixels


def mask(saliency: np.ndarray) -> np.ndarray:
    """Threshold a map.

    Args:
        saliency: An H×W uint8 map.

    Returns:
        An H×W uint8 mask that is 255 where the map is above 127, and 0 elsewhere.
    """
    inside = (_checked(saliency) > 127).view(np.uint8)
    inside *= 255
    return inside


def box(saliency: np.ndarray) -> Box | None:
    """Find the tightest box around the pixels that are above 127.

    Args:
        saliency: An H×W uint8 map.

    Returns:
        The box, or None if the map is empty, which means that less than 0.5 % of its pixels are above 127.
    """
    inside = mask(saliency)
    if np.count_nonzero(inside) < EMPTY_SHARE * inside.size:
        return None
    rows, columns = (np.flatnonzero(inside.any(axis)) for axis in (1, 0))
    return Box(int(columns[0]), int(rows[0]), int(columns[-1]) + 1, int(rows[-1]) + 1)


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
    return _pixels(image, saliency)[rows, max(found.left - margin, 0) : found.right + margin].copy()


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
    layer = np.dstack([_pixels(image, saliency), saliency])
    layer &= mask(saliency)[..., None]
    return layer


def overlay(image: ImageLike, saliency: np.ndarray) -> np.ndarray:
    """Tint the object green.

    Args:
        image: The image that the map was made from.
        saliency: Its H×W uint8 map. The higher the value, the stronger the tint.

    Returns:
        A new H×W×3 RGB uint8 array.
    """
    pixels = _pixels(image, saliency)
    tinted, rows = np.empty(pixels.shape, np.uint8), _BAND_PIXELS // saliency.shape[1] or 1
    for top in range(0, len(pixels), rows):
        band = Image.fromarray(pixels[top : top + rows])
        band.paste(_TINT, mask=Image.fromarray(saliency[top : top + rows] // 2))
        tinted[top : top + rows] = np.asarray(band)
    return tinted


def sheet_column(image: ImageLike, saliency: np.ndarray) -> np.ndarray:
    """Return one image's part of a contact sheet: an RGB array with a thumbnail of the image above one of its map."""
    column = Image.new("RGB", (_TILE + _GAP, 2 * (_TILE + _GAP)), "white")
    for row, pixels in enumerate((_pixels(image, saliency), saliency)):
        scale = _TILE / max(saliency.shape)
        size = max(1, round(saliency.shape[1] * scale)), max(1, round(saliency.shape[0] * scale))
        small = Image.fromarray(pixels).resize(size, reducing_gap=2)
        column.paste(small, ((column.width - size[0]) // 2, row * (_TILE + _GAP) + (column.width - size[1]) // 2))
    return np.array(column)


def join_columns(columns: Sequence[np.ndarray]) -> np.ndarray:
    """Arrange the results of `sheet_column` eight to a row, and return the sheet as an RGB array."""
    if not columns:
        raise InputError("A contact sheet needs at least one image.")
    width = min(len(columns), _COLUMNS)
    padded = [*columns, *[np.full_like(columns[0], 255)] * (-len(columns) % width)]
    return np.vstack([np.hstack(padded[start : start + width]) for start in range(0, len(padded), width)])


def contact_sheet(frames: Sequence[ImageLike], maps: Sequence[np.ndarray]) -> np.ndarray:
    """Draw a contact sheet, which shows a thumbnail of each image above one of its map, eight to a row.

    Args:
        frames: The images.
        maps: One H×W uint8 map for each image.

    Returns:
        The sheet as an RGB uint8 array.
    """
    if len(frames) != len(maps):
        raise InputError(f"There are {len(maps)} maps for {len(frames)} images; give one for each.")
    return join_columns(list(map(sheet_column, frames, maps)))
