"""The PCA of a small group as a fixed series of launches on fixed buffers, which one CUDA graph replays."""

import weakref
from collections.abc import Sequence

import numpy as np

from cosodrt.manifest import Grouping
from cosodrt.runtime import pca
from cosodrt.runtime.kernels import PCA, PCA_STEPS, PCA_TERMS, PCA_TILE, blocks
from cosodrt.runtime.kernels.launcher import Launcher
from cosodrt.runtime.protocols import Array, Axis

_MOST_IMAGES, _MOST_BYTES = 64, 48 << 20  # past an H100's L2 cache, each of the 40 passes would wait for memory


def capacity(tokens: int, width: int) -> int:
    """The largest group that the kernels take."""
    return min(_MOST_IMAGES, _MOST_BYTES // (4 * tokens * width))


class SmallFit:
    """The group's length is read on the device, so the same launches serve every length, and skip the unused rows."""

    def __init__(self, launch: Launcher, tokens: int, width: int, settings: Grouping) -> None:
        xp, most = launch.xp, capacity(tokens, width)
        self._launch, self._settings, self._tokens, self._width = launch, settings, tokens, width
        self._grid = (blocks(tokens, PCA_TILE), most)

        def floats(*shape: int) -> Array:
            return xp.zeros(shape, np.float32)

        self._images = xp.zeros(1, np.int32)
        self._descriptors, self._saliency = floats(most, tokens, width), floats(most, tokens)
        self._plain_votes, self._votes, self._guides = floats(most, tokens), floats(most, tokens), floats(most, width)
        self._basis, self._within = floats(PCA_STEPS + 2, width), floats(PCA_STEPS, PCA_STEPS)
        self._first, self._rival, self._judged = floats(width), floats(width), floats(most, self._grid[0], PCA_TERMS)
        self._result = floats(width + 2)
        # For each round and for the rival: a tally, then the products of a search.
        self._sums = xp.zeros((settings.rounds + 2, most + PCA_STEPS, width + 1), np.uint64)
        itself = weakref.proxy(self)  # a cycle would keep the buffers after the pipeline has gone
        self._run = launch.replayed(lambda: itself._queue())

    def __call__(self, chunks: Sequence[tuple[Array, Array]]) -> Axis:
        xp, centre, count = self._launch.xp, None, 0
        if self._settings.centre:
            centre = pca.centre_of(xp, chunks)
        for descriptors, saliency in chunks:
            rows, count = slice(count, count + len(descriptors)), count + len(descriptors)
            self._descriptors[rows] = pca.centred(xp, descriptors, centre).reshape(-1, self._tokens, self._width)
            self._saliency[rows] = saliency.reshape(-1, self._tokens)
        self._images.fill(count)
        self._run()
        result = self._result.copy()
        return Axis(result[:-2], centre, result[-2], result[-1])

    def _on_tiles(self, name: str, *values: object) -> None:
        self._launch(PCA, name, self._grid, self._images, self._descriptors, *values)

    def _search(self, votes: Array, tally: Array, products: Array, found: Array) -> None:
        launch, width = self._launch, self._width
        launch(PCA, "start", (1,), self._images, tally, width, self._first, self._basis)
        for step, product in enumerate(products, 1):
            self._on_tiles("multiply", votes, tally, self._tokens, width, self._basis[step], product)
            launch(PCA, "extend", (1,), product, width, step, self._basis, self._within)
        launch(PCA, "conclude", (1,), self._within, self._basis, self._first, width, pca.SQUARINGS, found)

    def _queue(self) -> None:
        launch, settings, width, most = self._launch, self._settings, self._width, self._grid[1]
        tallies, products, direction = self._sums[:, :most], self._sums[:, most:], self._result[:width]
        self._sums.fill(0)
        self._basis.fill(0)
        guide = self._guides, -1
        for index in range(settings.rounds + 1):
            votes = self._votes if index else self._plain_votes
            self._on_tiles(
                "vote", self._saliency, self._tokens, width, *guide, pca.AGREEMENT_FLOOR, votes, tallies[index]
            )
            if index < settings.consensus:
                launch(PCA, "consensus", (most,), self._images, tallies[index], width, pca.OWN_SHARE, self._guides)
                guide = self._guides, width
            else:
                self._search(votes, tallies[index], products[index], direction)
                guide = direction, 0
        self._basis[0] = direction
        self._search(self._plain_votes, tallies[0], products[-1], self._rival)
        self._on_tiles("judge", self._saliency, self._tokens, width, direction, self._rival, self._judged)
        limits = pca.CONTESTED_SHARE, pca.CONTESTED_ENERGY, pca.CONTESTED_LEAN
        launch(
            PCA,
            "verdict",
            (1,),
            self._images,
            self._judged,
            self._grid[0],
            tallies[0],
            width,
            *limits,
            self._result[width:],
        )
