"""Reading a file of weights into NumPy arrays. A safetensors file needs no PyTorch."""

import re
from pathlib import Path

import numpy as np

from cosodrt.errors import WeightsError, first_line
from cosodrt.io.tensor_files import Arrays, as_array, is_safetensors, is_torch_file, start_of
from cosodrt.system import extras


def read_arrays(path: Path, names: str = "") -> Arrays:
    """Return a safetensors or PyTorch file's tensors in FP32. The caller must check them against a known hash.

    Args:
        path: The file.
        names: A regular expression that matches the start of the name of each tensor that is wanted.
    """
    start = start_of(path)
    if is_torch_file(start):
        checkpoints = extras.require("cosodrt.models.checkpoints", "export", f"Reading the PyTorch checkpoint {path}")
        state = checkpoints.read_torch(path)
        return {name: as_array(tensor) for name, tensor in state.items() if re.match(names, name)}
    if not is_safetensors(start):
        raise WeightsError(f"{path} is neither a safetensors file nor a PyTorch checkpoint. Download or copy it again.")
    safetensors = extras.require("safetensors", "hub", f"Reading {path}")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            wanted = filter(re.compile(names).match, file.keys())
            return {name: file.get_tensor(name).astype(np.float32, copy=False) for name in wanted}
    except (safetensors.SafetensorError, TypeError, AttributeError) as error:  # NumPy lacks some types, such as BF16.
        raise WeightsError(f"Cannot read {path} ({first_line(error)}). Download or copy it again.") from error
