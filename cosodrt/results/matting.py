"""Alpha matting along the edge of a mask.

Near the edge, each pixel is taken to be a mix of the object's and the background's local colours. Its place between the
two is its opacity, and its own colour follows as in Blur-Fusion (Forte, ICIP 2021).
Only the tiles that hold a part of the edge are visited.
"""

import itertools
import math

import numpy as np

from cosodrt.images import opencv

_TILE = 128
_BAND_SHARE, _NARROWEST_BAND = 0.0008, 2
"""Opacity is estimated up to this share of the diagonal from the mask's edge, and at least up to this many pixels."""
_FALLBACK_WEIGHT = 0.01
"""The weight of the band's own pixels in a local colour. They decide it in a part that is thinner than the band."""
_NOISE_VARIANCE = 20.0
_CLEAR_SEPARATION = 4.0
"""Colour and mask have equal say where the two colours' squared distance is this many times their variances."""
_DEAD_ZONE = 0.12
"""Opacities this near to 0 or 1 are put down to noise and texture."""


def layer(pixels: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return the RGBA layer of the object, given the H×W×3 uint8 pixels and its H×W mask of 0 and 255."""
    cv2 = opencv()
    result = cv2.cvtColor(pixels, cv2.COLOR_RGB2RGBA)
    np.copyto(result.view(np.uint32)[..., 0], 0, where=mask == 0)
    band = max(round(_BAND_SHARE * math.hypot(*mask.shape)), _NARROWEST_BAND)
    margin = 5 * band  # The band, and the reach of `_local_colour`.
    for top, left in itertools.product(*(range(0, side, _TILE) for side in mask.shape)):
        near = mask[max(top - band, 0) : top + _TILE + band, max(left - band, 0) : left + _TILE + band]
        if 0 < cv2.countNonZero(near) < near.size:
            above, before = min(top, margin), min(left, margin)
            around = np.s_[top - above : top + _TILE + margin, left - before : left + _TILE + margin]
            (rows, columns), values = _matte(
                pixels[around], mask[around], band, np.s_[above : above + _TILE, before : before + _TILE]
            )
            result[top + rows, left + columns] = values
    return result


def _matte(
    pixels: np.ndarray, mask: np.ndarray, band: int, tile: tuple[slice, slice]
) -> tuple[tuple[np.ndarray, ...], np.ndarray]:
    """Return the places of a tile's pixels that lie in the band, and their RGBA values."""
    cv2 = opencv()
    disc = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * band + 1,) * 2)
    core, clear = cv2.erode(mask, disc) > 0, cv2.dilate(mask, disc) == 0
    places = np.nonzero(~(core | clear)[tile])
    colours = pixels.astype(np.float32)
    moments = np.dstack([colours, np.einsum("ijk,ijk->ij", colours, colours)])

    def local_colour(sure: np.ndarray, side: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean colour and its variance on one side of the edge, near each of the places."""
        weights = np.maximum(sure.astype(np.float32), np.float32(_FALLBACK_WEIGHT) * side)
        sums, total = (_blurred(planes, band)[tile][places] for planes in (moments * weights[..., None], weights))
        means = sums / total[:, None]
        return means[:, :3], means[:, 3] - np.square(means[:, :3]).sum(1)

    (front, front_variance), (back, back_variance) = local_colour(core, mask > 0), local_colour(clear, mask == 0)
    own, contrast = colours[tile][places], front - back
    separation = np.square(contrast).sum(1)
    by_colour = (((own - back) * contrast).sum(1) / (separation + _NOISE_VARIANCE)).clip(0, 1)
    by_mask = cv2.blur(mask, (3, 3))[tile][places] / np.float32(255)
    doubt = _CLEAR_SEPARATION * (front_variance + back_variance + _NOISE_VARIANCE)
    trust = np.square(separation) / (np.square(separation) + np.square(doubt))
    mix = (by_mask + trust * (by_colour - by_mask))[:, None]
    # JPEG bleeds the background's hue into solid pixels too, so those nearest the edge keep less of their own colour.
    depth = (cv2.blur(mask, disc.shape)[tile][places] / np.float32(127.5) - 1).clip(0)
    freed = front + mix * (1 - trust * (1 - depth))[:, None] * (own - back - mix * contrast)
    alpha = 255 * (mix - _DEAD_ZONE) / (1 - 2 * _DEAD_ZONE)
    values = np.rint(np.hstack([freed, alpha]).clip(0, 255)).astype(np.uint8)
    values[values[:, 3] == 0] = 0
    return places, values


def _blurred(planes: np.ndarray, band: int) -> np.ndarray:
    """Weight the neighbours up to four times the band's width away by a tent. The time does not grow with the width."""
    cv2, window = opencv(), (4 * band + 1,) * 2
    return cv2.blur(cv2.blur(planes, window), window)
