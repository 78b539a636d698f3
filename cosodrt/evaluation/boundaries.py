"""Boundary IoU (Cheng et al., CVPR 2021), which compares two masks only in a band along the inside of their edges."""

import math

import numpy as np

from cosodrt.runtime.detail.neighbourhoods import extreme

BAND_SHARE = 0.005
"""The band's width, as a share of the image's diagonal."""


def boundary_iou(first: np.ndarray, second: np.ndarray) -> float:
    """Return the intersection over union of the bands of two H×W boolean masks. Two empty masks score 1."""
    width = max(round(BAND_SHARE * math.hypot(*first.shape)), 1)
    one, other = band(first, width), band(second, width)
    union = np.count_nonzero(one | other)
    return np.count_nonzero(one & other) / union if union else 1.0


def band(mask: np.ndarray, width: int) -> np.ndarray:
    """Return the mask's pixels that are at most `width` rows and columns from the background or the image's border."""
    result = mask.copy()
    result[width:-width, width:-width] ^= extreme(np.logical_and, mask, 2 * width + 1)
    return result
