"""Keeping objects apart: several that are sought at once, and those that a user does not want."""

from collections.abc import Callable, Sequence
from typing import Any

from cosodrt.images import Size
from cosodrt.runtime.protocols import Array

_LEAST_RIVAL_COSINE = 0.3
"""A rival takes nothing that it resembles less than this."""
_GAIN, _BENEFIT_OF_THE_DOUBT = 80.0, 2.0
"""The gate's logit is the lead in cosine times the first of these, plus the second."""
_NEIGHBOURHOOD_TOKENS = 4


def gate_logits(xp: Any, resample: Callable[[Array, Size], Array], saliency: Array, own: Array, rival: Array) -> Array:
    """Return the logits of a gate that closes where the marked tokens resemble a rival more than their own object.

    A token shares the verdict with its marked neighbours, so that an object is kept or lost as a whole.

    Args:
        xp: The array module.
        resample: Resizes float32 maps, as `Operations.resample` does.
        saliency: The object's N×H×W probabilities. The gate has the same shape.
        own: The N×h×w cosines with the object's axis.
        rival: The highest cosine of each token with a rival's axis.
    """
    rows, columns = grid = own.shape[1], own.shape[2]

    def blurred(values: Array) -> Array:
        return resample(
            resample(values, (-(-rows // _NEIGHBOURHOOD_TOKENS), -(-columns // _NEIGHBOURHOOD_TOKENS))), grid
        )

    lead, weights = xp.maximum(own, _LEAST_RIVAL_COSINE) - rival, resample(saliency, grid) + 1e-3
    shared = (lead + blurred(weights * lead) / blurred(weights)) / 2
    return resample(_GAIN * shared + _BENEFIT_OF_THE_DOUBT, (saliency.shape[1], saliency.shape[2]))


def make_exclusive(xp: Any, maps: Sequence[Array]) -> None:
    """Change the uint8 maps of several objects in place, so that no pixel is above 127 in more than one of them."""
    for index, later in enumerate(maps):
        for earlier in maps[:index]:
            later_wins = later > earlier
            # Two maps add up to 254 at most, so even interpolating them cannot round both to 128.
            lower = xp.minimum(xp.minimum(earlier, later), 254 - xp.minimum(xp.maximum(earlier, later), 254))
            earlier[...] = xp.where(later_wins, lower, earlier)
            later[...] = xp.where(later_wins, later, lower)
