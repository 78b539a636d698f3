"""Two-label DenseCRF on the lattice kernels. It computes what pydensecrf does, for a whole batch."""

from cosodrt.bundle.manifest import Crf
from cosodrt.runtime.devices.cpu import SMALLEST_PROBABILITY
from cosodrt.runtime.devices.cuda.kernels import LATTICES, blocks
from cosodrt.runtime.devices.cuda.kernels.launcher import Launcher
from cosodrt.runtime.protocols import Array

_GAUSSIAN_CORNERS, _BILATERAL_CORNERS = 3, 6
_BATCH_PIXELS = 20 * 256 * 256  # This bounds the memory of the tables, which take about 300 bytes for each pixel.


def _capacity(corners: int, pixels: int) -> int:
    """Return the slots of a hash table, of which a fifth stays free even if no two pixels share a vertex."""
    return 1 << (corners * pixels * 5 // 4).bit_length()


class _Lattice:
    """One of the CRF's two Gaussian kernels, symmetrically normalised.

    `keys` has an empty hash table for each image. `scratch` has two rows, each with room for a value at every slot.
    """

    def __init__(
        self,
        launch: Launcher,
        image: Array,
        keys: Array,
        scratch: Array,
        space_sigma: float,
        colour_sigma: float | None,
    ) -> None:
        xp, (count, height, width, _) = launch.xp, image.shape
        dimensions = 5 if colour_sigma else 2
        self._launch, self._program = launch, LATTICES[dimensions]
        self._corners, self._pixels = dimensions + 1, height * width
        self._keys, self._capacity = keys, keys.shape[1]
        self._counts = xp.zeros(count, xp.int32)
        per_corner = (count, self._corners, self._pixels)
        self._occupied, self._slots = xp.empty(per_corner, xp.int32), xp.empty(per_corner, xp.int32)
        self._weights = xp.empty(per_corner, xp.float32)
        pixels = image, self._pixels, width, float(space_sigma), float(colour_sigma or 1)
        table = self._keys, self._capacity, self._occupied, self._counts
        launch(self._program, "build", (blocks(self._pixels), count), *pixels, *table, self._slots, self._weights)
        self._norms = xp.ones((count, height, width), xp.float32)
        self._norms = 1 / xp.sqrt(self.filter(self._norms, scratch) + 1e-20)

    def filter(self, maps: Array, scratch: Array, gain: float = 1) -> Array:
        """Filter one map for each of the lattice's images. The lattice of a single image filters any number."""
        launch, xp, program = self._launch, self._launch.xp, self._program
        layout = self._pixels, self._capacity, int(len(self._keys) == 1)
        corners = self._slots, self._weights, self._norms, *layout
        vertices = self._occupied, self._counts, *layout
        over_pixels, over_vertices = (blocks(self._pixels), len(maps)), (blocks(self._pixels // 4), len(maps))
        values, spare = scratch[0], scratch[1]
        launch(program, "clear", over_vertices, *vertices, values)
        launch(program, "splat", over_pixels, *corners, maps, values)
        for axis in range(self._corners):
            launch(program, "blur", over_vertices, *vertices, self._keys, axis, values, spare)
            values, spare = spare, values
        filtered = xp.empty_like(maps)
        launch(program, "slice", over_pixels, *corners, values, float(gain), filtered)
        return filtered

    def release(self) -> None:
        """Empty the hash tables again. Few of their slots are occupied, so this is cheaper than clearing them all."""
        grid, table = (blocks(self._pixels // 4), len(self._keys)), (self._pixels, self._capacity, self._keys)
        self._launch(self._program, "release", grid, self._occupied, self._counts, *table)


class DenseCrf:
    """The CRF of one device. What it keeps between calls stays at its address, so CUDA graphs can use it."""

    def __init__(self, launch: Launcher) -> None:
        self._launch, self._xp = launch, launch.xp
        self._gaussians: dict[tuple[tuple[int, ...], float], _Lattice] = {}
        self._empty_tables: dict[int, Array] = {}

    def _gaussian(self, image: Array, scratch: Array, sigma: float) -> _Lattice:
        """Return the lattice of the smoothness kernel. It ignores colour, so one serves all images of a size."""
        if (key := (image.shape[1:], sigma)) not in self._gaussians:
            keys = self._xp.zeros((1, _capacity(_GAUSSIAN_CORNERS, image.shape[1] * image.shape[2])), self._xp.uint64)
            self._gaussians[key] = _Lattice(self._launch, image[:1], keys, scratch, sigma, None)
        return self._gaussians[key]

    def _mean_field(self, image: Array, probability: Array, keys: Array, settings: Crf) -> Array:
        xp = self._xp
        scratch = xp.empty((2, keys.size), xp.float32)
        gaussian = self._gaussian(image, scratch, settings.gaussian_sigma)
        bilateral = _Lattice(self._launch, image, keys, scratch, settings.bilateral_sigma, settings.colour_sigma)
        odds = xp.maximum(probability, SMALLEST_PROBABILITY) / xp.maximum(1 - probability, SMALLEST_PROBABILITY)
        unary = xp.log(odds)
        balance = xp.tanh(0.5 * unary)  # This is Q(foreground) − Q(background).
        for _ in range(settings.iterations):
            smoothness = gaussian.filter(balance, scratch, settings.gaussian_weight)
            appearance = bilateral.filter(balance, scratch, settings.bilateral_weight)
            balance = xp.tanh(0.5 * (unary + smoothness + appearance))
        bilateral.release()
        return 0.5 + 0.5 * balance

    def __call__(self, image: Array, probability: Array, settings: Crf) -> Array:
        xp = self._xp
        image, probability = xp.ascontiguousarray(image), xp.ascontiguousarray(probability, xp.float32)
        pixels, parts = probability[0].size, []
        step = max(1, _BATCH_PIXELS // pixels)
        if pixels not in self._empty_tables:
            self._empty_tables[pixels] = xp.zeros((step, _capacity(_BILATERAL_CORNERS, pixels)), xp.uint64)
        keys = self._empty_tables[pixels]
        try:
            for start in range(0, len(image), step):
                some = image[start : start + step]
                parts.append(self._mean_field(some, probability[start : start + step], keys[: len(some)], settings))
        except BaseException:
            keys.fill(0)  # After running out of memory or Ctrl-C, keys left in the tables would spoil the next maps.
            raise
        return parts[0] if len(parts) == 1 else xp.concatenate(parts)
