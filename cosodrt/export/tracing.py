"""A PyTorch module to an FP32 ONNX graph with a dynamic batch."""

import copy
import gc
import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import onnx
import torch
from torch import Tensor, nn

from cosodrt.errors import InputError
from cosodrt.export.recurrence import write_out

OPSET = 19  # the first with FP16 and FP8 Q/DQ; TensorRT 10.3 parses up to 20
IR_VERSION = 9  # that of opset 19; JetPack 6's ONNX Runtime reads up to 10


@contextmanager
def _collector_paused() -> Iterator[None]:
    """The exporter makes millions of small objects, and searching them for cycles is a sixth of its time."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def trace(
    module: nn.Module, inputs: Mapping[str, Tensor], outputs: Sequence[str], scan: str = "scan"
) -> onnx.ModelProto:
    """`inputs` are examples with a batch of two or more, in the order of `forward`'s arguments.

    `scan` is the form that SAC-Net's recurrence takes, if the module has one: "scan" or "unrolled".
    """
    if scan not in ("scan", "unrolled"):
        raise InputError(f"The recurrence cannot be exported as {scan!r}. Choose scan or unrolled.")
    model = capture(module, inputs, outputs)
    write_out(model, unrolled=scan == "unrolled")
    return model


def capture(module: nn.Module, inputs: Mapping[str, Tensor], outputs: Sequence[str]) -> onnx.ModelProto:
    """The slow half of `trace`, which leaves each recurrence as one node that no runtime knows."""
    for chatty in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(chatty).setLevel(logging.ERROR)
    batch = torch.export.Dim("batch")
    with warnings.catch_warnings(), _collector_paused():
        warnings.simplefilter("ignore")
        program = torch.onnx.export(
            module,
            tuple(inputs.values()),
            input_names=list(inputs),
            output_names=list(outputs),
            dynamic_shapes=tuple({0: batch} for _ in inputs),
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    model.ir_version = IR_VERSION
    _forget_origin(model.graph)
    _cast_first(model.graph)
    return model


def _cast_first(graph: onnx.GraphProto) -> None:
    """TensorRT 10 lets only a Cast read a uint8 input, so the batch's length is taken from the cast's result."""
    for value in graph.input:
        readers = [node for node in graph.node if value.name in node.input]
        if value.type.tensor_type.elem_type == onnx.TensorProto.UINT8 and len(readers) > 1:
            cast = copy.deepcopy(next(node for node in readers if node.op_type == "Cast"))
            for node in readers:
                if node.op_type == "Shape":
                    node.input[0] = cast.output[0]
            graph.node.remove(cast)
            graph.node.insert(0, cast)


def _forget_origin(graph: onnx.GraphProto) -> None:
    """Drop the exporter's notes: their stack traces name folders of this machine."""
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        part.ClearField("metadata_props")
        part.ClearField("doc_string")
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _forget_origin(attribute.g)
