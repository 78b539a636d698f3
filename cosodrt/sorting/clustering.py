"""Clustering images by their regions. A label is a group's number, or `STRAY`.

Average linkage joins images for as long as their mean cosine exceeds their mean threshold. Each image has its own
threshold, which rises with the likeness of its neighbours. That keeps apart two tight groups that resemble each other,
such as two teams of players, and still holds a varied class together.
"""

import itertools
from collections.abc import Iterator
from types import ModuleType

import numpy as np

from cosodrt.sorting.regions import Regions
from cosodrt.system import extras

STRAY = -1
MOST_LINKED = 10_000
"""Linkage needs 8 bytes for the square of this number. Of more images, a sample is linked, and the rest join it."""

_BLOCK = 256  # This many images are compared with all others at once.
_RELATED = 0.3
"""Images with at least this cosine count as related."""
_RELATED_COUNTS, _NEIGHBOUR_RANKS = (6, 14, 60, MOST_LINKED), (3, 7, 7, 0.12 * MOST_LINKED)
"""An image's threshold depends on one neighbour, whose rank follows the number of related images along these points.

A nearer neighbour would let a few views of one object split their class, and a farther one would lie outside the group.
"""
_NEIGHBOUR_COSINES, _THRESHOLDS = (0.54, 0.88), (0.25, 0.7)
"""The threshold rises linearly between these values as the neighbour's cosine does between those."""
_CHANCE_COSINE = 0.6
"""A pair in a large collection must exceed the lowest threshold by this much, as some pairs are alike by chance."""
_SUPPORT_POWER, _LEAST_SUPPORT = 4, 0.2
"""A region's weight grows with this power of its mean cosine to a group. Less than the least cosine is only chance."""
_SMALL_GROUP = 3
"""A group with only this many other images gives a region half of its support."""


def require_scipy() -> ModuleType:
    """Return SciPy's module for hierarchical clustering, or raise an error that says how to install it."""
    return extras.require("scipy.cluster.hierarchy", "group", "Sorting images into groups")


def _blocks(count: int) -> Iterator[slice]:
    return (slice(start, start + _BLOCK) for start in range(0, count, _BLOCK))


def _thresholds(embeddings: np.ndarray, neighbours: np.ndarray) -> np.ndarray:
    """Return for each image the cosine that others need to share its group."""
    thresholds = []
    for block in _blocks(len(embeddings)):
        cosines = embeddings[block] @ neighbours.T
        ranks = np.interp((cosines > _RELATED).sum(1), _RELATED_COUNTS, _NEIGHBOUR_RANKS).astype(int)
        found = [
            np.partition(row, -1 - rank)[-1 - rank] if rank < len(row) else 0
            for row, rank in zip(cosines, ranks, strict=True)
        ]
        thresholds.append(np.interp(found, _NEIGHBOUR_COSINES, _THRESHOLDS))
    return np.concatenate(thresholds).astype(np.float32)


def _link(embeddings: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """Number the clusters of average linkage from 0. A pair that just meets its threshold has a distance of 1."""
    count, hierarchy = len(embeddings), require_scipy()
    distances, end = np.empty(count * (count - 1) // 2), 0  # SciPy takes the square's upper triangle, row by row.
    for block in _blocks(count):
        rest = slice(block.start, None)
        rows = 1 - embeddings[block] @ embeddings[rest].T + (thresholds[block, None] + thresholds[rest]) / 2
        values = rows[np.triu(np.ones(rows.shape, bool), 1)]
        distances[end : (end := end + len(values))] = values
    return hierarchy.fcluster(hierarchy.linkage(distances, "average"), 1, "distance") - 1


def _sums(values: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each group's sum of its images' values, and its number of images."""
    grouped = labels != STRAY
    sums = np.zeros((labels.max() + 1, *values.shape[1:]), np.float32)
    np.add.at(sums, labels[grouped], values[grouped])
    return sums, np.bincount(labels[grouped], minlength=len(sums)).astype(np.float32)


def _without_chance_groups(embeddings: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Make strays of lone images, and of small groups that are no more alike than unrelated images can be."""
    sums, sizes = _sums(embeddings, labels)
    others = np.maximum(sizes - 1, 1)
    mean_cosine = ((sums**2).sum(1) - sizes) / (sizes * others)
    # Chance explains less of a larger group, and of one that is most of the collection.
    needed = _THRESHOLDS[0] + _CHANCE_COSINE * (1 - others / len(labels)) ** 2 / others
    kept = (sizes > 1) & (mean_cosine > needed)
    return np.where(kept, kept.cumsum() - 1, STRAY)[labels]


def cluster_embeddings(embeddings: np.ndarray) -> np.ndarray:
    """Return a label for each of two or more unit vectors."""
    order = np.random.default_rng(0).permutation(len(embeddings))
    linked, rest = np.sort(order[:MOST_LINKED]), order[MOST_LINKED:]
    sample, labels = embeddings[linked], np.full(len(embeddings), STRAY)
    thresholds = _thresholds(embeddings, sample)
    labels[linked] = _without_chance_groups(sample, _link(sample, thresholds[linked]))
    if len(rest) and labels.max() != STRAY:
        (sums, sizes), (threshold_sums, _) = _sums(embeddings, labels), _sums(thresholds, labels)
        for images in (rest[block] for block in _blocks(len(rest))):
            margins = (embeddings[images] @ sums.T - threshold_sums / 2) / sizes - thresholds[images, None] / 2
            labels[images] = np.where(margins.max(1) > 0, margins.argmax(1), STRAY)
    return labels


def _embed_common_objects(regions: Regions, embeddings: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Embed each image again, with most weight on the regions that resemble the other images of some group."""
    (sums, sizes), refined = _sums(embeddings, labels), np.empty_like(embeddings)
    for block in _blocks(len(labels)):
        some = regions.select(block)
        each, is_member = some.embed_each(), (labels[block, None] == np.arange(len(sums)))[:, None]
        total_cosines = np.tensordot(each, sums, (2, 1)) - is_member * (each @ embeddings[block, :, None])
        support = (total_cosines / (sizes - is_member + _SMALL_GROUP)).max(2).clip(_LEAST_SUPPORT)
        refined[block] = some.embed(np.sqrt(some.sizes) * support**_SUPPORT_POWER)
    return refined


def cluster(regions: Regions) -> np.ndarray:
    """Return a label for each image. A single image is a group.

    The images are clustered twice. In a cluttered picture, the most salient object need not be the one that it shares
    with others, so the groups of the first round choose the regions for the second.
    """
    embeddings = regions.embed(regions.sizes)
    if len(embeddings) == 1:
        return np.zeros(1, int)
    labels = cluster_embeddings(embeddings)
    if labels.max() == STRAY:
        return labels
    return cluster_embeddings(_embed_common_objects(regions, embeddings, labels))


def members(labels: np.ndarray) -> list[list[int]]:
    """Return the places of each group's images. Larger groups come first, and then those that start earlier."""
    places = np.flatnonzero(labels != STRAY).tolist()
    groups = [list(group) for _, group in itertools.groupby(sorted(places, key=labels.item), labels.item)]
    return sorted(groups, key=lambda group: (-len(group), group[0]))
