"""Descriptors of made-up pictures, whose classes are known."""

import numpy as np

from cosodrt.models.coeg_dino.folding import WIDTH
from cosodrt.runtime.arrays import unit_length
from cosodrt.sorting.regions import find_regions


def directions(random, count):
    """Return unit vectors that are nearly at right angles to each other."""
    return unit_length(np, random.normal(size=(count, WIDTH)).astype(np.float32))


def around(random, centre, count, cosine):
    """Return unit vectors whose cosines with each other are about `cosine`."""
    return unit_length(np, cosine**0.5 * centre + (1 - cosine) ** 0.5 * directions(random, count))


def pictures(random, objects, distractors=None):
    """Return the descriptors and saliency of 4×4 tokens: one row of the object, and the rest a random background.

    A distractor takes two of the background's rows, and so is larger than the object.
    """
    rows = np.repeat(directions(random, len(objects))[:, None], 4, 1)
    rows[:, 0] = objects
    saliency = np.full((len(objects), 4, 4), 0.01, np.float32)
    saliency[:, 0] = 1
    if distractors is not None:
        rows[:, 1:3], saliency[:, 1:3] = distractors[:, None], 1
    classes = np.broadcast_to(np.float32([0.1, 0, 0]), (*rows.shape[:2], 3))  # The class is unknown.
    return np.repeat(unit_length(np, np.concatenate([rows, classes], 2))[:, :, None], 4, 2), saliency


def regions_of(random, objects, distractors=None):
    return find_regions(np, *pictures(random, objects, distractors))
