"""The rewrites that the runtime applies when it loads a graph. `onnx_ir` is imported only when one of them runs."""

import hashlib
from contextlib import suppress
from pathlib import Path

from cosodrt.errors import InputError
from cosodrt.io import cache
from cosodrt.io.files import sha256, write_atomically
from cosodrt.system import extras


def with_constant_sizes(serialised: bytes) -> bytes:
    """Return a serialised model after `ConstantResizeSizes`, for ONNX Runtime on a GPU."""
    extras.require("onnx_ir", "ort-gpu", "ONNX Runtime on a GPU")
    from cosodrt.passes.editing import rewrite
    from cosodrt.passes.resize_sizes import ConstantResizeSizes

    return rewrite(serialised, ConstantResizeSizes()).SerializeToString()


def widen(serialised: bytes, is_int8: bool = False) -> bytes:
    """Return a serialised model for ONNX Runtime on a CPU, with FP32 in place of FP16 and INT8 layers in integers."""
    extras.require("onnx_ir", "cpu", f"Running an {'INT8' if is_int8 else 'FP16'} bundle on the CPU")
    from cosodrt.passes.editing import rewrite
    from cosodrt.passes.integer_qdq import IntegerQdq
    from cosodrt.passes.widen import Widen

    passes = [IntegerQdq(), Widen()] if is_int8 else [Widen()]
    return rewrite(serialised, *passes).SerializeToString()


def widened(path: Path, path_sha256: str, is_int8: bool) -> Path | bytes:
    """Find the copy of a graph that a CPU runs in the cache. It is made on first use, and again if it has been damaged.

    Args:
        path: The graph. The copy has FP32 in place of its FP16.
        path_sha256: The hash of that file, which names the copy.
        is_int8: Whether the graph has INT8 layers, which the copy computes in integers.

    Returns:
        The path of the copy or, if the cache cannot be written, its contents.
    """
    copy = cache.root() / "widened" / f"{path_sha256}{'-integers' * is_int8}.onnx"
    checksum = copy.with_suffix(".sha256")
    with suppress(OSError):
        if checksum.read_bytes() == sha256(copy).encode():
            return copy
    graph = widen(path.read_bytes(), is_int8)
    try:
        write_atomically(copy, graph)
        write_atomically(checksum, hashlib.sha256(graph).hexdigest().encode())
    except (OSError, InputError):  # InputError means that a file is where the folder should be.
        return graph
    return copy
