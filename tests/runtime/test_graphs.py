import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cosodrt.runtime.devices.cuda.graphs import padded_length
from cosodrt.runtime.devices.selection import open_gpu


@given(st.integers(1, 300), st.integers(0, 100))
def test_padding_fits_and_adds_under_half(count, spare):
    length = padded_length(count, count + spare)
    assert count <= length <= count + spare and length < 1.5 * count
    assert padded_length(length, count + spare) == length


def test_twenty_images_need_nine_graphs():
    assert {padded_length(count, 20) for count in range(1, 21)} == {1, 2, 3, 4, 6, 8, 12, 16, 20}


@pytest.mark.gpu
@pytest.mark.parametrize("waits", [False, True])
def test_work_is_done_once_a_call_even_if_it_cannot_be_recorded(waits, caplog):
    device = open_gpu(0)

    def work():
        device.xp.add(total, 1, out=total)
        if waits:
            device.xp.cuda.get_current_stream().synchronize()

    with device.working():
        total = device.xp.zeros(4, np.int32)
        for _ in range(5):
            device.replay("count", work)
        assert total.tolist() == [5] * 4
    assert device.graphs.replays == (0 if waits else 4)
    assert caplog.text.count("without a CUDA graph") == waits


@pytest.mark.gpu
def test_graphs_with_branches_share_an_arena_that_grows():
    device = open_gpu(0)

    def work(length):
        doubled = 2 * given[:length]
        with device.beside():
            plus_one = doubled + 1
        tripled = 3 * given[:length]
        device.join()
        return plus_one + tripled

    with device.working():
        given = device.buffer("given", (10**6,), "int32")
        for value, length in enumerate([10, 10, 10, 10**6, 10, 10**6, 10, 10**6]):
            given.fill(value)
            found = device.replay(length, lambda length=length: work(length))
            assert np.array_equal(found.get(), np.full(length, 5 * value + 1))
    assert device.graphs.replays == 6
