"""Scenes that are composed of several samples, so that objects appear small, repeated, cut off and beside others.

A scene is an H×W×C uint8 array of RGB, followed by one mask for each of its samples. The first mask belongs to the
sample of which the scene is a view.
"""

from collections.abc import Sequence

import numpy as np
from numpy.random import Generator

from cosodrt.images import Size, opencv
from cosodrt.masks import FOREGROUND_ABOVE
from cosodrt.runtime.devices.cpu import downscale_frame
from cosodrt.training.views import ViewKey, Views, mirrored, reframed

SAMPLES_PER_SCENE = 3
_PLAIN_VIEW_INTERVAL = 4
"""One view in this many shows its sample without any others."""
_PASTED_SIDES = (0.1, 0.8)
"""The smallest and the largest side of a pasted object, as shares of the scene's side."""
_PRINT_SIDES = (0.35, 0.7)
"""The smallest and the largest side of a printed picture, as shares of the side of its object's box."""
_CLOSE_UP_SIDES = (0.8, 1.7)
"""The smallest and the largest side of a close-up, as multiples of the side of its object's box."""


def _as_scene(sample: np.ndarray, number: int) -> np.ndarray:
    """Return a scene that shows only this sample, whose mask becomes the scene's mask with this number."""
    scene = np.zeros((*sample.shape[:2], 3 + SAMPLES_PER_SCENE), np.uint8)
    scene[..., :3], scene[..., 3 + number] = sample[..., :3], sample[..., 3]
    return scene


def _cut(size: Size, axis: int, random: Generator) -> list[Size]:
    """Cut a rectangle in two across an axis, and return the sizes of the parts."""
    first = round(size[axis] * random.uniform(0.35, 0.65))
    return [(size[0], length) if axis else (length, size[1]) for length in (first, size[axis] - first)]


def tiled(samples: Sequence[np.ndarray], random: Generator) -> np.ndarray:
    """Return a scene of two to four tiles, each of which shows one of the samples. A fourth repeats the first."""
    axis, numbers, strips = int(random.random() < 0.8), iter([*range(SAMPLES_PER_SCENE), 0]), []
    for strip in _cut(samples[0].shape[:2], axis, random):
        sizes = _cut(strip, 1 - axis, random) if random.random() < 0.4 else [strip]
        tiles = [
            _as_scene(reframed(samples[number], size, random), number)
            for size, number in zip(sizes, numbers, strict=False)
        ]
        strips.append(np.concatenate(tiles[:: random.choice([1, -1])], 1 - axis))
    return np.concatenate(strips[:: random.choice([1, -1])], axis)


def _bounding_box(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the top left corner and the size of a mask's foreground, or of the whole mask if it is empty."""
    left, top, width, height = opencv().boundingRect((mask > FOREGROUND_ABOVE).view(np.uint8))
    return np.array([top, left]), np.array([height, width] if height else mask.shape)


def _paste(scene: np.ndarray, sample: np.ndarray, number: int, random: Generator) -> None:
    """Paste the sample's object into the scene at a random place and size, and add it to the mask with this number."""
    shape = np.array(scene.shape[:2])
    (top, left), size = _bounding_box(sample[..., 3])
    cutout = mirrored(sample[top : top + size[0], left : left + size[1]], random)
    scale = min(1.1, np.exp(random.uniform(*np.log(_PASTED_SIDES))) / (size / shape).max())
    size = np.rint(size * scale * random.uniform(0.87, 1.15, 2)).astype(int).clip(1)
    # Some objects are put on top of the first one, like a rider on a horse.
    if random.random() < 0.35:
        corner, extent = _bounding_box(scene[..., 3])
        centre = corner + extent * random.uniform((-0.1, 0.1), (0.8, 0.9))
    else:
        centre = shape * random.random(2)
    start = np.rint(centre.clip(0, shape - 1) - size / 2).astype(int)
    low, high = start.clip(0), np.minimum(start + size, shape)
    if (high <= low).any():
        return
    region = scene[low[0] : high[0], low[1] : high[1]]
    (top, left), (bottom, right) = low - start, high - start
    patch = _as_scene(downscale_frame(cutout, (size[0], size[1]))[top:bottom, left:right], number).astype(np.float32)
    opacity = patch[..., 3 + number, None] / 255
    patch[..., 3 + number] = 255
    # Half of the objects take on the colour of their surroundings, so that they stand out less.
    if random.random() < 0.5:
        light = (region[..., :3].mean((0, 1)) + 20) / (patch[..., :3].mean((0, 1)) + 20)
        patch[..., :3] = (patch[..., :3] * light ** random.random()).clip(max=255)
    # Some objects go behind those that are already there.
    if random.random() < 0.4:
        opacity *= (1 - region[..., 3:].sum(2, np.float32, keepdims=True) / 255).clip(0)
    region[:] = np.rint(region + opacity * (patch - region))


def pasted(samples: Sequence[np.ndarray], random: Generator) -> np.ndarray:
    """Return the first sample with the second one's object pasted in, and up to three more objects of any sample."""
    scene = _as_scene(reframed(samples[0], samples[0].shape[:2], random), 0)
    for number in (1, *random.integers(SAMPLES_PER_SCENE, size=random.integers(4))):
        _paste(scene, samples[number], number, random)
    return scene


def printed(samples: Sequence[np.ndarray], random: Generator) -> np.ndarray:
    """Return the first sample with the second one's picture printed on its object, like a label, as a part of it."""
    scene = _as_scene(reframed(samples[0], samples[0].shape[:2], random), 0)
    corner, extent = _bounding_box(scene[..., 3])
    height, width = size = np.rint(extent * random.uniform(*_PRINT_SIDES, 2)).astype(int).clip(1)
    top, left = corner + np.rint((extent - size) * random.uniform(0.25, 0.75, 2)).astype(int)
    rim = np.ones((max(3, extent.min() // 6),) * 2, np.uint8)
    inside = opencv().erode(np.ascontiguousarray(scene[..., 3]), rim)[top : top + height, left : left + width]
    picture, covered = reframed(samples[1], (height, width), random), inside > FOREGROUND_ABOVE
    scene[top : top + height, left : left + width, :3][covered] = picture[..., :3][covered]
    return scene


def close_up(samples: Sequence[np.ndarray], random: Generator) -> np.ndarray:
    """Return a crop around the first sample's object, which may cut it, as the crops of a second look do."""
    sample = mirrored(samples[0], random)
    shape, (corner, extent) = np.array(sample.shape[:2]), _bounding_box(sample[..., 3])
    size = np.rint(extent * random.uniform(*_CLOSE_UP_SIDES) * random.uniform(0.85, 1.2, 2)).astype(int)
    size = size.clip(shape // 3, shape)
    centre = corner + extent * random.uniform(0.3, 0.7, 2)
    top, left = np.rint(centre - size / 2).astype(int).clip(0, shape - size)
    return _as_scene(opencv().resize(sample[top : top + size[0], left : left + size[1]], sample.shape[1::-1]), 0)


_COMPOSITIONS = {tiled: 0.36, pasted: 0.42, printed: 0.1, close_up: 0.12}
"""The ways to compose a scene, with their probabilities."""


class SceneViews(Views):
    """Views that are scenes. Views 0, 4, 8 and so on show only their own sample, as all views do without a seed."""

    def sample_indices(self, key: ViewKey) -> list[int]:
        """Return, for each mask of a view, the index of the sample that it comes from."""
        random = np.random.default_rng([self.seed or 0, *key, SAMPLES_PER_SCENE])
        return [key[1], *random.integers(len(self), size=SAMPLES_PER_SCENE - 1).tolist()]

    def token_positions(self, index: int, grid: Size) -> np.ndarray:
        """Find where the tokens of view 0, which is mirrored and cropped, lie in the original sample.

        Args:
            index: The sample's index.
            grid: The number of tokens down and across.

        Returns:
            The h×w×2 rows and columns of the tokens, as shares of the sample's height and width.
        """
        shape = self.cache.rows.shape[1:3]
        coordinates = np.rint(255 * (np.indices(shape).transpose(1, 2, 0) + 0.5) / shape).astype(np.uint8)
        return downscale_frame(self.augment(coordinates, (0, index)), grid) / np.float32(255)

    def __getitem__(self, key: ViewKey) -> np.ndarray:
        if self.seed is None or key[0] % _PLAIN_VIEW_INTERVAL == 0:
            return _as_scene(super().__getitem__(key), 0)
        random = np.random.default_rng([self.seed, *key])
        samples = [np.asarray(self.cache.rows[index]) for index in self.sample_indices(key)]
        compose = list(_COMPOSITIONS)[random.choice(len(_COMPOSITIONS), p=list(_COMPOSITIONS.values()))]
        return compose(samples, random)
