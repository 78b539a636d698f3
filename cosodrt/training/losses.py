"""Losses for N×H×W logits and targets from 0 to 1. Each loss returns one FP32 value for each image."""

import torch
import torch.nn.functional as F
from torch import Tensor

from cosodrt.masks import FOREGROUND_ABOVE

_DETAIL_WEIGHT = 5
"""A pixel's weight is 1, plus this many times its difference from its surroundings in the target."""
_FALSE_POSITIVE_WEIGHT = 2.5
"""The cost of a falsely marked pixel in the IoU, where a missed pixel costs 1."""
_EMPTY_SMOOTHING = 0.3
"""The IoU's smoothing term for an empty target, as a share of the image. The larger it is, the less a mark costs."""


def binary(mask: Tensor) -> Tensor:
    """Return 1 where a mask from 0 to 1 is foreground, by the same threshold as in evaluation, and 0 elsewhere."""
    return (mask > (FOREGROUND_ABOVE + 0.5) / 255).float()


def summed_cross_entropy(logit: Tensor, target: Tensor, weight: Tensor | None = None) -> Tensor:
    """Return the binary cross-entropy, summed over each image's pixels, which `weight` can weight."""
    return F.binary_cross_entropy_with_logits(logit.float(), target, weight, reduction="none").sum((1, 2))


def edges(mask: Tensor) -> Tensor:
    """Return where the central difference of the binary mask is not zero, which is a band about two pixels wide."""
    padded = F.pad(binary(mask), (1, 1, 1, 1), mode="replicate")
    return (padded[:, 2:, 1:-1] != padded[:, :-2, 1:-1]) | (padded[:, 1:-1, 2:] != padded[:, 1:-1, :-2])


def edge_loss(logit: Tensor, mask: Tensor) -> Tensor:
    """Return EGNet's edge loss, in which the mask's few edge pixels weigh about as much as all the others."""
    edge = edges(mask)
    share = edge.float().mean((1, 2), keepdim=True)
    return summed_cross_entropy(logit, edge.float(), torch.where(edge, 1 - share, 1.1 * share))


def _local_contrast(target: Tensor) -> Tensor:
    """Return how much each pixel differs from its surroundings: nearly 1 in thin parts and gaps, and ½ on an edge."""
    coarse = F.avg_pool2d(target.unsqueeze(1), 4, ceil_mode=True)
    around = F.avg_pool2d(F.pad(coarse, (2, 2, 2, 2), mode="replicate"), 5, 1)
    return (target - F.interpolate(around, target.shape[1:], mode="bilinear").squeeze(1)).abs()


def region_loss(logit: Tensor, target: Tensor, certainty: Tensor | None = None) -> Tensor:
    """Add the mean cross-entropy and a soft IoU loss, with more weight on fine detail (Wei et al., F³Net, 2020).

    An empty target has no IoU, so the area that is marked in it is penalised instead.

    Args:
        logit: The predicted logits.
        target: The maps that they should give.
        certainty: The weight of each pixel, from 0 to 1. By default, all pixels count fully.

    Returns:
        One loss for each image.
    """
    weight = 1 + _DETAIL_WEIGHT * _local_contrast(target)
    weight = weight if certainty is None else weight * certainty
    predicted, target_area = logit.float().sigmoid() * weight, (target * weight).sum((1, 2))
    intersection = (predicted * target).sum((1, 2))
    union = target_area + _FALSE_POSITIVE_WEIGHT * (predicted.sum((1, 2)) - intersection)
    pixels = target[0].numel()
    smoothing = torch.where(target_area < 1, _EMPTY_SMOOTHING * pixels, 1)
    return summed_cross_entropy(logit, target, weight) / pixels + 1 - (intersection + smoothing) / (union + smoothing)
