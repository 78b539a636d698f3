"""Views, which are random augmentations of samples. A sample is an H×W×4 uint8 array of RGB and a mask."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from cosodrt.images import Size, opencv
from cosodrt.runtime.devices.cpu import downscale_frame
from cosodrt.training.cache import ArrayCache
from cosodrt.training.pairs import Pair

ViewKey = tuple[int, int]
"""The number of a view, and the index of its sample."""


def mirrored(sample: np.ndarray, random: Generator) -> np.ndarray:
    """Return the sample, which is flipped from left to right half of the time."""
    return opencv().flip(sample, 1) if random.random() < 0.5 else sample


def reframed(sample: np.ndarray, size: Size, random: Generator) -> np.ndarray:
    """Return a random crop of the sample, resized to `size` and mirrored half of the time."""
    shape = np.array(sample.shape[:2])
    kept = np.rint(shape * random.uniform(0.75, 1.15, 2).clip(max=1)).astype(int)
    top, left = random.integers(shape - kept + 1)
    return downscale_frame(mirrored(sample, random)[top : top + kept[0], left : left + kept[1]], size)


@dataclass(frozen=True)
class Views:
    """A data set of views of cached samples. The same seed and key always give the same view.

    With no seed, the samples are returned as they are.
    """

    cache: ArrayCache
    seed: int | None

    def __len__(self) -> int:
        return len(self.cache.rows)

    def __getitem__(self, key: ViewKey) -> np.ndarray:
        return self.augment(np.array(self.cache.rows[key[1]]), key)

    def augment(self, sample: np.ndarray, key: ViewKey) -> np.ndarray:
        """Return an array of a sample's size, transformed in the same way as the view with this key."""
        return sample if self.seed is None else self.transform(sample, np.random.default_rng([self.seed, *key]))

    def transform(self, sample: np.ndarray, random: Generator) -> np.ndarray:
        """Return a randomly changed sample. A subclass overrides this to choose its augmentation."""
        return reframed(sample, sample.shape[:2], random)


class MirroredViews(Views):
    """Views whose only augmentation is mirroring."""

    def transform(self, sample: np.ndarray, random: Generator) -> np.ndarray:
        return mirrored(sample, random)


@dataclass(frozen=True)
class NativeViews:
    """Views that keep each image's own shape, and so are read from the files. With a seed, they are mirrored."""

    pairs: Sequence[Pair]
    seed: int | None
    bit_depth: int | None = None

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, key: ViewKey) -> np.ndarray:
        sample = self.pairs[key[1]].read(bit_depth=self.bit_depth)
        return sample if self.seed is None else mirrored(sample, np.random.default_rng([self.seed, *key]))
