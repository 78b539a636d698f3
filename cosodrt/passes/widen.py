"""An FP16 graph as FP32, for CPUs, where half arithmetic is slow."""

import hashlib
from contextlib import suppress
from pathlib import Path

import numpy as np

from cosodrt.io import cache
from cosodrt.io.files import sha256, write_atomically
from cosodrt.system import extras


def widen(serialised: bytes) -> bytes:
    onnx = extras.require("onnx", "cpu", "Running an FP16 bundle on the CPU")
    half, full = onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT
    model = onnx.load_from_string(serialised)
    graphs = [model.graph]
    for graph in graphs:
        attributes = [(node, attribute) for node in graph.node for attribute in node.attribute]
        graphs += [attribute.g for _, attribute in attributes if attribute.HasField("g")]
        for tensor in (
            *graph.initializer,
            *(attribute.t for _, attribute in attributes if attribute.HasField("t")),
        ):
            if tensor.data_type == half:
                values = onnx.numpy_helper.to_array(tensor).astype(np.float32)
                tensor.CopyFrom(onnx.numpy_helper.from_array(values, tensor.name))
        for node, attribute in attributes:
            if node.op_type == "Cast" and attribute.name == "to" and attribute.i == half:
                attribute.i = full
        for value in (*graph.input, *graph.output, *graph.value_info):
            if value.type.tensor_type.elem_type == half:
                value.type.tensor_type.elem_type = full
    return model.SerializeToString()


def widened(path: Path, path_sha256: str) -> Path | bytes:
    """Return the graph's FP32 copy in the cache, which is made on first use, and again if it has been damaged.

    If the cache cannot be written, the copy is returned in memory.
    """
    copy = cache.root() / "widened" / f"{path_sha256}.onnx"
    checksum = copy.with_suffix(".sha256")
    with suppress(OSError):
        if checksum.read_bytes() == sha256(copy).encode():
            return copy
    graph = widen(path.read_bytes())
    try:
        cache.folder("widened")
        write_atomically(copy, graph)
        write_atomically(checksum, hashlib.sha256(graph).hexdigest().encode())
    except OSError:
        return graph
    return copy
