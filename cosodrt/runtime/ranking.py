"""Turning the coarse attention into a gate for each pixel, with or without manifold ranking."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from cosodrt.bundle.manifest import Ranking
from cosodrt.images import Size
from cosodrt.runtime.arrays import sigmoid, soft_peak
from cosodrt.runtime.protocols import Array, Operations

_STEEPNESS = 12.0
_PIXEL_CUT = -0.1
_FAINTEST = 0.005  # This is added to an image's best score, so that noise around zero opens no gate.


@dataclass(frozen=True)
class SeedGrid:
    """The places at which SLIC starts its superpixels, which are the same as in scikit-image."""

    start: int
    step: int
    rows: int
    columns: int

    @classmethod
    def over(cls, size: Size, superpixels: int) -> "SeedGrid":
        spacing = math.sqrt(size[0] * size[1] / superpixels)
        start, step = int(spacing // 2), round(spacing)
        return cls(start, step, len(range(start, size[0], step)), len(range(start, size[1], step)))

    @property
    def nodes(self) -> int:
        return self.rows * self.columns


@functools.lru_cache(8)
def neighbours_of(grid: SeedGrid) -> np.ndarray:
    """Return the 8×K numbers of each superpixel's neighbours. At the border, it stands in for a missing one itself."""
    own = np.arange(grid.nodes, dtype=np.int32).reshape(grid.rows, grid.columns)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(own, 1, constant_values=-1), own.shape)
    around = np.delete(windows.reshape(9, -1), 4, 0)
    return np.where(around < 0, own.ravel(), around)


def pixel_gate(xp: Any, attention: Array, prior: Array) -> Array:
    """Return a gate that closes only where the attention is clearly negative."""
    best = soft_peak(xp.maximum(attention, 0), prior) + _FAINTEST
    return sigmoid(xp, _STEEPNESS * (attention / best[:, None, None] - _PIXEL_CUT))


def ranked_gate(
    xp: Any, operations: Operations, image: Array, attention: Array, prior: Array, settings: Ranking
) -> Array:
    """Spread the attention through each salient object, then keep the objects that rank near the best.

    Scores f minimise Σ massᵢ (fᵢ − attentionᵢ)² + smoothness · Σ wᵢⱼ (fᵢ − fⱼ)². An edge is strong only
    between salient superpixels of like colour, so an object shares one score and background separates
    objects. Unlike connected components, this is continuous in the prior.
    """
    grid = SeedGrid.over(image.shape[1:3], settings.superpixels)
    labels, areas, colours = operations.superpixels(image, settings)
    salient = operations.pool(labels, prior, grid.nodes)
    seeds = operations.pool(labels, prior * xp.maximum(attention, 0), grid.nodes)
    share, mean_area = salient / xp.maximum(areas, 1), labels[0].size / grid.nodes

    neighbours = operations.constant(neighbours_of, grid)
    distances = xp.sqrt(((xp.take(colours, neighbours, 1) - colours[:, None]) ** 2).sum(-1))
    couplings = xp.exp(distances / -settings.colour_scale) * xp.take(share, neighbours, 1) * share[:, None]
    couplings *= settings.smoothness
    couplings *= neighbours != xp.arange(grid.nodes)
    mass = salient / mean_area
    scores = operations.solve(couplings.sum(1) + mass + 1e-3, couplings, neighbours, seeds / mean_area)

    best = soft_peak(scores, mass) + _FAINTEST
    gates = sigmoid(xp, _STEEPNESS * (scores / best[:, None] - settings.cut))
    offsets = xp.arange(len(gates), dtype=labels.dtype)[:, None, None] * grid.nodes
    return xp.take(gates, labels + offsets)
