"""Random groups for a training set that has no group labels.

A group is a handful of training objects that look alike, or that the classifier puts in one class. Only the group's
axis is needed, so each object is reduced to an embedding and a few descriptors.
"""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.random import Generator
from torch import Tensor

from cosodrt.bundle.manifest import Grouping
from cosodrt.export import torch_arrays
from cosodrt.models.coeg_dino.head import class_shares
from cosodrt.runtime import pca

CONTAINS_CLASS = 0.2
"""An object contains a class if that class has more than this share of it, as a bicycle has of a cyclist's mask."""

_DESCRIPTORS_PER_OBJECT = 16
_LARGEST_GROUP = 16
_LARGEST_NEIGHBOURHOOD = 0.02
"""The members of the loosest groups are drawn from this share of all objects, nearest to the group's centre."""
_ROUNDS, _POWER_ITERATIONS = 3, 6
_OBJECTS_PER_CLUSTER = 40
_CLUSTER_ITERATIONS = 8
_SMALLEST_CLASS = 4
"""No group is drawn from a class with fewer objects than this."""


def embed(descriptors: Tensor, coverage: Tensor) -> Tensor:
    """Summarise objects by the mean of their descriptors.

    Args:
        descriptors: The N×T×C unit descriptors of N images.
        coverage: The N×M×T share of each token that each of an image's M objects covers.

    Returns:
        The N×M×C embeddings, at unit length.
    """
    return F.normalize(coverage**2 @ descriptors, dim=2)


def pick_descriptors(descriptors: Tensor, coverage: Tensor) -> Tensor:
    """Return a few of each image's N×T×C descriptors, spread evenly over the object whose N×T coverage is given."""
    cumulative = (coverage + 1e-6).cumsum(1)
    quantiles = (torch.arange(_DESCRIPTORS_PER_OBJECT, device=coverage.device) + 0.5) / _DESCRIPTORS_PER_OBJECT
    return descriptors.take_along_dim(torch.searchsorted(cumulative, quantiles * cumulative[:, -1:]).unsqueeze(2), 1)


def group_axes(descriptors: Tensor, saliency: Tensor, rounds: int = _ROUNDS) -> Tensor:
    """Run the runtime's reweighted PCA on many groups at once.

    Every step of training needs hundreds of axes, so a few power iterations take the place of the exact eigenvector,
    and there are no parts and no rounds of consensus. Where one object is clearly the commonest, the axis is that of
    `pca.fit`.

    Args:
        descriptors: The G×N×T×C unit descriptors of G groups of N images.
        saliency: The G×N×T weights of the descriptors. Images that only pad a group have weights of 0.
        rounds: How often the axis is found. In between, the descriptors are reweighted by their agreement with it.

    Returns:
        The G×C axes, at unit length.
    """
    settings = Grouping("head", centre=False, rounds=rounds - 1, consensus=0)

    def axis_of(group: Tensor, weights: Tensor) -> Tensor:
        axis = weights.flatten() @ group.flatten(0, 1)

        def by_power_iteration(_: Any, weighted: pca.Weighted, __: Tensor | None) -> Tensor:
            nonlocal axis  # Each round starts from the axis of the round before.
            rows, votes = (part.flatten(0, 1) for part in next(iter(weighted)))
            for _ in range(_POWER_ITERATIONS):
                axis = F.normalize((votes * (axis @ rows.T)) @ rows, dim=0)
            return axis

        chunk = group.unsqueeze(1), weights.unsqueeze(1)  # An image's descriptors are a grid with one row.
        return pca.find_direction(torch_arrays, lambda: [chunk], settings, by_power_iteration, floor=0)

    return torch.vmap(axis_of)(descriptors, saliency)


def weighted_choice(weights: Tensor, count: int, random: Generator) -> Tensor:
    """Draw `count` column indices for each row of `weights`, with replacement. A row of zeros gives index 0."""
    cumulative = weights.cumsum(1)
    draws = torch.from_numpy(random.random((len(weights), count))).to(cumulative) * cumulative[:, -1:]
    return torch.searchsorted(cumulative, draws)


def _log_uniform(random: Generator, low: float | np.ndarray, high: float | np.ndarray, count: int) -> np.ndarray:
    """Draw `count` whole numbers from `low` to `high`, whose logarithms are spread evenly."""
    return np.exp(random.uniform(np.log(low), np.log(high + 1), count)).astype(int).clip(low, high)


class ObjectBank:
    """The salient object of every sample in a set, from which groups are drawn.

    Args:
        batches: For N samples at a time, their N×T×C unit descriptors and the N×T coverage of their masks.
    """

    def __init__(self, batches: Iterable[tuple[Tensor, Tensor]]) -> None:
        parts = [
            (embed(descriptors, coverage.unsqueeze(1)).squeeze(1), pick_descriptors(descriptors, coverage).half())
            for descriptors, coverage in batches
        ]
        self.embeddings, self.descriptors = map(torch.cat, zip(*parts, strict=True))
        self.cluster_centres = self._cluster()
        self._contains = (class_shares(self.embeddings) > CONTAINS_CLASS).T.float()
        """A row for each class, which is 1 for the objects that contain that class."""
        self.class_sizes = self._contains.sum(1) * (self._contains.sum(1) >= _SMALLEST_CLASS)
        """The number of objects of each class, or 0 for a class from which no group is drawn."""
        self.class_sizes[0] = 0
        self.class_centres = F.normalize(self._contains @ self.embeddings, dim=1)

    def _cluster(self) -> Tensor:
        """Return the centres that spherical k-means finds among the embeddings."""
        centres = self.embeddings[::_OBJECTS_PER_CLUSTER]
        for _ in range(_CLUSTER_ITERATIONS):
            nearest = F.one_hot((self.embeddings @ centres.T).argmax(1), len(centres))
            centres = F.normalize(nearest.T.float() @ self.embeddings, dim=1)
        return centres

    def _neighbours(self, embeddings: Tensor, ranks: np.ndarray) -> Tensor:
        """Return the indices of the objects at N×K ranks of similarity to N×C embeddings. Rank 0 is the nearest."""
        order = (embeddings @ self.embeddings.T).topk(int(ranks.max()) + 1).indices
        return order.gather(1, torch.from_numpy(ranks).to(order.device))

    def _draw_similar(self, descriptors: Tensor, is_distractor: np.ndarray, random: Generator) -> Tensor:
        """Return, for each of N objects, the indices of the other members of a group that is formed by similarity.

        The members are neighbours of one central object. That object resembles a random part of the given one, such as
        the horse under a rider. For a distractor, a more distant object is the centre.
        """
        count, total = len(descriptors), len(self.embeddings)
        part = (descriptors[:, random.integers(_DESCRIPTORS_PER_OBJECT), None] @ descriptors.mT).clamp(min=0)
        part_embeddings = embed(descriptors, part).squeeze(1)
        largest = min(total, max(4, math.ceil(_LARGEST_NEIGHBOURHOOD * total)))
        neighbourhoods = _log_uniform(random, min(4, total), largest, count)
        distant = _log_uniform(random, neighbourhoods, np.maximum(neighbourhoods, total // 4), count)
        ranks = np.where(is_distractor, distant - 1, random.integers(neighbourhoods))
        centres = self.embeddings[self._neighbours(part_embeddings, ranks[:, None]).squeeze(1)]
        return self._neighbours(centres, random.integers(neighbourhoods[:, None], size=(count, _LARGEST_GROUP - 1)))

    def draw_axes(self, descriptors: Tensor, classes: Tensor, is_distractor: np.ndarray, random: Generator) -> Tensor:
        """Put each of N objects in a random group. As at run time, even a distractor takes part in its group's PCA.

        Some groups hold the object alone, and so give the axis that a user's mask of one photograph gives.

        Args:
            descriptors: The objects' descriptors, from `pick_descriptors`.
            classes: The class of each group's other members. With class 0, they are chosen by similarity.
            is_distractor: For each object, whether its group should be one of other objects.
            random: Chooses the members and the sizes of the groups.

        Returns:
            The N×C axes of the groups.
        """
        count, by_class = len(descriptors), classes[:, None] > 0
        of_class = weighted_choice(self._contains[classes], _LARGEST_GROUP - 1, random)
        members = torch.where(by_class, of_class, self._draw_similar(descriptors, is_distractor, random))
        grouped = torch.cat([descriptors.unsqueeze(1), self.descriptors[members]], 1)
        sizes = np.where(is_distractor, _LARGEST_GROUP, _log_uniform(random, 1, 6 * _LARGEST_GROUP, count))
        present = torch.from_numpy(np.arange(_LARGEST_GROUP) < sizes[:, None]).to(grouped)
        class_share = class_shares(grouped).take_along_dim(classes.view(-1, 1, 1, 1), 3).squeeze(3)
        saliency = present.unsqueeze(2) * torch.where(by_class.unsqueeze(2), class_share + 0.1, 1)
        return group_axes(grouped, saliency)
