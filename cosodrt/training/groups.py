"""Groups without group labels: a handful of training objects that look alike, or are of one named kind."""

import math
from collections.abc import Iterable

import numpy as np
import torch
import torch.nn.functional as F
from numpy.random import Generator
from torch import Tensor

from cosodrt.models.coeg_dino.head import class_shares

_KEPT_TOKENS = 16
_LARGEST_GROUP = 16
_WIDEST_REACH = 0.02  # the share of all objects from which a loose group is drawn
_POWER_STEPS = 6
_CLUSTER_SIZE, _CLUSTER_ROUNDS = 40, 8
_SMALLEST_KIND = 4
HOLDS = 0.2
"""The share of an object from which it counts as holding a kind, as a rider's mask holds a bicycle."""


def embed(descriptors: Tensor, cover: Tensor) -> Tensor:
    """N×T×C unit descriptors and each of M objects' N×M×T share of the tokens to N×M×C unit embeddings."""
    return F.normalize(cover**2 @ descriptors, dim=2)


def sample_tokens(descriptors: Tensor, cover: Tensor) -> Tensor:
    """A few of each image's N×T×C descriptors, spread evenly over its object's N×T cover."""
    running = (cover + 1e-6).cumsum(1)
    marks = (torch.arange(_KEPT_TOKENS, device=cover.device) + 0.5) / _KEPT_TOKENS * running[:, -1:]
    return descriptors.take_along_dim(torch.searchsorted(running, marks).unsqueeze(2), 1)


def group_axes(rows: Tensor, weights: Tensor, rounds: int) -> Tensor:
    """The reweighted PCA of many groups at once, by power iteration.

    Where one object is clearly the commonest, as in training, it finds the axis of `runtime.pca.fit`.
    `rows` is groups×images×tokens×C, and `weights` has each token's saliency, which is 0 for padding.
    """
    flat, votes = rows.flatten(1, 2), weights
    axis = votes.flatten(1).unsqueeze(1) @ flat
    for _ in range(rounds):
        shares = (votes / votes.sum(2, keepdim=True).clamp(min=1e-3)).flatten(1).unsqueeze(1)
        for _ in range(_POWER_STEPS):
            axis = F.normalize((shares * (axis @ flat.mT)) @ flat, dim=2)
        votes = weights * (axis @ flat.mT).view(votes.shape).clamp(min=0) ** 2
    return axis.squeeze(1)


def draw(odds: Tensor, count: int, random: Generator) -> Tensor:
    """For each row of odds, `count` column numbers, with replacement. A row of zeros gives zeros."""
    running = odds.cumsum(1)
    marks = torch.from_numpy(random.random((len(odds), count))).to(running) * running[:, -1:]
    return torch.searchsorted(running, marks)


def log_uniform(random: Generator, low: float | np.ndarray, high: float | np.ndarray, count: int) -> np.ndarray:
    """Whole numbers from `low` to `high`, as likely in each octave."""
    return np.exp(random.uniform(np.log(low), np.log(high + 1), count)).astype(int).clip(low, high)


class Objects:
    """An embedding and a few tokens of each training picture's object."""

    def __init__(self, batches: Iterable[tuple[Tensor, Tensor]], rounds: int) -> None:
        """From N×T×C unit descriptors and their N×T cover. `rounds` is that of the runtime's PCA."""
        parts = [
            (embed(descriptors, cover.unsqueeze(1)).squeeze(1), sample_tokens(descriptors, cover).half())
            for descriptors, cover in batches
        ]
        self.embeddings, self.tokens = map(torch.cat, zip(*parts, strict=True))
        self.rounds = rounds
        self.clusters = self._cluster()
        """The centres of clusters of embeddings."""
        self._holds = (class_shares(self.embeddings) > HOLDS).T.float()
        """K×P: whether a picture's object is, or includes, a thing of a kind."""
        self.kind_sizes = self._holds.sum(1) * (self._holds.sum(1) >= _SMALLEST_KIND)
        """The pictures of each kind; 0 for kinds that make no group."""
        self.kind_sizes[0] = 0
        self.kind_centres = F.normalize(self._holds @ self.embeddings, dim=1)

    def _cluster(self) -> Tensor:
        centres = self.embeddings[::_CLUSTER_SIZE]
        for _ in range(_CLUSTER_ROUNDS):
            nearest = F.one_hot((self.embeddings @ centres.T).argmax(1), len(centres))
            centres = F.normalize(nearest.T.float() @ self.embeddings, dim=1)
        return centres

    def _nearest(self, embeddings: Tensor, ranks: np.ndarray) -> Tensor:
        """The objects at N×K ranks of likeness to N×C embeddings."""
        order = (embeddings @ self.embeddings.T).topk(int(ranks.max()) + 1).indices
        return order.gather(1, torch.from_numpy(ranks).to(order.device))

    def _look_alikes(self, tokens: Tensor, strangers: np.ndarray, random: Generator) -> Tensor:
        """They gather around an object that is like some part of this one, such as the horse under a rider;
        for a stranger, around a more distant object."""
        count, total = len(tokens), len(self.embeddings)
        part = (tokens[:, random.integers(_KEPT_TOKENS), None] @ tokens.mT).clamp(min=0)
        near = embed(tokens, part).squeeze(1)
        reach = log_uniform(random, min(4, total), min(total, max(4, math.ceil(_WIDEST_REACH * total))), count)
        far = log_uniform(random, reach, np.maximum(reach, total // 4), count)
        ranks = np.where(strangers, far - 1, random.integers(reach))
        centres = self.embeddings[self._nearest(near, ranks[:, None]).squeeze(1)]
        return self._nearest(centres, random.integers(reach[:, None], size=(count, _LARGEST_GROUP - 1)))

    def draw_axes(self, tokens: Tensor, kinds: Tensor, strangers: np.ndarray, random: Generator) -> Tensor:
        """The axis of a random group for each of N objects, given by their sampled tokens.

        The group holds things of the given kind or, for kind 0, look-alikes. As at run time, the object is in its
        group, even if it is a stranger there.
        """
        count, named = len(tokens), kinds[:, None] > 0
        of_kind = draw(self._holds[kinds], _LARGEST_GROUP - 1, random)
        members = torch.where(named, of_kind, self._look_alikes(tokens, strangers, random))
        rows = torch.cat([tokens.unsqueeze(1), self.tokens[members]], 1)
        sizes = np.where(strangers, _LARGEST_GROUP, log_uniform(random, 2, 4 * _LARGEST_GROUP, count))
        present = torch.from_numpy(np.arange(_LARGEST_GROUP) < sizes[:, None]).to(rows)
        fitting = class_shares(rows).take_along_dim(kinds.view(-1, 1, 1, 1), 3).squeeze(3)
        return group_axes(rows, present.unsqueeze(2) * torch.where(named.unsqueeze(2), fitting + 0.1, 1), self.rounds)
