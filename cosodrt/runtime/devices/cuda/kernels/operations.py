"""The steps between the networks as kernel launches, each for a whole batch."""

import math
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from cosodrt.bundle.manifest import Crf, Grouping, Ranking
from cosodrt.images import Size
from cosodrt.runtime import pca, presence
from cosodrt.runtime.devices.cuda.kernels import (
    COLOUR_UNIT,
    RANKING,
    RESIZE,
    SUPERPIXELS,
    TABLE_ROWS,
    TENSORS,
    TILE,
    WARP,
    blocks,
)
from cosodrt.runtime.devices.cuda.kernels.crf import DenseCrf
from cosodrt.runtime.devices.cuda.kernels.launcher import Launcher, table
from cosodrt.runtime.devices.cuda.kernels.pca import KernelFit
from cosodrt.runtime.protocols import Array, Axis, Chunks, Superpixels
from cosodrt.runtime.ranking import SeedGrid

_VALUES_PER_THREAD = 16  # A thread of a kernel that loops takes this many values.
_MOST_FIT_BYTES = 128 << 20  # The kernels read the descriptors about 40 times, and cuBLAS about 10 times.
# These are the exponent's bits in a float's upper half, by the float's size in bytes.
_EXPONENTS = {2: 0x7C00, 4: 0x7F80}


def _seed_totals(grid: SeedGrid) -> np.ndarray:
    """Return the running totals with which SLIC starts: one colourless pixel at each superpixel's seed."""
    totals = np.zeros((grid.nodes, 6), np.int64)
    totals[:, 0] = 1
    totals[:, 1:3] = grid.start + grid.step * np.indices((grid.rows, grid.columns)).reshape(2, -1).T
    return totals


class KernelOperations:
    def __init__(self, launch: Launcher) -> None:
        self._launch, self._xp = launch, launch.xp
        self._constants: dict[Hashable, Array] = {}
        self._crf = DenseCrf(launch)

    def constant(self, make: Callable[..., np.ndarray], *arguments: Hashable) -> Array:
        if (key := (make, arguments)) not in self._constants:
            self._constants[key] = self._xp.asarray(make(*arguments))
        return self._constants[key]

    def downscale(self, frames: Sequence[Array], size: Size, bgr: bool = False, out: Array | None = None) -> Array:
        batch = self._xp.empty((len(frames), *size, 3), np.uint8) if out is None else out
        address = self._launch.address
        rows = [(address(frame), *frame.shape[:2], *frame.strides) for frame in frames]
        if bgr:  # Start at the last channel, and step backwards.
            rows = [(start + 2 * step, *between, -step) for start, *between, step in rows]
        for start in range(0, len(rows), TABLE_ROWS):
            part = rows[start : start + TABLE_ROWS]
            self._launch(RESIZE, "downscale", (blocks(size[0] * size[1]), len(part)), table(part), batch[start:], *size)
        return batch

    def upscale(self, maps: Array, sizes: Sequence[Size], out: Sequence[Array] | None = None) -> Sequence[Array]:
        results = out or [self._xp.empty(size, np.uint8) for size in sizes]
        rows = [(self._launch.address(result), *size) for result, size in zip(results, sizes, strict=True)]
        maps, across = self._xp.ascontiguousarray(maps), blocks(blocks(max(map(math.prod, sizes)), 4))
        for start in range(0, len(rows), TABLE_ROWS):
            part = rows[start : start + TABLE_ROWS]
            self._launch(RESIZE, "upscale", (across, len(part)), maps[start:], *maps.shape[1:], table(part))
        return results

    def resample(self, maps: Array, size: Size) -> Array:
        result, grid = self._xp.empty((len(maps), *size), np.float32), (blocks(size[0] * size[1], WARP), len(maps))
        self._launch(RESIZE, "resample", grid, self._floats(maps), *maps.shape[1:], result, *size, threads=WARP)
        return result

    def check_finite(self, values: Array, finite: Array) -> None:
        halves, length = self._xp.ascontiguousarray(values).view(np.uint16), values.size // len(finite)
        grid, shape = (blocks(blocks(length, _VALUES_PER_THREAD)), len(finite)), (length, values.itemsize // 2)
        self._launch(TENSORS, "check_finite", grid, halves, *shape, _EXPONENTS[values.itemsize], finite.view(np.uint8))

    def _for_each_vector(self, kernel: str, vectors: Array, *arguments: Array) -> None:
        """Launch a kernel that gives a warp to each vector along the last axis."""
        count, width = vectors.size // vectors.shape[-1], vectors.shape[-1]
        self._launch(TENSORS, kernel, (blocks(count * WARP),), vectors, count, width, *arguments)

    def normalise(self, values: Array) -> None:
        self._for_each_vector("normalise", values)

    def _centred(self, descriptors: Array, centre: Array | None) -> Array:
        if centre is None:
            return self._floats(descriptors)
        self.normalise(offsets := self._floats(descriptors - centre))
        return offsets

    def attention(self, descriptors: Array, axis: Axis) -> Array:
        cosines = self._xp.empty(descriptors.shape[:-1], np.float32)
        self._for_each_vector("project", self._centred(descriptors, axis.centre), axis.direction, cosines)
        return cosines

    def sigmoid(self, logits: Array) -> Array:
        result = self._xp.empty(logits.shape, np.float32)
        self._launch(TENSORS, "sigmoid", (blocks(logits.size),), self._floats(logits), logits.size, result)
        return result

    def quantise(self, saliency: Array) -> tuple[Array, Array]:
        maps, evidence = self._xp.empty(saliency.shape, np.uint8), self._xp.zeros(len(saliency), np.int32)
        pixels = maps.size // len(maps)
        grid = (blocks(blocks(pixels, _VALUES_PER_THREAD)), len(maps))
        rule = presence.MARKED_ABOVE, presence.SURE_ABOVE, presence.SURE_WEIGHT
        self._launch(TENSORS, "quantise", grid, self._floats(saliency), pixels, *rule, maps, evidence)
        return maps, evidence

    def fit(self, chunks: Chunks, settings: Grouping) -> Axis:
        """Fit a single batch or a small group with the kernels, and a large group with cuBLAS."""
        xp, nbytes = self._xp, 0
        group: list[tuple[Array, Array]] = []
        for chunk in chunks():
            if (nbytes := nbytes + chunk[0].nbytes) > _MOST_FIT_BYTES and group:
                return pca.fit(xp, chunks, settings)
            group.append(chunk)
        descriptors, saliency = group[0] if len(group) == 1 else map(xp.concatenate, zip(*group, strict=True))
        centre = pca.centre_of(xp, [(descriptors, saliency)]) if settings.centre else None
        fit = KernelFit(self._launch, self._centred(descriptors, centre), self._floats(saliency))
        direction, verdict = fit(settings, self.constant)
        return Axis(direction, centre, verdict[0], verdict[1])

    def superpixels(self, image: Array, settings: Ranking) -> Superpixels:
        xp, (count, height, width, _) = self._xp, image.shape
        seeds = SeedGrid.over((height, width), settings.superpixels)
        lab, labels = xp.empty(image.shape, np.float32), xp.zeros(image.shape[:3], np.int32)
        self._launch(SUPERPIXELS, "to_lab", (blocks(labels.size),), xp.ascontiguousarray(image), lab, labels.size)
        totals = xp.zeros((settings.iterations + 1, count, seeds.nodes, 6), np.int64)
        totals[0] = self.constant(_seed_totals, seeds)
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
        self._launch(RANKING, "solve", (count,), *system, scores, nodes, threads=WARP * blocks(nodes, WARP))
        return scores

    def crf(self, image: Array, probability: Array, settings: Crf) -> Array:
        return self._crf(image, probability, settings)

    def _floats(self, array: Array) -> Array:
        return self._xp.ascontiguousarray(array, np.float32)
