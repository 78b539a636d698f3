"""The scores of the CoSOD3k protocol, from arrays.

An 8-bit map has 256 levels and a mask two, so one pass that counts the pixels of each kind in each of the
S-measure's four blocks is all that touches the pixels. Every score follows exactly from those counts.
Where the authors' toolbox and PySODMetrics differ in a detail, this follows PySODMetrics.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, fields

import numpy as np

from cosodrt.errors import InputError
from cosodrt.masks import FOREGROUND_ABOVE

NAMES = {
    "s": "S",
    "max_f": "max F",
    "mean_f": "mean F",
    "adaptive_f": "adp F",
    "max_e": "max E",
    "mean_e": "mean E",
    "adaptive_e": "adp E",
    "mae": "MAE",
    "ber": "BER",
}
"""The keys of `Scores.summary`, with headings for tables."""

_BETA_SQUARED = 0.3
_EPS = 2.0**-52
_LEVELS = np.arange(256)


@dataclass(frozen=True, eq=False)
class Scores:
    """Scores of one image, or a mean of such. Curves have one value per threshold, from 0 to 255."""

    s: float
    mae: float
    ber: float
    adaptive_f: float
    adaptive_e: float
    f: np.ndarray
    e: np.ndarray
    precision: np.ndarray
    recall: np.ndarray

    @property
    def max_f(self) -> float:
        return float(self.f.max())

    @property
    def mean_f(self) -> float:
        return float(self.f.mean())

    @property
    def max_e(self) -> float:
        return float(self.e.max())

    @property
    def mean_e(self) -> float:
        return float(self.e.mean())

    def summary(self) -> dict[str, float]:
        return {name: float(getattr(self, name)) for name in NAMES}

    def __add__(self, other: "Scores") -> "Scores":
        return Scores(*(getattr(self, field.name) + getattr(other, field.name) for field in fields(self)))

    def __truediv__(self, count: int) -> "Scores":
        return Scores(*(getattr(self, field.name) / count for field in fields(self)))


def mean(scores: Iterable[Scores]) -> Scores:
    """The plain mean. Curves are averaged whole, so that one threshold gives the maximum for all."""
    items = list(scores)
    if not items:
        raise InputError("There are no scores to average; expected at least one map with its mask.")
    return sum(items[1:], items[0]) / len(items)


class Tally:
    """Averages over the images of each group, then over the groups with equal weight."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self._sums: dict[str, Scores] = {}

    def add(self, group: str, scores: Scores) -> None:
        self._sums[group] = self._sums[group] + scores if group in self._sums else scores
        self.counts[group] += 1

    def groups(self) -> dict[str, Scores]:
        return {group: total / self.counts[group] for group, total in self._sums.items()}

    def overall(self) -> Scores:
        return mean(self.groups().values())


def score(saliency: np.ndarray, mask: np.ndarray) -> Scores:
    """Score an H×W uint8 map against a mask of its size: boolean, or uint8 with the object above 128."""
    blocks = _count(saliency, _foreground(saliency, mask))
    counts = blocks.sum(axis=0)
    background, foreground = totals = counts.sum(axis=1)
    pixels = background + foreground
    values = _stretched(counts)
    average = float(counts.sum(axis=0) @ values) / pixels

    # Each cut is the lowest level that counts as object: 256 for the curves, the adaptive one, and BER's.
    cuts = np.concatenate(
        [
            np.searchsorted(np.floor(values * 255), _LEVELS),
            [np.searchsorted(values, min(2 * average, 1)), np.searchsorted(values, 0.5, "right")],
        ]
    )
    below = np.zeros((2, 257), np.int64)
    np.cumsum(counts, axis=1, out=below[:, 1:])
    false, true = totals[:, None] - below[:, cuts]

    precision, recall = true / np.maximum(true + false, 1), true / max(foreground, 1)
    f = (1 + _BETA_SQUARED) * precision * recall / np.maximum(_BETA_SQUARED * precision + recall, _EPS)
    e = _alignment(true, false, foreground, background) / max(pixels - 1, 1)
    if foreground and background:
        s = max(0.0, (_object_score(counts, values) + _region_score(blocks, values)) / 2)
    else:
        s = average if foreground else 1 - average
    return Scores(
        s=float(s),
        mae=float((counts[0] @ values + counts[1] @ (1 - values)) / pixels),
        ber=float(1 - (recall[257] + (background - false[257]) / max(background, 1)) / 2),
        adaptive_f=float(f[256]),
        adaptive_e=float(e[256]),
        f=f[:256],
        e=e[:256],
        precision=precision[:256],
        recall=recall[:256],
    )


def _foreground(saliency: np.ndarray, mask: np.ndarray) -> np.ndarray:
    if saliency.dtype != np.uint8 or mask.dtype not in (np.uint8, np.bool_):
        raise InputError(
            f"Got a {saliency.dtype} map and a {mask.dtype} mask; expected a uint8 map and a uint8 or "
            "boolean mask. Scale them to 0–255 and convert them."
        )
    if saliency.shape != mask.shape or mask.ndim != 2 or not mask.size:
        raise InputError(
            f"Got a map of shape {saliency.shape} and a mask of shape {mask.shape}; expected H×W for both. "
            "Resize the map to the mask."
        )
    if mask.dtype == np.bool_:
        return mask
    return mask > (0 if mask.max() == 1 else FOREGROUND_ABOVE)


def _count(saliency: np.ndarray, foreground: np.ndarray) -> np.ndarray:
    """Pixels by block around the object's centroid, by background or object, and by level: 4×2×256."""
    kinds = foreground.astype(np.uint16)
    top, left = (_past_centroid(kinds.sum(axis=axis, dtype=np.uint32)) for axis in (1, 0))
    kinds <<= 8
    kinds |= saliency
    blocks = kinds[:top, :left], kinds[:top, left:], kinds[top:, :left], kinds[top:, left:]
    return np.array([np.bincount(block.ravel(), minlength=512) for block in blocks]).reshape(4, 2, 256)


def _past_centroid(profile: np.ndarray) -> int:
    return round(int(profile @ np.arange(len(profile), dtype=np.int64)) / max(int(profile.sum()), 1)) + 1


def _stretched(counts: np.ndarray) -> np.ndarray:
    """What each level is worth once the map spans 0 to 1. A constant map is left as it is."""
    values = _LEVELS / 255
    lowest, highest = values[np.flatnonzero(counts.any(axis=0))[[0, -1]]]
    return values if lowest == highest else np.clip((values - lowest) / (highest - lowest), 0, 1)


def _alignment(true: np.ndarray, false: np.ndarray, foreground: int, background: int) -> np.ndarray:
    """The E-measure's sum over the pixels, from the true and false positives at each threshold."""
    if not background:
        return true
    if not foreground:
        return background - false
    pixels = foreground + background
    # The four kinds of pixel, indexed by mask and then by binarised map.
    counts = np.array([[background - false, false], [foreground - true, true]])
    truth = np.arange(2)[:, None, None] - foreground / pixels
    guess = np.arange(2)[:, None] - (true + false) / pixels
    agreement = 2 * truth * guess / (truth**2 + guess**2 + _EPS)
    return (counts * (1 + agreement) ** 2).sum(axis=(0, 1)) / 4


def _moments(counts: np.ndarray, values: np.ndarray) -> tuple[float, float]:
    """Mean and sample variance. Equal values give exactly 0, which the region score tests for."""
    total = int(counts.sum())
    average = float((counts / total) @ values)
    return average, float(counts @ (values - average) ** 2) / max(total - 1, 1)


def _object_score(counts: np.ndarray, values: np.ndarray) -> float:
    total = 0.0
    for side, wanted in zip(counts, (1 - values, values), strict=True):
        average, variance = _moments(side, wanted)
        total += side.sum() * 2 * average / (average**2 + 1 + variance**0.5 + _EPS)
    return total / counts.sum()


def _region_score(blocks: np.ndarray, values: np.ndarray) -> float:
    total = 0.0
    for block in blocks:
        background, foreground = block.sum(axis=1).tolist()
        pixels = background + foreground
        if not pixels:  # the centroid is in the last row or column
            continue
        x, map_variance = _moments(block[0] + block[1], values)
        y, degrees = foreground / pixels, max(pixels - 1, 1)
        covariance = float((block[1] * (1 - y) - block[0] * y) @ (values - x)) / degrees
        u = 4 * x * y * covariance
        v = (x**2 + y**2) * (map_variance + foreground * (1 - y) / degrees)
        total += pixels * (u / (v + _EPS) if u else float(v == 0))
    return total / blocks.sum()
