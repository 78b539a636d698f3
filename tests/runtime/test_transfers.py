from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from cosodrt.runtime.devices.cuda.transfers import Layout, start_copying
from cosodrt.runtime.devices.selection import open_gpu


@given(st.lists(arrays("u1", array_shapes(max_side=9)), min_size=1))
def test_arrays_share_a_block_without_overlap(given_arrays):
    sources = [array.T for array in given_arrays]
    layout = Layout([source.shape for source in sources])
    block = np.zeros(layout.nbytes, np.uint8)
    with ThreadPoolExecutor(1) as helpers:
        list(start_copying(layout.views(block), sources, helpers))
    for view, source in zip(layout.views(block), sources, strict=True):
        assert (view.ctypes.data - block.ctypes.data) % 256 == 0
        np.testing.assert_array_equal(view, source, strict=True)


def test_large_copies_are_shared_out_and_each_share_is_done_when_it_is_named():
    sources = [np.full((700, 1000), index, np.uint8)[::-1] for index in range(1, 10)]
    targets, done = [np.zeros_like(source) for source in sources], []
    with ThreadPoolExecutor(3) as helpers:
        for first, end in start_copying(targets, sources, helpers):
            assert np.array_equal(targets[first:end], sources[first:end])
            done.append(range(first, end))
    assert len(done) > 1 and [index for share in done for index in share] == list(range(9))


def keep_busy(cupy):
    """Queue about a tenth of a second of waiting on the current stream."""
    code = 'extern "C" __global__ void spin() { for (long long t = clock64(); clock64() - t < 200000000;); }'
    cupy.RawKernel(code, "spin")((1,), (1,), ())


def queue_maps(device, frames, on_gpu):
    """Each frame's first channel becomes its map."""
    with device.uploaded(frames) as pixels:
        maps = device.xp.ascontiguousarray(device.operations.downscale(pixels, (8, 8))[..., 0])
    report = device.xp.full((2, len(frames)), len(frames), np.float32)
    return device.deliver(maps, [frame.shape[:2] for frame in frames], on_gpu, report)


@pytest.mark.gpu
def test_uploads_and_downloads_in_flight_keep_their_own_bytes():
    device, collects = open_gpu(0), []
    with device.working():
        for index in range(40):
            frames = [np.full((1000, 700 + index, 3), index, np.uint8), device.xp.full((3, 5, 3), index + 1, np.uint8)]
            collects.append(queue_maps(device, frames, [False, True]))
    for index, collect in enumerate(collects):
        (large, small), report = collect()
        assert isinstance(large, np.ndarray) and large.shape == (1000, 700 + index) and (large == index).all()
        assert (small.get() == index + 1).all() and report.tolist() == [[2, 2], [2, 2]]


@pytest.mark.gpu
def test_a_gpu_frame_that_the_caller_drops_is_held_until_it_has_been_read():
    device = open_gpu(0)
    cupy, theirs = device.xp, device.xp.cuda.Stream(non_blocking=True)
    for _ in range(2):  # loading the kernels makes the first round wait
        with theirs:
            frames = [cupy.full((64, 64, 3), 7, np.uint8)]
            with device.working():
                keep_busy(cupy)
                collect = queue_maps(device, frames, [False])
            del frames
            cupy.full((64, 64, 3), 99, np.uint8)
        assert (collect()[0][0] == 7).all()


@pytest.mark.gpu
def test_a_dropped_map_is_not_overwritten_while_the_callers_stream_reads_it():
    device = open_gpu(0)
    cupy, theirs = device.xp, device.xp.cuda.Stream(non_blocking=True)

    def map_of(level):
        with device.working():
            collect = queue_maps(device, [cupy.full((64, 64, 3), level, np.uint8)], [True])
        return collect()[0][0]

    for _ in range(2):
        with theirs:
            saliency = map_of(7)
            keep_busy(cupy)
            copy = saliency.copy()
            del saliency
        map_of(99)
        theirs.synchronize()
        assert (copy.get() == 7).all()
