"""Cutting an object out of its photograph."""

import numpy as np

from cosodrt.images import opencv
from cosodrt.results import matting
from cosodrt.results.arguments import ImageLike, pixels_of
from cosodrt.results.boxes import connected_parts
from cosodrt.runtime import presence
from cosodrt.runtime.detail import edges
from cosodrt.runtime.devices.cpu import CpuDevice

_PIXELS_IN_A_RAMP = 2.5
"""In a network's own map, an edge rises from 0 to 255 over about this many pixels."""
_LEAST_SIDE = 256
"""However soft a map is, it is not taken to come from one whose longer side was less than this."""
_LEAST_ENLARGEMENT = 1.5
_GHOST_MARGIN = 48
"""A part is a ghost if its highest level is this far below the highest in the map."""
_GAP_BELOW = 64
"""A hole is a true gap in the object if the map falls below this level in it."""


def cutout(image: ImageLike, saliency: np.ndarray) -> np.ndarray:
    """Cut the object out of an image.

    The object is solid, even where the map is unsure of it. Specks and faint parts beside a sure one are left out.
    Along the edge, opacity follows the photograph, and colours are freed of the background. Every transparent pixel is
    black, so the background cannot be recovered from the file.

    Args:
        image: The image that the map was made from.
        saliency: Its H×W uint8 map.

    Returns:
        An H×W×4 RGBA uint8 array, whose colours are not premultiplied. It is all transparent if the map is empty.
    """
    pixels = pixels_of(image, saliency)
    if presence.is_empty(np, saliency):
        return np.zeros((*saliency.shape, 4), np.uint8)
    return matting.layer(pixels, _solid_mask(_along_edges(pixels, saliency)))


def _ramp_width(saliency: np.ndarray) -> float:
    """Return over how many pixels the map's edges typically rise from 0 to 255, judged by their slope at the middle."""
    inside, steps = saliency > presence.MARKED_ABOVE, []
    for after, before in ((np.s_[1:], np.s_[:-1]), (np.s_[:, 1:], np.s_[:, :-1])):
        crossing = inside[after] != inside[before]
        steps.append(np.abs(saliency[after][crossing].astype(np.int16) - saliency[before][crossing]))
    found = np.concatenate(steps)
    return 255 / float(np.median(found)) if found.size else 0


def _along_edges(pixels: np.ndarray, saliency: np.ndarray) -> np.ndarray:
    """Return the map as it is if its edges are crisp. If it was merely enlarged, enlarge it again along the edges."""
    enlargement = min(_ramp_width(saliency) / _PIXELS_IN_A_RAMP, max(saliency.shape) / _LEAST_SIDE)
    if enlargement < _LEAST_ENLARGEMENT:
        return saliency
    cv2, device = opencv(), CpuDevice()
    height, width = (max(round(side / enlargement), 1) for side in saliency.shape)
    small = cv2.resize(saliency, (width, height), interpolation=cv2.INTER_AREA)
    return edges.enlarge(device, small, edges.pyramid(device, pixels, (height, width)))


def _solid_mask(saliency: np.ndarray) -> np.ndarray:
    """Return a mask of 0 and 255 without specks and ghosts, and without the holes that the map is unsure of."""
    result, least_peak = np.zeros(saliency.shape, np.uint8), int(saliency.max()) - _GHOST_MARGIN
    for box, _, numbers, number in connected_parts(saliency):
        place, inside = np.s_[box.top : box.bottom, box.left : box.right], numbers == number
        if (inside & (saliency[place] > least_peak)).any():
            result[place] |= _filled(inside, saliency[place])
    return result


def _filled(inside: np.ndarray, saliency: np.ndarray) -> np.ndarray:
    """Return one part's boolean mask as 0 and 255, with those holes filled that are no true gaps."""
    count, regions = opencv().connectedComponents((~inside).view(np.uint8), connectivity=4)
    levels = np.full(count, 255, np.uint8)
    for background in (regions[saliency < _GAP_BELOW], regions[[0, -1]], regions[:, [0, -1]]):
        levels[background] = 0
    levels[0] = 255  # Region 0 is the part itself.
    return levels[regions]
