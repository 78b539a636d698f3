"""The PCA of a small group as a fixed series of kernel launches, which a CUDA graph can record."""

import numpy as np

from cosodrt.bundle.manifest import Grouping
from cosodrt.runtime import pca
from cosodrt.runtime.devices.cuda.kernels import PCA_STEPS, PCA_TERMS, PCA_TILE, blocks, pca_program
from cosodrt.runtime.devices.cuda.kernels.launcher import Launcher
from cosodrt.runtime.protocols import Array


class KernelFit:
    """One fit, on N×h×w×C unit descriptors and their N×h×w saliency. pca.cu describes the arrays."""

    def __init__(self, launch: Launcher, descriptors: Array, saliency: Array) -> None:
        self._launch, self._descriptors, self._saliency = launch, descriptors, saliency
        self._images, rows, columns, self._width = descriptors.shape
        self._program, self._tokens = pca_program(self._width), rows * columns
        self._tiles = blocks(self._tokens, PCA_TILE)

    def _floats(self, *shape: int) -> Array:
        return self._launch.xp.empty(shape, np.float32)

    def _on_tiles(self, kernel: str, *arguments: object) -> None:
        self._launch(self._program, kernel, (self._tiles, self._images), self._descriptors, self._tokens, *arguments)

    def _search(self, votes: Array, tally: Array, products: Array, avoided: Array | None = None) -> Array:
        """Find the first eigenvector of the voted second moments, at right angles to `avoided` if that is given."""
        launch, program, width = self._launch, self._program, self._width
        first, found = self._floats(width), self._floats(width)
        basis, within = self._floats(PCA_STEPS + 1, width), self._floats(PCA_STEPS, PCA_STEPS)
        avoid = (first, 0) if avoided is None else (avoided, 1)
        launch(program, "start", (blocks(width),), tally, self._images, *avoid, first, basis, products)
        for step in range(1, PCA_STEPS + 1):
            self._on_tiles("multiply", votes, tally, step, basis, within, products)
        launch(program, "conclude", (1,), products, basis, within, first, pca.SQUARINGS, found)
        return found

    def __call__(self, settings: Grouping) -> tuple[Array, Array]:
        """Return the direction, and an array with the typical similarity and then 1 if the group is ambiguous."""
        launch, program, images, width = self._launch, self._program, self._images, self._width
        # For each round, and then for the second component: a tally, followed by the products of a search.
        sums = launch.xp.zeros((settings.rounds + 2, images + PCA_STEPS + 1, width + 1), np.uint64)
        tallies, products = sums[:, :images], sums[:, images:]
        votes = self._floats(settings.rounds + 1, images, self._tokens)
        guides, guide_step = self._floats(images, width), -1
        for index in range(settings.rounds + 1):
            self._on_tiles(
                "vote", self._saliency, guides, guide_step, pca.AGREEMENT_FLOOR, votes[index], tallies[index]
            )
            if index < settings.consensus:
                launch(program, "consensus", (images,), tallies[index], pca.OWN_SHARE, guides)
                guide_step = width
            else:
                guides, guide_step = self._search(votes[index], tallies[index], products[index]), 0
        direction = guides
        with launch.beside():  # The maps do not depend on whether the group is ambiguous.
            second = self._search(votes[0], tallies[0], products[-1], direction)
            terms, verdict = self._floats(images, self._tiles, PCA_TERMS), self._floats(2)
            self._on_tiles("judge", self._saliency, direction, second, terms)
            limits = pca.AMBIGUOUS_SHARE, pca.AMBIGUOUS_ENERGY, pca.AMBIGUOUS_LEAN
            launch(program, "verdict", (1,), terms, images, self._tiles, tallies[0], *limits, verdict)
        return direction, verdict
