"""The group's axis: the first principal direction of its salient descriptors.

Everything here is FP32 matrix products, which CuPy hands to cuBLAS. Nothing waits for the GPU.
"""

from collections.abc import Iterable, Iterator
from itertools import repeat
from typing import Any

from cosodrt.bundle.manifest import Grouping
from cosodrt.runtime.arrays import soft_peak, unit_length
from cosodrt.runtime.protocols import Array, Axis, Chunks

AGREEMENT_FLOOR = 1e-4
"""Where nothing agrees, saliency alone decides."""
OWN_SHARE = 0.01
"""Of an image in its own guide, so that a lone image has one."""
SQUARINGS = 15  # the 32,768th power tells apart eigenvalues that differ by 0.03 %
_RIVAL_SQUARINGS = 6
CONTESTED_SHARE, CONTESTED_ENERGY, CONTESTED_LEAN = 0.42, 0.9, 1 / 3


def first_eigenvector(xp: Any, matrix: Array, squarings: int = SQUARINGS) -> Array:
    """Of a positive semi-definite matrix, by repeated squaring. Its largest entry is positive.

    A zero matrix gives a zero vector.
    """
    for step in range(squarings):
        if step % 3 == 0:  # at unit trace, the eighth power of a 512-wide matrix cannot underflow
            matrix = matrix / (xp.trace(matrix) + 1e-30)
        matrix = matrix @ matrix.T  # it is symmetric, and NumPy then computes only half
    matrix = matrix / (xp.trace(matrix) + 1e-30)
    return unit_length(xp, xp.take(matrix, matrix.diagonal().argmax(), 0))


def _towards(xp: Any, direction: Array, mean: Array) -> Array:
    """The sign rule: on average, salient descriptors project positively."""
    return xp.where((direction * mean).sum() < 0, -direction, direction)


def _one_vote_each(xp: Any, weights: Array) -> Array:
    """A large object counts no more than a small one. An image with next to nothing fades out."""
    return weights / xp.maximum(weights.sum((1, 2), keepdims=True), 1e-3)


def centre_of(xp: Any, chunks: Iterable[tuple[Array, Array]]) -> Array:
    return xp.concatenate([descriptors.mean((1, 2)) for descriptors, _ in chunks]).mean(0)


def centred(xp: Any, descriptors: Array, centre: Array | None) -> Array:
    return descriptors if centre is None else unit_length(xp, descriptors - centre)


def _project(descriptors: Array, direction: Array) -> Array:
    return (descriptors.reshape(-1, descriptors.shape[-1]) @ direction).reshape(descriptors.shape[:-1])


def attention(xp: Any, descriptors: Array, axis: Axis) -> Array:
    """N×h×w cosines with the axis."""
    return _project(centred(xp, descriptors, axis.centre), axis.direction)


def similarity(xp: Any, cosines: Array, saliency: Array) -> Array:
    """For each image, how closely its best salient part follows the axis."""
    return soft_peak(xp.maximum(cosines, 0), saliency, 4)


def _weighted(xp: Any, chunks: Chunks, guides: Iterable[Array | None]) -> Iterator[tuple[Array, Array]]:
    """N×T×C descriptors, and the same times their votes.

    A chunk's guide is one direction, or one for each image. The more a descriptor agrees with it, the more it counts.
    """
    for (descriptors, weights), guide in zip(chunks(), guides, strict=False):
        rows = descriptors.reshape(len(descriptors), -1, descriptors.shape[-1])
        if guide is not None:
            agreement = (rows @ guide[..., None]).reshape(weights.shape)
            weights = weights * (xp.maximum(agreement, 0) ** 2 + AGREEMENT_FLOOR)
        yield rows, rows * _one_vote_each(xp, weights).reshape(len(rows), -1, 1)


def _consensus(xp: Any, weighted: Iterable[tuple[Array, Array]]) -> list[Array]:
    """For each image, the mean direction of the others.

    What only one image shows then has no support, and a few look-alikes cannot outvote what all images share.
    """
    means = [voted.sum(1) for _, voted in weighted]
    total = xp.concatenate(means).sum(0)
    return [unit_length(xp, total - (1 - OWN_SHARE) * own) for own in means]


def _moments(weighted: Iterable[tuple[Array, Array]]) -> tuple[Array, Array]:
    """Weighted sums of the descriptors and of their outer products."""
    first = second = 0
    for rows, voted in weighted:
        rows, voted = rows.reshape(-1, rows.shape[-1]), voted.reshape(-1, rows.shape[-1])
        first, second = first + voted.sum(0), second + voted.T @ rows
    return first, second


def _rival(xp: Any, direction: Array, first: Array, second: Array) -> Array:
    """The strongest direction at right angles to the axis."""
    without = xp.eye(len(direction), dtype=direction.dtype) - xp.outer(direction, direction)
    rival = first_eigenvector(xp, without @ second @ without, _RIVAL_SQUARINGS)
    return _towards(xp, unit_length(xp, without @ rival), first)


def _judge(xp: Any, chunks: Chunks, direction: Array, rival: Array) -> tuple[Array, Array]:
    """The typical similarity, and whether the group is ambiguous.

    It is if the rival wins in many images, if its eigenvalue is nearly tied, or if many images lean to each side of
    the axis, which is then a blend of two objects.
    """
    parts = []
    for descriptors, saliency in chunks():
        own, other = _project(descriptors, direction), _project(descriptors, rival)
        opposed = xp.minimum(own, 0) ** 2
        terms = xp.stack([xp.maximum(own, 0) ** 2, xp.maximum(other, 0) ** 2 + opposed, other**2, own, other])
        per_image = (terms * _one_vote_each(xp, saliency)).sum((2, 3))
        parts.append(xp.concatenate([similarity(xp, own, saliency)[None], per_image]))
    scores, own, against, across, ahead, aside = xp.concatenate(parts, 1)
    lean = CONTESTED_LEAN * xp.abs(ahead)
    split = xp.minimum((aside > lean).sum(), (-aside > lean).sum())
    share = xp.maximum((against > own).sum(), split * (split > 1)) / len(own)  # any two images lean apart
    contested = (share >= CONTESTED_SHARE) | (across.sum() > CONTESTED_ENERGY * own.sum())
    return soft_peak(scores[None], 1, 1)[0], contested


def fit(xp: Any, chunks: Chunks, settings: Grouping) -> Axis:
    """Each round weights descriptors again: first by their agreement with the other images, then with the axis.

    That moves the axis from a blend of objects to the commonest one.
    """
    centre = centre_of(xp, chunks()) if settings.centre else None

    def group() -> Iterator[tuple[Array, Array]]:
        return ((centred(xp, descriptors, centre), saliency) for descriptors, saliency in chunks())

    guides: Iterable[Array | None] = repeat(None)
    for _ in range(settings.consensus):
        guides = _consensus(xp, _weighted(xp, group, guides))
    for _ in range(settings.rounds - settings.consensus + 1):
        first, second = _moments(_weighted(xp, group, guides))
        direction = _towards(xp, first_eigenvector(xp, second), first)
        guides = repeat(direction)
    rival = _rival(xp, direction, *_moments(_weighted(xp, group, repeat(None))))
    return Axis(direction, centre, *_judge(xp, group, direction, rival))
