"""Independent implementations of the runtime's steps.

Without them, both sides of a comparison would run the same resize and the same solver, and share their faults.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import repeat

import numpy as np

from cosodrt.bundle.manifest import Grouping
from cosodrt.images import Size, opencv
from cosodrt.runtime import parts
from cosodrt.runtime.pca import AGREEMENT_FLOOR, AGREEMENT_RAMP, DISCOUNT, own_share
from cosodrt.runtime.protocols import Array, Axis, Chunks


def _row_means(rows: np.ndarray, count: int) -> np.ndarray:
    """Return the means of `count` equal bands of the rows. Only one band at a time is held as floats."""
    edges = np.arange(count + 1) * len(rows) / count
    means = np.empty((count, *rows.shape[1:]))
    for index in range(count):
        top, bottom = edges[index : index + 2]
        first, end = int(top), int(np.ceil(bottom))
        shares = np.diff(np.arange(first, end + 1).clip(top, bottom)) / (bottom - top)
        means[index] = np.einsum("r,r...->...", shares, rows[first:end])
    return means


def downscale(pixels: np.ndarray, size: Size) -> np.ndarray:
    """Resize so that each new pixel is the mean of the area that it covers, in float64 and rounded once."""
    columns = _row_means(_row_means(pixels, size[0]).swapaxes(0, 1), size[1])
    return np.ascontiguousarray(np.rint(columns.swapaxes(0, 1)), np.uint8)


def upscale(saliency: np.ndarray, size: Size) -> np.ndarray:
    """Resize a map bilinearly, with the pixels' centres at half-integer positions."""
    cv2 = opencv()
    return cv2.resize(saliency, size[::-1], interpolation=cv2.INTER_LINEAR)


def _from_centre(descriptors: np.ndarray, centre: np.ndarray | None) -> np.ndarray:
    if centre is None:
        return descriptors.astype(np.float64)
    offsets = descriptors.astype(np.float64) - centre
    return offsets / np.hypot(np.linalg.norm(offsets, axis=-1, keepdims=True), 1e-6)


def cosines(descriptors: Array, axis: Axis) -> np.ndarray:
    return (_from_centre(descriptors, axis.centre) @ axis.direction).astype(np.float32)


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.sqrt((vectors**2).sum(-1, keepdims=True) + 1e-12)


def _common_part(images: Callable[[], Iterator[tuple[np.ndarray, np.ndarray]]], count: int) -> np.ndarray:
    """Return `parts.common_direction`, given a function that yields each image's descriptors and saliency."""
    counted = 1e-6 + sum(min(1, saliency.sum() / 1e-3) for _, saliency in images())
    centres = parts.seeds(count, next(images())[0].shape[1])
    for _ in range(parts.ITERATIONS):
        means = np.zeros(centres.shape)
        for rows, saliency in images():
            pull = np.exp(parts.SHARPNESS * centres @ rows.T)
            means += (pull / pull.sum(0) * saliency / max(saliency.sum(), 1e-3)) @ rows / counted
        centres = _unit(means)
    matches = np.array([(centres @ rows.T * saliency).max(1, initial=0) for rows, saliency in images()])
    arithmetic = 1 + matches.sum(0) / parts.CHANCE_MATCH / counted
    geometric = np.exp(np.log1p(matches / parts.CHANCE_MATCH).sum(0) / counted)
    evenness = (geometric / arithmetic) ** parts.EVENNESS_POWER + parts.EVENNESS_FLOOR
    return _unit((evenness * arithmetic**parts.STRENGTH_POWER * (means**2).sum(1)) @ centres)


def principal_axis(chunks: Chunks, settings: Grouping) -> Axis:
    """Return the group's axis from LAPACK's full decomposition in float64, reading one image at a time."""

    def each_image() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for descriptors, saliency in chunks():
            for grid, weights in zip(descriptors, saliency, strict=True):
                yield grid.reshape(weights.size, -1), weights.ravel().astype(np.float64)

    centre = None
    if settings.centre:
        centre = np.mean([rows.mean(0, np.float64) for rows, _ in each_image()], 0).astype(np.float32)

    def centred() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        return ((_from_centre(rows, centre), saliency) for rows, saliency in each_image())

    def voting(guides: Iterable[np.ndarray | None]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for (rows, votes), guide in zip(centred(), guides, strict=False):
            costs = 1
            if guide is not None:
                along = rows @ guide
                agreement = np.interp(along, AGREEMENT_RAMP, (0, 1)) if settings.parts else along.clip(0) ** 2
                votes = votes * (agreement + AGREEMENT_FLOOR)
                costs = along.clip(AGREEMENT_RAMP[0]) ** -DISCOUNT if settings.parts else 1
            yield rows, votes / max((votes * costs).sum(), 1e-3)

    guides: Iterable[np.ndarray | None] = repeat(_common_part(centred, settings.parts) if settings.parts else None)
    for _ in range(settings.consensus):
        means = np.array([votes @ rows for rows, votes in voting(guides)])
        guides = _unit(means.sum(0) - (1 - own_share(settings)) * means)
    for _ in range(settings.rounds - settings.consensus + 1):
        mean = scatter = np.zeros(())
        for rows, votes in voting(guides):
            mean, scatter = mean + votes @ rows, scatter + (rows.T * votes) @ rows
        values, vectors = np.linalg.eigh(scatter)
        # The direction is zero if nothing is salient.
        direction = vectors[:, -1] * np.copysign(values[-1] > 0, vectors[:, -1] @ mean)
        guides = repeat(direction)
    return Axis(direction.astype(np.float32), centre, typical=1.0, ambiguous=False)
