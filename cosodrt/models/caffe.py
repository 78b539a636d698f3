"""Converting SAC-Net's .caffemodel files to PyTorch state_dicts, without Caffe."""

import math
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from google.protobuf import descriptor_pb2, message_factory
from google.protobuf.message import DecodeError
from torch import Tensor, nn

from cosodrt.errors import WeightsError, first_few
from cosodrt.models.checkpoints import State
from cosodrt.models.sacnet.network import SACNet

_Field = descriptor_pb2.FieldDescriptorProto
_LARGEST_MESSAGE = 2**31 - 1
_SCHEMA: dict[str, dict[str, tuple[int, Any]]] = {
    # These are the fields of Caffe's messages that are needed, with their numbers and types. The type of a repeated
    # field is in a list.
    "Shape": {"dim": (1, [_Field.TYPE_INT64])},
    "Blob": {
        **{name: (n, _Field.TYPE_INT32) for n, name in enumerate(("num", "channels", "height", "width"), 1)},
        "data": (5, _Field.TYPE_BYTES),  # These are packed floats, taken as bytes so that NumPy can read them at once.
        "shape": (7, "Shape"),
    },
    "Layer": {"name": (1, _Field.TYPE_BYTES), "blobs": (7, ["Blob"])},
    "OldLayer": {"name": (4, _Field.TYPE_BYTES), "blobs": (6, ["Blob"])},
    "Net": {"old_layers": (2, ["OldLayer"]), "layers": (100, ["Layer"])},
}


@cache
def _net_message() -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="caffe.proto", package="caffe")
    for title, fields in _SCHEMA.items():
        message = file.message_type.add(name=title)
        for name, (number, field_type) in fields.items():
            field = message.field.add(name=name, number=number, label=_Field.LABEL_OPTIONAL)
            if isinstance(field_type, list):
                field.label, field_type = _Field.LABEL_REPEATED, field_type[0]
            if isinstance(field_type, str):
                field.type, field.type_name = _Field.TYPE_MESSAGE, f".caffe.{field_type}"
            else:
                field.type = field_type
    return message_factory.GetMessages([file])["caffe.Net"]


class Blob(NamedTuple):
    """One of a Caffe layer's parameter tensors."""

    shape: tuple[int, ...]
    values: Tensor
    """The float32 values, flattened to one dimension."""

    def fits(self, shape: tuple[int, ...]) -> bool:
        """Tell whether the blob has this shape. Old files pad every shape to four dimensions with leading ones."""
        return self.shape in (shape, (1,) * (4 - len(shape)) + shape)


def _damaged(path: Path, fault: str) -> WeightsError:
    return WeightsError(
        f"{path} is not a whole .caffemodel ({fault}); expected SAC-Net's weights. "
        "Download or copy it again, or give the right file."
    )


def _read_blob(blob: Any, layer: str, path: Path) -> Blob:
    shape = tuple(blob.shape.dim if blob.HasField("shape") else (blob.num, blob.channels, blob.height, blob.width))
    data = blob.data
    # Caffe allows at most 32 axes.
    if len(shape) > 32 or min(shape, default=1) < 1 or len(data) != 4 * math.prod(shape):
        raise _damaged(path, f"layer {layer} has {len(data)} bytes for float32 of shape {list(shape[:32])}")
    return Blob(shape, torch.from_numpy(np.frombuffer(data, "<f4").astype(np.float32)))


def read_layers(path: Path) -> dict[str, list[Blob]]:
    """Read the parameters in a .caffemodel file of any network.

    Args:
        path: The file, in Caffe's current or old layer format.

    Returns:
        The blobs of each layer that has any, by the layer's name.

    Raises:
        WeightsError: The file is unreadable, damaged or of another format.
    """
    try:
        if (size := path.stat().st_size) > _LARGEST_MESSAGE:
            raise _damaged(path, f"it has {size:,} bytes, and the format holds 2 GiB at most")
        net = _net_message().FromString(path.read_bytes())
    except OSError as error:
        raise WeightsError(f"Cannot read {path} ({error.strerror}). Give a .caffemodel file.") from error
    except DecodeError as error:
        raise _damaged(path, f"its {size:,} bytes are cut short, or of another format") from error
    layers: dict[str, list[Blob]] = {}
    for layer in (*net.old_layers, *net.layers):
        if layer.blobs:
            name = repr(layer.name[:100])[2:-1]  # The name is escaped, because a message may print it.
            if name in layers:
                raise _damaged(path, f"it has two layers named {name}")
            layers[name] = [_read_blob(blob, name, path) for blob in layer.blobs]
    if not layers:
        raise _damaged(path, f"its {size:,} bytes hold no layer with weights")
    return layers


def _backbone_names(network: SACNet, depth: int) -> Iterator[tuple[str, str]]:
    """Yield the name of each Caffe layer in the ResNet, with the name of the module that takes its weights."""
    yield from (("conv1", "base.conv1"), ("bn_conv1", "base.bn1"), ("scale_conv1", "base.bn1"))
    parts = {"2a": ("conv1", "bn1"), "2b": ("conv2", "bn2"), "2c": ("conv3", "bn3")}
    for stage in (1, 2, 3, 4):
        for index, _ in enumerate(network.base.get_submodule(f"layer{stage}").children()):
            numbered = depth == 101 and stage in (2, 3) and index > 0
            block = f"{stage + 1}{f'b{index}' if numbered else 'abcdef'[index]}"
            shortcut = {} if index else {"1": ("downsample.0", "downsample.1")}
            for part, (convolution, norm) in (shortcut | parts).items():
                for prefix, module in (("res", convolution), ("bn", norm), ("scale", norm)):
                    yield f"{prefix}{block}_branch{part}", f"base.layer{stage}.{index}.{module}"


def _decoder_names(index: int) -> Iterator[tuple[str, str]]:
    """Yield the name of each Caffe layer in one pyramid level, with the name of the module that takes its weights."""
    level = index + 2
    blocks = [(f"feature{level}", f"scale_feature{level}", f"heads.{index}.feature")]
    if level == 5:
        blocks.append(("c5", "scale_p5", f"pyramid.lateral.{index}"))
    else:
        blocks.append((f"newC{level}", f"scale_c{level}", f"pyramid.lateral.{index}"))
        blocks.append((f"p{level}", f"scale_p{level}", f"pyramid.smooth.{index}"))
    for turn in (1, 2):
        names = [f"atten{turn}_c{number}-context{level}" for number in (1, 2, 3)]
        attention = f"rounds.{turn - 1}.attention.{index}"
        blocks += [(names[j], f"scale_{names[j]}", f"{attention}.{j}") for j in (0, 1)]
        yield names[2], f"{attention}.2"
        yield f"context_conv{level}-{turn}", f"rounds.{turn - 1}.reduce.{index}"
        yield from ((f"rat{level}-{turn}{branch}", f"rounds.{turn - 1}") for branch in "abc")
    for convolution, scale, block in blocks:
        yield from ((convolution, f"{block}.0"), (scale, f"{block}.1"))
    yield f"context{level}", f"heads.{index}.context"
    yield f"scale_context{level}", f"heads.{index}.norm"
    yield f"predict{level}", f"heads.{index}.predict"


class _Layout:
    """Maps the authors' Caffe layers to the modules of a `SACNet` of one depth."""

    def __init__(self, depth: Literal[50, 101]) -> None:
        with torch.device("meta"):
            self.network = SACNet(depth)
        self.modules = dict(_backbone_names(self.network, depth))
        for index in range(len(self.network.heads)):
            self.modules.update(_decoder_names(index))

    def shapes(self, layer: str) -> list[tuple[int, ...]]:
        """Return the shapes that a Caffe layer's blobs must have."""
        module = self.network.get_submodule(self.modules[layer])
        shapes = [tuple(parameter.shape) for parameter in module.parameters(recurse=False)]
        if layer.startswith("rat"):
            return [(4 * shapes[0][-1],), shapes[0][-1:]]
        if layer.startswith("bn"):
            return [*shapes, (1,)]
        return [(*shapes[0], 1, 1), shapes[1]] if isinstance(module, nn.Linear) else shapes

    def faults(self, layers: dict[str, list[Blob]]) -> dict[str, list[str]]:
        """Return the layers that do not fit the network, under a description of each fault."""
        misshapen, impossible = [], []
        for name in filter(self.modules.__contains__, layers):
            blobs, shapes = layers[name], self.shapes(name)
            if len(blobs) != len(shapes) or not all(map(Blob.fits, blobs, shapes)):
                found = [list(blob.shape) for blob in blobs[:4]]
                misshapen.append(f"{name} {found} instead of {[list(shape) for shape in shapes]}")
            elif name.startswith("bn") and (blobs[1].values * blobs[2].values < 0).any():
                impossible.append(name)
        return {
            "missing": [name for name in self.modules if name not in layers],
            "unexpected": [name for name in layers if name not in self.modules],
            "misshapen": misshapen,
            "negative variance": impossible,
            "not finite": [
                name for name, blobs in layers.items() if not all(np.isfinite(b.values.numpy()).all() for b in blobs)
            ],
        }

    def state(self, layers: dict[str, list[Blob]]) -> State:
        expected = self.network.state_dict()
        state = {key: torch.zeros(like.shape, dtype=like.dtype) for key, like in expected.items()}
        for name, module in self.modules.items():
            values = [blob.values for blob in layers[name]]
            if name.startswith("rat"):
                level, branch = int(name[3]) - 2, "abc".index(name[-1])
                state[f"{module}.attenuation"][level, :, branch] = _attenuation(values[0])
                state[f"{module}.slope"][level, branch] = values[1]
                continue
            keys = ("weight", "bias")
            # Caffe stores the mean and the variance as running sums, followed by the count to divide by.
            if name.startswith("bn"):
                keys, count = ("running_mean", "running_var"), values.pop()
                values = [total / count if count else torch.zeros_like(total) for total in values]
            for key, value in zip(keys, values, strict=False):
                state[f"{module}.{key}"] = value.view(expected[f"{module}.{key}"].shape)
        return state


def _attenuation(stored: Tensor) -> Tensor:
    """Reorder the attenuation factors from Caffe's left, up, right, down to our left, right, up, down.

    Denormal values become zero. Weight decay can leave them, and their only effect is to slow a CPU down.
    """
    factors = stored.view(4, -1)[[0, 2, 1, 3]]
    return factors.where(factors.abs() >= torch.finfo(factors.dtype).tiny, 0)


def to_state(layers: dict[str, list[Blob]], origin: object) -> State:
    """Convert Caffe layers to the state_dict of `SACNet`. The layers' names tell ResNet-50 from ResNet-101.

    Args:
        layers: The result of `read_layers`. It must hold exactly SAC-Net's layers.
        origin: What to call the file in an error message.

    Returns:
        The network's tensors, by name.

    Raises:
        WeightsError: A layer is missing or unexpected, or has the wrong shape or impossible values.
    """
    depth: Literal[50, 101] = 101 if any(re.match(r"res\db\d", name) for name in layers) else 50
    layout = _Layout(depth)
    if found := "; ".join(f"{fault}: {first_few(names)}" for fault, names in layout.faults(layers).items() if names):
        raise WeightsError(
            f"{origin} does not hold the {len(layout.modules)} layers of SAC-Net on ResNet-{depth}; it has "
            f"{len(layers)} ({found}). Download or copy it again, or give the right file."
        )
    return layout.state(layers)


def read_caffemodel(path: Path) -> State:
    """Read SAC-Net's weights from the authors' Caffe format.

    Args:
        path: A .caffemodel file of SAC-Net on ResNet-50 or ResNet-101.

    Returns:
        The state_dict of `SACNet`, which `cosodrt.models.sacnet.from_state` turns into the network.

    Raises:
        WeightsError: The file is unreadable or damaged, or belongs to another network.
    """
    return to_state(read_layers(path), path)
