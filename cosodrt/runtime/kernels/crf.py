"""Two-label DenseCRF on the lattice kernels. It computes what pydensecrf does, for a whole batch."""

from cosodrt.manifest import Crf
from cosodrt.runtime.cpu import SMALLEST_PROBABILITY
from cosodrt.runtime.kernels import LATTICES, blocks
from cosodrt.runtime.kernels.launcher import Launcher
from cosodrt.runtime.protocols import Array

_BATCH_PIXELS = 20 * 256 * 256  # a pixel's share of the tables is about 300 bytes


class _Lattice:
    """One of the CRF's two Gaussian kernels, symmetrically normalised."""

    def __init__(self, launch: Launcher, image: Array, space_sigma: float, colour_sigma: float | None) -> None:
        xp, (count, height, width, _) = launch.xp, image.shape
        dimensions = 5 if colour_sigma else 2
        self._launch, self._program = launch, LATTICES[dimensions]
        self._corners, self._pixels = dimensions + 1, height * width
        self._grid = (blocks(self._pixels), count)
        # At worst, no two pixels share a vertex. The table then still has a fifth of its slots free.
        self._capacity = 1 << (self._corners * self._pixels * 5 // 4).bit_length()
        self._keys = xp.zeros((count, self._capacity), xp.uint64)
        self._counts = xp.zeros(count, xp.int32)
        per_corner = (count, self._corners, self._pixels)
        self._occupied, self._slots = xp.empty(per_corner, xp.int32), xp.empty(per_corner, xp.int32)
        self._weights = xp.empty(per_corner, xp.float32)
        sigmas = float(space_sigma), float(colour_sigma or 1)
        table = self._keys, self._capacity, self._occupied, self._counts
        launch(
            self._program,
            "build",
            self._grid,
            image,
            self._pixels,
            width,
            *sigmas,
            *table,
            self._slots,
            self._weights,
        )
        self._norm = 1 / xp.sqrt(self._filter(xp.ones((count, height, width), xp.float32)) + 1e-20)

    def _filter(self, pixels: Array) -> Array:
        launch, xp, program = self._launch, self._launch.xp, self._program
        corners = self._slots, self._weights, self._pixels
        table = self._keys, self._occupied, self._counts, self._pixels, self._capacity
        values, spare = xp.zeros(self._keys.shape, xp.float32), xp.empty(self._keys.shape, xp.float32)
        launch(program, "splat", self._grid, pixels, *corners, values, self._capacity)
        for axis in range(self._corners):
            launch(program, "blur", (blocks(self._pixels // 4), len(pixels)), *table, axis, values, spare)
            values, spare = spare, values
        filtered = xp.empty_like(pixels)
        launch(program, "slice", self._grid, values, self._capacity, *corners, filtered)
        return filtered

    def __call__(self, pixels: Array) -> Array:
        return self._norm * self._filter(self._norm * pixels)


def _mean_field(launch: Launcher, image: Array, probability: Array, settings: Crf) -> Array:
    xp = launch.xp
    gaussian = _Lattice(launch, image, settings.gaussian_sigma, None)
    bilateral = _Lattice(launch, image, settings.bilateral_sigma, settings.colour_sigma)
    unary = xp.log(xp.maximum(probability, SMALLEST_PROBABILITY) / xp.maximum(1 - probability, SMALLEST_PROBABILITY))
    balance = xp.tanh(0.5 * unary)  # Q(foreground) − Q(background)
    for _ in range(settings.iterations):
        messages = settings.gaussian_weight * gaussian(balance) + settings.bilateral_weight * bilateral(balance)
        balance = xp.tanh(0.5 * (unary + messages))
    return 0.5 + 0.5 * balance


def dense_crf(launch: Launcher, image: Array, probability: Array, settings: Crf) -> Array:
    xp = launch.xp
    image, probability = xp.ascontiguousarray(image), xp.ascontiguousarray(probability, xp.float32)
    step = max(1, _BATCH_PIXELS // probability[0].size)
    parts = [
        _mean_field(launch, image[start : start + step], probability[start : start + step], settings)
        for start in range(0, len(image), step)
    ]
    return parts[0] if len(parts) == 1 else xp.concatenate(parts)
