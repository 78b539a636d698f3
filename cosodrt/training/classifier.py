"""Teaching the head's namer from boxes. A box says only that some of the tokens inside it are of its kind."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.random import Generator
from torch import Tensor, nn

from cosodrt.models.coeg_dino.head import CLASSES, GroupHead
from cosodrt.training.boxes import Boxes

BATCH = 16
_PASSES, _LEAST_STEPS = 8, 150
_RATE = 3e-3
_SAMPLED = 3  # one token in so many counts in a step
_SURE = 0.9  # a box with a lower score allows its kind, but does not demand it
_FILLED = 0.45  # the share of a box that is taken to be its object
_SALIENT_FIRST = 3  # added to a salient token's log-probability when that share is chosen
_STRAY = 6  # the weight of naming a kind outside its boxes


class Examples(NamedTuple):
    """N images of T tokens."""

    seen: Tensor
    """N×T×C: the namer's input."""
    places: Tensor
    """N×T×2 rows and columns, as shares of the image."""
    salient: Tensor
    """N×T."""
    boxes: Tensor
    """N×B×6 `Boxes`, padded with zeros."""


def kind_weights(boxes: Iterable[Boxes]) -> Tensor:
    """A box of a rare kind counts for more. On average, a box counts 1."""
    table = np.concatenate(list(boxes))
    counts = np.bincount(table[table[:, 1] >= _SURE, 0].astype(int), minlength=CLASSES) + 1e-6
    weights = 1 / np.sqrt(counts + 20)
    return torch.from_numpy(weights * counts.sum() / (weights @ counts)).float()


def padded(boxes: Sequence[Boxes]) -> Tensor:
    return nn.utils.rnn.pad_sequence([torch.from_numpy(each) for each in boxes], batch_first=True)


def box_loss(logits: Tensor, examples: Examples, weights: Tensor) -> Tensor:
    """One value for each image, from N×T×K logits."""
    log_kinds, places, boxes = logits.float().log_softmax(2), examples.places[:, None], examples.boxes[:, :, None]
    kinds = boxes[..., 0].long()
    inside = ((places > boxes[..., 2:4]) & (places < boxes[..., 4:])).all(3)
    allowed = inside.mT.float() @ F.one_hot(kinds.squeeze(2), CLASSES).float() > 0
    allowed[..., 0] = True
    stray = -log_kinds.masked_fill(~allowed, -math.inf).logsumexp(2).mean(1)

    inside &= boxes[..., 1] >= _SURE
    own = log_kinds.mT.take_along_dim(kinds, 1)
    merit = (own.detach() + _SALIENT_FIRST * examples.salient[:, None]).masked_fill(~inside, -math.inf)
    counts = (_FILLED * inside.sum(2, keepdim=True)).ceil()
    chosen = merit.argsort(dim=2, descending=True, stable=True).argsort(2) < counts
    # A large box counts for more than a small one, but not by its area.
    missed = -weights[kinds] * own * chosen / (counts * own.shape[2]).sqrt().clamp(min=1)
    return _STRAY * stray + missed.sum((1, 2))


def steps_for(images: int) -> int:
    return max(_LEAST_STEPS, _PASSES * math.ceil(images / BATCH))


def teach(
    head: GroupHead,
    batches: Iterable[Examples],
    steps: int,
    weights: Tensor,
    random: Generator,
    advance: Callable[[float], None],
) -> None:
    """The namer forgets what it knew, and learns from `steps` batches."""
    for layer in head.classifier:
        if isinstance(layer, nn.Linear):
            layer.reset_parameters()
    optimiser = torch.optim.AdamW(
        head.classifier.requires_grad_(True).parameters(), _RATE, weight_decay=0.1, fused=True
    )
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, _RATE, steps, pct_start=0.05, cycle_momentum=False)
    for *per_token, boxes in batches:
        some = random.permutation(per_token[0].shape[1])[::_SAMPLED].tolist()
        seen, places, salient = (tensor[:, some] for tensor in per_token)
        box_loss(head.classifier(seen), Examples(seen, places, salient, boxes), weights).mean().backward()
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
        advance(1)
    head.classifier.requires_grad_(False)
