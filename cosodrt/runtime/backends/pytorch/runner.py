"""Running one network in PyTorch."""

import functools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import torch

from cosodrt.errors import DeviceError
from cosodrt.runtime.assembly import Assembly, Part
from cosodrt.runtime.protocols import Array, Device, Runner, Tensors
from cosodrt.system import forking


@functools.cache
def keep_usable_in_children() -> None:
    """A forked child lacks OpenMP's threads, and would wait for them for ever. With one thread it needs none."""
    forking.after_fork(lambda: torch.set_num_threads(1))


@contextmanager
def _without_tf32() -> Iterator[None]:
    """Keep cuDNN from rounding the factors of FP32 products to ten bits."""
    convolutions = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    before, convolutions.fp32_precision = convolutions.fp32_precision, "ieee"
    try:
        yield
    finally:
        convolutions.fp32_precision = before


class TorchRunner(Runner):
    """Runs a module on the GPU numbered `gpu`, or on the CPU. Outputs lie where `device` keeps its arrays."""

    def __init__(self, part: Part, device: Device, gpu: int | None) -> None:
        self.signature, self._device = part.signature, device
        self._where = torch.device("cpu") if gpu is None else torch.device("cuda", gpu)
        self._module = part.module.to(self._where)

    def run(self, inputs: Mapping[str, Array]) -> Tensors:
        try:
            if self._device.stream is None:
                results = self._forward([torch.from_numpy(np.array(inputs[name])) for name in self.signature.inputs])
                return {name: result.cpu().numpy() for name, result in results.items()}
            with torch.cuda.stream(torch.cuda.ExternalStream(self._device.stream, self._where)):
                results = self._forward([torch.from_dlpack(inputs[name]) for name in self.signature.inputs])
                return {name: self._device.xp.from_dlpack(result) for name, result in results.items()}
        except torch.OutOfMemoryError as error:
            raise DeviceError("PyTorch ran out of GPU memory. Lower --max-batch or --size.") from error

    def _forward(self, inputs: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        with torch.no_grad(), _without_tf32():
            results = self._module(*(tensor.to(self._where) for tensor in inputs))
        results = results if isinstance(results, tuple) else (results,)
        return {name: result.contiguous() for name, result in zip(self.signature.outputs, results, strict=True)}


def torch_runners(assembly: Assembly, device: Device, gpu: int | None = None) -> dict[str, Runner]:
    if gpu is not None and not torch.cuda.is_available():
        raise DeviceError(
            f"PyTorch {torch.__version__} cannot use the GPU. Install its CUDA build, or use --device cpu."
        )
    return {name: TorchRunner(part, device, gpu) for name, part in assembly.parts.items()}
