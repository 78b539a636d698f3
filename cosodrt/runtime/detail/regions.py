"""Correcting a map at its own size, so that patches of one colour fall on one side of its edges."""

from typing import Any

import numpy as np

from cosodrt.runtime.detail.neighbourhoods import extreme, opponent_colours, pad
from cosodrt.runtime.protocols import Array, Device

_CELL = 8
"""The colour model is fitted on a grid with cells of this many pixels a side, over windows of 3×3 cells."""
_NOISE_VARIANCE = 2.0
_COLOUR_GAIN = 12.0
"""What a pixel's logit gains if its colour predicts a probability that is higher by 1 than its surroundings'."""
_REACH = 3
"""The colour model gives a pixel no value beyond those within this distance."""
_RESISTANCE = {1: 0.002, 2: 0.003, 4: 0.003, 8: 0.0053, 16: 0.0077}
"""For each distance over which values diffuse, how strongly the squared colour steps along the way hold them back."""
_FLOW = 0.45
_MOST_CHANGE = 16.0
"""A pixel's odds change by this factor at most, so thin parts that the network is sure of stay on their side."""
_HALF_TRUSTED = 0.005
"""Where colour explains this much of the map's variance, half of the correction is made."""
_PROBABILITY_MARGIN = 0.01


def corrected(device: Device, saliency: Array, pixels: Array) -> Array:
    """Return a corrected copy of an h×w uint8 map, given its frame at the same size.

    Where colour says nothing about the map, as when object and background look the same, the map stays as it is.
    """
    xp = device.xp
    colours, prior = opponent_colours(xp, pixels), saliency.astype(np.float32) / 255
    odds = (prior + _PROBABILITY_MARGIN) / (1 + _PROBABILITY_MARGIN - prior)

    def scaled(factor: Array | float) -> Array:
        return 1 + _PROBABILITY_MARGIN - (1 + 2 * _PROBABILITY_MARGIN) / (1 + odds * factor)

    lead, explained = _fit_colour_model(device, colours, prior)
    padded = pad(xp, saliency, _REACH)
    lowest, highest = (
        extreme(choose, padded, 2 * _REACH + 1).astype(np.float32) / 255 for choose in (xp.minimum, xp.maximum)
    )
    values = xp.minimum(xp.maximum(scaled(xp.exp(_COLOUR_GAIN * lead.clip(-1, 1))), lowest), highest)
    values = _diffused(xp, values, colours)
    values = xp.minimum(xp.maximum(values, scaled(1 / _MOST_CHANGE)), scaled(_MOST_CHANGE))
    trust = explained / (explained + _HALF_TRUSTED)
    return xp.rint(255 * (prior + trust * (values - prior))).astype(np.uint8)


def _fit_colour_model(device: Device, colours: Array, prior: Array) -> tuple[Array, Array]:
    """Fit the map as a linear function of colour in each neighbourhood, as the guided filter does (He et al., 2010).

    Returns:
        For each pixel, how far the fit lies above the neighbourhood's mean, and the variance that the fit explains.
    """
    xp, resample = device.xp, device.operations.resample
    height, width = (max(round(side / _CELL), 1) for side in prior.shape)

    def local_mean(planes: Array) -> Array:
        cells = pad(xp, resample(planes, (height, width)), 1)
        cells = cells[:, :-2] + cells[:, 1:-1] + cells[:, 2:]
        return (cells[..., :-2] + cells[..., 1:-1] + cells[..., 2:]) / 9

    # Every other row and column is enough for the statistics.
    samples, targets = xp.ascontiguousarray(colours[:, ::2, ::2]), xp.ascontiguousarray(prior[None, ::2, ::2])
    mean = local_mean(samples)
    with_map = local_mean(samples * targets) - mean * local_mean(targets)
    covariance = xp.empty((3, 3, height, width), np.float32)
    for row in range(3):
        entries = local_mean(samples[row:] * samples[row]) - mean[row:] * mean[row]
        entries[0] += _NOISE_VARIANCE
        covariance[row, row:] = covariance[row:, row] = entries
    slopes = xp.linalg.solve(covariance.transpose(2, 3, 0, 1), with_map.transpose(1, 2, 0)[..., None])
    slopes = slopes[..., 0].transpose(2, 0, 1)
    sums = xp.stack([(slopes * mean).sum(0), (slopes * with_map).sum(0)])
    model = resample(xp.concatenate([slopes, sums]), prior.shape)
    return (model[:3] * colours).sum(0) - model[3], model[4]


def _diffused(xp: Any, values: Array, colours: Array) -> Array:
    """Average the values along rows and columns, from far to near, but hardly at all across a colour edge."""
    # In the flattened image, a step along either axis is a fixed offset, and every operation reads memory in order.
    width, flat, colours = values.shape[1], values.flatten(), colours.reshape(3, -1)
    exchanges = []
    for stride in (1, width):
        path = xp.square(colours[:, stride:] - colours[:, :-stride]).sum(0)
        if stride == 1:
            path[width - 1 :: width] = np.inf  # Nothing passes from the end of a row to the start of the next.
        for distance, resistance in _RESISTANCE.items():
            offset = distance * stride
            exchanges.append((distance, offset, _FLOW / xp.square(xp.square(1 + resistance * path))))
            path = path[offset:] + path[:-offset]
    for _, offset, conductance in sorted(exchanges, key=lambda exchange: -exchange[0]):
        flow = conductance * (flat[offset:] - flat[:-offset])
        flat[:-offset] += flow
        flat[offset:] -= flow
    return flat.reshape(values.shape)
