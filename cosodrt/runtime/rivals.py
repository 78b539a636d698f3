"""Keeping objects apart: several that are sought at once, and those that a user does not want."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from cosodrt.images import Size
from cosodrt.runtime.protocols import Array

_LEAST_RIVAL_COSINE = 0.3
"""A rival takes nothing that it resembles less than this."""
_GAIN, _BENEFIT_OF_THE_DOUBT = 150.0, 2.0
"""The gate's logit is the lead in cosine times the first of these, plus the second."""
_SLIGHT_LEAD, _CLEAR_LEAD_WEIGHT = 0.2, 2
"""A lead is shared with the rest of the object up to the first of these. What exceeds it counts for its token alone."""
_SHARING_STEPS, _STEP_TOKENS = 6, 3


def gate_logits(xp: Any, resample: Callable[[Array, Size], Array], saliency: Array, own: Array, rival: Array) -> Array:
    """Return the logits of a gate that closes where the marked tokens resemble a rival more than their own object.

    Slight leads spread along the marks, so that a look-alike takes all of an object or none of it. A clear lead, such
    as that of a rider over a horse, decides on the spot.

    Args:
        xp: The array module.
        resample: Resizes float32 maps, as `Operations.resample` does.
        saliency: The object's N×H×W probabilities. The gate has the same shape.
        own: The N×h×w cosines with the object's axis.
        rival: The highest cosine of each token with a rival's axis.
    """
    rows, columns = grid = own.shape[1], own.shape[2]
    coarse = -(-rows // _STEP_TOKENS), -(-columns // _STEP_TOKENS)

    def blurred(values: Array) -> Array:
        return resample(resample(values, coarse), grid)

    lead, weights = xp.maximum(own, _LEAST_RIVAL_COSINE) - rival, resample(saliency, grid) + 1e-3
    shared = slight = xp.minimum(xp.maximum(lead, -_SLIGHT_LEAD), _SLIGHT_LEAD)
    total = blurred(weights)
    for _ in range(_SHARING_STEPS):
        shared = blurred(weights * shared) / total
    verdict = shared + _CLEAR_LEAD_WEIGHT * (lead - slight)
    return resample(_GAIN * verdict + _BENEFIT_OF_THE_DOUBT, (saliency.shape[1], saliency.shape[2]))


def make_exclusive(xp: Any, maps: Sequence[Array]) -> None:
    """Change the uint8 maps of several objects in place, so that no pixel is above 127 in more than one of them."""
    if len(maps) < 2:
        return
    highest = functools.reduce(xp.maximum, maps)
    # Two maps add up to 254 at most, so even interpolating them cannot round both to 128.
    left_over, is_free = 254 - xp.minimum(highest, 254), xp.ones(highest.shape, bool)
    for one in maps:
        wins = (one == highest) & is_free
        is_free = is_free ^ wins
        one[...] = xp.minimum(one, xp.maximum(left_over, wins * highest))
