"""The runtime's steps before, between and after a model's networks, as a PyTorch module that can be traced."""

import functools
import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from cosodrt.bundle.contract import Role
from cosodrt.bundle.manifest import Method
from cosodrt.export import torch_arrays as xp
from cosodrt.runtime import arrays, pca, presence
from cosodrt.runtime.protocols import Axis
from cosodrt.runtime.rivals import gate_logits
from cosodrt.runtime.stages import LONE_ATTENTION

_TO_HEAD = Role.DESCRIPTORS, Role.ATTENTION, Role.DIRECTION


def _as_tensors(axis: Axis) -> Axis:
    return Axis(*(None if part is None else torch.tensor(np.float32(part)) for part in axis))


class Steps(nn.Module):
    """Everything in a standalone graph but the networks, whose outputs it takes as inputs of its own.

    `forward` takes the N×3×H×W image, and then the tensors with the roles in `takes`. It returns the tensors with the
    roles in `gives`, then the map and, in a model with a head, the presence.

    Args:
        method: A model of single images, or one with a head.
        roles: The role of every tensor of its networks.
        axis: The axis of a state, in NumPy arrays. Without one, the batch is the group.
        unwanted: The axes of the objects that the state avoids.
    """

    def __init__(
        self, method: Method, roles: Mapping[str, Role], axis: Axis | None, unwanted: Sequence[Axis] = ()
    ) -> None:
        super().__init__()
        self._method = method
        self._axis = axis and _as_tensors(axis)
        self._unwanted = list(map(_as_tensors, unwanted))
        self.takes, self.gives = [Role.PRIOR], [Role.IMAGE]
        if method.has_head:
            self.takes = [Role.DESCRIPTORS, Role.PROBE if Role.PROBE in roles.values() else Role.PRIOR, Role.LOGIT]
            self.gives += [role for role in _TO_HEAD if role in roles.values()]

    def forward(
        self, image: Tensor, first: Tensor, coarse: Tensor | None = None, logit: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        frames = (255 * image).permute(0, 2, 3, 1)
        if coarse is None or logit is None:
            return frames, arrays.sigmoid(xp, first)[:, None]

        descriptors, saliency = arrays.unit_length(xp, first), arrays.sigmoid(xp, coarse)
        if Role.PRIOR in self.takes:
            saliency = arrays.resample(saliency, (descriptors.shape[1], descriptors.shape[2]), xp)
        attention, direction, closeness = self._attend(descriptors, saliency)
        directions = direction.expand(image.shape[0], -1)
        given = dict(zip((Role.IMAGE, *_TO_HEAD), (frames, descriptors, attention, directions), strict=True))

        marks = arrays.sigmoid(xp, logit)
        if self._unwanted:
            best = functools.reduce(torch.maximum, (pca.attention(xp, descriptors, one) for one in self._unwanted))
            resample = functools.partial(arrays.resample, xp=xp)
            marks = marks * arrays.sigmoid(xp, gate_logits(xp, resample, marks, attention, best))
        marked, sure = (
            (marks >= (level + 0.5) / 255).float().sum((1, 2)) for level in (presence.MARKED_ABOVE, presence.SURE_ABOVE)
        )
        strength = presence.strength_of(marked + (presence.SURE_WEIGHT - 1) * sure, math.prod(self._method.size))
        return *(given[role] for role in self.gives), marks[:, None], presence.presence_of(xp, strength, closeness)

    def _attend(self, descriptors: Tensor, saliency: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the attention, the direction of the axis, and each image's closeness to it."""
        if (axis := self._axis) is not None:
            attention = pca.attention(xp, descriptors, axis)
            return attention, axis.direction, pca.closeness(xp, pca.similarity(xp, attention, saliency), axis.typical)

        settings = self._method.grouping
        assert settings is not None
        centre = pca.centre_of(xp, [(descriptors, saliency)]) if settings.centre else None
        centred = pca.centred(xp, descriptors, centre)
        direction = pca.find_direction(xp, lambda: [(centred, saliency)], settings)
        attention = pca.attention(xp, centred, Axis(direction, None, None, None))
        similarities = pca.similarity(xp, attention, saliency)
        closeness = pca.closeness(xp, similarities, pca.typical_of(similarities))
        # A lone image has no axis. Choosing by value, and not by a branch, keeps the graph free of control flow.
        is_group = torch.ones_like(similarities).sum() > 1
        return (
            torch.where(is_group, attention, LONE_ATTENTION * saliency),
            torch.where(is_group, direction, 0.0),
            torch.where(is_group, closeness, 1.0),
        )
