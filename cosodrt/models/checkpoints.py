"""Reading named tensors without running pickled code, and loading them strictly."""

import pickle
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

import safetensors.torch
import torch
from torch import Tensor, nn

from cosodrt.errors import WeightsError, first_few, first_line
from cosodrt.models import integrity

State = dict[str, Tensor]
Module = TypeVar("Module", bound=nn.Module)


def read_safetensors(path: Path) -> State:
    """Return the tensors of a safetensors file, or raise a WeightsError if it is damaged."""
    try:
        state = safetensors.torch.load_file(path)
    except safetensors.SafetensorError as error:
        raise WeightsError(
            f"{path} is not a whole safetensors file ({first_line(error)}). Download or copy it again."
        ) from error
    integrity.check_safetensors(path, state)
    return state


def read_torch(path: Path) -> State:
    """Read a `torch.save`d state_dict, old format or zip, whatever device it was saved from."""
    try:
        with warnings.catch_warnings(), path.open("rb") as file:
            warnings.simplefilter("ignore")  # PyTorch warns about the pickle protocol of old files.
            state = torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise WeightsError(
            f"{path} is damaged, or holds pickled objects that could run code; expected a plain state_dict. "
            "Download it again, or save it with torch.save(model.state_dict(), path)."
        ) from error
    except Exception as error:  # torch.load raises many types of exception on damaged data.
        raise WeightsError(
            f"{path} is not a whole PyTorch checkpoint ({first_line(error)}). Download or copy it again."
        ) from error
    if not isinstance(state, dict) or not all(
        isinstance(name, str) and isinstance(value, Tensor) for name, value in state.items()
    ):
        raise WeightsError(
            f"{path} holds a {type(state).__name__} that is not just named tensors; expected a plain "
            "state_dict. Save it with torch.save(model.state_dict(), path)."
        )
    integrity.check_torch_file(path)
    return {name.removeprefix("module."): value for name, value in state.items()}  # nn.DataParallel adds this prefix.


def load_strictly(build: Callable[[], Module], state: Mapping[str, Tensor], origin: object, what: str) -> Module:
    """Build a module with the given weights, and return it in eval mode. No weight is initialised at random.

    Args:
        build: A function that constructs the module.
        state: Exactly the module's tensors, all finite. Anything else raises a WeightsError.
        origin: What to call the file in that error.
        what: What to call the network in that error.
    """
    with torch.device("meta"):
        module = build()
    counters = {name: torch.tensor(0) for name in module.state_dict() if name.endswith("num_batches_tracked")}
    expected, given = module.state_dict(), {**state, **counters}
    faults = {
        "missing": [name for name in expected if name not in given],
        "unexpected": [name for name in given if name not in expected],
        "misshapen": [
            f"{name} {list(value.shape)} instead of {list(expected[name].shape)}"
            for name, value in given.items()
            if name in expected and value.shape != expected[name].shape
        ],
        "not finite": [name for name, value in given.items() if not value.isfinite().all()],
    }
    if found := "; ".join(f"{fault}: {first_few(names)}" for fault, names in faults.items() if names):
        raise WeightsError(f"{origin} does not hold the weights of {what} ({found}). Give the right file.")
    module.load_state_dict({name: value.to(expected[name].dtype) for name, value in given.items()}, assign=True)
    return module.eval()
