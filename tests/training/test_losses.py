"""The losses follow their definitions, and the axes of training groups equal the runtime's."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from cosodrt.bundle.manifest import Grouping
from cosodrt.models import registry
from cosodrt.runtime import pca
from cosodrt.training import groups, losses


@given(arrays(np.uint8, (6, 7), elements=st.sampled_from([0, 128, 129, 255])))
def test_edges_are_where_the_binary_masks_gradient_is_not_zero(mask):
    expected = np.any(np.gradient((mask > 128).astype(float)), axis=0)
    np.testing.assert_array_equal(losses.edges(torch.from_numpy(mask)[None] / 255)[0], expected)


def test_the_edge_loss_balances_edge_pixels_against_the_rest():
    mask = torch.zeros(1, 4, 10)
    mask[..., 5:] = 1
    edge, rest = 8, 32
    expected = math.log(2) * (edge * rest + 1.1 * rest * edge) / (edge + rest)
    assert losses.edge_loss(torch.zeros_like(mask), mask).item() == pytest.approx(expected)


def test_the_region_loss_wants_the_target_and_ignores_uncertain_pixels():
    target = torch.zeros(2, 16, 16)
    target[0, 4:9, 4:9] = 1
    logit, certainty = 60 * target - 30, torch.ones_like(target)
    assert losses.region_loss(logit, target).max() < 1e-4
    logit[:, 12:], certainty[:, 12:] = 3, 0
    assert losses.region_loss(logit, target).min() > 1
    assert losses.region_loss(logit, target, certainty).max() < 1e-4


def test_a_thin_gap_costs_more_than_as_many_pixels_far_away():
    target = torch.zeros(2, 96, 96)
    target[:, 8:56, 8:56], target[:, 16:48, 31:33] = 1, 0
    logit = 20 * target - 10
    logit[0, 16:48, 31:33] = logit[1, 16:48, 80:82] = 10
    filled, far = losses.region_loss(logit, target)
    assert filled > 4 * far


@given(st.integers(0, 2**32), st.integers(2, 8))
def test_a_training_groups_axis_is_the_runtimes(seed, size):
    generator = torch.Generator().manual_seed(seed)
    objects = torch.randn(2, 64, generator=generator)
    rows = F.normalize(objects[[0] * 11 + [1] * 5] + torch.randn(8, 16, 64, generator=generator), dim=2)
    members = rows[:size].numpy().reshape(size, 4, 4, 64), np.ones((size, 4, 4), np.float32)
    without_parts = pca.fit(np, lambda: [members], Grouping("head", centre=False, rounds=3, consensus=2)).direction
    members[1].reshape(size, 16)[:, 11:] = 0  # For a fit with parts, an object in all images is as common as any.
    with_parts = pca.fit(np, lambda: [members], registry.find("coeg-dino").grouping).direction
    found = groups.group_axes(rows[None], (torch.arange(8) < size).float()[None, :, None].expand(1, 8, 16))[0]
    assert found.numpy() @ without_parts > 0.999
    assert found.numpy() @ with_parts > 0.98  # Parts weight the descriptors of the same object a little differently.
