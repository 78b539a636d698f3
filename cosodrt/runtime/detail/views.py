"""Running the networks on windows of frames."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from cosodrt.runtime import arrays, presence
from cosodrt.runtime.detail.windows import Window
from cosodrt.runtime.protocols import Array
from cosodrt.runtime.stages import Stages
from cosodrt.runtime.targets import Target
from cosodrt.runtime.tensors import Encoded


@dataclass(frozen=True, eq=False)
class View:
    """What the networks saw of one object in one window. Its arrays are small, and on the host."""

    window: Window
    map: np.ndarray
    """The uint8 map, at the networks' size."""
    attention: np.ndarray
    """The h×w cosines between the tokens and the object's axis."""

    @cached_property
    def is_empty(self) -> bool:
        """Whether the map shows no object."""
        return presence.is_empty(np, self.map)

    @cached_property
    def coverage(self) -> np.ndarray:
        """The h×w share of each token that is marked."""
        return arrays.resample(self.map[None] / np.float32(255), self.attention.shape)[0]

    @cached_property
    def similarity(self) -> float:
        """How closely the marked tokens follow the axis, as a cosine."""
        return float(arrays.soft_peak(np.maximum(self.attention, 0)[None], self.coverage[None] ** 2)[0])


class Picture(NamedTuple):
    """A frame at its full size, on the device."""

    name: str
    pixels: Array
    bgr: bool


class Request(NamedTuple):
    """A window to look at, with the places of its picture and its object in the caller's lists."""

    picture: int
    window: Window
    target: int


def encode_windows(stages: Stages, crops: Sequence[tuple[Picture, Window]]) -> Encoded:
    """Resize windows of pictures to the networks' size on the device, and encode them as one batch."""
    size = stages.method.size
    image = stages.device.xp.empty((len(crops), *size, 3), np.uint8)
    for index, (picture, window) in enumerate(crops):
        stages.device.operations.downscale([picture.pixels[window.slices]], size, picture.bgr, image[index : index + 1])
    return stages.encode(image)


def look(
    stages: Stages, max_batch: int, pictures: Sequence[Picture], targets: Sequence[Target], requests: Sequence[Request]
) -> dict[Request, View]:
    """Return the view for each request. A window that several objects ask for is encoded once."""
    device, wanted = stages.device, set(requests)
    views: dict[Request, View] = {}
    places = list(dict.fromkeys((request.picture, request.window) for request in requests))
    for start in range(0, len(places), max_batch):
        batch = places[start : start + max_batch]
        encoded = encode_windows(stages, [(pictures[picture], window) for picture, window in batch])
        for number, target in enumerate(targets):
            own = {row: request for row, place in enumerate(batch) if (request := Request(*place, number)) in wanted}
            if not own:
                continue
            part = encoded if len(own) == len(batch) else encoded.rows(device.xp.asarray(list(own)))
            decoded = stages.decode(part, target.axis, target.rivals)
            stages.check_finite([pictures[request.picture].name for request in own.values()], decoded.finite)
            results = zip(own.values(), device.download(decoded.map), device.download(decoded.attention), strict=True)
            views |= {request: View(request.window, marks, attention) for request, marks, attention in results}
    return views
