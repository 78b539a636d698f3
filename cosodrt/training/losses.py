"""Losses on N×H×W logits, with targets from 0 to 1. Each gives one FP32 value for each image."""

import torch
import torch.nn.functional as F
from torch import Tensor

from cosodrt.masks import FOREGROUND_ABOVE

_EDGE_GAIN = 4


def binary(mask: Tensor) -> Tensor:
    return (mask > (FOREGROUND_ABOVE + 0.5) / 255).float()


def summed_entropy(logit: Tensor, target: Tensor, weight: Tensor | None = None) -> Tensor:
    return F.binary_cross_entropy_with_logits(logit.float(), target, weight, reduction="none").sum((1, 2))


def edges(mask: Tensor) -> Tensor:
    """Where the central difference of the binary mask is not zero: a band about two pixels wide."""
    padded = F.pad(binary(mask), (1, 1, 1, 1), mode="replicate")
    return (padded[:, 2:, 1:-1] != padded[:, :-2, 1:-1]) | (padded[:, 1:-1, 2:] != padded[:, 1:-1, :-2])


def edge_entropy(logit: Tensor, mask: Tensor) -> Tensor:
    """EGNet's edge loss, in which the few edge pixels weigh about as much as all the others."""
    edge = edges(mask)
    share = edge.float().mean((1, 2), keepdim=True)
    return summed_entropy(logit, edge.float(), torch.where(edge, 1 - share, 1.1 * share))


def region_loss(logit: Tensor, target: Tensor, known: Tensor | None = None) -> Tensor:
    """Mean cross-entropy, in which edges count more, plus soft IoU. Pixels count as far as they are `known`.

    An image without an object has no IoU, so the area that is marked in it counts instead.
    """
    known = torch.ones_like(target) if known is None else known
    weight = known * (1 + _EDGE_GAIN * edges(target))
    marked, wanted = logit.float().sigmoid() * known, target * known
    both = (marked * target).sum((1, 2))
    either = (marked + wanted).sum((1, 2)) - both
    pixels = target[0].numel()
    slack = torch.where(wanted.sum((1, 2)) < 1, 0.02 * pixels, 1)
    return summed_entropy(logit, target, weight) / pixels + 1 - (both + slack) / (either + slack)
