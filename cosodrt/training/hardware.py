"""The device and the precision of a run, and the loading of batches onto that device."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from cosodrt.errors import DeviceError, InputError
from cosodrt.runtime.devices.selection import gpu_count, parse_device
from cosodrt.system.resources import cores
from cosodrt.training.views import NativeViews, ViewKey, Views

_MAX_LOADERS = 12
_TINY_SIDE = 64
"""An image with a side this short has at most two rows or columns in a feature map of stride 32."""
_PRECISIONS = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


class Batch(NamedTuple):
    """N views on the training device."""

    keys: Sequence[ViewKey]
    image: Tensor
    """The N×H×W×3 RGB images, as uint8."""
    masks: Tensor
    """The N×M×H×W masks, from 0 to 1. A scene has one for each of its samples."""

    @property
    def union(self) -> Tensor:
        """The N×H×W union of each view's masks."""
        return self.masks.sum(1).clamp(max=1)


def _device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() or gpu_count() else "cpu"
    if (index := parse_device(name)) is None:
        return torch.device("cpu")
    count = torch.cuda.device_count()
    if index >= count:
        raise DeviceError(
            f"cuda:{index} is not available: PyTorch {torch.__version__} can use {count} GPUs. "
            "Install its CUDA build and check the driver, or use --device cpu."
        )
    return torch.device("cuda", index)


def _fastest_precision(device: torch.device) -> str:
    if device.type == "cuda":
        return "bf16" if torch.cuda.get_device_capability(device)[0] >= 8 else "fp16"
    return "bf16" if torch.cpu.get_capabilities().get("avx512_bf16") else "fp32"


@dataclass(frozen=True)
class Hardware:
    """A device, and the precision of the arithmetic on it. The weights always stay in FP32."""

    device: torch.device
    precision: str

    @classmethod
    def choose(cls, device: str, precision: str) -> "Hardware":
        """Return the hardware for the values of `--device` and `--precision`. With "auto", the fastest is chosen."""
        if precision not in ("auto", *_PRECISIONS):
            raise InputError(f"The precision is '{precision}'; expected auto, {', '.join(_PRECISIONS)}.")
        chosen = _device(device)
        return cls(chosen, _fastest_precision(chosen) if precision == "auto" else precision)

    def __str__(self) -> str:
        return f"device {self.device}, precision {self.precision}"

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def dtype(self) -> torch.dtype:
        return _PRECISIONS[self.precision]

    def autocast(self, enabled: bool = True) -> AbstractContextManager[Any]:
        """Return a context in which operations run in this precision, or in FP32 if it is not `enabled`."""
        return torch.autocast(self.device.type, self.dtype, enabled=enabled and self.precision != "fp32")

    def can_autocast_wide_kernels(self, batch: Batch) -> bool:
        """Return whether a network with 5×5 or 7×7 kernels can be trained on this batch in reduced precision.

        On a CPU, oneDNN's BF16 gives such a kernel wrong gradients on a feature map of one or two rows.
        """
        return self.on_gpu or min(batch.image.shape[1:3]) > _TINY_SIDE

    def batches(self, views: Views | NativeViews, plan: Sequence[Sequence[ViewKey]]) -> Iterator[Batch]:
        """Yield one batch of `views` for each list of keys in `plan`.

        For a GPU, loader processes prepare the batches ahead of time, in pinned memory.
        """
        loader: DataLoader[Tensor] = DataLoader(
            views,  # type: ignore[arg-type]
            batch_sampler=plan,  # type: ignore[arg-type]
            num_workers=min(cores() - 1, _MAX_LOADERS, len(plan) - 1) if self.on_gpu and plan else 0,
            pin_memory=self.on_gpu,
        )
        for keys, samples in zip(plan, loader, strict=True):
            samples = samples.to(self.device, non_blocking=True)
            yield Batch(keys, samples[..., :3].contiguous(), samples[..., 3:].movedim(3, 1).contiguous() / 255)


def in_order(count: int, batch: int, view: int = 0) -> list[list[ViewKey]]:
    """Return a plan for `Hardware.batches` that takes one view of the first `count` samples, `batch` at a time."""
    return [[(view, index) for index in range(start, min(start + batch, count))] for start in range(0, count, batch)]
