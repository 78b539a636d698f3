"""The steps between the networks as kernel launches, each for a whole batch."""

import functools
from collections.abc import Sequence

import numpy as np

from cosodrt.images import Size
from cosodrt.manifest import Crf, Grouping, Ranking
from cosodrt.runtime import pca
from cosodrt.runtime.kernels import COLOUR_UNIT, RANKING, RESIZE, ROWS, SUPERPIXELS, TENSORS, TILE, blocks
from cosodrt.runtime.kernels.crf import dense_crf
from cosodrt.runtime.kernels.launcher import Launcher
from cosodrt.runtime.kernels.pca import SmallFit, capacity
from cosodrt.runtime.protocols import Array, Axis, Chunks, Superpixels
from cosodrt.runtime.ranking import SeedGrid

_WARP = 32
_EACH = 16  # values for a thread of a kernel that loops
_EXPONENTS = {2: 0x7C00, 4: 0x7F80}  # by a float's bytes


def _seed_totals(grid: SeedGrid) -> np.ndarray:
    """The totals of superpixels that hold one colourless pixel each, at their seeds."""
    totals = np.zeros((grid.nodes, 6), np.int64)
    totals[:, 0] = 1
    totals[:, 1:3] = grid.start + grid.step * np.indices((grid.rows, grid.columns)).reshape(2, -1).T
    return totals


class KernelOperations:
    def __init__(self, launch: Launcher) -> None:
        self._launch, self._xp = launch, launch.xp
        self._small_fit = functools.cache(functools.partial(SmallFit, launch))

    def _table(self, rows: list[tuple[int, ...]]) -> Array:
        """An array of structs whose fields are all 64 bits wide."""
        return self._xp.asarray(np.array(rows, np.int64))

    def shrink(self, frames: Sequence[Array], size: Size, bgr: bool = False) -> Array:
        views = [frame[..., ::-1] for frame in frames] if bgr else frames
        table = self._table([(self._launch.address(view), *view.shape[:2], *view.strides) for view in views])
        batch = self._xp.empty((len(frames), *size, 3), np.uint8)
        self._launch(RESIZE, "shrink", (blocks(size[0] * size[1]), len(frames)), table, batch, *size)
        return batch

    def enlarge(self, maps: Array, sizes: Sequence[Size]) -> list[Array]:
        results = [self._xp.empty(size, np.uint8) for size in sizes]
        table = self._table([(self._launch.address(result), *result.shape) for result in results])
        grid = (blocks(blocks(max(result.size for result in results), 4)), len(results))
        self._launch(RESIZE, "enlarge", grid, self._xp.ascontiguousarray(maps), *maps.shape[1:], table)
        return results

    def check_finite(self, values: Array, finite: Array) -> None:
        halves, length = self._xp.ascontiguousarray(values).view(np.uint16), values.size // len(finite)
        grid, shape = (blocks(blocks(length, _EACH)), len(finite)), (length, values.itemsize // 2)
        self._launch(TENSORS, "check_finite", grid, halves, *shape, _EXPONENTS[values.itemsize], finite.view(np.uint8))

    def unit_length(self, values: Array) -> Array:
        result, width = self._xp.empty(values.shape, np.float32), values.shape[-1]
        rows = values.size // width
        self._launch(TENSORS, "unit_length", (blocks(rows, ROWS),), self._floats(values), rows, width, result)
        return result

    def sigmoid(self, logits: Array) -> Array:
        result = self._xp.empty(logits.shape, np.float32)
        self._launch(TENSORS, "sigmoid", (blocks(logits.size),), self._floats(logits), logits.size, result)
        return result

    def quantise(self, saliency: Array) -> tuple[Array, Array]:
        maps, marked = self._xp.empty(saliency.shape, np.uint8), self._xp.zeros(len(saliency), np.int32)
        pixels = maps.size // len(maps)
        grid = (blocks(blocks(pixels, _EACH)), len(maps))
        self._launch(TENSORS, "quantise", grid, self._floats(saliency), pixels, maps, marked)
        return maps, marked

    def fit(self, chunks: Chunks, settings: Grouping) -> Axis:
        """A small group goes to the kernels; a large one to cuBLAS, which reads it less often."""
        group, count = [], 0
        for chunk in chunks():
            images, rows, columns, width = chunk[0].shape
            if (count := count + images) > capacity(rows * columns, width):
                return pca.fit(self._xp, chunks, settings)
            group.append(chunk)
        return self._small_fit(rows * columns, width, settings)(group)

    def superpixels(self, image: Array, settings: Ranking) -> Superpixels:
        xp, (count, height, width, _) = self._xp, image.shape
        seeds = SeedGrid.over((height, width), settings.superpixels)
        lab, labels = xp.empty(image.shape, np.float32), xp.zeros(image.shape[:3], np.int32)
        self._launch(SUPERPIXELS, "to_lab", (blocks(labels.size),), xp.ascontiguousarray(image), lab, labels.size)
        totals = xp.zeros((settings.iterations + 1, count, seeds.nodes, 6), np.int64)
        totals[0] = xp.asarray(_seed_totals(seeds))
        grid = (blocks(width, TILE), blocks(height, TILE), count)
        shape = height, width, seeds.nodes, seeds.step, float(settings.compactness)
        for index in range(settings.iterations):
            arrays = lab, totals[index], totals[index + 1], labels
            self._launch(SUPERPIXELS, "assign", grid, *arrays, *shape, threads=TILE * TILE)
        last = totals[-1].astype(np.float32)
        return Superpixels(labels, last[..., 0], last[..., 3:] / (COLOUR_UNIT * xp.maximum(last[..., :1], 1)))

    def pool(self, labels: Array, values: Array, nodes: int) -> Array:
        sums, pixels = self._xp.zeros((len(labels), nodes), np.float32), labels[0].size
        grid = (blocks(blocks(pixels, 8)), len(labels))
        self._launch(SUPERPIXELS, "pool", grid, labels, self._floats(values), sums, pixels, nodes)
        return sums

    def solve(self, diagonal: Array, couplings: Array, neighbours: Array, right: Array) -> Array:
        count, nodes = diagonal.shape
        scores = self._xp.empty((count, nodes), np.float32)
        neighbours = self._xp.ascontiguousarray(neighbours, np.int32)
        system = self._floats(diagonal), self._floats(couplings), neighbours, self._floats(right)
        self._launch(RANKING, "solve", (count,), *system, scores, nodes, threads=_WARP * blocks(nodes, _WARP))
        return scores

    def crf(self, image: Array, probability: Array, settings: Crf) -> Array:
        return dense_crf(self._launch, image, probability, settings)

    def _floats(self, array: Array) -> Array:
        return self._xp.ascontiguousarray(array, np.float32)
