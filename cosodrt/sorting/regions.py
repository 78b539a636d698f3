"""Reducing an image's descriptors to a few vectors, which are small enough to keep for a whole collection.

An image is split into a few salient regions that each look alike within, such as a rider and a bicycle. Its embedding
is a weighted mean of those regions, and other weights turn it to another of its objects.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from cosodrt.models.coeg_dino.folding import WIDTH
from cosodrt.runtime.arrays import unit_length
from cosodrt.runtime.protocols import Array

REGIONS = 5
_K_MEANS_ROUNDS = 2
_CLASS_WEIGHT = 0.5
"""The length of a known class in an embedding, where the appearance has a length of 1."""
_SCENE_WEIGHT = 0.3
"""How much the whole picture counts beside its object."""


class Regions(NamedTuple):
    """What is kept of N images, each of which has R regions."""

    descriptors: Array
    """The N×R×C mean descriptor of each region: its appearance, followed by its class probabilities."""
    sizes: Array
    """The N×R sums of the regions' saliency."""
    scene: Array
    """The mean appearance of each whole image, at unit length."""

    @classmethod
    def concatenate(cls, batches: Sequence["Regions"]) -> "Regions":
        return cls(*map(np.concatenate, zip(*batches, strict=True)))

    def select(self, images: np.ndarray | slice) -> "Regions":
        return Regions(*(array[images] for array in self))

    def embed(self, weights: np.ndarray) -> np.ndarray:
        """Return a unit vector for each image, given N×R weights for its regions."""
        weights = weights / weights.sum(1, keepdims=True).clip(1e-30)
        mean = (weights[:, None] @ self.descriptors)[:, 0]
        appearance = unit_length(np, mean[:, :WIDTH]) + _SCENE_WEIGHT * self.scene
        return _embedding(appearance, mean[:, WIDTH:])

    def embed_each(self) -> np.ndarray:
        """Return an embedding for each region on its own, without the scene."""
        return _embedding(self.descriptors[..., :WIDTH], self.descriptors[..., WIDTH:])


def _embedding(appearance: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Join appearance and classes in a unit vector. Class 0 is left out, as two unknown objects need not be alike."""
    known = np.sqrt(classes[..., 1:].clip(0) / (classes.sum(-1, keepdims=True) + 1e-12))
    return unit_length(np, np.concatenate([unit_length(np, appearance), _CLASS_WEIGHT * known], -1))


def _seeds(xp: Any, appearance: Array, saliency: Array) -> Array:
    """Choose a token to start each region. Each is the one that resembles the most saliency that is not covered yet."""
    affinity = xp.maximum(appearance @ appearance.transpose(0, 2, 1), 0) ** 2
    covered, seeds = xp.zeros_like(saliency)[:, None], []
    for _ in range(REGIONS):
        best = (xp.maximum(affinity - covered, 0) @ saliency[..., None]).argmax(1)[..., None]
        seeds.append(xp.take_along_axis(appearance, best, 1))
        covered = xp.maximum(covered, xp.take_along_axis(affinity, best, 1))
    return xp.concatenate(seeds, 1)


def find_regions(xp: Any, descriptors: Array, saliency: Array) -> Regions:
    """Split each image into regions by k-means on its tokens, which are weighted by their saliency.

    Args:
        xp: The array module.
        descriptors: The N×h×w×C descriptors of `coeg-dino`, at unit length.
        saliency: Their N×h×w saliency.
    """
    tokens = descriptors.reshape(len(descriptors), -1, descriptors.shape[-1])
    appearance, saliency = tokens[..., :WIDTH], saliency.reshape(len(tokens), -1)
    centres = _seeds(xp, appearance, saliency)
    for _ in range(_K_MEANS_ROUNDS):
        nearest = (centres @ appearance.transpose(0, 2, 1)).argmax(1)
        weights = (nearest[:, None] == xp.arange(REGIONS)[:, None]) * saliency[:, None]
        sums = weights @ tokens
        centres = unit_length(xp, sums[..., :WIDTH])
    sizes = weights.sum(2)
    return Regions(sums / (sizes[..., None] + 1e-12), sizes, unit_length(xp, appearance.mean(1)))
