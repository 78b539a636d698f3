"""The CPU: NumPy, with OpenCV, scikit-image and pydensecrf. These are the reference for the kernels."""

import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import ModuleType
from typing import Any

import numpy as np

from cosodrt.bundle.manifest import Crf, Grouping, Ranking, Refinement
from cosodrt.errors import InputError
from cosodrt.images import Size, opencv
from cosodrt.runtime import arrays, pca, presence
from cosodrt.runtime.protocols import Array, Axis, Chunks, Result, Superpixels
from cosodrt.runtime.ranking import SeedGrid
from cosodrt.system import blas, extras

SMALLEST_PROBABILITY = 1e-5
"""Bounds the CRF's unary energies."""


def _skimage(part: str) -> ModuleType:
    return extras.require(f"skimage.{part}", "crf", "Ranking on the CPU, unless you pass --no-ranking,")


def _densecrf() -> ModuleType:
    return extras.require("pydensecrf.densecrf", "crf", "The CRF on the CPU, unless you pass --no-crf,")


def check_libraries(refinement: Refinement) -> None:
    """Fail before any work is done if a library for these refinement steps is missing."""
    opencv()
    if refinement.use_ranking:
        _skimage("segmentation")
    if refinement.use_crf:
        _densecrf()


def _grow(pixels: np.ndarray, axis: int, new: int) -> np.ndarray:
    """Lengthen one axis, where each new pixel covers parts of at most two old ones."""
    old = pixels.shape[axis]
    first, offset = np.divmod(np.arange(new) * old, new)
    share = (np.maximum(offset + old - new, 0) / old).astype(np.float32).reshape(-1, *[1] * (pixels.ndim - axis - 1))
    return pixels.take(first, axis) * (1 - share) + pixels.take(first + 1, axis, mode="clip") * share


def downscale_frame(pixels: np.ndarray, size: Size) -> np.ndarray:
    """Resize uint8 pixels so that each new one is the mean of the area that it covers."""
    # If either axis grows, OpenCV stops averaging on both, and at some ratios takes a wrong pixel.
    cv2, fitting = opencv(), (min(pixels.shape[1], size[1]), min(pixels.shape[0], size[0]))
    pixels = cv2.resize(pixels, fitting, interpolation=cv2.INTER_AREA)
    for axis in (1, 0):
        if pixels.shape[axis] < size[axis]:
            pixels = _grow(pixels, axis, size[axis])
    return pixels if pixels.dtype == np.uint8 else np.rint(pixels).astype(np.uint8)


class CpuOperations:
    def downscale(self, frames: Sequence[Array], size: Size, bgr: bool = False, out: Array | None = None) -> Array:
        return np.stack([downscale_frame(frame, size)[..., :: -1 if bgr else 1] for frame in frames], out=out)

    def upscale(self, maps: Array, sizes: Sequence[Size], out: Sequence[Array] | None = None) -> Sequence[Array]:
        targets = out or [None] * len(sizes)
        return [opencv().resize(small, size[::-1], to) for small, size, to in zip(maps, sizes, targets, strict=True)]

    def resample(self, maps: Array, size: Size) -> Array:
        return arrays.resample(maps, size)

    def check_finite(self, values: Array, finite: Array) -> None:
        finite &= np.isfinite(values).reshape(len(finite), -1).all(1)

    def normalise(self, values: Array) -> None:
        values /= arrays.length(np, values)

    def attention(self, descriptors: Array, axis: Axis) -> Array:
        return pca.attention(np, descriptors, axis)

    def sigmoid(self, logits: Array) -> Array:
        return arrays.sigmoid(np, logits)

    def quantise(self, saliency: Array) -> tuple[Array, Array]:
        maps = np.fmax(np.rint(255 * saliency), 0).astype(np.uint8)
        return maps, np.array([presence.evidence_of(np, one) for one in maps])

    def fit(self, chunks: Chunks, settings: Grouping) -> Axis:
        return pca.fit(np, chunks, settings, pca.by_lanczos)

    def constant(self, make: Callable[..., np.ndarray], *arguments: Hashable) -> Array:
        return make(*arguments)

    def superpixels(self, image: Array, settings: Ranking) -> Superpixels:
        lab = _skimage("color").rgb2lab(image.astype(np.float32) / 255)
        labels = np.empty(image.shape[:3], np.int32)
        for index, frame in enumerate(lab):
            labels[index] = _skimage("segmentation").slic(
                frame,
                settings.superpixels,
                settings.compactness / (float(np.ptp(frame)) or 1),  # SLIC rescales its input to 0..1.
                settings.iterations,
                convert2lab=False,
                enforce_connectivity=False,
                start_label=0,
            )
        nodes = SeedGrid.over(image.shape[1:3], settings.superpixels).nodes
        areas = self.pool(labels, np.ones_like(labels), nodes)
        sums = np.stack([self.pool(labels, lab[..., channel], nodes) for channel in range(3)], -1)
        return Superpixels(labels, areas, sums / np.maximum(areas, 1)[..., None])

    def pool(self, labels: Array, values: Array, nodes: int) -> Array:
        sums = [np.bincount(own.ravel(), part.ravel(), nodes) for own, part in zip(labels, values, strict=True)]
        return np.array(sums, np.float32)

    def solve(self, diagonal: Array, couplings: Array, neighbours: Array, right: Array) -> Array:
        count, nodes = diagonal.shape
        matrix, rows = np.zeros((count, nodes, nodes)), np.arange(nodes)
        matrix[:, rows, neighbours] = -couplings
        matrix[:, rows, rows] = diagonal
        return np.linalg.solve(matrix, right[..., None])[..., 0].astype(np.float32)

    def crf(self, image: Array, probability: Array, settings: Crf) -> Array:
        refined = np.empty(probability.shape, np.float32)
        for index, (frame, p) in enumerate(zip(image, probability, strict=True)):
            field = _densecrf().DenseCRF2D(p.shape[1], p.shape[0], 2)
            both = np.stack([1 - p, p]).reshape(2, -1).astype(np.float32)
            field.setUnaryEnergy(-np.log(np.maximum(both, SMALLEST_PROBABILITY)))
            field.addPairwiseGaussian(settings.gaussian_sigma, settings.gaussian_weight)
            field.addPairwiseBilateral(  # pydensecrf refuses a read-only frame.
                settings.bilateral_sigma, settings.colour_sigma, frame.copy(), settings.bilateral_weight
            )
            refined[index] = np.array(field.inference(settings.iterations))[1].reshape(p.shape)
        return refined


class CpuDevice:
    name = "cpu"
    xp: Any = np
    gpu: int | None = None
    stream: int | None = None

    def __init__(self) -> None:
        self.operations = CpuOperations()
        self._lock = threading.RLock()

    @contextmanager
    def working(self) -> Iterator[None]:
        # A NaN is reported later, with its image's name.
        with self._lock, blas.on_one_thread(), np.errstate(invalid="ignore", over="ignore"):
            yield

    def owns(self, array: object) -> bool:
        return type(array) is np.ndarray

    def adopt(self, frame: object, name: str) -> Array:
        raise InputError(
            f"{name} is on a GPU, but the pipeline runs on the CPU. "
            'Load it with device="cuda", or copy the frame to the host.'
        )

    def uploaded(self, frames: Sequence[Array]) -> AbstractContextManager[Sequence[Array]]:
        return nullcontext(frames)

    def buffer(self, name: str, shape: tuple[int, ...], dtype: str) -> Array:
        return np.empty(shape, dtype)

    def replay(self, key: Hashable, work: Callable[[], Result]) -> Result:
        return work()

    def beside(self) -> AbstractContextManager[object]:
        return nullcontext()

    def join(self) -> None:
        """Do nothing, since all work on the CPU runs in order."""

    def deliver(
        self, maps: Array, sizes: Sequence[Size], on_gpu: Sequence[bool], report: Array
    ) -> Callable[[], tuple[Sequence[Array], np.ndarray]]:
        upscaled = self.operations.upscale(maps, sizes)
        return lambda: (upscaled, report)

    def wait(self) -> None:
        """Do nothing, since no work is ever queued on the CPU."""

    def download(self, array: Array) -> np.ndarray:
        return np.asarray(array)
