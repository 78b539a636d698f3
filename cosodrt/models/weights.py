"""Recognising a file of weights by its content, and making the network that it holds."""

from pathlib import Path

from cosodrt.errors import WeightsError
from cosodrt.images import Size
from cosodrt.models import checkpoints
from cosodrt.models.caffe import read_caffemodel
from cosodrt.models.checkpoints import State, load_strictly
from cosodrt.models.coeg_dino import backbone as dino
from cosodrt.models.egnet.network import EGNet
from cosodrt.models.sacnet import network as sacnet
from cosodrt.models.vgg import VGG16

_ONNX_START = b"\x08"  # a protocol buffer that opens with field 1 as a number: the IR version
_CAFFE_STARTS = (b"\x0a", b"\x12", b"\x1a", b"\xa2\x06")  # with a name, an old layer, an input or a layer


def _start(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(10)


def _is_safetensors(start: bytes) -> bool:
    return start[4:9] == b"\0\0\0\0{"  # the high half of the header's length, then the header


def is_onnx(path: Path) -> bool:
    start = _start(path)
    return start.startswith(_ONNX_START) and not _is_safetensors(start)


def read_state(path: Path, expected: str) -> State:
    """The tensors of a safetensors, PyTorch or Caffe file. `expected` is for the error's message."""
    start = _start(path)
    if _is_safetensors(start):
        return checkpoints.read_safetensors(path)
    if start.startswith((b"PK\x03\x04", b"\x80")):
        return checkpoints.read_torch(path)
    if start.startswith(_CAFFE_STARTS):
        return read_caffemodel(path)
    found = "an ONNX model" if is_onnx(path) else f"a file that starts with {start!r}" if start else "empty"
    raise WeightsError(f"{path} is {found}; expected {expected}. Check the path, or download it again.")


def egnet_from_state(state: State, origin: object) -> EGNet:
    if "base.conv1.weight" in state:
        return load_strictly(lambda: EGNet("resnet50"), state, origin, "EGNet on ResNet-50")
    return load_strictly(lambda: EGNet("vgg16"), state, origin, "EGNet")


def saliency_from_state(state: State, origin: object) -> EGNet | sacnet.SACNet:
    return sacnet.from_state(state, origin) if sacnet.is_state(state) else egnet_from_state(state, origin)


def read_vgg16(path: Path) -> VGG16:
    """The convolutions of timm's or torchvision's ImageNet VGG16."""
    state = read_state(path, "VGG16's model.safetensors")
    features = {name.removeprefix("features."): value for name, value in state.items() if "features." in name}
    return load_strictly(VGG16, features, path, "VGG16")


def read_dino(path: Path, size: Size) -> dino.DinoV2:
    try:
        state = dino.fold_published(read_state(path, "DINOv2-S's model.safetensors"), size)
    except KeyError as error:
        raise WeightsError(f"{path} is not DINOv2-S: it has no {error}. Give the right file.") from error
    return load_strictly(lambda: dino.DinoV2(size), state, path, "DINOv2-S")
