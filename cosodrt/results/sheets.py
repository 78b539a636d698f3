"""Contact sheets."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from cosodrt.errors import InputError
from cosodrt.results.arguments import ImageLike, pixels_of

TILE = 186, 200
"""The height and width that a thumbnail fits in."""
_GAP, _LINE, _COLUMNS = 4, 14, 8
_FONT_SIZE, _LONGEST_NAME = 12, 60


def _shortened(name: str, font: ImageFont.FreeTypeFont | ImageFont.ImageFont) -> str:
    """Cut the middle out of a name until it fits above a thumbnail. Characters that the font lacks become escapes."""
    text = name = name.encode("unicode_escape").decode()
    kept = min(len(name), _LONGEST_NAME) // 2
    while font.getlength(text) > TILE[1]:
        text, kept = f"{name[:kept]}...{name[-kept:]}", kept - 1
    return text


def draw_column(pixels: np.ndarray, saliency: np.ndarray, name: str, presence: float | None) -> np.ndarray:
    """Do what `sheet_column` does, with pixels that may have been decoded at a reduced size."""
    height, width = (side + _GAP for side in TILE)
    column = Image.new("RGB", (width, 2 * (_LINE + height)), "white")
    draw, font = ImageDraw.Draw(column), ImageFont.load_default(_FONT_SIZE)
    scale = min(TILE[0] / saliency.shape[0], TILE[1] / saliency.shape[1])
    size = max(1, round(saliency.shape[1] * scale)), max(1, round(saliency.shape[0] * scale))
    left = (width - size[0]) // 2
    column.paste(Image.fromarray(pixels).resize(size, reducing_gap=2), (left, 2 * _LINE + _GAP))
    column.paste(Image.fromarray(saliency).resize(size, reducing_gap=2), (left, 2 * _LINE + _GAP + size[1] + 1))
    draw.text((_GAP // 2, _GAP // 2), _shortened(name, font), "black", font)
    if presence is not None:
        # The figure is rounded down, so that an empty map never shows 0.50.
        text = f"presence {int(100 * presence) / 100:.2f}"
        draw.text((_GAP // 2, _GAP // 2 + _LINE), text, "red" if presence < 0.5 else "black", font)
    return np.array(column)


def sheet_column(image: ImageLike, saliency: np.ndarray, name: str = "", presence: float | None = None) -> np.ndarray:
    """Return one image's part of a contact sheet: its name and presence, above thumbnails of the image and its map."""
    return draw_column(pixels_of(image, saliency), saliency, name, presence)


def join_columns(columns: Sequence[np.ndarray]) -> np.ndarray:
    """Arrange the results of `sheet_column` eight to a row, and return the sheet as an RGB array."""
    if not columns:
        raise InputError("A contact sheet needs at least one image.")
    width = min(len(columns), _COLUMNS)
    padded = [*columns, *[np.full_like(columns[0], 255)] * (-len(columns) % width)]
    return np.vstack([np.hstack(padded[start : start + width]) for start in range(0, len(padded), width)])


def most_doubtful_first(presence: Sequence[float | None]) -> list[int]:
    """Return the images' indices by rising presence. Images of equal presence, or of none, keep their order."""
    return sorted(range(len(presence)), key=lambda index: presence[index] or 0)


def contact_sheet(
    frames: Sequence[ImageLike],
    maps: Sequence[np.ndarray],
    *,
    names: Sequence[str] | None = None,
    presence: Sequence[float | None] | None = None,
) -> np.ndarray:
    """Draw a contact sheet, which shows each image's name, presence, thumbnail and map, the most doubtful first.

    Args:
        frames: The images.
        maps: One H×W uint8 map for each image.
        names: What to call each image. By default, a file has its name, and any other image its index.
        presence: Each image's presence. By default, it comes from `maps` if they are what `predict` returned.

    Returns:
        The sheet as an RGB uint8 array, with eight images to a row.
    """
    if names is None:
        names = [Path(one).name if isinstance(one, str | os.PathLike) else str(n) for n, one in enumerate(frames)]
    scores = getattr(maps, "presence", [None] * len(frames)) if presence is None else presence
    for what, given in {"maps": maps, "names": names, "presence scores": scores}.items():
        if len(given) != len(frames):
            raise InputError(f"There are {len(given)} {what} for {len(frames)} images; give one for each.")
    return join_columns([sheet_column(frames[n], maps[n], names[n], scores[n]) for n in most_doubtful_first(scores)])
