"""Looking into a safetensors file without the libraries that load its tensors."""

import json
from pathlib import Path
from typing import Any

from cosodrt.errors import WeightsError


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
