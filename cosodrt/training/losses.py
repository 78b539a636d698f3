"""Losses on N×H×W logits, with targets from 0 to 1. Each gives one FP32 value for each image."""

import torch
import torch.nn.functional as F
from torch import Tensor

from cosodrt.masks import FOREGROUND_ABOVE

_INTRICATE_GAIN = 5
_FALSE_MARK = 2.5  # against 1 for a missed pixel
_SPARE = 0.3  # of an image without an object; the larger, the less a mark there costs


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


def _intricacy(target: Tensor) -> Tensor:
    """How much each pixel differs from its surroundings: near 1 in thin parts and small gaps, ½ on a plain edge."""
    coarse = F.avg_pool2d(target.unsqueeze(1), 4, ceil_mode=True)
    around = F.avg_pool2d(F.pad(coarse, (2, 2, 2, 2), mode="replicate"), 5, 1)
    return (target - F.interpolate(around, target.shape[1:], mode="bilinear").squeeze(1)).abs()


def region_loss(logit: Tensor, target: Tensor, known: Tensor | None = None) -> Tensor:
    """Mean cross-entropy plus soft IoU, in which intricate parts count more (Wei et al., F³Net, 2020).

    Pixels count as far as they are `known`. An image without an object has no IoU, so its marked area counts instead.
    """
    weight = 1 + _INTRICATE_GAIN * _intricacy(target)
    weight = weight if known is None else weight * known
    marked, wanted = logit.float().sigmoid() * weight, (target * weight).sum((1, 2))
    both = (marked * target).sum((1, 2))
    either = wanted + _FALSE_MARK * (marked.sum((1, 2)) - both)
    pixels = target[0].numel()
    slack = torch.where(wanted < 1, _SPARE * pixels, 1)
    return summed_entropy(logit, target, weight) / pixels + 1 - (both + slack) / (either + slack)
