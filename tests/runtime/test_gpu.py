"""Whole pipelines on a GPU, against the CPU."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cosodrt
from cosodrt import masks
from cosodrt.errors import DeviceError
from tests.backends import GPU_BACKENDS, require_backend
from tests.runtime.gpu_checks import check_hints_and_second_look

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module", params=GPU_BACKENDS)
def backend(request):
    return require_backend(request.param, "cuda")


@pytest.fixture(scope="module", params=["dino", "slim"])
def pipelines(request, backend):
    bundle = request.getfixturevalue(f"{request.param}_bundle")
    return cosodrt.load(bundle.folder, backend=backend, device="cuda", max_batch=4), request.getfixturevalue(
        request.param
    )


@pytest.mark.parametrize("count", [1, 4, 5])
def test_maps_match_the_cpus(pipelines, cups, count):
    for found, expected in zip(*(pipeline.predict(cups[:count]) for pipeline in pipelines), strict=True):
        assert isinstance(found, np.ndarray)
        assert np.abs(found.astype(int) - expected).mean() < 0.5


def test_gpu_frames_give_gpu_maps_that_a_later_call_leaves_alone(pipelines, cups):
    import cupy

    gpu = pipelines[0]
    with cupy.cuda.Stream(non_blocking=True):
        maps = gpu.predict([255 - (255 - cupy.asarray(cup)) for cup in cups])
    gpu.predict([cupy.asarray(cup[::-1]) for cup in cups])
    for found, expected in zip(maps, gpu.predict(cups), strict=True):
        assert isinstance(found, cupy.ndarray)
        assert np.abs(found.get().astype(int) - expected).max() <= 1


def test_hints_and_the_second_look_match_the_cpus(backend, dino_bundle, dino, cups):
    import cupy

    check_hints_and_second_look(cupy, cosodrt.load(dino_bundle.folder, backend=backend, device="cuda"), dino, cups)


def test_padding_and_replays_change_no_map(dino_bundle, dino, cups):
    gpu = cosodrt.load(dino_bundle.folder, backend=require_backend("tensorrt", "cuda"), device="cuda")
    frames = [np.roll(cups[index % 4], index, 1) for index in range(21)]
    for count in (21, 5, 2, 5, 21, 2, 5):  # each runs plainly, is recorded, and is replayed over stale padding
        for found, expected in zip(gpu.predict(frames[:count]), dino.predict(frames[:count]), strict=True):
            assert np.abs(found.astype(int) - expected).mean() < 0.5
    before = gpu.stages.device.graphs.replays
    gpu.predict(frames[:5])
    assert gpu.stages.device.graphs.replays == before + 1  # the whole call is one graph


def test_replays_follow_the_frames_and_the_state(pipelines, cups, caplog):
    gpu, cpu = pipelines
    cats = cups[2][10:190, 205:]
    states = [None, cpu.fit(cups[:3]), cpu.fit([cats, cats[:, ::-1]])]
    for turn in range(3):
        for state in states:
            frames = [cups[2], cups[turn + 2 * (turn == 2)]]
            found, expected = gpu.predict(frames, state=state), cpu.predict(frames, state=state)
            assert max(np.abs(one.astype(int) - other).mean() for one, other in zip(found, expected, strict=True)) < 0.5
            assert (found.empty, found.ambiguous) == (expected.empty, expected.ambiguous)
            assert found.presence == pytest.approx(expected.presence, abs=0.02)
    assert "without a CUDA graph" not in caplog.text


def test_threads_share_the_graphs_and_keep_their_maps(pipelines, cups):
    groups = [cups[:2], cups[2:4], cups[3:], cups] * 10
    expected = [pipelines[0].predict(group) for group in groups[:4]] * 10
    with ThreadPoolExecutor(4) as pool:
        for found, maps in zip(pool.map(pipelines[0].predict, groups), expected, strict=True):
            assert max(np.abs(one.astype(int) - other).max() for one, other in zip(found, maps, strict=True)) <= 1


def test_one_tensor_of_pytorch_frames_gives_the_arrays_maps(pipelines, cups):
    torch = pytest.importorskip("torch")
    frames = np.stack([cup[:280, :280] for cup in cups[:3]])
    planes = torch.from_numpy(frames).cuda().permute(0, 3, 1, 2).contiguous()
    maps = pipelines[0].predict(planes.permute(0, 2, 3, 1))
    for found, expected in zip(maps, pipelines[0].predict(frames), strict=True):
        assert np.abs(found.get().astype(int) - expected).max() <= 1


def test_running_out_of_memory_is_a_clear_error_and_the_pipeline_lives_on(dino_bundle, cups):
    import cupy

    gpu = cosodrt.load(dino_bundle.folder, backend=require_backend("tensorrt", "cuda"), device="cuda")
    expected, pool = gpu.predict(cups), cupy.get_default_memory_pool()
    pool.set_limit(pool.used_bytes() + 2**20)
    pool.free_all_blocks()
    try:
        with pytest.raises(DeviceError, match=r"ran out of memory.*--max-batch"):
            gpu.predict([np.zeros((9000, 9000, 3), np.uint8)] * 2)
    finally:
        pool.set_limit(0)
    assert all(map(np.array_equal, gpu.predict(cups), expected))


@pytest.mark.parametrize("name", ["sacnet_50", "sacnet_101"])
def test_sacnet_gives_the_golden_map(shared, golden_checkpoint, backend, name):
    pipeline = cosodrt.load("sacnet", weights=golden_checkpoint(name), backend=backend, device="cuda", crf=False)
    (found,) = pipeline.predict([shared / "golden/input_400.png"])
    error = np.abs(found.astype(int) - masks.read_map(shared / f"golden/{name}_0.png"))
    assert error.max() <= {"fp32": 1, "fp16": 8}[pipeline.precision] and error.mean() <= 1
