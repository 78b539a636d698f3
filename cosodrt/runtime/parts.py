"""Where the PCA starts: at the part of the salient descriptors that all images show, however small it is in them.

A watch is in every photograph of its group, but an arm may be larger in most. Means and principal components follow
area, and so find the arm. Here the descriptors are clustered into a few parts, and each part is scored by its best
match in each image, in which area has no say. `xp` is the array module, as in `cosodrt.runtime.pca`.
"""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from cosodrt.runtime.arrays import equal_per_image, unit_length
from cosodrt.runtime.protocols import Array, Chunks

ITERATIONS = 3
"""The number of iterations of soft k-means."""
SHARPNESS = 15.0
"""A descriptor is shared out among the parts by a softmax of its cosines with them, multiplied by this."""
CHANCE_MATCH = 0.1
"""This is added to every match. Unrelated things match about this well, so smaller differences mean nothing."""
EVENNESS_POWER = 64.0
"""With this power, a part that is missing from one image in ten keeps under 1 % of its score."""
EVENNESS_FLOOR = 1e-4
"""If distractors leave no part in all images, this lets the parts' strength and size decide."""
STRENGTH_POWER = 4.0
"""This keeps a part that matches all images equally badly, such as the background, from winning."""


@functools.lru_cache(8)
def seeds(count: int, width: int) -> np.ndarray:
    """Return the parts with which k-means starts. They are fixed, so that the order of the images cannot matter."""
    # Unlike a Generator, a RandomState gives the same numbers in every version of NumPy.
    return (2 / SHARPNESS * np.random.RandomState(0).standard_normal((count, width))).astype(np.float32)


def _cosines(group: Chunks, parts: Array) -> Iterator[tuple[Array, Array, Array]]:
    """Give each batch's descriptors as rows, with their N×h×w×K cosines with the parts and their N×h×w saliency."""
    for descriptors, saliency in group():
        rows = descriptors.reshape(-1, descriptors.shape[-1])
        yield rows, (rows @ parts.T).reshape(*saliency.shape, parts.shape[0]), saliency


def _gather(xp: Any, group: Chunks, parts: Array) -> Array:
    """Share every salient descriptor out among the parts, and return the K×C sums of what each part receives."""
    sums: Array = 0
    for rows, cosines, saliency in _cosines(group, parts):
        pull = xp.exp(SHARPNESS * cosines)
        shares = pull * (equal_per_image(xp, saliency) / pull.sum(-1))[..., None]
        sums = sums + shares.reshape(-1, parts.shape[0]).T @ rows
    return sums


def common_direction(xp: Any, group: Chunks, count: int) -> Array:
    """Return the mean direction of a group's parts, in which those that all images show count most.

    A part's evenness is the geometric mean of its matches divided by their arithmetic mean, which is 1 only if all
    images match it equally well. Its score grows with that evenness, with its mean match and with its size.

    Args:
        xp: The array module.
        group: Starts a pass over the group's batches.
        count: The number of parts.
    """
    images: Array = 1e-6  # An image with no saliency is not counted.
    for descriptors, saliency in group():
        images, width = images + equal_per_image(xp, saliency).sum(), descriptors.shape[-1]
    parts = xp.asarray(seeds(count, int(width)))
    for _ in range(ITERATIONS):
        means = _gather(xp, group, parts) / images
        parts = unit_length(xp, means)

    best = [xp.amax(cosines * saliency[..., None], (1, 2)) for _, cosines, saliency in _cosines(group, parts)]
    matches = xp.maximum(xp.concatenate(best), 0) / CHANCE_MATCH
    strength = 1 + matches.sum(0) / images
    evenness = xp.exp(xp.log(1 + matches).sum(0) / images) / strength
    scores = (evenness**EVENNESS_POWER + EVENNESS_FLOOR) * strength**STRENGTH_POWER * (means * means).sum(1)
    return unit_length(xp, (scores[:, None] * parts).sum(0))
