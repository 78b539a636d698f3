"""What FP16 does to a graph's results, shown on a CPU.

ONNX Runtime's CPU provider computes most FP16 operators in FP32 and hands the results on unrounded, so
a plain run shows neither overflow nor most of the error.
"""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from cosodrt.bundle.folder import Bundle
from cosodrt.export.half import tensors_of_type, typed_outline, with_graph
from cosodrt.runtime.backends.onnx_runtime.runners import CpuRunner
from cosodrt.runtime.backends.onnx_runtime.sessions import CpuSession

_FLOAT, _HALF = TensorProto.FLOAT, TensorProto.FLOAT16


def _cast(source: str, result: str, kind: int) -> onnx.NodeProto:
    return helper.make_node("Cast", [source], [result], to=kind)


def _widen(weight: TensorProto) -> TensorProto:
    return numpy_helper.from_array(numpy_helper.to_array(weight).astype(np.float32), weight.name)


def emulate_half(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy, with the same inputs and outputs, that computes in FP32 and rounds every FP16 tensor.

    So each operator accumulates in FP32, as tensor cores can, and no two operators are fused. Nodes with
    a body must be FP32, as `to_half` leaves them.
    """
    graph = typed_outline(model)
    halves = tensors_of_type(graph, _HALF) - {weight.name for weight in model.graph.initializer}
    weights = [_widen(weight) if weight.data_type == _HALF else weight for weight in model.graph.initializer]
    nodes = [_cast(value.name, f"{value.name}.rounded", _FLOAT) for value in graph.input if value.name in halves]
    for node in graph.node:
        node.input[:] = [f"{name}.rounded" if name in halves else name for name in node.input]
        nodes.append(node)
        for index, name in enumerate(node.output):
            if name in halves:
                if node.op_type not in ("Cast", "Constant", "ConstantOfShape"):  # these name their own type
                    node.output[index] = f"{name}.exact"
                    nodes.append(_cast(f"{name}.exact", name, _HALF))
                nodes.append(_cast(name, f"{name}.rounded", _FLOAT))
    return with_graph(model, helper.make_graph(nodes, graph.name, graph.input, graph.output, weights))


def rounding_runner(bundle: Bundle, name: str) -> CpuRunner:
    """Runs one of a bundle's networks with its FP16 tensors, if it has any, really rounded."""
    network = bundle.network(name)
    path = bundle.path(network.file)
    graph = path if bundle.manifest.precision == "fp32" else emulate_half(onnx.load(path)).SerializeToString()
    return CpuRunner(CpuSession(graph), network)
