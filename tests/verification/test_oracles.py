import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from cosodrt.bundle.manifest import Grouping
from cosodrt.bundle.noise_probe import noise
from cosodrt.runtime.devices.cpu import CpuDevice
from cosodrt.verification import oracles
from cosodrt.verification.preprocessing import resize_error

sizes = st.tuples(st.integers(1, 40), st.integers(1, 40))


@given(sizes, sizes)
def test_downscaling_is_the_mean_over_a_common_grid(old, new):
    frame = noise(old)
    fine = frame.repeat(new[0], 0).repeat(new[1], 1).reshape(new[0], old[0], new[1], old[1], 3)
    assert np.abs(oracles.downscale(frame, new) - fine.mean((1, 3))).max() <= 0.5 + 1e-9


@given(st.tuples(st.integers(1, 700), st.integers(1, 700)), st.tuples(st.integers(32, 300), st.integers(32, 300)))
def test_a_correct_resize_is_within_one_level_at_any_size(old, new):
    frame = noise(old)
    assert resize_error(CpuDevice(), frame, oracles.downscale(frame, new)) <= 1


def test_the_axis_points_at_the_commonest_salient_descriptor():
    descriptors = -np.eye(4, dtype=np.float32)[[[[0, 1, 3]], [[0, 2, 3]], [[0, 0, 3]]]]
    saliency = np.tile(np.array([1, 1, 0], np.float32), (3, 1, 1))
    settings = Grouping("head", centre=False, rounds=3, consensus=2)
    axis = oracles.principal_axis(lambda: [(descriptors, saliency)], settings)
    assert axis.direction.tolist() == [-1, 0, 0, 0]
    assert oracles.cosines(descriptors[0], axis).tolist() == [[1, 0, 0]]
    assert not oracles.principal_axis(lambda: [(descriptors, 0 * saliency)], settings).direction.any()
