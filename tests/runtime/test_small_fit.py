"""The kernels' PCA against the matrix products' that they stand in for."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cosodrt.bundle.manifest import Grouping
from cosodrt.models.registry import MODELS
from cosodrt.runtime import pca
from cosodrt.runtime.arrays import unit_length
from tests.runtime.test_pca import DINO, PLAIN, WITHOUT_PARTS, group, two_kinds, worn

GATE = MODELS["coegnet"].grouping


def both(device, descriptors, saliency, grouping, chunk=100):
    def chunks(move):
        starts = range(0, len(descriptors), chunk)
        return lambda: [(move(descriptors[i : i + chunk]), move(saliency[i : i + chunk])) for i in starts]

    with device.working():
        found = device.operations.fit(chunks(device.xp.asarray), grouping)
        found = found._replace(**{name: device.download(v) for name, v in found._asdict().items() if v is not None})
    return found, pca.fit(np, chunks(np.asarray), grouping)


def assert_same(found, expected):
    assert np.abs(found.direction - expected.direction).max() < 1e-4
    assert abs(found.typical - expected.typical) < 1e-4
    assert bool(found.ambiguous) == bool(expected.ambiguous)


@settings(max_examples=8)
@given(st.integers(0, 2**31), st.integers(1, 7), st.integers(1, 7), st.sampled_from([DINO, WITHOUT_PARTS, GATE, PLAIN]))
def test_any_length_in_any_chunks_after_any_other(kernel_device, seed, count, chunk, grouping):
    objects = [(0,), (2, 0), (0, 1), (0, 3), (4, 0), (5,), (0, 6)][:count]
    assert_same(*both(kernel_device, *group(seed, objects)[:2], grouping, chunk))


@pytest.mark.parametrize("objects", [[(0,)] * 4 + [(1,)] * 4, [(0, 1)] * 8])
@pytest.mark.parametrize("centre", [False, True])
def test_a_near_tie_is_solved_and_ambiguous(kernel_device, objects, centre):
    found, expected = both(kernel_device, *group(0, objects)[:2], Grouping("gate", centre, 1, 1))
    assert abs(found.direction @ expected.direction) > 0.9999
    assert found.ambiguous and expected.ambiguous


@pytest.mark.parametrize("counts", [(4, 4), (6, 2), (1, 1)])
def test_a_blend_is_judged_alike(kernel_device, counts):
    assert_same(*both(kernel_device, *two_kinds(counts), DINO))


@pytest.mark.parametrize("grouping", [DINO, Grouping("head", centre=False, rounds=2, consensus=1, parts=5)])
def test_a_small_common_object_is_found_alike_over_several_tiles(kernel_device, grouping):
    descriptors, saliency, directions = worn(0)
    descriptors, saliency = np.tile(descriptors, (1, 3, 1, 1)), np.tile(saliency, (1, 3, 1))
    saliency[0] = 0
    found, expected = both(kernel_device, descriptors, saliency, grouping)
    assert_same(found, expected)
    assert found.direction @ directions[0] > 0.9


def test_unrelated_images_are_judged_alike(kernel_device):
    descriptors, saliency, directions = group(0, [(1,), (2,), (3,), (4,)])
    for shared, ambiguous in ((0.5, True), (0.9, False)):
        found, expected = both(
            kernel_device, unit_length(np, descriptors + np.float32(shared * directions[0])), saliency, DINO
        )
        assert bool(found.ambiguous) == bool(expected.ambiguous) == ambiguous


@pytest.mark.parametrize(("descriptor", "saliency"), [(0, 1), (0.25, 0), (0.25, 1)])
def test_degenerate_groups(kernel_device, descriptor, saliency):
    arrays = np.full((3, 4, 4, 16), descriptor, np.float32), np.full((3, 4, 4), saliency, np.float32)
    assert_same(*both(kernel_device, *arrays, DINO))


def test_an_axis_outlives_the_next_fit_and_is_the_same_each_time(kernel_device):
    def fit(seed):
        return kernel_device.operations.fit(
            lambda: [tuple(map(kernel_device.xp.asarray, group(seed, [(0,)] * 2)[:2]))], DINO
        )

    with kernel_device.working():
        first, other, again = (kernel_device.download(axis.direction) for axis in [fit(0), fit(1), fit(0)])
    assert np.array_equal(first, again) and abs(first @ other) < 0.9


@pytest.mark.parametrize("most_bytes", [1, 1 << 20], ids=["products", "kernels"])
def test_a_group_of_many_images_on_either_path(kernel_device, monkeypatch, most_bytes):
    monkeypatch.setattr("cosodrt.runtime.devices.cuda.kernels.operations._MOST_FIT_BYTES", most_bytes)
    assert_same(*both(kernel_device, *group(0, [(0, 1 + index % 9) for index in range(260)])[:2], PLAIN, 100))
