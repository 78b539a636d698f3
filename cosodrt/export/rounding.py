"""Showing on a CPU what FP16 does to a graph's results.

ONNX Runtime's CPU provider computes most FP16 operators in FP32 and hands the results on unrounded, so
a plain run shows neither overflow nor most of the error.
"""

import onnx

from cosodrt.bundle.folder import Bundle
from cosodrt.runtime.backends.onnx_runtime.runners import CpuRunner
from cosodrt.runtime.backends.onnx_runtime.sessions import CpuSession


def emulate_half(model: onnx.ModelProto, in_integers: bool = False) -> onnx.ModelProto:
    """Make an FP16 model round and overflow on a CPU as it would on a GPU.

    Args:
        model: The FP16 model, which does not change. Nodes with a body must be FP32, as `to_half` leaves them.
        in_integers: Compute INT8 layers in integers, as the CPU back end does. Otherwise their Q/DQ runs as written.

    Returns:
        A copy with the same inputs and outputs, which computes in FP32 and rounds every FP16 tensor. So each operator
        accumulates in FP32, as tensor cores can, and no two operators are fused.
    """
    # These import `onnx_ir`, which is slow, and which the check of an FP32 graph does not need.
    from cosodrt.passes.editing import rewrite
    from cosodrt.passes.integer_qdq import IntegerQdq
    from cosodrt.passes.round_half import RoundHalf
    from cosodrt.passes.tensor_types import ForgetTypes, InferTypes

    return rewrite(model, InferTypes(), *[IntegerQdq()] * in_integers, RoundHalf(), ForgetTypes())


def rounding_runner(bundle: Bundle, name: str, in_integers: bool = False) -> CpuRunner:
    """Return a CPU runner for the bundle's network called `name`, which runs the graph of `emulate_half`."""
    network = bundle.network(name)
    path = bundle.path(network.file)
    graph = emulate_half(onnx.load(path), in_integers).SerializeToString() if bundle.manifest.has_half_tensors else path
    return CpuRunner(CpuSession(graph), network, one_at_a_time=in_integers)
