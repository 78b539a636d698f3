"""Recording the input of each network's first convolution in PyTorch, so that `verify` can check preprocessing."""

import numpy as np
import torch
from torch import Tensor, nn

from cosodrt.bundle.noise_probe import first_layer_key, noise, thinned
from cosodrt.runtime.assembly import Assembly, Part
from cosodrt.runtime.protocols import Tensors


class _Reached(Exception):
    """Ends a forward pass, and carries the tensor that it had reached."""


def _first_layer_input(part: Part, inputs: Tensors) -> np.ndarray | None:
    """Return the thinned input, or None for a user's ONNX model, which has no layers in PyTorch."""

    def stop(_: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        raise _Reached(arguments[0])

    layers = [layer for layer in part.module.modules() if isinstance(layer, nn.Conv2d) and layer.in_channels == 3]
    if not layers:
        return None
    hook = layers[0].register_forward_pre_hook(stop)
    try:
        part.module(*(torch.from_numpy(inputs[name][:1]) for name in part.signature.inputs))
    except _Reached as reached:
        return thinned(reached.args[0].numpy())
    finally:
        hook.remove()
    return None


def first_layer_inputs(assembly: Assembly, sample: Tensors) -> Tensors:
    """Return the entries that `sample`, which has every network's inputs, needs for the check of preprocessing."""
    frame = noise(assembly.size)[None]
    found = {
        first_layer_key(name): _first_layer_input(part, sample | {part.signature.image: frame})
        for name, part in assembly.parts.items()
    }
    return {key: planes for key, planes in found.items() if planes is not None}
