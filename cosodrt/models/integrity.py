"""Noticing damage in files of weights, most of whose formats would load any bytes without complaint.

A copy or a download that is cut short often leaves a file of the right length whose end is zeros. Its network still
runs, and gives maps that are blank or white.
"""

import hashlib
import json
import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cosodrt.errors import WeightsError
from cosodrt.io.files import sha256
from cosodrt.io.tensor_files import as_array, safetensors_header
from cosodrt.models import registry
from cosodrt.models.spec import ModelSpec

RECORD = "training"
"""The entry of a safetensors header in which `cosodrt train` describes its run, as a JSON object."""
CHECKSUM = "tensors_sha256"
"""The key of the tensors' digest in that object."""

# Training leaves no run of zeros at the end of a file. Weights from elsewhere may end in a layer that is all zeros, so
# it takes a whole disk block of them to count as damage.
_ZEROS_AFTER_TRAINING, _ZEROS_IN_ANY_FILE = 32, 4096


def tensors_sha256(tensors: Mapping[str, Any]) -> str:
    """Return a digest of the tensors' names, shapes and FP32 values, whatever file or order they came in."""
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(json.dumps([name, list(tensor.shape)]).encode())
        digest.update(as_array(tensor).astype("<f4").tobytes())
    return digest.hexdigest()


def _damaged(path: Path, evidence: str) -> WeightsError:
    return WeightsError(f"{path} is damaged: {evidence}. Copy or download it again.")


def _recorded_checksum(record: str) -> object:
    try:
        return json.loads(record).get(CHECKSUM)
    except (ValueError, AttributeError):  # Another program has used the entry for something else.
        return None


def _check_end(path: Path, zeros: int) -> None:
    with path.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - zeros))
        if file.read() == bytes(zeros):
            raise _damaged(path, "it ends in nothing but zeros, as a copy that was cut short does")


def check_head(model: ModelSpec, path: Path) -> None:
    """Check a file that should be the head that comes with `model` against its published hash."""
    if (found := sha256(path)) != model.head_sha256:
        remedy = "Install cosodrt again" if model.head and path.samefile(model.head) else "Copy it again"
        raise WeightsError(
            f"{path} is damaged: it is the head that comes with {model.name}, but its SHA-256 is {found[:12]}…, "
            f"not {model.head_sha256[:12]}…. {remedy}. If you changed it on purpose, save it without its metadata."
        )


def _check_bundled_head(path: Path, header: Mapping[str, object]) -> None:
    """Check a head that comes with cosodrt against its published hash. A copy is recognised by its size and header."""
    for model in registry.MODELS.values():
        if not (model.head and model.head.is_file() and model.head.stat().st_size == path.stat().st_size):
            continue
        if safetensors_header(model.head) == header:
            check_head(model, path)


def check_safetensors(path: Path, tensors: Mapping[str, Any]) -> None:
    """Check a safetensors file for damage: by its stored checksum, or else by a known hash and for trailing zeros."""
    header = safetensors_header(path)
    record = (header.get("__metadata__") or {}).get(RECORD)
    if record and (expected := _recorded_checksum(record)):
        if tensors_sha256(tensors) != expected:
            raise WeightsError(
                f"{path} is damaged: its tensors do not match the checksum that `cosodrt train` stored with them. "
                "Copy it again. If you changed them on purpose, save them without the file's metadata."
            )
        return
    _check_bundled_head(path, header)
    _check_end(path, _ZEROS_AFTER_TRAINING if record else _ZEROS_IN_ANY_FILE)


def check_torch_file(path: Path) -> None:
    """Check a file from `torch.save`. Its usual format is a zip archive, whose checksums PyTorch does not compare."""
    if not zipfile.is_zipfile(path):
        _check_end(path, _ZEROS_IN_ANY_FILE)
        return
    with zipfile.ZipFile(path) as archive:
        has_checksums = any(member.CRC for member in archive.infolist())  # PyTorch can be told to leave them out.
        if has_checksums and (member := archive.testzip()):
            raise _damaged(path, f"its part {member} does not match its checksum")
