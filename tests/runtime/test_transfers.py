from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from cosodrt.runtime.selection import open_gpu
from cosodrt.runtime.transfers import Layout, copy_each

mixed = st.lists(arrays(st.sampled_from(["u1", "?", "i4", "f4"]), array_shapes(min_dims=0, max_side=9)), min_size=1)


@given(mixed)
def test_arrays_share_a_block_without_overlap(given_arrays):
    layout = Layout(sources := [array.T for array in given_arrays])
    block = np.zeros(layout.nbytes, np.uint8)
    with ThreadPoolExecutor(1) as helpers:
        copy_each(layout.views(block), sources, helpers)
    for view, source in zip(layout.views(block), sources, strict=True):
        assert (view.ctypes.data - block.ctypes.data) % 256 == 0
        np.testing.assert_array_equal(view, source, strict=True)


def test_large_copies_are_shared_out_and_all_done():
    sources = [np.full((700, 1000), index, np.uint8)[::-1] for index in range(1, 10)]
    targets = [np.zeros_like(source) for source in sources]
    with ThreadPoolExecutor(3) as helpers:
        copy_each(targets, sources, helpers)
        assert np.array_equal(targets, sources)


@pytest.mark.gpu
def test_uploads_and_fetches_in_flight_keep_their_own_bytes():
    device, fetches = open_gpu(0), []
    with device.working():
        for index in range(40):
            frames = [np.full((1000, 1000 + index), index, np.uint8), device.xp.full(3, index)]
            with device.uploaded(frames) as (large, small):
                fetches.append(device.fetch({"large": large + 1, "small": small[0], "host": index}))
    for index, collect in enumerate(fetches):
        found = collect()
        assert (found["large"] == index + 1).all() and found["small"] == found["host"] == index
