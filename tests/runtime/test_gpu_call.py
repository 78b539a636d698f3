"""The host code of a call on a GPU, run on a stand-in for CuPy: its maps, and how much it asks of the device.

ONNX Runtime takes the place of the engines, on the engines' fixed buffers. So none of this tests TensorRT or CUDA.
"""

import collections
import ctypes
import shutil
from dataclasses import replace

import numpy as np
import pytest

import cosodrt
from cosodrt.bundle.manifest import Crf
from cosodrt.loading import open_model
from cosodrt.runtime.backends.tensorrt import runner
from cosodrt.runtime.devices.cpu import downscale_frame
from cosodrt.runtime.devices.cuda.device import CudaDevice
from cosodrt.runtime.devices.cuda.kernels.crf import DenseCrf
from cosodrt.runtime.devices.cuda.kernels.launcher import Launcher
from cosodrt.runtime.pipeline import Pipeline
from cosodrt.runtime.stages import Stages
from tests.export.graphs import parse
from tests.export.group_models import PEER, frames_of, saved
from tests.runtime.emulation import EmulatedDevice
from tests.runtime.gpu_checks import check_hints_and_second_look

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="running the kernels on the CPU needs g++")


@pytest.fixture
def on_stand_in(cupy, monkeypatch):
    """Gives the twin of a pipeline on the CPU."""

    class Engine:
        scratch_size = 1024

        def __init__(self, plan, network, target):
            (self._runner, self.max_batch), self._network = plan, network
            self.profile_batches = [self.max_batch]

        def prepare(self, length, addresses, scratch, stream):
            self._addresses = addresses

        def _buffers(self, specs, length):
            def view(name, spec):
                memory = (ctypes.c_char * np.dtype((spec.dtype, (length, *spec.shape[1:]))).itemsize).from_address
                return np.frombuffer(memory(self._addresses[name]), spec.dtype).reshape(length, *spec.shape[1:])

            return {name: view(name, spec) for name, spec in specs.items()}

        def enqueue(self, length, stream):
            inputs, outputs = (self._buffers(side, length) for side in (self._network.inputs, self._network.outputs))
            cupy.queue("engine", lambda: [np.copyto(outputs[name], y) for name, y in self._runner.run(inputs).items()])

        def keep_kernels(self):
            pass

    def twin(pipeline, bundle, max_batch):
        device = CudaDevice(0)
        with device.working():
            scratch = runner.Scratch(cupy)
            runners = {
                name: runner.EngineRunner((on_cpu, max_batch), bundle.network(name), None, device, scratch)
                for name, on_cpu in pipeline.stages.runners.items()
            }
        return Pipeline(Stages(pipeline.stages.method, runners, device), "stand-in", "fp32", max_batch)

    monkeypatch.setattr(runner, "LoadedEngine", Engine)
    return twin


@pytest.fixture(scope="module")
def frames(cups):
    """At the tiny model's size, so that both devices' resizes give the same pixels."""
    return [downscale_frame(cup, (56, 56)) for cup in cups]


def steady_call(cupy, pipeline, frames):
    """Return what the third call with these frames queued, which is the first that only replays, and its maps."""
    for _ in range(3):
        cupy.queued.clear()
        maps = pipeline.predict(frames)
    return list(cupy.queued), maps


def assert_close(found, expected):
    assert len(found) == len(expected) and np.ptp(expected) > 100
    assert np.abs(np.array(found, int) - expected).max() <= 1


def test_hints_and_the_second_look_match_the_cpus(cupy, on_stand_in, tiny, tiny_bundle, cups):
    check_hints_and_second_look(cupy, on_stand_in(tiny, tiny_bundle, 4).with_detail("auto"), tiny, cups)


def test_a_steady_call_is_one_graph_between_the_two_resizes(cupy, on_stand_in, tiny, tiny_bundle, frames):
    pipeline = on_stand_in(tiny, tiny_bundle, 20)
    log, maps = steady_call(cupy, pipeline, [cupy.asarray(frame) for frame in frames * 4])
    assert log == ["downscale", "event", "graph", "upscale", "download", "event", "wait"]
    assert_close([saliency.get() for saliency in maps], tiny.predict(frames * 4))

    # The engines and the PCA read each other's tensors in place. Only the axis is copied, once for each image.
    (graph,) = cupy.graphs
    direction_bytes = 20 * tiny_bundle.network("head").inputs["direction"].shape[1] * 4
    assert max(nbytes for name, nbytes in graph if name in ("copy", "ascontiguousarray", "astype")) == direction_bytes


def test_the_engine_of_a_group_model_is_never_padded(cupy, on_stand_in, tmp_path):
    bundle = open_model(saved(parse(PEER, opset=13), tmp_path / "peer.onnx"), map_output="prior")
    pipeline = on_stand_in(cosodrt.load(bundle.folder, device="cpu"), bundle, 20)
    pipeline.predict(frames_of([255] * 6))  # Any other engine would pad five frames with the last of these.
    _, maps = steady_call(cupy, pipeline, frames_of([10, 20, 30, 40, 50]))
    assert np.unique(maps).tolist() == [30]


def test_one_tensor_of_frames_is_adopted_once(cupy, on_stand_in, tiny, tiny_bundle, frames):
    class Tensor:
        values, ndim = np.stack(frames), 4

        def __iter__(self):
            raise AssertionError("The frames were taken one by one.")

        def __dlpack_device__(self):
            return 2, 0

        def __dlpack__(self):
            raise NotImplementedError

    maps = on_stand_in(tiny, tiny_bundle, 6).predict(Tensor())
    assert cupy.queued.count("adoption") == 1
    assert_close([saliency.get() for saliency in maps], tiny.predict(frames))


def test_replays_follow_the_frames_the_state_and_the_group_size(cupy, on_stand_in, tiny, tiny_bundle, frames, caplog):
    pipeline, states = on_stand_in(tiny, tiny_bundle, 3), [tiny.fit(frames[:3]), tiny.fit(frames[2:])]
    for turn in range(3):
        shifted, state = frames[turn:] + frames[:turn], states[turn % 2]
        for count in (2, 3, 5):  # The last takes two batches.
            assert_close(pipeline.predict(shifted[:count]), tiny.predict(shifted[:count]))
        assert_close(pipeline.predict(shifted[:2], state=state), tiny.predict(shifted[:2], state=state))
    assert_close(tiny.predict(frames, state=pipeline.fit(frames)), tiny.predict(frames))
    assert cupy.queued.count("graph") > 10 and "without a CUDA graph" not in caplog.text


def test_ranking_and_the_crf_are_part_of_the_graph(cupy, on_stand_in, slim, slim_bundle, cups):
    frames = [downscale_frame(cup, slim.size) for cup in cups[:2]]
    log, maps = steady_call(cupy, on_stand_in(slim, slim_bundle, 2), [cupy.asarray(frame) for frame in frames])
    assert log == ["downscale", "event", "graph", "upscale", "download", "event", "wait"]
    assert np.abs(np.array([saliency.get() for saliency in maps], int) - slim.predict(frames)).mean() < 0.05


def bytes_cleared_by_kernels(cups):
    """Run the CRF's kernels on the CPU. `clear` writes a float, and `release` a key, for each occupied vertex."""
    launch, cleared = EmulatedDevice().operations._launch, []

    def kernel(program, name):
        def counted(grid, block, arguments):
            if name in ("clear", "release"):
                vertices = np.broadcast_to(arguments[1], grid[1]).sum()
                cleared.append(int(vertices) * {"clear": 4, "release": 8}[name])
            launch.kernel(program, name)(grid, block, arguments)

        return counted

    image = np.stack([downscale_frame(cup, (256, 256)) for cup in cups])
    DenseCrf(replace(launch, kernel=kernel))(image, np.full(image.shape[:3], 0.4, np.float32), Crf())
    return sum(cleared)


def test_the_crf_clears_under_40_mb_for_twenty_images(cupy, cups):
    crf = DenseCrf(Launcher(cupy, lambda program, name: lambda *launch: None, lambda array: array.data.ptr))
    arguments = cupy.empty((20, 256, 256, 3), np.uint8), cupy.empty((20, 256, 256), np.float32), Crf()
    crf(*arguments)
    cupy.recording = []
    crf(*arguments)
    written = collections.Counter()
    for name, _, nbytes in cupy.recording:
        written[name] += nbytes
    whole_arrays = written["zeros"] + written["ones"] + written["fill"]
    occupied_slots = bytes_cleared_by_kernels(cups) * 20 / len(cups)
    assert whole_arrays > 0 and occupied_slots > 0 and whole_arrays + occupied_slots < 40e6
