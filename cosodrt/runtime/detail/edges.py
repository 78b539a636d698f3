"""Upscaling a map so that its edges follow the photograph."""

import numpy as np

from cosodrt.runtime.protocols import Array, Device

_RADIUS = 3
_REGULARISATION = 100.0


def upscale(device: Device, small_map: Array, pixels: Array) -> Array:
    """Return a new H×W uint8 map for an h×w uint8 map and its H×W×3 uint8 frame, by a colour guided filter."""
    xp, operations, size = device.xp, device.operations, pixels.shape[:2]
    guide = operations.downscale([pixels], small_map.shape)[0].transpose(2, 0, 1).astype(np.float32)
    values = small_map[None].astype(np.float32)

    def mean(planes: Array) -> Array:
        coarse = tuple(max(side // (2 * _RADIUS), 1) for side in small_map.shape)
        return operations.resample(operations.resample(planes, (coarse[0], coarse[1])), small_map.shape)

    centre, level = mean(guide), mean(values)
    variance = (mean(guide * guide) - centre * centre).sum(0)
    slope = (mean(guide * values) - centre * level) / (variance + _REGULARISATION)
    result = operations.resample(level - (slope * centre).sum(0), size)[0]
    for channel in range(3):
        result += operations.resample(slope[channel : channel + 1], size)[0] * pixels[..., channel]
    return xp.rint(result.clip(0, 255)).astype(np.uint8)
