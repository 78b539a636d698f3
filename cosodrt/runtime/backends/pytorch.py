"""The PyTorch back end: the reference that every other one is compared with."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import torch

from cosodrt.errors import DeviceError
from cosodrt.models.assembly import Assembly, Part
from cosodrt.runtime.protocols import Array, Device, Runner, Tensors


@contextmanager
def _without_tf32() -> Iterator[None]:
    """cuDNN would round FP32 products to ten bits."""
    convolutions = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    before, convolutions.fp32_precision = convolutions.fp32_precision, "ieee"
    try:
        yield
    finally:
        convolutions.fp32_precision = before


class TorchRunner:
    """Runs a module on the GPU numbered `gpu`, or on the CPU. Outputs lie where `device` keeps its arrays."""

    max_batch = None

    def __init__(self, part: Part, device: Device, gpu: int | None) -> None:
        self.inputs, self.outputs, self._device = part.inputs, part.outputs, device
        self._where = torch.device("cpu") if gpu is None else torch.device("cuda", gpu)
        self._module = part.module.to(self._where)

    def run(self, inputs: Mapping[str, Array]) -> Tensors:
        try:
            if self._device.stream is None:
                results = self._forward([torch.from_numpy(np.array(inputs[name])) for name in self.inputs])
                return {name: result.cpu().numpy() for name, result in results.items()}
            with torch.cuda.stream(torch.cuda.ExternalStream(self._device.stream, self._where)):
                results = self._forward([torch.from_dlpack(inputs[name]) for name in self.inputs])
                return {name: self._device.xp.from_dlpack(result) for name, result in results.items()}
        except torch.OutOfMemoryError as error:
            raise DeviceError("PyTorch ran out of GPU memory. Lower --max-batch or --size.") from error

    def _forward(self, inputs: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        with torch.no_grad(), _without_tf32():
            results = self._module(*(tensor.to(self._where) for tensor in inputs))
        results = results if isinstance(results, tuple) else (results,)
        return {name: result.contiguous() for name, result in zip(self.outputs, results, strict=True)}


def torch_runners(assembly: Assembly, device: Device, gpu: int | None = None) -> dict[str, Runner]:
    if gpu is not None and not torch.cuda.is_available():
        raise DeviceError(
            f"PyTorch {torch.__version__} cannot use the GPU. Install its CUDA build, or use --device cpu."
        )
    return {name: TorchRunner(part, device, gpu) for name, part in assembly.parts.items()}
