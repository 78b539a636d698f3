import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from cosodrt.passes.integer_weights import integer_weights


@given(st.integers(0, 2**32), st.sampled_from([0, 1e-6, 1, 1e4]), st.floats(-3, 3))
def test_no_pair_of_rows_can_saturate_and_the_error_is_half_a_step(seed, spread, offset):
    matrix = (spread * (offset + np.random.default_rng(seed).standard_t(3, (16, 40)))).astype(np.float32)
    integers, scales = integer_weights(matrix)
    pairs = integers.astype(int).reshape(8, 2, 40)
    assert 255 * max(pairs.clip(0).sum(1).max(), (-pairs).clip(0).sum(1).max()) < 2**15
    assert (np.abs(integers * scales - matrix) <= 0.5001 * scales).all()


def test_a_lone_weight_keeps_all_of_its_levels():
    assert integer_weights(np.float32([[3, 3], [0, -3]]))[0].tolist() == [[127, 127], [0, -127]]
