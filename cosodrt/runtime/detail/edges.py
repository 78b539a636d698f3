"""Upscaling a map so that its edges follow the photograph.

The map is first corrected at its own size, where whole patches can change sides. It is then enlarged in a few steps,
each of which moves the edges onto those of the photograph at that size. All of it is array code for NumPy and CuPy.
"""

import itertools
import math

from cosodrt.images import Size
from cosodrt.runtime.detail import regions, snapping
from cosodrt.runtime.protocols import Array, Device

_LARGEST_STEP = 6
"""One step makes a side at most this many times longer."""


def upscale(device: Device, small_map: Array, pixels: Array) -> Array:
    """Upscale a map to its frame's size, guided by the frame. Call it within `device.working()`.

    No pixel becomes higher or lower than all those near it in `small_map`, so a faint patch stays faint.

    Args:
        device: The device that holds both arrays.
        small_map: An h×w uint8 map of the whole frame.
        pixels: The H×W×3 uint8 frame, with any strides. RGB and BGR give the same result.

    Returns:
        A new H×W uint8 map.
    """
    frames = pyramid(device, pixels, small_map.shape)
    return enlarge(device, regions.corrected(device, small_map, frames[0]), frames)


def pyramid(device: Device, pixels: Array, smallest: Size) -> list[Array]:
    """Return the frame at evenly growing sizes, from `smallest` to its own."""
    ratios = [side / least for side, least in zip(pixels.shape[:2], smallest, strict=True)]
    steps = max(math.ceil(math.log(max(ratios), _LARGEST_STEP)), 1)
    frames = [pixels]
    for step in reversed(range(steps)):
        height, width = (round(least * ratio ** (step / steps)) for least, ratio in zip(smallest, ratios, strict=True))
        frames.insert(0, device.operations.downscale(frames[:1], (height, width))[0])
    return frames


def enlarge(device: Device, saliency: Array, frames: list[Array]) -> Array:
    """Take a uint8 map from the size of a `pyramid`'s first frame to that of its last."""
    for small, large in itertools.pairwise(frames):
        saliency = snapping.upscale(device, saliency, small, large)
    return saliency
