"""Timing a pipeline through its public calls."""

import functools
import importlib.metadata
import itertools
import platform
import resource
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from cosodrt import images
from cosodrt.batch.groups import Group
from cosodrt.batch.outputs import OutputOptions
from cosodrt.batch.planning import plan_tasks
from cosodrt.batch.resume import run_here
from cosodrt.benchmark.profiling import breakdown
from cosodrt.errors import InputError
from cosodrt.images import Size
from cosodrt.runtime.devices.cpu import downscale_frame
from cosodrt.runtime.devices.cuda.device import CudaDevice
from cosodrt.runtime.pipeline import Pipeline, predict_quietly
from cosodrt.runtime.protocols import Device
from cosodrt.runtime.targets import States
from cosodrt.system.resources import cores

SPANS = ("device", "host", "files")
_FEWEST_RUNS, _MOST_RUNS = 3, 1000
_GROUPS_AT_ONCE = {"cpu": 2, "gpu": 16}  # The files span runs this many groups, which overlap.
# On a GPU, the second call records the CUDA graphs, and the third is the first to use them all.
_WARM_UPS = {"cpu": 1, "gpu": 3}
_PACKAGES = ("cosodrt", "numpy", "torch", "onnxruntime", "cupy", "tensorrt")


@dataclass(frozen=True)
class Workload:
    photos: Sequence[np.ndarray]
    group: int
    frame: Size
    state: States | None = None
    """With a state, the frames are marked without a fit."""

    def frames(self) -> list[np.ndarray]:
        """Return the group's frames as distinct arrays, even where the photographs repeat."""
        return [
            downscale_frame(photo, self.frame) for photo in itertools.islice(itertools.cycle(self.photos), self.group)
        ]


@dataclass(frozen=True)
class Timing:
    model: str
    backend: str
    precision: str
    detail: str
    span: str
    group: int
    frame: Size
    runs: int
    median_ms: float
    """The median time for one group."""
    p99_ms: float
    images_per_second: float
    host_peak_mb: float
    """The peak of the whole process so far."""
    gpu_mb: float | None
    """The growth of the whole card's used memory since before the model loaded. Pools never shrink, so it is a peak."""
    graphs: float | None
    """The CUDA graphs that were launched for one group."""
    stages_ms: dict[str, float] | None


def machine() -> dict[str, object]:
    found = ((package.name, package.version) for package in importlib.metadata.distributions())
    versions = {name: version for name, version in sorted(found) if name.lower().startswith(_PACKAGES)}
    return {
        "cores": cores(),
        "platform": platform.platform(),
        "python": platform.python_version(),
        "versions": versions,
    }


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def gpu_megabytes(device: Device) -> float:
    if device.gpu is None:
        return 0
    with device.working():
        free, total = device.xp.cuda.runtime.memGetInfo()
    return (total - free) / 1e6


@contextmanager
def _files_call(
    pipeline: Pipeline, frames: Sequence[np.ndarray], groups: int, state: States | None
) -> Iterator[Callable[[], object]]:
    with tempfile.TemporaryDirectory() as folder:
        files = tuple(Path(folder, f"{index}.jpg") for index in range(len(frames)))
        for file, frame in zip(files, frames, strict=True):
            Image.fromarray(frame).save(file, quality=90)
        tasks = plan_tasks(
            [Group(str(index), files) for index in range(groups)], Path(folder, "maps"), OutputOptions(), state=state
        )

        def call() -> None:
            for outcome in run_here(pipeline, tasks, resume=False):
                if outcome.report.error:
                    raise InputError(outcome.report.error)

        yield call


def _seconds(calls: Sequence[Callable[[], object]], budget: float, warm_ups: int) -> np.ndarray:
    """Time the calls in turn, and return a row for each. `predict` returns only when the device has finished."""
    for call in list(calls) * warm_ups:
        call()
    rounds: list[list[float]] = []
    deadline = time.perf_counter() + budget * len(calls)
    while len(rounds) < _FEWEST_RUNS or (time.perf_counter() < deadline and len(rounds) < _MOST_RUNS):
        rounds.append([timeit.timeit(call, "gc.enable()", number=1) for call in calls])
    return np.transpose(rounds)


def _graphs_launched(device: Device, call: Callable[[], object], groups: int) -> float | None:
    if not isinstance(device, CudaDevice):
        return None
    before = device.graphs.replays
    call()
    return (device.graphs.replays - before) / groups


def measure(
    pipeline: Pipeline, workloads: Sequence[Workload], span: str, budget: float, idle_gpu_mb: float
) -> Iterator[Timing]:
    """Repeat the workloads in turn, for `budget` seconds each. `idle_gpu_mb` is `gpu_megabytes` before loading."""
    device, inputs = pipeline.stages.device, [workload.frames() for workload in workloads]
    kind = "cpu" if device.gpu is None else "gpu"
    groups = _GROUPS_AT_ONCE[kind] if span == "files" else 1
    if span == "device":
        with device.working():
            inputs = [[device.xp.asarray(frame) for frame in frames] for frames in inputs]
    with ExitStack() as stack:
        calls = [
            stack.enter_context(_files_call(pipeline, frames, groups, workload.state))
            if span == "files"
            else functools.partial(predict_quietly, pipeline, frames, workload.state)
            for workload, frames in zip(workloads, inputs, strict=True)
        ]
        seconds = _seconds(calls, budget, _WARM_UPS[kind]) / groups
        graphs = [_graphs_launched(device, call, groups) for call in calls]
    for workload, frames, times, launched in zip(workloads, inputs, seconds, graphs, strict=True):
        median, p99 = (1000 * np.percentile(times, (50, 99))).tolist()
        yield Timing(
            model=pipeline.model,
            backend=pipeline.backend,
            precision=pipeline.precision,
            detail=pipeline.detail,
            span=span,
            group=workload.group,
            frame=workload.frame,
            runs=len(times),
            median_ms=median,
            p99_ms=p99,
            images_per_second=1000 * workload.group / median,
            host_peak_mb=peak_megabytes(),
            gpu_mb=None if device.gpu is None else gpu_megabytes(device) - idle_gpu_mb,
            graphs=launched,
            stages_ms=None
            if span == "files"
            else breakdown(pipeline, frames, max(1, len(times) // 10), workload.state),
        )


def read_photos(folder: Path, most: int, bit_depth: int | None = None) -> list[np.ndarray]:
    if not folder.is_dir() or not (files := images.list_images(folder)):
        raise InputError(f"{folder} is not a folder of images. Give one with --images, or leave it out.")
    return [images.read_photo(file, bit_depth=bit_depth).pixels for file in files[:most]]
