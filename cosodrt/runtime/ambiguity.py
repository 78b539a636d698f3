"""Whether a group is ambiguous: its images have nothing in common, or two objects are about equally common."""

from typing import Any, NamedTuple

from cosodrt.bundle.manifest import Grouping
from cosodrt.runtime.protocols import Array


class Limits(NamedTuple):
    """A group is ambiguous if it passes any of these."""

    share: float
    """The share of the images that prefers the second component, or that leans to each side of the axis."""
    fewest: int
    """The second component must also be preferred by at least this many images, and more must lean to each side.

    In a small group, chance alone makes a few images lean apart.
    """
    energy: float
    """The second component's energy, as a share of the axis's."""
    lean: float
    """An image leans if its mean projection on the second component passes this share of that on the axis."""
    likeness: float
    """The images have nothing in common if the mean cosine between their objects is under this."""


def limits_of(settings: Grouping) -> Limits:
    """Return the limits that suit a way of fitting.

    With parts, an image is judged by the descriptors that the fit chose in it. Without them, it is judged by all of
    its salient descriptors, whose likeness says little, and so is not tested.
    """
    limits = Limits(share=0.42, fewest=1, energy=0.9, lean=1 / 3, likeness=-2.0)
    return limits._replace(fewest=2, likeness=0.3) if settings.parts else limits


def terms_of(xp: Any, own: Array, other: Array, votes: Array) -> Array:
    """Return the six sums over each image's descriptors that `is_ambiguous` needs, as a 6×N array.

    Args:
        xp: The array module.
        own: The N×T cosines with the axis.
        other: The N×T cosines with the second component.
        votes: The N×T weights of the descriptors.
    """
    along, against = xp.maximum(own, 0) ** 2, xp.maximum(other, 0) ** 2 + xp.minimum(own, 0) ** 2
    return (xp.stack([along, against, other**2, own, other, xp.ones_like(own)]) * votes).sum(2)


def is_ambiguous(xp: Any, terms: Array, means: Array, limits: Limits) -> Array:
    """Judge a group, given `terms_of` all its images and their N×C mean descriptors.

    It is ambiguous if the second component wins in many images, if the two eigenvalues are nearly equal, if many
    images lean to each side of the axis, which is then a blend of two objects, or if the images are unlike each other.
    """
    along, against, across, ahead, aside, counted = terms
    lean = limits.lean * xp.abs(ahead)
    lost, split = (against > along).sum(), xp.minimum((aside > lean).sum(), (-aside > lean).sum())
    share = xp.maximum(lost * (lost >= limits.fewest), split * (split > limits.fewest)) / len(along)
    others, with_itself = counted.sum() - 1, (means * means).sum()
    with_others = (means.sum(0) ** 2).sum() - with_itself
    unrelated = (others > 0.5) & (with_others < limits.likeness * others * with_itself)
    return (share >= limits.share) | (across.sum() > limits.energy * along.sum()) | unrelated
