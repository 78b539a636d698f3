"""A user's own ONNX saliency model as CoEG-Net's prior."""

from pathlib import Path

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from cosodrt import images, sample
from cosodrt.bundle.manifest import parse_size
from cosodrt.errors import WeightsError, first_line
from cosodrt.images import Size
from cosodrt.runtime.backends.onnx_runtime.sessions import CpuSession
from cosodrt.runtime.devices.cpu import downscale_frame

CONVENTION = (
    "one float32 input N×3×H×W (RGB, 0 to 1) and one float32 output N×1×H×W or N×H×W (saliency, 0 to 1), "
    "with N dynamic or 1"
)
EPSILON = 1e-5
"""This margin keeps the logit finite for a saliency of 0 or 1, even if rounding takes it slightly past them."""
_ROUNDING = 1e-3
"""How far rounding may move a saliency value between batches. It is a quarter of a map's grey level."""


def _dimensions(value: onnx.ValueInfoProto) -> list[int | None]:
    return [dim.dim_value if dim.dim_value > 0 else None for dim in value.type.tensor_type.shape.dim]


def _describe(values: list[onnx.ValueInfoProto]) -> str:
    return ", ".join(map(onnx.helper.printable_value_info, values[:4])) or "none"


class OnnxPrior(nn.Module):
    """Runs the user's file unchanged and returns logits. It is the reference for the graph that is exported from it."""

    def __init__(self, path: Path, size: Size | None, default_size: Size) -> None:
        super().__init__()
        self.path = path
        try:
            self.model = onnx.load(path, format="protobuf", load_external_data=False)
        except Exception as error:  # protobuf and onnx each raise their own types of exception.
            raise self._fault(f"is not a whole ONNX model ({first_line(error)})") from error
        graph = self.model.graph
        if any(map(onnx.external_data_helper.uses_external_data, graph.initializer)):
            raise WeightsError(
                f"{path} keeps its weights in other files; expected a single file. "
                f"Join them with onnx.save(onnx.load('{path.name}'), 'whole.onnx')."
            )
        stored = {tensor.name for tensor in graph.initializer}
        inputs, outputs = [value for value in graph.input if value.name not in stored], list(graph.output)
        if not (
            len(inputs) == len(outputs) == 1
            and {value.type.tensor_type.elem_type for value in inputs + outputs} == {onnx.TensorProto.FLOAT}
            and len(shape := _dimensions(inputs[0])) == 4
            and shape[0] in (None, 1)
            and shape[1] in (None, 3)
        ):
            raise self._fault(f"has inputs {_describe(inputs)} and outputs {_describe(outputs)}")
        self.input_name, self.batch = inputs[0].name, shape[0]
        wanted = size or default_size
        self.size = parse_size((shape[2] or wanted[0], shape[3] or wanted[1]))
        if size and size != self.size:
            raise WeightsError(
                f"{path} takes only {self.size[0]}x{self.size[1]}, not {size[0]}x{size[1]}. Leave --size out."
            )
        try:
            self.session = CpuSession(self.model.SerializeToString())
        except Exception as error:  # ONNX Runtime's exceptions have no common base class.
            raise self._fault(f"does not load in ONNX Runtime ({first_line(error)})") from error
        # This trial run refuses a wrong output before any long work starts.
        self._saliency(np.zeros((1, *self.size, 3), np.uint8))
        if self.batch is None:
            self._check_independence()

    def _fault(self, found: str) -> WeightsError:
        return WeightsError(f"{self.path} {found}. Export it again with {CONVENTION}.")

    def _saliency(self, frames: np.ndarray) -> np.ndarray:
        """Run the model on N×H×W×3 uint8 frames as one batch, and return N×H×W values."""
        x, count = frames.transpose(0, 3, 1, 2).astype(np.float32) / 255, len(frames)
        try:
            (saliency,) = self.session.run(None, {self.input_name: x})
        except Exception as error:
            raise self._fault(f"fails on an input of shape {list(x.shape)} ({first_line(error)})") from error
        if saliency.shape not in ((count, *self.size), (count, 1, *self.size)):
            raise self._fault(f"gives shape {list(saliency.shape)} for an input of shape {list(x.shape)}")
        if not (saliency.min() > -EPSILON and saliency.max() < 1 + EPSILON):
            raise self._fault(f"gives values from {saliency.min():.3g} to {saliency.max():.3g}; logits need a sigmoid")
        return saliency.reshape(count, *self.size)

    def _one_by_one(self, frames: np.ndarray) -> np.ndarray:
        return np.concatenate([self._saliency(frame[None]) for frame in frames])

    def _check_independence(self) -> None:
        """Refuse a model whose map of an image depends on the other images in its batch.

        The batch holds a dim and a black picture besides photographs. Scaling by the batch's extremes would not show
        on pictures that all reach those extremes by themselves.
        """
        first, second = (
            downscale_frame(images.read_photo(sample.IMAGES / name).pixels, self.size)
            for name in ("astronaut.jpg", "cat.jpg")
        )
        frames = np.stack([first, second // 4, np.zeros_like(first), second])
        change = np.abs(self._saliency(frames) - self._one_by_one(frames)).max()
        if change > _ROUNDING:
            raise WeightsError(
                f"{self.path} mixes the images of a batch: a map changes by up to {255 * change:.2f} of 255 levels "
                "when its image runs beside others, and a prior must judge each image alone. Export it again in eval "
                "mode and with no statistics taken over the batch, or with N fixed at 1."
            )

    def forward(self, image: Tensor) -> Tensor:
        saliency = torch.from_numpy(self._one_by_one(image.cpu().numpy()))
        return ((saliency + EPSILON).log() - (1 + EPSILON - saliency).log()).to(image.device)
