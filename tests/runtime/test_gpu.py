"""Whole pipelines on a GPU, against the CPU."""

import numpy as np
import pytest

import cosodrt
from cosodrt import masks
from tests.backends import GPU_BACKENDS, require_backend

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


def test_padding_and_replays_change_no_map(dino_bundle, dino, cups):
    gpu = cosodrt.load(dino_bundle.folder, backend=require_backend("tensorrt", "cuda"), device="cuda")
    frames = [np.roll(cups[index % 4], index, 1) for index in range(21)]
    for count in (21, 5, 2, 5, 21, 2, 5):  # each runs plainly, is recorded, and is replayed over stale padding
        for found, expected in zip(gpu.predict(frames[:count]), dino.predict(frames[:count]), strict=True):
            assert np.abs(found.astype(int) - expected).mean() < 0.5
    assert all(runner.replays[6].graph for runner in gpu.stages.runners.values())


@pytest.mark.parametrize("name", ["sacnet_50", "sacnet_101"])
def test_sacnet_gives_the_golden_map(shared, golden_checkpoint, backend, name):
    pipeline = cosodrt.load("sacnet", weights=golden_checkpoint(name), backend=backend, device="cuda", crf=False)
    (found,) = pipeline.predict([shared / "golden/input_400.png"])
    error = np.abs(found.astype(int) - masks.read_map(shared / f"golden/{name}_0.png"))
    assert error.max() <= {"fp32": 1, "fp16": 8}[pipeline.precision] and error.mean() <= 1
