"""Contact sheets."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from cosodrt.errors import InputError
from cosodrt.results.arguments import ImageLike, pixels_of

_TILE, _GAP, _COLUMNS = 200, 4, 8


def sheet_column(image: ImageLike, saliency: np.ndarray) -> np.ndarray:
    """Return one image's part of a contact sheet: an RGB array with a thumbnail of the image above one of its map."""
    column = Image.new("RGB", (_TILE + _GAP, 2 * (_TILE + _GAP)), "white")
    for row, pixels in enumerate((pixels_of(image, saliency), saliency)):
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
