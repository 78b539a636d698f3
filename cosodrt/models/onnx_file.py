"""Reading and trying a user's ONNX model that turns images into maps. This needs no PyTorch."""

from pathlib import Path

import numpy as np
import onnx

from cosodrt import images, sample
from cosodrt.bundle.manifest import parse_size
from cosodrt.errors import WeightsError, first_line
from cosodrt.images import Size
from cosodrt.runtime.backends.onnx_runtime.sessions import CpuSession, require_onnxruntime
from cosodrt.runtime.devices.cpu import downscale_frame

EPSILON = 1e-5
"""This margin keeps the logit finite for a saliency of 0 or 1, even if rounding takes it slightly past them."""


def as_planes(frames: np.ndarray) -> np.ndarray:
    """Return N×H×W×3 uint8 frames as such a model takes them: N×3×H×W float32, from 0 to 1."""
    return np.ascontiguousarray(frames.transpose(0, 3, 1, 2), np.float32) / 255


def sample_frames(size: Size, count: int) -> np.ndarray:
    """Return the first photographs of the sample group as N×H×W×3 uint8 frames."""
    files = images.list_images(sample.IMAGES)[:count]
    return np.stack([downscale_frame(images.read_photo(file).pixels, size) for file in files])


def dimensions(value: onnx.ValueInfoProto) -> list[int | None]:
    """Return a tensor's declared shape, with None for each dynamic axis."""
    return [dim.dim_value if dim.dim_value > 0 else None for dim in value.type.tensor_type.shape.dim]


def is_float(value: onnx.ValueInfoProto) -> bool:
    return value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT


def _describe(values: list[onnx.ValueInfoProto]) -> str:
    return ", ".join(map(onnx.helper.printable_value_info, values[:4])) or "none"


class OnnxFile:
    """A model with one float32 input N×3×H×W. Any fault raises a WeightsError that says what was expected.

    Args:
        path: The file.
        convention: The form that the model must have, in words for an error.
        size: The size that the user asked for, if any.
        default_size: The size if neither the user nor the model fixes it.
    """

    def __init__(self, path: Path, convention: str, size: Size | None, default_size: Size) -> None:
        self.path, self._convention = path, convention
        try:
            self.model = onnx.load(path, format="protobuf", load_external_data=False)
        except Exception as error:  # protobuf and onnx each raise their own types of exception.
            raise self.fault(f"is not a whole ONNX model ({first_line(error)})") from error
        graph = self.model.graph
        if any(map(onnx.external_data_helper.uses_external_data, graph.initializer)):
            raise WeightsError(
                f"{path} keeps its weights in other files; expected a single file. "
                f"Join them with onnx.save(onnx.load('{path.name}'), 'whole.onnx')."
            )
        stored = {tensor.name for tensor in graph.initializer}
        self._inputs, self.outputs = [value for value in graph.input if value.name not in stored], list(graph.output)
        if not (
            len(self._inputs) == 1
            and is_float(self._inputs[0])
            and len(shape := dimensions(self._inputs[0])) == 4
            and shape[1] in (None, 3)
        ):
            raise self.wrong_form()
        self.batch, wanted = shape[0], size or default_size
        self.size = parse_size((shape[2] or wanted[0], shape[3] or wanted[1]))
        if size and size != self.size:
            raise WeightsError(
                f"{path} takes only {self.size[0]}x{self.size[1]}, not {size[0]}x{size[1]}. Leave --size out."
            )
        self._session: CpuSession | None = None

    def fault(self, found: str) -> WeightsError:
        return WeightsError(f"{self.path} {found}. Export it again with {self._convention}.")

    def wrong_form(self) -> WeightsError:
        return self.fault(f"has inputs {_describe(self._inputs)} and outputs {_describe(self.outputs)}")

    def run(self, frames: np.ndarray, output: str) -> np.ndarray:
        """Run the model on N×H×W×3 uint8 frames as one batch, and return one of its outputs."""
        if self._session is None:
            require_onnxruntime(f"Checking {self.path}")
            try:
                self._session = CpuSession(self.model.SerializeToString())
            except Exception as error:  # ONNX Runtime's exceptions have no common base class.
                raise self.fault(f"does not load in ONNX Runtime ({first_line(error)})") from error
        planes = as_planes(frames)
        try:
            return self._session.run([output], {self._inputs[0].name: planes})[0]
        except Exception as error:
            raise self.fault(f"fails on an input of shape {list(planes.shape)} ({first_line(error)})") from error

    def maps(self, frames: np.ndarray, output: str) -> np.ndarray:
        """Return an output as N×H×W values, after checking that it holds a map from 0 to 1 for each frame."""
        maps, count = self.run(frames, output), len(frames)
        if maps.shape not in ((count, *self.size), (count, 1, *self.size)):
            raise self.fault(f"gives shape {list(maps.shape)} for an input of shape {[count, 3, *self.size]}")
        if not (maps.min() > -EPSILON and maps.max() < 1 + EPSILON):
            raise self.fault(f"gives values from {maps.min():.3g} to {maps.max():.3g}; logits need a sigmoid")
        return maps.reshape(count, *self.size)
