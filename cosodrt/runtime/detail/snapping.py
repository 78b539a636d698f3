"""One step of guided upscaling, which moves a map's edges by up to two of its pixels, onto those of the photograph.

The map is upscaled bilinearly, and only the cells near its edges are drawn again. A cell is the rectangle between the
centres of four of the small map's pixels. Arrays that hold many cells have them on their last axis.
"""

from typing import Any, NamedTuple

import numpy as np

from cosodrt.runtime.detail.neighbourhoods import blend, extreme, opponent_colours, pad
from cosodrt.runtime.protocols import Array, Device

_LEAST_CONTRAST, _FULL_CONTRAST = 32, 64
"""An edge is drawn again if the map's levels around it differ by more than the first, and fully from the second."""
_NOISE_VARIANCE = 4.0
_SHARPENING = 1.0
"""An edge becomes steeper by this share if colour explains all of it, and stays as soft as it was if none."""
_PIXELS_AT_ONCE = 1 << 17


class _Cells(NamedTuple):
    """How the cells divide one axis of the large frame. A cell with fewer pixels than others repeats its last."""

    first: Array
    """For each cell, where its window of four starts in the small map, once that is padded by two."""
    window: Array
    """4×cells: the window's places in the small map itself."""
    pixels: Array
    """pixels×cells: the places in the large frame."""
    fractions: Array
    """pixels×cells: how far each pixel lies from the cell's one corner to the other."""

    @classmethod
    def along(cls, xp: Any, small: int, large: int) -> "_Cells":
        places = (np.arange(large) + 0.5) * small / large + 0.5
        first, starts, counts = np.unique(places.astype(np.intp), return_index=True, return_counts=True)
        pixels = starts + np.minimum(np.arange(counts.max())[:, None], counts - 1)
        window = (first + np.arange(-2, 2)[:, None]).clip(0, small - 1)
        return cls(*map(xp.asarray, (first, window, pixels, (places[pixels] - first).astype(np.float32))))

    def take(self, xp: Any, chosen: Array) -> "_Cells":
        return _Cells(*(xp.take(part, chosen, -1) for part in self))


def upscale(device: Device, saliency: Array, small: Array, large: Array) -> Array:
    """Return a uint8 map at the size of the `large` frame, given the map and the frame at a smaller size."""
    xp = device.xp
    (result,) = device.operations.upscale(saliency[None], [large.shape[:2]])
    all_rows, all_columns = (_Cells.along(xp, saliency.shape[axis], large.shape[axis]) for axis in (0, 1))
    padded = pad(xp, saliency, 2)
    is_edge = extreme(xp.maximum, padded, 4) - extreme(xp.minimum, padded, 4) > _LEAST_CONTRAST
    edge_cells = xp.flatnonzero(xp.take(xp.take(is_edge, all_rows.first, 0), all_columns.first, 1))
    across = len(all_columns.first)
    at_once = max(_PIXELS_AT_ONCE // max(len(all_rows.pixels) * len(all_columns.pixels), 16), 1)
    for start in range(0, len(edge_cells), at_once):
        cells = edge_cells[start : start + at_once]
        rows, columns = all_rows.take(xp, cells // across), all_columns.take(xp, cells % across)
        window = rows.window[:, None] * saliency.shape[1] + columns.window
        model = _fit(xp, xp.take(saliency, window), _pixels_at(xp, small, window))
        model = blend(model[:, :, :1], model[:, :, 1:], columns.fractions)
        model = blend(model[:, :1], model[:, 1:], rows.fractions[:, None])
        place = rows.pixels[:, None] * large.shape[1] + columns.pixels
        levels = (model[:3] * opponent_colours(xp, _pixels_at(xp, large, place))).sum(0) + model[3]
        result.reshape(-1)[place] = xp.rint(xp.minimum(xp.maximum(levels, model[4]), model[5])).astype(np.uint8)
    return result


def _pixels_at(xp: Any, frame: Array, places: Array) -> Array:
    """Return a frame's pixels by their numbers in reading order, without copying a frame that is a view."""
    if frame.flags.c_contiguous:  # This way is several times faster.
        return xp.take(frame.reshape(-1, 3), places, 0)
    return frame[places // frame.shape[1], places % frame.shape[1]]


def _window_mean(planes: Array) -> Array:
    """Return the means of the four 3×3 windows in …×4×4×cells values."""
    rows = planes[..., :2, :, :] + planes[..., 1:3, :, :] + planes[..., 2:, :, :]
    return (rows[..., :2, :] + rows[..., 1:3, :] + rows[..., 2:, :]) / 9


def _fit(xp: Any, saliency: Array, pixels: Array) -> Array:
    """Fit the map's level as a linear function of colour at each corner of each cell, from the 4×4 pixels around it.

    Returns:
        6×2×2×cells values: the three slopes, the offset, and the lowest and the highest level that a pixel may get.
    """
    levels, colours = saliency.astype(np.float32), opponent_colours(xp, pixels)
    own, mean_level, mean_colour = levels[1:3, 1:3], _window_mean(levels), _window_mean(colours)
    variance = _window_mean(xp.square(colours).sum(0)) - xp.square(mean_colour).sum(0)
    covariance = _window_mean(colours * levels) - mean_colour * mean_level
    slopes = covariance / (variance + _NOISE_VARIANCE)
    explained = (slopes * covariance).sum(0) / (_window_mean(xp.square(levels)) - xp.square(mean_level) + 1)
    gain = 1 + _SHARPENING * xp.square(explained)
    # Without colour to go by, the fit is the pixel's own level, and not the window's mean, which would blur the map.
    centre = blend(own, mean_level, variance / (variance + _NOISE_VARIANCE))
    offset = 127.5 + gain * (centre - (slopes * mean_colour).sum(0) - 127.5)
    lowest, highest = extreme(xp.minimum, levels, 3), extreme(xp.maximum, levels, 3)
    freedom = ((highest - lowest - _LEAST_CONTRAST) / (_FULL_CONTRAST - _LEAST_CONTRAST)).clip(0, 1)
    bounds = blend(own, lowest, freedom), blend(own, highest, freedom)
    return xp.concatenate([gain * slopes, xp.stack([offset, *bounds])])
