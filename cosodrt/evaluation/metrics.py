"""The metrics of the CoSOD3k protocol, computed from arrays.

An 8-bit map has 256 levels and a mask has two. So the pixels are read in one pass, which makes a joint histogram of map
and mask in each of the S-measure's four blocks. Every score but Boundary IoU follows exactly from those counts. Where
the authors' toolbox and PySODMetrics differ in a detail, this follows PySODMetrics.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, fields

import numpy as np

from cosodrt.errors import InputError
from cosodrt.evaluation.boundaries import boundary_iou
from cosodrt.masks import FOREGROUND_ABOVE
from cosodrt.runtime.presence import MARKED_ABOVE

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
    "boundary_iou": "B IoU",
}
"""The keys of `Scores.summary`, with headings for tables."""

_BETA_SQUARED = 0.3  # By convention, the F-measure uses this weight to favour precision over recall.
_EPS = 2.0**-52
_LEVELS = np.arange(256)


@dataclass(frozen=True, eq=False)
class Scores:
    """The scores of one image, or their mean over several. Each curve has one value per threshold, from 0 to 255."""

    s: float
    """The S-measure, or structure measure."""
    mae: float
    """The mean absolute error. Lower is better."""
    ber: float
    """The balanced error rate at a threshold of 0.5, from 0 to 1. Lower is better."""
    boundary_iou: float
    """Boundary IoU, in a band of 0.5 % of the diagonal. It takes the map's pixels above 127, without stretching."""
    adaptive_f: float
    """The F-measure at the adaptive threshold, which is twice the map's mean, up to 1."""
    adaptive_e: float
    """The E-measure, or enhanced-alignment measure, at the adaptive threshold."""
    f: np.ndarray
    """The F-measure curve, with β² = 0.3."""
    e: np.ndarray
    """The E-measure curve."""
    precision: np.ndarray
    """The precision curve."""
    recall: np.ndarray
    """The recall curve."""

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
        """Return the scalar scores, under the keys of `NAMES`."""
        return {name: float(getattr(self, name)) for name in NAMES}

    def __add__(self, other: "Scores") -> "Scores":
        return Scores(*(getattr(self, field.name) + getattr(other, field.name) for field in fields(self)))

    def __truediv__(self, count: int) -> "Scores":
        return Scores(*(getattr(self, field.name) / count for field in fields(self)))


def mean(scores: Iterable[Scores]) -> Scores:
    """Average scores with equal weight.

    Curves are averaged threshold by threshold, so the result's max F and max E each use one threshold for all images.

    Args:
        scores: The scores of at least one image or group.

    Returns:
        The mean of each score and of each curve.
    """
    items = list(scores)
    if not items:
        raise InputError("There are no scores to average; expected at least one map with its mask.")
    return sum(items[1:], items[0]) / len(items)


class Tally:
    """Accumulates scores, and averages them over the images of each group, then over the groups with equal weight."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        """The number of images that have been added to each group."""
        self._sums: dict[str, Scores] = {}

    def add(self, group: str, scores: Scores) -> None:
        """Add one image's scores, from `score`, to the group of this name."""
        self._sums[group] = self._sums[group] + scores if group in self._sums else scores
        self.counts[group] += 1

    def groups(self) -> dict[str, Scores]:
        """Return each group's mean scores, by its name."""
        return {group: total / self.counts[group] for group, total in self._sums.items()}

    def overall(self) -> Scores:
        """Return the mean of the groups' means, which is the score of the whole data set."""
        return mean(self.groups().values())


def score(saliency: np.ndarray, mask: np.ndarray) -> Scores:
    """Score one saliency map against its ground-truth mask.

    Args:
        saliency: An H×W uint8 map. It is stretched to span 0 to 1 before it is scored, unless it is constant.
        mask: An H×W mask. It is boolean, or uint8 with the object above 128, or uint8 with only 0 and 1.

    Returns:
        The image's scores and curves.

    Raises:
        InputError: The arrays differ in shape, or have other types.
    """
    truth = _foreground(saliency, mask)
    blocks = _count(saliency, truth)
    counts = blocks.sum(axis=0)
    background, foreground = totals = counts.sum(axis=1)
    pixels = background + foreground
    values = _stretched(counts)
    average = float(counts.sum(axis=0) @ values) / pixels

    # Each cut is the lowest level that counts as object at one threshold. The first 256 are for the curves, the next is
    # for the adaptive threshold, and the last is for BER.
    cuts = np.concatenate(
        [
            np.searchsorted(np.floor(values * 255), _LEVELS),
            [np.searchsorted(values, min(2 * average, 1)), np.searchsorted(values, 0.5, "right")],
        ]
    )
    below = np.zeros((2, 257), np.int64)
    np.cumsum(counts, axis=1, out=below[:, 1:])
    false_positives, true_positives = totals[:, None] - below[:, cuts]

    precision = true_positives / np.maximum(true_positives + false_positives, 1)
    recall = true_positives / max(foreground, 1)
    f = (1 + _BETA_SQUARED) * precision * recall / np.maximum(_BETA_SQUARED * precision + recall, _EPS)
    e = _alignment(true_positives, false_positives, foreground, background) / max(pixels - 1, 1)
    if foreground and background:
        s = max(0.0, (_object_score(counts, values) + _region_score(blocks, values)) / 2)
    else:
        s = average if foreground else 1 - average
    return Scores(
        s=float(s),
        mae=float((counts[0] @ values + counts[1] @ (1 - values)) / pixels),
        ber=float(1 - (recall[257] + (background - false_positives[257]) / max(background, 1)) / 2),
        boundary_iou=boundary_iou(saliency > MARKED_ABOVE, truth),
        adaptive_f=float(f[256]),
        adaptive_e=float(e[256]),
        f=f[:256],
        e=e[:256],
        precision=precision[:256],
        recall=recall[:256],
    )


def _foreground(saliency: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Check the arguments of `score`, and return the mask as booleans."""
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
    """Return 4×2×256 pixel counts: by block around the object's centroid, by background or object, and by level."""
    bins = foreground.astype(np.uint16)
    top, left = (_past_centroid(bins.sum(axis=axis, dtype=np.uint32)) for axis in (1, 0))
    bins <<= 8
    bins |= saliency
    blocks = bins[:top, :left], bins[:top, left:], bins[top:, :left], bins[top:, left:]
    return np.array([np.bincount(block.ravel(), minlength=512) for block in blocks]).reshape(4, 2, 256)


def _past_centroid(profile: np.ndarray) -> int:
    """Return the index just past the object's centroid, given its number of pixels in each row or each column."""
    return round(int(profile @ np.arange(len(profile), dtype=np.int64)) / max(int(profile.sum()), 1)) + 1


def _stretched(counts: np.ndarray) -> np.ndarray:
    """Return the value of each of the 256 levels once the map is stretched to span 0 to 1, unless it is constant."""
    values = _LEVELS / 255
    lowest, highest = values[np.flatnonzero(counts.any(axis=0))[[0, -1]]]
    return values if lowest == highest else np.clip((values - lowest) / (highest - lowest), 0, 1)


def _alignment(true_positives: np.ndarray, false_positives: np.ndarray, foreground: int, background: int) -> np.ndarray:
    """Return the E-measure's sum over the pixels, from the true and false positives at each threshold."""
    if not background:
        return true_positives
    if not foreground:
        return background - false_positives
    pixels = foreground + background
    # This is the confusion matrix at each threshold, indexed by the mask and then by the binarised map.
    counts = np.array([[background - false_positives, false_positives], [foreground - true_positives, true_positives]])
    truth = np.arange(2)[:, None, None] - foreground / pixels
    prediction = np.arange(2)[:, None] - (true_positives + false_positives) / pixels
    agreement = 2 * truth * prediction / (truth**2 + prediction**2 + _EPS)
    return (counts * (1 + agreement) ** 2).sum(axis=(0, 1)) / 4


def _moments(counts: np.ndarray, values: np.ndarray) -> tuple[float, float]:
    """Return a histogram's mean and sample variance. Equal values give exactly 0, which `_region_score` relies on."""
    total = int(counts.sum())
    average = float((counts / total) @ values)
    return average, float(counts @ (values - average) ** 2) / max(total - 1, 1)


def _object_score(counts: np.ndarray, values: np.ndarray) -> float:
    """Return the object-aware half of the S-measure."""
    total = 0.0
    for side, wanted in zip(counts, (1 - values, values), strict=True):
        average, variance = _moments(side, wanted)
        total += side.sum() * 2 * average / (average**2 + 1 + variance**0.5 + _EPS)
    return total / counts.sum()


def _region_score(blocks: np.ndarray, values: np.ndarray) -> float:
    """Return the region-aware half of the S-measure: the structural similarity of each block, weighted by its area."""
    total = 0.0
    for block in blocks:
        background, foreground = block.sum(axis=1).tolist()
        pixels = background + foreground
        if not pixels:  # A block is empty when the centroid is in the last row or column.
            continue
        x, map_variance = _moments(block[0] + block[1], values)
        y, degrees = foreground / pixels, max(pixels - 1, 1)
        covariance = float((block[1] * (1 - y) - block[0] * y) @ (values - x)) / degrees
        u = 4 * x * y * covariance
        v = (x**2 + y**2) * (map_variance + foreground * (1 - y) / degrees)
        total += pixels * (u / (v + _EPS) if u else float(v == 0))
    return total / blocks.sum()
