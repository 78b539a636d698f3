"""Running the searches of a batch of frames together, and making each frame's maps at its full size."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from cosodrt.runtime import rivals
from cosodrt.runtime.detail import edges
from cosodrt.runtime.detail.search import Search
from cosodrt.runtime.detail.views import Picture, Request, look
from cosodrt.runtime.detail.windows import Window
from cosodrt.runtime.protocols import Array, Device
from cosodrt.runtime.stages import Stages
from cosodrt.runtime.targets import Target


class Subject(NamedTuple):
    """A frame that gets a second look, with one search for each object."""

    picture: Picture
    searches: Sequence[Search]


def run_searches(stages: Stages, max_batch: int, subjects: Sequence[Subject], targets: Sequence[Target]) -> None:
    """Run all searches to their end. The crops of each round go through the networks in shared batches."""
    pictures = [subject.picture for subject in subjects]
    running: dict[tuple[int, int], Iterator[list[Window]]] = {
        (picture, target): search.rounds()
        for picture, subject in enumerate(subjects)
        for target, search in enumerate(subject.searches)
    }
    while running:
        asked = {
            (picture, target): [Request(picture, window, target) for window in next(rounds, ())]
            for (picture, target), rounds in running.items()
        }
        views = look(stages, max_batch, pictures, targets, [request for own in asked.values() for request in own])
        for (picture, target), requests in asked.items():
            if requests:
                subjects[picture].searches[target].see([views[request] for request in requests])
            else:
                del running[picture, target]


def final_maps(device: Device, maps: Sequence[np.ndarray], picture: Picture | None) -> list[Array]:
    """Return one frame's maps on the device, with each pixel in one of them at most.

    With a picture, they are upscaled along its edges. Without one, they keep their size.
    """
    final = [device.xp.asarray(one) for one in maps]
    if picture is not None:
        final = [edges.upscale(device, one, picture.pixels) for one in final]
    rivals.make_exclusive(device.xp, final)
    return final
