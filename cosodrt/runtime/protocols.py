"""The two seams of the runtime: what runs a network, and where the steps between networks run."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from cosodrt.bundle.contract import Signature
from cosodrt.bundle.manifest import Crf, Grouping, Ranking
from cosodrt.images import Size

Array = Any
"""A NumPy or CuPy array."""
Tensors = dict[str, Array]
Result = TypeVar("Result")
Chunks = Callable[[], Iterable[tuple[Array, Array]]]
"""A function that starts a pass over the group. Each batch is N×h×w×C unit descriptors and their N×h×w saliency."""


class Axis(NamedTuple):
    """What the PCA learns from a group."""

    direction: Array
    """The first principal component of the salient descriptors, as a unit vector."""
    centre: Array | None
    """The point from which descriptors are measured, in models that centre them."""
    typical: Array
    """The `pca.similarity` that the group's own images reach."""
    ambiguous: Array
    """Whether the images have nothing in common, or another object is about as common."""


class Runner(Protocol):
    """One network on one back end. A class that inherits from this protocol gets the defaults below."""

    signature: Signature
    max_batch: int | None = None
    """The longest batch that `run` takes, if there is a limit."""
    profile_batches: Sequence[int] = ()
    """If other kernels serve other batch lengths: the longest batch of each set. The checks run them all."""
    can_be_recorded: bool = False
    """Whether `run` may be recorded in a CUDA graph."""

    def run(self, inputs: Mapping[str, Array]) -> Tensors:
        """Return the outputs for a batch, by name. `inputs` may hold more tensors than the network takes.

        The arrays are new, except within `Device.replay`, where the runner's next batch may overwrite them.
        """


class Superpixels(NamedTuple):
    labels: Array
    """N×H×W int32 node numbers, row by row over the grid of seeds."""
    areas: Array
    """N×K pixel counts; a node may be empty."""
    colours: Array
    """N×K×3 mean CIELAB."""


class Operations(Protocol):
    """The steps that array code cannot do well: libraries on the CPU, kernels on the GPU."""

    def downscale(self, frames: Sequence[Array], size: Size, bgr: bool = False, out: Array | None = None) -> Array:
        """Resize H×W×3 uint8 frames of any sizes and strides by area, into one N×h×w×3 RGB batch or into `out`."""

    def upscale(self, maps: Array, sizes: Sequence[Size], out: Sequence[Array] | None = None) -> Sequence[Array]:
        """Resize N×h×w uint8 maps bilinearly to their frames' sizes, into new arrays or into those of `out`."""

    def resample(self, maps: Array, size: Size) -> Array:
        """Resize N×h×w float32 maps: by area along an axis that gets shorter, and otherwise linearly."""

    def check_finite(self, values: Array, finite: Array) -> None:
        """Clear the flag of each image of a batch that has a NaN or an infinity."""

    def normalise(self, values: Array) -> None:
        """Scale contiguous float32 vectors, along the last axis, to unit length in place. Zero stays zero."""

    def attention(self, descriptors: Array, axis: Axis) -> Array:
        """Return the N×h×w cosines between the descriptors and the axis."""

    def sigmoid(self, logits: Array) -> Array: ...

    def quantise(self, saliency: Array) -> tuple[Array, Array]:
        """Return N×H×W probabilities as uint8 maps, with NaN as 0, and each map's `presence.evidence_of`."""

    def fit(self, chunks: Chunks, settings: Grouping) -> Axis:
        """Find the axis as `pca.fit` does. `typical` and `ambiguous` may be computed in a `Device.beside` block."""

    def constant(self, make: Callable[..., np.ndarray], *arguments: Hashable) -> Array:
        """Return the array `make(*arguments)` on the device. A GPU gets it only once, so graphs can read it."""

    def superpixels(self, image: Array, settings: Ranking) -> Superpixels:
        """Divide each image into superpixels by SLIC, without its step that makes them connected."""

    def pool(self, labels: Array, values: Array, nodes: int) -> Array:
        """Return the N×K sums of N×H×W values over each superpixel."""

    def solve(self, diagonal: Array, couplings: Array, neighbours: Array, right: Array) -> Array:
        """Solve diagonal·f − Σⱼ couplings[:, j]·f[neighbours[j]] = right, which is positive definite, for N×K f."""

    def crf(self, image: Array, probability: Array, settings: Crf) -> Array:
        """Return the N×H×W foreground probabilities after two-label DenseCRF."""


class Device(Protocol):
    name: str
    xp: Any
    """The array module: NumPy or CuPy."""
    gpu: int | None
    stream: int | None

    @property
    def operations(self) -> Operations: ...

    def working(self) -> AbstractContextManager[object]:
        """Enter this around all work. It selects the GPU and its stream, and admits one thread at a time."""

    def owns(self, array: object) -> bool:
        """Tell whether it is an array of `xp` on this very device."""

    def adopt(self, frame: object, name: str) -> Array:
        """Return a caller's GPU array as one of `xp`, without a copy."""

    def uploaded(self, frames: Sequence[Array]) -> AbstractContextManager[Sequence[Array]]:
        """Give the uint8 frames on the device, for work that is queued inside the block."""

    def buffer(self, name: str, shape: tuple[int, ...], dtype: str) -> Array:
        """Return an array to use within one `working()` block. On a GPU, it is the same array each time."""

    def replay(self, key: Hashable, work: Callable[[], Result]) -> Result:
        """Do the work. A GPU replays it from a CUDA graph: see `Graphs.run` for what that asks of the work."""

    def beside(self) -> AbstractContextManager[object]:
        """Work in this block may overlap with later work. Only such blocks may use its results before `join`."""

    def join(self) -> None:
        """Make later work wait for that of all `beside` blocks."""

    def deliver(
        self, maps: Array, sizes: Sequence[Size], on_gpu: Sequence[bool], report: Array
    ) -> Callable[[], tuple[Sequence[Array], np.ndarray]]:
        """Start upscaling the maps, and copying a float32 `report` and the maps that are not `on_gpu` to the host.

        The function that is returned waits for both, and is called outside `working()`.
        """

    def wait(self) -> None:
        """Return when all queued work has finished."""

    def download(self, array: Array) -> np.ndarray: ...
