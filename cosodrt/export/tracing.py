"""Tracing a PyTorch module into an FP32 ONNX graph with a dynamic batch."""

import gc
import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import onnx
import onnx_ir as ir
import onnxscript.optimizer
import torch
from onnx_ir.passes import common
from torch import Tensor, nn

from cosodrt.errors import InputError
from cosodrt.passes.cast_first import CastFirst
from cosodrt.passes.clear_metadata import ClearMetadata
from cosodrt.passes.conventions import IR_VERSION, OPSET
from cosodrt.passes.editing import rewrite
from cosodrt.passes.expand_recurrence import ExpandRecurrence

logger = logging.getLogger(__name__)

_SLOW_TO_UNROLL = 100
"""From this many steps on, TensorRT is slow to build an unrolled recurrence. See docs/sacnet.md."""


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Pause the garbage collector. Searching the exporter's millions of objects for cycles is a sixth of its time."""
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
    """Export a module as an ONNX model of standard operators.

    Args:
        module: The network, in evaluation mode.
        inputs: An example of each input by name, in the order of `forward`'s arguments, with a batch of two or more.
        outputs: The names to give to the outputs.
        scan: The form that SAC-Net's recurrence takes, if the module has one: "scan" or "unrolled".

    Returns:
        The FP32 model, in which the first axis of every input is dynamic.
    """
    if scan not in ("scan", "unrolled"):
        raise InputError(f"The recurrence cannot be exported as {scan!r}. Choose scan or unrolled.")
    return rewrite(capture(module, inputs, outputs), ExpandRecurrence(unrolled=scan == "unrolled"))


def _tidy(model: ir.Model) -> None:
    """Fold a model's constants and remove its repeated and unused nodes, without rewriting its arithmetic."""
    common.InlinePass()(model)
    onnxscript.optimizer.fold_constants(model, onnx_shape_inference=True)
    ir.passes.Sequential(
        common.RemoveUnusedNodesPass(),
        common.RemoveUnusedOpsetsPass(),
        common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        common.DeduplicateInitializersPass(),
        common.CommonSubexpressionEliminationPass(),
    )(model)


def capture(module: nn.Module, inputs: Mapping[str, Tensor], outputs: Sequence[str], literal: bool = False) -> ir.Model:
    """Run PyTorch's exporter, which is the slow part of `trace` and takes the same arguments.

    In the model that is returned, each recurrence is still a single node that no runtime knows.

    The exporter's optimiser takes any term under 1e-8 for zero, and drops it. A module that relies on such terms to
    keep from dividing by zero needs `literal`, which leaves that optimiser out.
    """
    for library in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(library).setLevel(logging.ERROR)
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
            optimize=not literal,
            verbose=False,
        )
    assert program is not None
    if literal:
        _tidy(program.model)
    program.model.ir_version = IR_VERSION
    return ir.passes.Sequential(ClearMetadata(), CastFirst())(program.model).model


def check_unrolling(size: int) -> None:
    """Warn if TensorRT would take impractically long to build SAC-Net unrolled for images whose longer side is `size`.

    The longest recurrence has one step for every four pixels of that side.
    """
    if (steps := size // 4) >= _SLOW_TO_UNROLL:
        logger.warning(
            "At %d×%d, --scan unrolled writes out two chains of about %d steps. TensorRT takes about four "
            "times as long to build that as a Scan, and compiling such a chain for the GPU may not finish "
            "in a practical time. Use --scan scan, or a smaller --size.",
            size,
            size,
            steps,
        )
