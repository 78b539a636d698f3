"""Drawn scenes whose matte and colours are known exactly."""

from typing import NamedTuple

import cv2
import numpy as np


class Composite(NamedTuple):
    pixels: np.ndarray
    matte: np.ndarray
    """The object's opacity, from 0 to 1."""
    foreground: np.ndarray
    """The object's own colours, without the background."""


def _texture(random, size, colour):
    blotches = cv2.resize(random.normal(colour, 12, (12, 16, 3)).astype(np.float32), size[::-1])
    return (blotches + 3 * random.standard_normal((*size, 1), np.float32)).clip(0, 255)


def composite(size, seed=0):
    """Return a dark red flower on a pale green ground. Both are blotchy and noisy, and the edge is antialiased."""
    random = np.random.default_rng(seed)
    y, x = (np.arange(side, dtype=np.float32) - side / 2 for side in size)
    radius = min(size) * (0.3 + 0.06 * np.sin(5 * np.arctan2(y[:, None], x)))
    matte = ((radius - np.hypot(y[:, None], x)) / 1.5 + 0.5).clip(0, 1)
    foreground, background = _texture(random, size, (150, 40, 50)), _texture(random, size, (190, 235, 200))
    pixels = background + matte[..., None] * (foreground - background)
    return Composite(np.rint(pixels).astype(np.uint8), matte, np.rint(foreground).astype(np.uint8))


def rough_map(matte, size):
    """Return a small map such as a network draws: blurred, and half a pixel off along both axes."""
    small = cv2.GaussianBlur(cv2.resize(matte, size[::-1], interpolation=cv2.INTER_AREA), (0, 0), 0.8)
    return np.rint(255 * cv2.warpAffine(small, np.float32([[1, 0, 0.5], [0, 1, 0.5]]), size[::-1])).astype(np.uint8)
