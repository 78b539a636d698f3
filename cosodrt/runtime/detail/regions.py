"""Correcting a map at its own size, so that patches of one colour fall on one side of its edges."""

import math
from typing import Any

import numpy as np

from cosodrt.runtime.detail.neighbourhoods import blend, extreme, opponent_colours, pad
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
"""The share of their difference that two pixels exchange when nothing holds them back."""
_MOST_CHANGE = 16.0
"""A pixel's odds change by this factor at most, so thin parts that the network is sure of stay on their side."""
_HALF_TRUSTED = 0.005
"""Where colour explains this much of the map's variance, half of the correction is made."""
_FAINTEST, _CLEAR = 16, 48
"""A pixel is corrected if a level within `_REACH` is above the first of these, and fully from the second."""
_PROBABILITY_MARGIN = 0.01
"""This keeps the odds finite."""


def corrected(device: Device, saliency: Array, pixels: Array) -> Array:
    """Return a corrected copy of an h×w uint8 map, given its frame at the same size.

    Where colour says nothing about the map, as when object and background look the same, the map stays as it is.
    """
    xp, result = device.xp, saliency.copy()
    marked = saliency > _FAINTEST
    rows, columns = (np.flatnonzero(device.download(marked.any(axis))) for axis in (1, 0))
    if len(rows):
        box = _cells_around(rows), _cells_around(columns)
        result[box] = _corrected_box(xp, xp.ascontiguousarray(saliency[box]), pixels[box])
    return result


def _cells_around(places: np.ndarray) -> slice:
    """Return the whole cells that hold these rows or columns, and three more on each side.

    So the grid of cells stays where it is when a faint mark appears or vanishes.
    """
    return slice(max(int(places[0]) // _CELL - 3, 0) * _CELL, (int(places[-1]) // _CELL + 4) * _CELL)


def _corrected_box(xp: Any, saliency: Array, pixels: Array) -> Array:
    colours, prior = opponent_colours(xp, pixels), saliency.astype(np.float32) / 255
    odds = (prior + _PROBABILITY_MARGIN) / (1 + _PROBABILITY_MARGIN - prior)

    def scaled(factor: Array | float) -> Array:
        """Return the probabilities whose odds are so many times the prior's."""
        return 1 + _PROBABILITY_MARGIN - (1 + 2 * _PROBABILITY_MARGIN) / (1 + odds * factor)

    lead, explained = _fit_colour_model(xp, colours, prior)
    padded = pad(xp, saliency, _REACH)
    lowest, highest = (
        extreme(choose, padded, 2 * _REACH + 1).astype(np.float32) / 255 for choose in (xp.minimum, xp.maximum)
    )
    values = xp.minimum(xp.maximum(scaled(xp.exp(_COLOUR_GAIN * lead.clip(-1, 1))), lowest), highest)
    values = _diffused(xp, values, colours)
    values = xp.minimum(xp.maximum(values, scaled(1 / _MOST_CHANGE)), scaled(_MOST_CHANGE))
    trust = explained / (explained + _HALF_TRUSTED) * ((255 * highest - _FAINTEST) / (_CLEAR - _FAINTEST)).clip(0, 1)
    return xp.rint(255 * blend(prior, values, trust)).astype(np.uint8)


def _fit_colour_model(xp: Any, colours: Array, prior: Array) -> tuple[Array, Array]:
    """Fit the map as a linear function of colour in each neighbourhood, as the guided filter does (He et al., 2010).

    Returns:
        For each pixel, how far the fit lies above the neighbourhood's mean, and the variance that the fit explains.
    """
    height, width = (math.ceil(side / _CELL) for side in prior.shape)
    # The statistics take every other row and column, with the last ones repeated to fill whole cells.
    rows, columns = (
        xp.minimum(xp.arange(0, cells * _CELL, 2), side - 1)
        for cells, side in zip((height, width), prior.shape, strict=True)
    )
    samples, targets = (xp.take(xp.take(planes, rows, 1), columns, 2) for planes in (colours, prior[None]))

    def local_mean(planes: Array) -> Array:
        bands = planes.reshape(-1, height, _CELL // 2, len(columns)).sum(2)
        cells = pad(xp, sum(bands[..., start :: _CELL // 2] for start in range(_CELL // 2)) / (_CELL // 2) ** 2, 1)
        cells = cells[:, :-2] + cells[:, 1:-1] + cells[:, 2:]
        return (cells[..., :-2] + cells[..., 1:-1] + cells[..., 2:]) / 9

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
    model = pad(xp, xp.concatenate([slopes, sums]), 1)
    for side in prior.shape[::-1]:
        model = _rows_between_cells(xp, xp.ascontiguousarray(model.transpose(0, 2, 1)), side)
    return (model[:3] * colours).sum(0) - model[3], model[4]


def _rows_between_cells(xp: Any, cells: Array, count: int) -> Array:
    """Interpolate planes that have a row for each cell, and one more at each end, to `count` rows of pixels."""
    shares = (xp.arange(_CELL, dtype=np.float32)[:, None] + 0.5) / _CELL
    rows = blend(cells[:, :-1, None], cells[:, 1:, None], shares).reshape(len(cells), -1, cells.shape[2])
    return rows[:, _CELL // 2 : _CELL // 2 + count]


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
