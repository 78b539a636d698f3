import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cosodrt.runtime.graphs import Replay, padded_length
from cosodrt.runtime.selection import open_gpu


@given(st.integers(1, 300), st.integers(0, 100))
def test_padding_fits_and_adds_under_half(count, spare):
    length = padded_length(count, count + spare)
    assert count <= length <= count + spare and length < 1.5 * count
    assert padded_length(length, count + spare) == length


def test_twenty_images_need_nine_graphs():
    assert {padded_length(count, 20) for count in range(1, 21)} == {1, 2, 3, 4, 6, 8, 12, 16, 20}


@pytest.mark.gpu
@pytest.mark.parametrize("synchronises", [False, True])
def test_a_replay_does_its_work_once_a_call_even_if_it_cannot_be_recorded(synchronises):
    device = open_gpu(0)

    def queue():
        device.xp.add(total, 1, out=total)
        if synchronises:
            device.xp.cuda.get_current_stream().synchronize()

    with device.working():
        total, replay = device.xp.zeros(4, np.int32), Replay(device.xp, queue, lambda: True)
        for _ in range(5):
            replay()
        assert total.tolist() == [5] * 4
    assert (replay.graph is None) == synchronises
