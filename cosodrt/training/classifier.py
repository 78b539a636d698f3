"""Training of the classifier in the head of `coeg-dino`, from bounding boxes.

A box is a weak label for tokens. It says that some of the tokens inside it belong to its class, but not which ones.
"""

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
"""The number of images in one step."""

_EPOCHS = 8
_MIN_STEPS = 150
_LEARNING_RATE = 3e-3
_TOKEN_STRIDE = 3
"""Each step uses one token in this many, chosen at random."""
_CONFIDENT_SCORE = 0.9
"""A box with a lower score allows its class inside it, but does not demand it."""
_OBJECT_SHARE = 0.45
"""The share of a box's tokens that are assumed to show its object."""
_SALIENCY_BONUS = 3
"""This is added to a salient token's log-probability when the tokens that show a box's object are chosen."""
_FALSE_POSITIVE_WEIGHT = 6
"""The weight of predicting a class outside its boxes, relative to missing it inside them."""


class BoxBatch(NamedTuple):
    """The tokens and boxes of N images, each of which has T tokens."""

    inputs: Tensor
    """The classifier's N×T×C input."""
    positions: Tensor
    """The N×T×2 rows and columns of the tokens, as shares of the image's height and width."""
    coverage: Tensor
    """The N×T share of each token that the image's mask covers."""
    boxes: Tensor
    """The N×B×6 boxes, from `pad_boxes`."""


def class_weights(boxes: Iterable[Boxes]) -> Tensor:
    """Return a loss weight for each class, given all images' boxes. Rare classes weigh more, and boxes average 1."""
    table = np.concatenate(list(boxes))
    counts = np.bincount(table[table[:, 1] >= _CONFIDENT_SCORE, 0].astype(int), minlength=CLASSES) + 1e-6
    weights = 1 / np.sqrt(counts + 20)
    return torch.from_numpy(weights * counts.sum() / (weights @ counts)).float()


def pad_boxes(boxes: Sequence[Boxes]) -> Tensor:
    """Stack the boxes of N images into an N×B×6 tensor, padded with rows of zeros."""
    return nn.utils.rnn.pad_sequence([torch.from_numpy(each) for each in boxes], batch_first=True)


def box_loss(logits: Tensor, batch: BoxBatch, weights: Tensor) -> Tensor:
    """Penalise a class that is predicted outside its boxes, or is missing from the likeliest tokens inside them.

    Args:
        logits: The classifier's N×T×K output.
        batch: The tokens that it was given, with their images' boxes.
        weights: The K weights from `class_weights`.

    Returns:
        One loss for each image.
    """
    log_probabilities, positions, boxes = (
        logits.float().log_softmax(2),
        batch.positions[:, None],
        batch.boxes[:, :, None],
    )
    classes = boxes[..., 0].long()
    inside = ((positions > boxes[..., 2:4]) & (positions < boxes[..., 4:])).all(3)
    allowed = inside.mT.float() @ F.one_hot(classes.squeeze(2), CLASSES).float() > 0
    allowed[..., 0] = True
    false_positives = -log_probabilities.masked_fill(~allowed, -math.inf).logsumexp(2).mean(1)

    inside &= boxes[..., 1] >= _CONFIDENT_SCORE
    of_box_class = log_probabilities.mT.take_along_dim(classes, 1)
    priority = (of_box_class.detach() + _SALIENCY_BONUS * batch.coverage[:, None]).masked_fill(~inside, -math.inf)
    counts = (_OBJECT_SHARE * inside.sum(2, keepdim=True)).ceil()
    chosen = priority.argsort(dim=2, descending=True, stable=True).argsort(2) < counts
    # A box weighs as much as the square root of its area, so that large boxes do not drown out small ones.
    misses = -weights[classes] * of_box_class * chosen / (counts * of_box_class.shape[2]).sqrt().clamp(min=1)
    return _FALSE_POSITIVE_WEIGHT * false_positives + misses.sum((1, 2))


def step_count(images: int) -> int:
    """Return the number of steps for which the classifier is trained on this many labelled images."""
    return max(_MIN_STEPS, _EPOCHS * math.ceil(images / BATCH))


def fit(
    head: GroupHead,
    batches: Iterable[BoxBatch],
    steps: int,
    weights: Tensor,
    random: Generator,
    advance: Callable[[float], None],
) -> None:
    """Reset the head's classifier, train it, and freeze it.

    Args:
        head: The head, which is changed in place.
        batches: One batch for each step.
        steps: The number of batches.
        weights: The weights from `class_weights`.
        random: Chooses the tokens that each step uses.
        advance: Is called with 1 after each step.
    """
    for layer in head.classifier:
        if isinstance(layer, nn.Linear):
            layer.reset_parameters()
    parameters = head.classifier.requires_grad_(True).parameters()
    optimiser = torch.optim.AdamW(parameters, _LEARNING_RATE, weight_decay=0.1, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimiser, _LEARNING_RATE, steps, pct_start=0.05, cycle_momentum=False
    )
    for *per_token, boxes in batches:
        chosen = random.permutation(per_token[0].shape[1])[::_TOKEN_STRIDE].tolist()
        inputs, positions, coverage = (tensor[:, chosen] for tensor in per_token)
        box_loss(head.classifier(inputs), BoxBatch(inputs, positions, coverage, boxes), weights).mean().backward()
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
        advance(1)
    head.classifier.requires_grad_(False)
