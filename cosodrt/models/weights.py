"""Recognising a file of weights by its content, and reading its tensors."""

from pathlib import Path

from cosodrt.errors import WeightsError
from cosodrt.io.tensor_files import is_safetensors, is_torch_file, start_of
from cosodrt.models import checkpoints
from cosodrt.models.caffe import read_caffemodel
from cosodrt.models.checkpoints import State

# An ONNX file starts with its IR version. A Caffe file starts with a name, an input, or a layer of either generation.
_ONNX_START = b"\x08"
_CAFFE_STARTS = (b"\x0a", b"\x12", b"\x1a", b"\xa2\x06")


def is_onnx(path: Path) -> bool:
    start = start_of(path)
    return start.startswith(_ONNX_START) and not is_safetensors(start)


def read_state(path: Path, expected: str) -> State:
    """Return the tensors of a safetensors, PyTorch or Caffe file. For any other file, say what was `expected`."""
    start = start_of(path)
    if is_safetensors(start):
        return checkpoints.read_safetensors(path)
    if is_torch_file(start):
        return checkpoints.read_torch(path)
    if start.startswith(_CAFFE_STARTS):
        return read_caffemodel(path)
    found = "an ONNX model" if is_onnx(path) else f"a file that starts with {start!r}" if start else "empty"
    raise WeightsError(f"{path} is {found}; expected {expected}. Check the path, or download it again.")
