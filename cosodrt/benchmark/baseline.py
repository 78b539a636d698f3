"""The benchmark's baseline: the same model in eager FP32 PyTorch, with its other steps from libraries."""

import itertools
import multiprocessing
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import contextmanager

import numpy as np

from cosodrt.bundle.manifest import Crf, Ranking, Refinement
from cosodrt.models.recipe import Recipe
from cosodrt.runtime.devices.cpu import CpuDevice, CpuOperations, check_libraries
from cosodrt.runtime.pipeline import Pipeline
from cosodrt.runtime.protocols import Array, Superpixels
from cosodrt.runtime.stages import Stages
from cosodrt.system import extras
from cosodrt.system.resources import cores


class _OnEveryCore(CpuOperations):
    """pydensecrf holds the interpreter's lock, so a fair baseline gives each core a process."""

    def __init__(self, workers: Executor) -> None:
        self._workers = workers

    def superpixels(self, image: Array, settings: Ranking) -> Superpixels:
        parts = self._workers.map(CpuOperations().superpixels, image[:, None], itertools.repeat(settings))
        return Superpixels(*map(np.concatenate, zip(*parts, strict=True)))

    def crf(self, image: Array, probability: Array, settings: Crf) -> Array:
        parts = self._workers.map(CpuOperations().crf, image[:, None], probability[:, None], itertools.repeat(settings))
        return np.concatenate(list(parts))


def check_baseline(recipe: Recipe, refinement: Refinement) -> None:
    """Fail now if the baseline lacks a library or its weights, and not after the other timings have been taken."""
    for module in ("torch", "safetensors"):
        if not extras.installed(module):  # Importing PyTorch now would add its memory to the other figures.
            extras.require(module, "export", "The baseline, unless you pass --no-baseline,")
    check_libraries(refinement)
    if recipe.model.backbone:
        recipe.backbone_file()


@contextmanager
def baseline_of(pipeline: Pipeline, recipe: Recipe) -> Iterator[Pipeline]:
    """Give the baseline of a pipeline. Its networks run where the pipeline's do, and all else runs on the CPU."""
    from cosodrt.runtime.backends.pytorch.runner import torch_runners

    method, device = pipeline.stages.method, CpuDevice()
    runners = torch_runners(recipe.assemble(), device, pipeline.stages.device.gpu)
    with ProcessPoolExecutor(cores(), multiprocessing.get_context("spawn")) as workers:
        device.operations = _OnEveryCore(workers)
        yield Pipeline(
            Stages(method, runners, device), "pytorch+libraries", "fp32", pipeline.max_batch, detail=pipeline.detail
        )
