"""Scenes composed of several pictures, so that objects come small, repeated, cut off and beside other kinds.

A scene has one mask for each of its pictures. The first is the picture whose view it is.
"""

from collections.abc import Sequence

import numpy as np
from numpy.random import Generator

from cosodrt.images import Size, opencv
from cosodrt.masks import FOREGROUND_ABOVE
from cosodrt.runtime.devices.cpu import downscale_frame
from cosodrt.training.views import Key, Views, mirrored, reframed

PICTURES = 3
_ALONE_EVERY = 4
_TILED = 0.45  # of the composed views; the rest are pasted
_SIDES = (0.14, 0.8)  # of a pasted object, as shares of the frame


def _as_scene(picture: np.ndarray, number: int) -> np.ndarray:
    scene = np.zeros((*picture.shape[:2], 3 + PICTURES), np.uint8)
    scene[..., :3], scene[..., 3 + number] = picture[..., :3], picture[..., 3]
    return scene


def _cut(size: Size, axis: int, random: Generator) -> list[Size]:
    first = round(size[axis] * random.uniform(0.35, 0.65))
    return [(size[0], length) if axis else (length, size[1]) for length in (first, size[axis] - first)]


def tiled(pictures: Sequence[np.ndarray], random: Generator) -> np.ndarray:
    """Two to four tiles in one frame. A fourth repeats the first picture."""
    axis, numbers, strips = int(random.random() < 0.8), iter([*range(PICTURES), 0]), []
    for strip in _cut(pictures[0].shape[:2], axis, random):
        sizes = _cut(strip, 1 - axis, random) if random.random() < 0.4 else [strip]
        tiles = [
            _as_scene(reframed(pictures[number], size, random), number)
            for size, number in zip(sizes, numbers, strict=False)
        ]
        strips.append(np.concatenate(tiles[:: random.choice([1, -1])], 1 - axis))
    return np.concatenate(strips[:: random.choice([1, -1])], axis)


def _box(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The corner and the size of what a mask marks; of all of it, if it marks nothing."""
    left, top, width, height = opencv().boundingRect((mask > FOREGROUND_ABOVE).view(np.uint8))
    return np.array([top, left]), np.array([height, width] if height else mask.shape)


def _paste(scene: np.ndarray, picture: np.ndarray, number: int, random: Generator) -> None:
    shape = np.array(scene.shape[:2])
    (top, left), size = _box(picture[..., 3])
    cutout = mirrored(picture[top : top + size[0], left : left + size[1]], random)
    scale = min(1.1, np.exp(random.uniform(*np.log(_SIDES))) / (size / shape).max())
    size = np.rint(size * scale * random.uniform(0.87, 1.15, 2)).astype(int).clip(1)
    if random.random() < 0.35:  # on the first object, like a rider
        corner, extent = _box(scene[..., 3])
        centre = corner + extent * random.uniform((-0.1, 0.1), (0.8, 0.9))
    else:
        centre = shape * random.random(2)
    start = np.rint(centre.clip(0, shape - 1) - size / 2).astype(int)
    low, high = start.clip(0), np.minimum(start + size, shape)
    if (high <= low).any():
        return
    place = scene[low[0] : high[0], low[1] : high[1]]
    (top, left), (bottom, right) = low - start, high - start
    patch = _as_scene(downscale_frame(cutout, (size[0], size[1]))[top:bottom, left:right], number).astype(np.float32)
    opacity = patch[..., 3 + number, None] / 255
    patch[..., 3 + number] = 255
    if random.random() < 0.5:  # in the scene's own light, it stands out less
        light = (place[..., :3].mean((0, 1)) + 20) / (patch[..., :3].mean((0, 1)) + 20)
        patch[..., :3] = (patch[..., :3] * light ** random.random()).clip(max=255)
    if random.random() < 0.4:  # behind the other objects
        opacity *= (1 - place[..., 3:].sum(2, np.float32, keepdims=True) / 255).clip(0)
    place[:] = np.rint(place + opacity * (patch - place))


def pasted(pictures: Sequence[np.ndarray], random: Generator) -> np.ndarray:
    """The first picture with the second one's object, and up to three more objects of any of the pictures."""
    scene = _as_scene(reframed(pictures[0], pictures[0].shape[:2], random), 0)
    for number in (1, *random.integers(PICTURES, size=random.integers(4))):
        _paste(scene, pictures[number], number, random)
    return scene


class Scenes(Views):
    """Views 0, 4, 8 and so on show their picture alone, as all do without a seed."""

    def sources(self, key: Key) -> list[int]:
        """The index of the picture behind each mask."""
        random = np.random.default_rng([self.seed or 0, *key, PICTURES])
        return [key[1], *random.integers(len(self), size=PICTURES - 1).tolist()]

    def places(self, index: int, grid: Size) -> np.ndarray:
        """For each cell of a grid over a picture's view 0, its row and column as shares of the picture."""
        shape = self.shelf.rows.shape[1:3]
        rulers = np.rint(255 * (np.indices(shape).transpose(1, 2, 0) + 0.5) / shape).astype(np.uint8)
        return downscale_frame(self.show(rulers, (0, index)), grid) / np.float32(255)

    def __getitem__(self, key: Key) -> np.ndarray:
        if self.seed is None or key[0] % _ALONE_EVERY == 0:
            return _as_scene(super().__getitem__(key), 0)
        random = np.random.default_rng([self.seed, *key])
        pictures = [np.asarray(self.shelf.rows[index]) for index in self.sources(key)]
        return (tiled if random.random() < _TILED else pasted)(pictures, random)
