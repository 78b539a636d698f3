"""The PCA that finds a group's axis, which is the first principal component of its salient descriptors.

All of it is FP32 matrix products, which CuPy hands to cuBLAS, and nothing waits for the GPU. `xp` is NumPy or CuPy.
For training and for a standalone graph it is `cosodrt.export.torch_arrays`. What they call must not use `len` on a
batch, because tracing would then fix its length.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import repeat
from typing import Any

from cosodrt.bundle.manifest import Grouping
from cosodrt.runtime.arrays import soft_peak, unit_length
from cosodrt.runtime.protocols import Array, Axis, Chunks

AGREEMENT_FLOOR = 1e-4
"""This is added to each descriptor's agreement with the group, so that saliency decides where nothing agrees."""
OWN_SHARE = 0.01
"""An image's own share in the mean of the other images. Without it, a lone image would have nothing to agree with."""
SQUARINGS = 15
"""This raises the matrix to the power of 32,768, which tells apart eigenvalues that differ by 0.03 %."""
_SECOND_COMPONENT_SQUARINGS = 6

AMBIGUOUS_SHARE = 0.42
"""A group is ambiguous if this share of its images prefers the second component, or leans to each side of the axis."""
AMBIGUOUS_ENERGY = 0.9
"""A group is also ambiguous if the second component has this share of the axis's energy."""
AMBIGUOUS_LEAN = 1 / 3
"""An image leans if its mean projection on the second component passes this share of that on the axis."""

Weighted = Iterable[tuple[Array, Array]]
"""For each batch, its N×T×C descriptors and the same descriptors multiplied by their weights."""
Solver = Callable[[Any, Weighted, Array | None], Array]
"""Given `xp`, one round's descriptors and the direction of the round before, if any, it returns the next direction."""


def first_eigenvector(xp: Any, matrix: Array, squarings: int = SQUARINGS) -> Array:
    """Return the first eigenvector of a positive semi-definite matrix, found by squaring the matrix repeatedly.

    The vector's largest entry is positive. A zero matrix gives a zero vector.
    """
    for step in range(squarings):
        if step % 3 == 0:  # With a trace of 1, the eighth power of a 512-wide matrix cannot underflow.
            matrix = matrix / (xp.trace(matrix) + 1e-30)
        matrix = matrix @ matrix.T  # The matrix is symmetric, and in this form NumPy computes only half of it.
    matrix = matrix / (xp.trace(matrix) + 1e-30)
    return unit_length(xp, xp.take(matrix, xp.argmax(xp.diagonal(matrix)), 0))


def _oriented(xp: Any, direction: Array, mean: Array) -> Array:
    """Choose the sign of a direction so that, on average, the salient descriptors project positively on it."""
    return xp.where((direction * mean).sum() < 0, -direction, direction)


def _equal_per_image(xp: Any, weights: Array) -> Array:
    """Scale each image's weights to a sum of 1, so that a large object counts no more than a small one.

    An image with almost no weight is not scaled up, and so hardly counts.
    """
    return weights / xp.maximum(weights.sum((1, 2), keepdims=True), 1e-3)


def centre_of(xp: Any, chunks: Iterable[tuple[Array, Array]]) -> Array:
    """Return the mean descriptor of a group."""
    return xp.concatenate([descriptors.mean((1, 2)) for descriptors, _ in chunks]).mean(0)


def centred(xp: Any, descriptors: Array, centre: Array | None) -> Array:
    """Return the descriptors as unit vectors from the centre, or as they are if there is no centre."""
    return descriptors if centre is None else unit_length(xp, descriptors - centre)


def _project(descriptors: Array, direction: Array) -> Array:
    return (descriptors.reshape(-1, descriptors.shape[-1]) @ direction).reshape(descriptors.shape[:-1])


def attention(xp: Any, descriptors: Array, axis: Axis) -> Array:
    """Return the N×h×w cosines between the descriptors and the axis."""
    return _project(centred(xp, descriptors, axis.centre), axis.direction)


def similarity(xp: Any, cosines: Array, saliency: Array) -> Array:
    """Return for each image how closely its best salient part follows the axis, from 0 to 1."""
    return soft_peak(xp.maximum(cosines, 0), saliency, 4)


def typical_of(similarities: Array) -> Array:
    """Return the similarity that is typical of a group, given that of each of its images."""
    return soft_peak(similarities[None], 1, 1)[0]


def closeness(xp: Any, similarities: Array, typical: Array) -> Array:
    """Return each image's similarity as a share of the typical one, from 0 to 1."""
    return xp.minimum(similarities / (typical + 1e-6), 1)


def _weighted(xp: Any, chunks: Chunks, guides: Iterable[Array | None], floor: float = AGREEMENT_FLOOR) -> Weighted:
    """Give each batch's N×T×C descriptors, and the same descriptors multiplied by their weights.

    A batch's guide is one direction, or one for each image. The more a descriptor agrees with it, the more it counts.
    """
    for (descriptors, weights), guide in zip(chunks(), guides, strict=False):
        rows = descriptors.reshape(descriptors.shape[0], -1, descriptors.shape[-1])
        if guide is not None:
            agreement = (rows @ guide[..., None]).reshape(weights.shape)
            weights = weights * (xp.maximum(agreement, 0) ** 2 + floor)
        yield rows, rows * _equal_per_image(xp, weights).reshape(rows.shape[0], -1, 1)


def _consensus(xp: Any, weighted: Weighted) -> list[Array]:
    """Return for each image the mean direction of all the other images.

    With these as guides, an object that only one image shows has no support, and a few distractors cannot outweigh
    what all images share.
    """
    means = [voted.sum(1) for _, voted in weighted]
    total = xp.concatenate(means).sum(0)
    return [unit_length(xp, total - (1 - OWN_SHARE) * own) for own in means]


def _moments(weighted: Weighted) -> tuple[Array, Array]:
    """Return the weighted sums of the descriptors and of their outer products."""
    sums = products = 0
    for rows, voted in weighted:
        rows, voted = rows.reshape(-1, rows.shape[-1]), voted.reshape(-1, rows.shape[-1])
        sums, products = sums + voted.sum(0), products + voted.T @ rows
    return sums, products


def _second_component(xp: Any, direction: Array, sums: Array, products: Array) -> Array:
    """Return the strongest direction that is at right angles to the axis."""
    without = xp.eye(len(direction), dtype=direction.dtype) - xp.outer(direction, direction)
    second = first_eigenvector(xp, without @ products @ without, _SECOND_COMPONENT_SQUARINGS)
    return _oriented(xp, unit_length(xp, without @ second), sums)


def _assess(xp: Any, chunks: Chunks, direction: Array, second: Array) -> tuple[Array, Array]:
    """Return the images' typical similarity to the axis, and whether the group is ambiguous.

    It is ambiguous if the second component wins in many images, if the two eigenvalues are nearly equal, or if many
    images lean to each side of the axis, which is then a blend of two objects.
    """
    parts = []
    for descriptors, saliency in chunks():
        own, other = _project(descriptors, direction), _project(descriptors, second)
        opposed = xp.minimum(own, 0) ** 2
        terms = xp.stack([xp.maximum(own, 0) ** 2, xp.maximum(other, 0) ** 2 + opposed, other**2, own, other])
        per_image = (terms * _equal_per_image(xp, saliency)).sum((2, 3))
        parts.append(xp.concatenate([similarity(xp, own, saliency)[None], per_image]))
    scores, own, against, across, ahead, aside = xp.concatenate(parts, 1)
    lean = AMBIGUOUS_LEAN * xp.abs(ahead)
    split = xp.minimum((aside > lean).sum(), (-aside > lean).sum())
    # One image on each side does not count, because any two images lean apart.
    share = xp.maximum((against > own).sum(), split * (split > 1)) / len(own)
    ambiguous = (share >= AMBIGUOUS_SHARE) | (across.sum() > AMBIGUOUS_ENERGY * own.sum())
    return typical_of(scores), ambiguous


def _first_component(xp: Any, weighted: Weighted, _: Array | None) -> Array:
    sums, products = _moments(weighted)
    return _oriented(xp, first_eigenvector(xp, products), sums)


def find_direction(
    xp: Any, group: Chunks, settings: Grouping, solve: Solver = _first_component, floor: float = AGREEMENT_FLOOR
) -> Array:
    """Return the direction of a group's axis.

    The descriptors start with their saliency as their weights. Each round multiplies those by the descriptors'
    agreement with the group: at first with the other images, and later with the axis of the round before. That moves
    the axis from a blend of objects to the commonest one.

    Args:
        xp: The array module.
        group: Starts a pass over the group's batches, which are centred already if the model centres them.
        settings: How many rounds to run.
        solve: Finds each round's first principal component.
        floor: What is added to each descriptor's agreement.
    """
    guides: Iterable[Array | None] = repeat(None)
    for _ in range(settings.consensus):
        guides = _consensus(xp, _weighted(xp, group, guides, floor))
    direction = None
    for _ in range(settings.rounds - settings.consensus + 1):
        direction = solve(xp, _weighted(xp, group, guides, floor), direction)
        guides = repeat(direction)
    return direction


def fit(xp: Any, chunks: Chunks, settings: Grouping) -> Axis:
    """Return a group's axis, with its typical similarity and whether the group is ambiguous.

    Args:
        xp: The array module.
        chunks: Starts a pass over the group's batches. It is called several times.
        settings: Whether to centre the descriptors, and how many rounds to run.
    """
    centre = centre_of(xp, chunks()) if settings.centre else None

    def group() -> Iterator[tuple[Array, Array]]:
        return ((centred(xp, descriptors, centre), saliency) for descriptors, saliency in chunks())

    direction = find_direction(xp, group, settings)
    second = _second_component(xp, direction, *_moments(_weighted(xp, group, repeat(None))))
    return Axis(direction, centre, *_assess(xp, group, direction, second))
