"""From a caller's frames to their groups."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from cosodrt.errors import InputError
from cosodrt.models import coeg_dino
from cosodrt.runtime.pipeline import ChannelOrder, Pipeline
from cosodrt.runtime.predictions import LOGGING, Observer
from cosodrt.runtime.protocols import Device
from cosodrt.runtime.tensors import Encoded
from cosodrt.sorting import clustering
from cosodrt.sorting.regions import Regions, find_regions


@dataclass(frozen=True)
class Sorting:
    """The groups among some frames. A frame is given by its place in the input."""

    groups: list[list[int]]
    """The frames of each group, in their order. Larger groups come first."""
    strays: list[int]
    """The frames that belong to no group."""
    embeddings: np.ndarray
    """A float32 row of unit length for each frame, which describes its salient objects.

    It does not depend on the groups, so the rows of different calls to one model can be compared by their dot products.
    """
    indices: list[int]
    """The frame of each row of `embeddings`. These count up from 0, and leave out the files that were skipped."""


def sort_encoded(batches: Iterable[tuple[Iterable[int], Encoded]], device: Device) -> Sorting:
    """Sort encoded images. Each batch comes with its frames' places in the input, and about 12 kB is kept of each."""
    indices: list[int] = []
    found, digests = [], []
    for places, encoded in batches:
        with device.working():
            found.append(Regions(*map(device.download, find_regions(device.xp, encoded.descriptors, encoded.saliency))))
            digests += [hashlib.sha256(image).hexdigest() for image in device.download(encoded.image)]
        indices += places
    regions = Regions.concatenate(found)
    found.clear()
    # Copies of a picture count once. They would otherwise pass for a group, or make their own group look tighter.
    _, originals, copy_of = np.unique(digests, return_index=True, return_inverse=True)
    embeddings, regions = regions.embed(regions.sizes), regions.select(originals)
    labels = clustering.cluster(regions)[copy_of]
    groups = [[indices[row] for row in rows] for rows in clustering.members(labels)]
    return Sorting(groups, [indices[row] for row in np.flatnonzero(labels == clustering.STRAY)], embeddings, indices)


def group(
    pipeline: Pipeline,
    frames: Iterable[object],
    *,
    channel_order: ChannelOrder = "rgb",
    observer: Observer = LOGGING,
) -> Sorting:
    """Sort frames into groups by the class of their objects, and set aside those that fit no group.

    Args:
        pipeline: `coeg-dino` or a bundle of it, from `cosodrt.load`.
        frames: Paths, or H×W×3 uint8 arrays of any sizes, on the host or the GPU.
        channel_order: Of the arrays; "bgr" for OpenCV's.
        observer: Is told of progress, and can have unreadable files skipped.

    Returns:
        The groups, the strays, and each frame's embedding.
    """
    if pipeline.model != coeg_dino.SPEC.name or pipeline.stages.takes_whole_group:
        raise InputError(
            f"The model is {pipeline.model}; expected {coeg_dino.SPEC.name}, by name or as a bundle, because sorting "
            "relies on its descriptors. Leave out --model and --weights."
        )
    clustering.require_scipy()
    batches = pipeline.iter_encoded(frames, channel_order=channel_order, observer=observer)
    indexed = (([frame.index for frame in batch], encoded) for batch, encoded in batches)
    return sort_encoded(indexed, pipeline.stages.device)
