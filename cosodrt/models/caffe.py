"""The layers of a .caffemodel, read without Caffe, as the state_dict of SAC-Net."""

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

from cosodrt.errors import WeightsError, some
from cosodrt.models.checkpoints import State
from cosodrt.models.sacnet.network import SACNet

_Field = descriptor_pb2.FieldDescriptorProto
_LARGEST_MESSAGE = 2**31 - 1
_SCHEMA: dict[str, dict[str, tuple[int, Any]]] = {
    # What is needed of Caffe's messages: each field's number and type, in a list where it repeats.
    "Shape": {"dim": (1, [_Field.TYPE_INT64])},
    "Blob": {
        **{name: (n, _Field.TYPE_INT32) for n, name in enumerate(("num", "channels", "height", "width"), 1)},
        "data": (5, _Field.TYPE_BYTES),  # packed floats, which NumPy reads in one go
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
        for name, (number, kind) in fields.items():
            field = message.field.add(name=name, number=number, label=_Field.LABEL_OPTIONAL)
            if isinstance(kind, list):
                field.label, kind = _Field.LABEL_REPEATED, kind[0]
            if isinstance(kind, str):
                field.type, field.type_name = _Field.TYPE_MESSAGE, f".caffe.{kind}"
            else:
                field.type = kind
    return message_factory.GetMessages([file])["caffe.Net"]


class Blob(NamedTuple):
    shape: tuple[int, ...]
    values: Tensor
    """Flat."""

    def fits(self, shape: tuple[int, ...]) -> bool:
        """Old files give every blob four dimensions, by adding ones in front."""
        return self.shape in (shape, (1,) * (4 - len(shape)) + shape)


def _damaged(path: Path, fault: str) -> WeightsError:
    return WeightsError(
        f"{path} is not a whole .caffemodel ({fault}); expected SAC-Net's weights. "
        "Download or copy it again, or give the right file."
    )


def _read_blob(blob: Any, layer: str, path: Path) -> Blob:
    shape = tuple(blob.shape.dim if blob.HasField("shape") else (blob.num, blob.channels, blob.height, blob.width))
    data = blob.data
    if len(shape) > 32 or min(shape, default=1) < 1 or len(data) != 4 * math.prod(shape):  # Caffe allows 32 axes
        raise _damaged(path, f"layer {layer} has {len(data)} bytes for float32 of shape {list(shape[:32])}")
    return Blob(shape, torch.from_numpy(np.frombuffer(data, "<f4").astype(np.float32)))


def read_layers(path: Path) -> dict[str, list[Blob]]:
    """The blobs of each layer that has any, by the layer's name."""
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
            name = repr(layer.name[:100])[2:-1]  # escaped, as it may be printed
            if name in layers:
                raise _damaged(path, f"it has two layers named {name}")
            layers[name] = [_read_blob(blob, name, path) for blob in layer.blobs]
    if not layers:
        raise _damaged(path, f"its {size:,} bytes hold no layer with weights")
    return layers


def _backbone_names(network: SACNet, depth: int) -> Iterator[tuple[str, str]]:
    yield from (("conv1", "base.conv1"), ("bn_conv1", "base.bn1"), ("scale_conv1", "base.bn1"))
    parts = {"2a": ("conv1", "bn1"), "2b": ("conv2", "bn2"), "2c": ("conv3", "bn3")}
    for stage in (1, 2, 3, 4):
        for index, _ in enumerate(network.base.get_submodule(f"layer{stage}").children()):
            numbered = depth == 101 and stage in (2, 3) and index > 0
            block = f"{stage + 1}{f'b{index}' if numbered else 'abcdef'[index]}"
            shortcut = {} if index else {"1": ("downsample.0", "downsample.1")}
            for part, (convolution, norm) in (shortcut | parts).items():
                for kind, module in (("res", convolution), ("bn", norm), ("scale", norm)):
                    yield f"{kind}{block}_branch{part}", f"base.layer{stage}.{index}.{module}"


def _decoder_names(index: int) -> Iterator[tuple[str, str]]:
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
    """Where each of the authors' layers goes in the network of one depth."""

    def __init__(self, depth: Literal[50, 101]) -> None:
        with torch.device("meta"):
            self.network = SACNet(depth)
        self.modules = dict(_backbone_names(self.network, depth))
        for index in range(len(self.network.heads)):
            self.modules.update(_decoder_names(index))

    def shapes(self, layer: str) -> list[tuple[int, ...]]:
        module = self.network.get_submodule(self.modules[layer])
        shapes = [tuple(parameter.shape) for parameter in module.parameters(recurse=False)]
        if layer.startswith("rat"):
            return [(4 * shapes[0][-1],), shapes[0][-1:]]
        if layer.startswith("bn"):
            return [*shapes, (1,)]
        return [(*shapes[0], 1, 1), shapes[1]] if isinstance(module, nn.Linear) else shapes

    def faults(self, layers: dict[str, list[Blob]]) -> dict[str, list[str]]:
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
            if name.startswith("bn"):  # stored as running sums, then the count that divides them
                keys, count = ("running_mean", "running_var"), values.pop()
                values = [total / count if count else torch.zeros_like(total) for total in values]
            for key, value in zip(keys, values, strict=False):
                state[f"{module}.{key}"] = value.view(expected[f"{module}.{key}"].shape)
        return state


def _attenuation(stored: Tensor) -> Tensor:
    """From Caffe's left, up, right, down. Weight decay can leave denormals, which only slow a CPU down."""
    factors = stored.view(4, -1)[[0, 2, 1, 3]]
    return factors.where(factors.abs() >= torch.finfo(factors.dtype).tiny, 0)


def to_state(layers: dict[str, list[Blob]], origin: object) -> State:
    """The state_dict of `SACNet`, of either depth, from exactly that network's layers."""
    depth: Literal[50, 101] = 101 if any(re.match(r"res\db\d", name) for name in layers) else 50
    layout = _Layout(depth)
    if found := "; ".join(f"{fault}: {some(names)}" for fault, names in layout.faults(layers).items() if names):
        raise WeightsError(
            f"{origin} does not hold the {len(layout.modules)} layers of SAC-Net on ResNet-{depth}; it has "
            f"{len(layers)} ({found}). Download or copy it again, or give the right file."
        )
    return layout.state(layers)


def read_caffemodel(path: Path) -> State:
    """The authors' file as the state_dict of `SACNet`."""
    return to_state(read_layers(path), path)
