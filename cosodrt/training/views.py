"""Random views of a picture. A picture is H×W×C uint8: RGB, then one or two masks."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from cosodrt.images import Size
from cosodrt.runtime.cpu import opencv, shrink_frame
from cosodrt.training.pairs import Pair
from cosodrt.training.shelf import Shelf

Key = tuple[int, int]
"""The number of a view, and the index of its picture."""

_BESIDE, _PASTED = 0.3, 0.35  # shares of the views that have a second object


def mirrored(picture: np.ndarray, random: Generator) -> np.ndarray:
    return opencv().flip(picture, 1) if random.random() < 0.5 else picture


def reframed(picture: np.ndarray, size: Size, random: Generator) -> np.ndarray:
    """Mirrored or not, then zoomed and shifted."""
    shape = np.array(picture.shape[:2])
    kept = np.rint(shape * random.uniform(0.75, 1.15, 2).clip(max=1)).astype(int)
    top, left = random.integers(shape - kept + 1)
    return shrink_frame(mirrored(picture, random)[top : top + kept[0], left : left + kept[1]], size)


def _with_masks(picture: np.ndarray, *, second: bool) -> np.ndarray:
    """RGB and two masks, of which one is the picture's and the other empty."""
    return np.insert(picture, 3 if second else 4, 0, axis=2)


def beside(own: np.ndarray, other: np.ndarray, random: Generator) -> np.ndarray:
    """Two pictures squeezed into one frame, mostly left and right."""
    axis, parts = int(random.random() < 0.8), []
    cut = round(own.shape[axis] * random.uniform(0.35, 0.65))
    for second, (picture, length) in enumerate([(own, cut), (other, own.shape[axis] - cut)]):
        size = (own.shape[0], length) if axis else (length, own.shape[1])
        parts.append(_with_masks(reframed(picture, size, random), second=bool(second)))
    return np.concatenate(parts[:: random.choice([1, -1])], axis)


def pasted(own: np.ndarray, other: np.ndarray, random: Generator) -> np.ndarray:
    """The other picture's object, smaller, in front of this one's or behind it."""
    shape = np.array(own.shape[:2])
    view = _with_masks(reframed(own, own.shape[:2], random), second=False)
    height, width = small = np.rint(shape * random.uniform(0.3, 0.85) * random.uniform(0.87, 1.15, 2)).astype(int)
    patch = _with_masks(reframed(other, (height, width), random), second=True)
    top, left = random.integers(shape - small + 1)
    place = view[top : top + height, left : left + width]
    opacity = patch[..., 4:].astype(np.float32) / 255
    patch[..., 4] = 255
    if random.random() < 0.4:
        opacity *= 1 - place[..., 3:4] / np.float32(255)
    place[:] = np.rint(place + opacity * (patch.astype(np.float32) - place))
    return view


@dataclass(frozen=True)
class Views:
    """Views of shelved pictures, each fixed by its key. With no seed, the pictures as they are."""

    shelf: Shelf
    seed: int | None

    def __len__(self) -> int:
        return len(self.shelf.rows)

    def __getitem__(self, key: Key) -> np.ndarray:
        picture = np.array(self.shelf.rows[key[1]])
        return picture if self.seed is None else self.vary(picture, np.random.default_rng([self.seed, *key]))

    def vary(self, picture: np.ndarray, random: Generator) -> np.ndarray:
        return reframed(picture, picture.shape[:2], random)


class MirroredViews(Views):
    def vary(self, picture: np.ndarray, random: Generator) -> np.ndarray:
        return mirrored(picture, random)


class ComposedViews(Views):
    """Most views also hold the object of another picture, which has the second mask."""

    def vary(self, picture: np.ndarray, random: Generator) -> np.ndarray:
        kind, other = random.random(), np.asarray(self.shelf.rows[random.integers(len(self))])
        if kind < _BESIDE + _PASTED:
            return (beside if kind < _BESIDE else pasted)(picture, other, random)
        return _with_masks(super().vary(picture, random), second=False)


@dataclass(frozen=True)
class NativeViews:
    """Pictures at their own shapes, straight from their files, and mirrored if there is a seed."""

    pairs: Sequence[Pair]
    seed: int | None

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, key: Key) -> np.ndarray:
        picture = self.pairs[key[1]].read()
        return picture if self.seed is None else mirrored(picture, np.random.default_rng([self.seed, *key]))
