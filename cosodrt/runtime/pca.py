"""The PCA that finds a group's axis, which is the first principal component of its salient descriptors.

All of it is FP32 matrix products, which CuPy hands to cuBLAS, and nothing waits for the GPU. `xp` is NumPy or CuPy.
For training and for a standalone graph it is `cosodrt.export.torch_arrays`. What they call must not use `len` on a
batch, because tracing would then fix its length.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, repeat, starmap
from typing import Any

from cosodrt.bundle.manifest import Grouping
from cosodrt.runtime import ambiguity, lanczos, parts
from cosodrt.runtime.arrays import equal_per_image, soft_peak, unit_length
from cosodrt.runtime.protocols import Array, Axis, Chunks

AGREEMENT_FLOOR = 1e-4
"""This is added to each descriptor's agreement with the group, so that saliency decides where nothing agrees."""
AGREEMENT_RAMP = 0.35, 0.65
"""In a fit with parts, agreement rises from 0 to 1 between these cosines. Without parts, it is the squared cosine.

The ramp gives a large neighbour with a faint likeness no weight, and all of the object itself the same weight.
"""
DISCOUNT = 0.5
"""In a fit with parts, an image counts as its cosine with the guide to this power, so that look-alikes count less."""
OWN_SHARE = 0.01
"""An image's own share in the mean of the other images. Without it, a lone image would have nothing to agree with."""
SQUARINGS = 15
"""This raises the matrix to the power of 32,768, which tells apart eigenvalues that differ by 0.03 %."""
_SECOND_COMPONENT_SQUARINGS = 6
_LANCZOS_STEPS, _SECOND_COMPONENT_STEPS = 64, 10
_MOST_HELD_BYTES = 64 << 20

Batch = tuple[Array, Array]
Weighted = Iterable[Batch]
"""For each batch, its N×T×C descriptors and their N×T weights."""
Guides = Iterable[Array | None]
"""For each batch, the direction or directions with which its descriptors should agree. It can be read many times."""
Solver = Callable[[Any, Weighted, Array | None], Array]
"""Returns the first principal component, given `xp`, the descriptors and any direction to stay at right angles to."""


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


def own_share(settings: Grouping) -> float:
    """Return an image's own share in the mean that guides it in a round of consensus.

    Parts already give no support to an object that only one image shows. With a full share, repeating a group's
    images changes nothing.
    """
    return 1.0 if settings.parts else OWN_SHARE


def _weigh(xp: Any, batch: Batch, guide: Array | None, settings: Grouping, floor: float, discount: float) -> Batch:
    """Return a batch's N×T×C descriptors and their N×T weights.

    The guide is one direction, or one for each image. The more a descriptor agrees with it, the more it counts.
    """
    (descriptors, weights), costs = batch, 1
    rows = descriptors.reshape(descriptors.shape[0], -1, descriptors.shape[-1])
    if guide is not None:
        cosines = (rows @ guide[..., None]).reshape(weights.shape)
        if settings.parts:
            low, high = AGREEMENT_RAMP
            cosines = xp.maximum(cosines, low)
            agreement, costs = xp.minimum((cosines - low) / (high - low), 1), cosines**-discount
        else:
            agreement = xp.maximum(cosines, 0) ** 2
        weights = weights * (agreement + floor)
    return rows, equal_per_image(xp, weights, costs).reshape(rows.shape[:2])


def _weighted(
    xp: Any,
    group: Chunks,
    guides: Guides,
    settings: Grouping,
    floor: float = AGREEMENT_FLOOR,
    discount: float = DISCOUNT,
) -> Weighted:
    return (_weigh(xp, batch, guide, settings, floor, discount) for batch, guide in zip(group(), guides, strict=False))


def _means(rows: Array, weights: Array) -> Array:
    """Return the weighted mean of each image's descriptors."""
    return (weights[:, None] @ rows)[:, 0]


def _consensus(xp: Any, weighted: Weighted, share: float) -> list[Array]:
    """Return for each image the mean direction of all the other images, and of this share of itself.

    With these as guides, an object that only one image shows has no support, and a few distractors cannot outweigh
    what all images share.
    """
    means = [_means(*batch) for batch in weighted]
    total = xp.concatenate(means).sum(0)
    return [unit_length(xp, total - (1 - share) * own) for own in means]


def _flat(rows: Array, weights: Array) -> tuple[Array, Array]:
    return rows.reshape(-1, rows.shape[-1]), weights.reshape(-1)


def by_squaring(xp: Any, weighted: Weighted, avoided: Array | None) -> Array:
    """This `Solver` sums the second moments in one pass, and squares that matrix. It never looks at a value."""
    sums = products = 0
    for rows, weights in starmap(_flat, weighted):
        voted = rows * weights[:, None]
        sums, products = sums + voted.sum(0), products + voted.T @ rows
    if avoided is None:
        return _oriented(xp, first_eigenvector(xp, products), sums)
    without = xp.eye(len(avoided), dtype=avoided.dtype) - xp.outer(avoided, avoided)
    second = first_eigenvector(xp, without @ products @ without, _SECOND_COMPONENT_SQUARINGS)
    return _oriented(xp, unit_length(xp, without @ second), sums)


def by_lanczos(xp: Any, weighted: Weighted, avoided: Array | None) -> Array:
    """This `Solver` for NumPy never forms the second moments, which makes it far quicker on a small group.

    It reads the descriptors many times, so it leaves a group that is too large to hold to `by_squaring`.
    """
    batches, held, held_bytes = iter(weighted), [], 0
    for batch in batches:
        held.append(batch)
        if (held_bytes := held_bytes + batch[0].nbytes) > _MOST_HELD_BYTES:
            return by_squaring(xp, chain(held, batches), avoided)
    flat = list(starmap(_flat, held))
    mean: Array = sum(weights @ rows for rows, weights in flat) / sum(len(rows) for rows, _ in held)

    def multiply(vector: Array) -> Array:
        return sum((weights * (rows @ vector)) @ rows for rows, weights in flat)

    steps = _LANCZOS_STEPS if avoided is None else _SECOND_COMPONENT_STEPS
    return _oriented(xp, lanczos.first_eigenvector(multiply, mean, steps, avoided), mean)


def _last_guides(xp: Any, group: Chunks, settings: Grouping, solve: Solver, floor: float) -> Guides:
    """Run the rounds, and return what guides each batch in the last PCA."""
    guides: Guides = repeat(parts.common_direction(xp, group, settings.parts) if settings.parts else None)
    for index in range(settings.rounds):
        weighted = _weighted(xp, group, guides, settings, floor)
        is_consensus = index < settings.consensus
        guides = _consensus(xp, weighted, own_share(settings)) if is_consensus else repeat(solve(xp, weighted, None))
    return guides


def find_direction(
    xp: Any, group: Chunks, settings: Grouping, solve: Solver = by_squaring, floor: float = AGREEMENT_FLOOR
) -> Array:
    """Return the direction of a group's axis.

    The descriptors start with their saliency as their weights, multiplied by their agreement with the commonest part
    if the settings have parts. Each round replaces that by their agreement with the group: at first with the images'
    mean, and later with the axis of the round before. That moves the axis from a blend of objects to the commonest one.

    Args:
        xp: The array module.
        group: Starts a pass over the group's batches, which are centred already if the model centres them.
        settings: How many parts to start from, and how many rounds to run.
        solve: Finds each round's first principal component.
        floor: What is added to each descriptor's agreement.
    """
    return solve(xp, _weighted(xp, group, _last_guides(xp, group, settings, solve, floor), settings, floor), None)


def _assess(
    xp: Any, group: Chunks, guides: Guides, settings: Grouping, solve: Solver, direction: Array
) -> tuple[Array, Array]:
    """Return the images' typical similarity to the axis, and whether the group is ambiguous.

    All images count equally here. A fit with parts is judged by the descriptors that its last `guides` chose, because
    it picks small objects on purpose, and a large one that it left out is no rival.
    """
    guides = guides if settings.parts else repeat(None)
    second = solve(xp, _weighted(xp, group, guides, settings, discount=0), direction)
    similarities, terms, means = [], [], []
    for (descriptors, saliency), guide in zip(group(), guides, strict=False):
        rows, weights = _weigh(xp, (descriptors, saliency), guide, settings, AGREEMENT_FLOOR, discount=0)
        cosines = _project(rows, direction)
        similarities.append(similarity(xp, cosines, saliency.reshape(cosines.shape)))
        terms.append(ambiguity.terms_of(xp, cosines, _project(rows, second), weights))
        means.append(_means(rows, weights))
    limits = ambiguity.limits_of(settings)
    ambiguous = ambiguity.is_ambiguous(xp, xp.concatenate(terms, 1), xp.concatenate(means), limits)
    return typical_of(xp.concatenate(similarities)), ambiguous


def fit(xp: Any, chunks: Chunks, settings: Grouping, solve: Solver = by_squaring) -> Axis:
    """Return a group's axis, with its typical similarity and whether the group is ambiguous.

    Args:
        xp: The array module.
        chunks: Starts a pass over the group's batches. It is called several times.
        settings: Whether to centre the descriptors, how many parts to start from, and how many rounds to run.
        solve: Finds the principal components.
    """
    centre = centre_of(xp, chunks()) if settings.centre else None

    def group() -> Iterator[tuple[Array, Array]]:
        return ((centred(xp, descriptors, centre), saliency) for descriptors, saliency in chunks())

    guides = _last_guides(xp, group, settings, solve, AGREEMENT_FLOOR)
    direction = solve(xp, _weighted(xp, group, guides, settings), None)
    return Axis(direction, centre, *_assess(xp, group, guides, settings, solve, direction))
