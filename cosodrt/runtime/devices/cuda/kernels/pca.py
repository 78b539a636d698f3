"""The PCA of a small group as a fixed series of kernel launches, which a CUDA graph can record."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from cosodrt.bundle.manifest import Grouping
from cosodrt.runtime import ambiguity, parts, pca
from cosodrt.runtime.devices.cuda.kernels import PCA_STEPS, PCA_TERMS, PCA_TILE, blocks, parts_program, pca_program
from cosodrt.runtime.devices.cuda.kernels.launcher import Launcher
from cosodrt.runtime.protocols import Array


class _Guide(NamedTuple):
    """What the descriptors should agree with, as the kernel `vote` takes it."""

    directions: Array
    step: int
    low: float = 0.0
    high: float = 0.0


class KernelFit:
    """One fit, on N×h×w×C unit descriptors and their N×h×w saliency. tiles.cuh and pca.cu describe the arrays."""

    def __init__(self, launch: Launcher, descriptors: Array, saliency: Array) -> None:
        self._launch, self._descriptors, self._saliency = launch, descriptors, saliency
        self._images, rows, columns, self._width = descriptors.shape
        self._program, self._tokens = pca_program(self._width), rows * columns
        self._tiles = blocks(self._tokens, PCA_TILE)
        self._no_guide = _Guide(saliency, -1)  # The kernel needs an array, but does not read it.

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

    def _vote(self, guide: _Guide, tally: Array, discount: float = pca.DISCOUNT) -> Array:
        """Return each descriptor's weight, and add the weighted descriptors to the tally."""
        votes = self._floats(self._images, self._tokens)
        self._on_tiles("vote", self._saliency, *guide, pca.AGREEMENT_FLOOR, discount, votes, tally)
        return votes

    def _common_direction(self, seeds: Array) -> Array:
        """Do what `parts.common_direction` does."""
        launch, images, width, count = self._launch, self._images, self._width, len(seeds)
        program, grid = parts_program(width, count), (self._tiles, images)
        group = self._descriptors, self._tokens, self._saliency
        tally = launch.xp.zeros((images, width + 1), np.uint64)
        self._vote(self._no_guide, tally)
        found, sizes = self._floats(count, width), self._floats(count)
        sums = launch.xp.zeros((parts.ITERATIONS, count, width), np.uint64)
        for index in range(parts.ITERATIONS):
            launch(program, "gather", grid, *group, tally, found if index else seeds, parts.SHARPNESS, sums[index])
            launch(program, "settle", (count,), sums[index], tally, images, found, sizes)
        matches, direction = self._floats(images, self._tiles, count), self._floats(width)
        launch(program, "match", grid, *group, found, matches)
        rule = parts.CHANCE_MATCH, parts.EVENNESS_POWER, parts.EVENNESS_FLOOR, parts.STRENGTH_POWER
        launch(program, "choose", (1,), matches, images, self._tiles, tally, found, sizes, *rule, direction)
        return direction

    def __call__(self, settings: Grouping, constant: Callable[..., Array]) -> tuple[Array, Array]:
        """Return the direction, and an array with the typical similarity and then 1 if the group is ambiguous.

        Args:
            settings: How many parts to start from, and how many rounds to run.
            constant: The device's `Operations.constant`.
        """
        launch, program, images, width = self._launch, self._program, self._images, self._width
        # For each round, and then for the second component: a tally, followed by the products of a search.
        sums = launch.xp.zeros((settings.rounds + 2, images + PCA_STEPS + 1, width + 1), np.uint64)
        tallies, products = sums[:, :images], sums[:, images:]
        guide, ramp = self._no_guide, pca.AGREEMENT_RAMP if settings.parts else ()
        if settings.parts:
            guide = _Guide(self._common_direction(constant(parts.seeds, settings.parts, width)), 0, *ramp)
        for index in range(settings.rounds):
            votes = self._vote(guide, tallies[index])
            if index < settings.consensus:
                guide = _Guide(self._floats(images, width), width, *ramp)
                launch(program, "consensus", (images,), tallies[index], pca.own_share(settings), guide.directions)
            else:
                guide = _Guide(self._search(votes, tallies[index], products[index]), 0, *ramp)
        direction = self._search(self._vote(guide, tallies[-2]), tallies[-2], products[-2])
        with launch.beside():  # The maps do not depend on whether the group is ambiguous.
            votes = self._vote(guide if settings.parts else self._no_guide, tallies[-1], discount=0.0)
            second = self._search(votes, tallies[-1], products[-1], direction)
            terms, verdict = self._floats(images, self._tiles, PCA_TERMS), self._floats(2)
            self._on_tiles("judge", self._saliency, votes, direction, second, terms)
            limits = ambiguity.limits_of(settings)
            launch(program, "verdict", (1,), terms, images, self._tiles, tallies[-1], *limits, verdict)
        return direction, verdict
