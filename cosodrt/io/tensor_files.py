"""Looking into a file of weights without the libraries that load its tensors."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from cosodrt.errors import WeightsError

Arrays = dict[str, np.ndarray]


def start_of(path: Path) -> bytes:
    """Return enough of a file's first bytes to recognise its format."""
    with path.open("rb") as file:
        return file.read(10)


def is_torch_file(start: bytes) -> bool:
    """Recognise what `torch.save` writes: a zip archive or, in its old format, a pickle."""
    return start.startswith((b"PK\x03\x04", b"\x80")) and not is_safetensors(start)


def as_array(tensor: Any) -> np.ndarray:
    """Return the values of a NumPy array, or of a PyTorch tensor on any device, as an FP32 array."""
    values = tensor if isinstance(tensor, np.ndarray) else tensor.detach().cpu().float().numpy()
    return values.astype(np.float32, copy=False)


def is_safetensors(start: bytes) -> bool:
    """Recognise the format by a file's first nine bytes: the header's length, which is below 2³², and a brace."""
    return start[4:9] == b"\0\0\0\0{"


def safetensors_header(path: Path) -> dict[str, Any]:
    """Return the header, which has each tensor's description and `__metadata__`. It is empty for other formats."""
    with path.open("rb") as file:
        if not is_safetensors(start := file.read(9)):
            return {}
        file.seek(8)
        try:
            return json.loads(file.read(min(int.from_bytes(start[:8], "little"), path.stat().st_size)))
        except ValueError as error:
            raise WeightsError(f"{path} is not a whole safetensors file. Download or copy it again.") from error
