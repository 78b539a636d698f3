"""The two seams of the runtime: what runs a network, and where the steps between networks run."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from cosodrt.images import Size
from cosodrt.manifest import Crf, Grouping, Ranking

Array = Any
"""A NumPy or CuPy array."""
Tensors = dict[str, Array]
Key = TypeVar("Key", bound=Hashable)
Chunks = Callable[[], Iterable[tuple[Array, Array]]]
"""Starts a pass over the group: N×h×w×C unit descriptors and their N×h×w saliency, chunk by chunk."""


class Axis(NamedTuple):
    direction: Array
    centre: Array | None
    typical: Array
    """The `similarity` that the group's own images reach."""
    ambiguous: Array
    """Whether another object is about as common."""


class Runner(Protocol):
    """One network on one back end."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]

    @property
    def max_batch(self) -> int | None: ...

    def run(self, inputs: Mapping[str, Array]) -> Tensors:
        """New arrays for a batch. `inputs` may hold more tensors than the network takes."""


class Superpixels(NamedTuple):
    labels: Array
    """N×H×W int32 node numbers, row by row over the grid of seeds."""
    areas: Array
    """N×K pixel counts; a node may be empty."""
    colours: Array
    """N×K×3 mean CIELAB."""


class Operations(Protocol):
    """The steps that array code cannot do well: libraries on the CPU, kernels on the GPU."""

    def shrink(self, frames: Sequence[Array], size: Size, bgr: bool = False) -> Array:
        """H×W×3 uint8 frames of any sizes and strides to one N×h×w×3 RGB batch, by area."""

    def enlarge(self, maps: Array, sizes: Sequence[Size]) -> list[Array]:
        """N×h×w uint8 maps to their own sizes, bilinearly."""

    def check_finite(self, values: Array, finite: Array) -> None:
        """Clear the flag of each image of a batch that has a NaN or an infinity."""

    def unit_length(self, values: Array) -> Array:
        """Along the last axis. Zero stays zero."""

    def sigmoid(self, logits: Array) -> Array: ...

    def quantise(self, saliency: Array) -> tuple[Array, Array]:
        """N×H×W probabilities as uint8 maps, with NaN as 0, and each map's number of pixels above 127."""

    def fit(self, chunks: Chunks, settings: Grouping) -> Axis:
        """As `pca.fit`."""

    def superpixels(self, image: Array, settings: Ranking) -> Superpixels:
        """SLIC, without its connectivity step."""

    def pool(self, labels: Array, values: Array, nodes: int) -> Array:
        """N×K sums of N×H×W values."""

    def solve(self, diagonal: Array, couplings: Array, neighbours: Array, right: Array) -> Array:
        """N×K solutions f of diagonal·f − Σⱼ couplings[:, j]·f[neighbours[j]] = right, positive definite."""

    def crf(self, image: Array, probability: Array, settings: Crf) -> Array:
        """N×H×W foreground probabilities after two-label DenseCRF."""


class Device(Protocol):
    name: str
    xp: Any
    """numpy or cupy."""
    gpu: int | None
    stream: int | None

    @property
    def operations(self) -> Operations: ...

    def working(self) -> AbstractContextManager[object]:
        """Entered around all work: selects the GPU and its stream, and admits one thread at a time."""

    def adopt(self, frame: object, name: str) -> Array:
        """A caller's GPU array as one of `xp`, without a copy."""

    def uploaded(self, arrays: Sequence[Array]) -> AbstractContextManager[list[Array]]:
        """The arrays on the device, for work that is queued inside the block."""

    def fetch(self, values: Mapping[Key, Any]) -> Callable[[], dict[Key, Any]]:
        """Start copying the device's arrays among the values. What is returned waits for them, outside `working()`."""

    def wait(self) -> None:
        """Return when all queued work has finished."""

    def download(self, array: Array) -> np.ndarray: ...
