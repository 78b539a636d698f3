"""Random views of a picture. A picture is H×W×C uint8: RGB, then its masks."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from cosodrt.images import Size, opencv
from cosodrt.runtime.devices.cpu import downscale_frame
from cosodrt.training.cache import Shelf
from cosodrt.training.pairs import Pair

Key = tuple[int, int]
"""The number of a view, and the index of its picture."""


def mirrored(picture: np.ndarray, random: Generator) -> np.ndarray:
    return opencv().flip(picture, 1) if random.random() < 0.5 else picture


def reframed(picture: np.ndarray, size: Size, random: Generator) -> np.ndarray:
    """Mirrored or not, then zoomed and shifted."""
    shape = np.array(picture.shape[:2])
    kept = np.rint(shape * random.uniform(0.75, 1.15, 2).clip(max=1)).astype(int)
    top, left = random.integers(shape - kept + 1)
    return downscale_frame(mirrored(picture, random)[top : top + kept[0], left : left + kept[1]], size)


@dataclass(frozen=True)
class Views:
    """Views of shelved pictures, each fixed by its key. With no seed, the pictures as they are."""

    shelf: Shelf
    seed: int | None

    def __len__(self) -> int:
        return len(self.shelf.rows)

    def __getitem__(self, key: Key) -> np.ndarray:
        return self.show(np.array(self.shelf.rows[key[1]]), key)

    def show(self, picture: np.ndarray, key: Key) -> np.ndarray:
        return picture if self.seed is None else self.vary(picture, np.random.default_rng([self.seed, *key]))

    def vary(self, picture: np.ndarray, random: Generator) -> np.ndarray:
        return reframed(picture, picture.shape[:2], random)


class MirroredViews(Views):
    def vary(self, picture: np.ndarray, random: Generator) -> np.ndarray:
        return mirrored(picture, random)


@dataclass(frozen=True)
class NativeViews:
    """Pictures at their own shapes, straight from their files, and mirrored if there is a seed."""

    pairs: Sequence[Pair]
    seed: int | None
    bit_depth: int | None = None

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, key: Key) -> np.ndarray:
        picture = self.pairs[key[1]].read(bit_depth=self.bit_depth)
        return picture if self.seed is None else mirrored(picture, np.random.default_rng([self.seed, *key]))
