"""SAC-Net's recurrence in ONNX: a Scan, or that Scan's body written out once for each step."""

import logging
from collections.abc import Iterator

import onnx
from onnx import TensorProto, helper

from cosodrt.export.half import UNBOUNDED
from cosodrt.models.recurrence import ONNX_DOMAIN

logger = logging.getLogger(__name__)


def _step(state: str, x: str, attenuation: str, slope: str, result: str) -> list[onnx.NodeProto]:
    return [
        helper.make_node("Mul", [state, attenuation], [f"{result}.carried"], f"{result}.carried"),
        helper.make_node("Add", [f"{result}.carried", x], [f"{result}.sum"], f"{result}.sum"),
        helper.make_node("PRelu", [f"{result}.sum", slope], [result], result),
    ]


def _as_scan(node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    (initial, inputs, attenuation, slope), (result,) = node.input, node.output
    state, x, following, emitted = names = [f"{result}.{part}" for part in ("h", "x", "next", "emitted")]
    values = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in names]
    nodes = _step(state, x, attenuation, slope, following)
    nodes.append(helper.make_node("Identity", [following], [emitted], emitted))
    body = helper.make_graph(nodes, f"{result}.step", values[:2], values[2:])
    outputs = [f"{result}.last", result]
    yield helper.make_node("Scan", [initial, inputs], outputs, node.name, body=body, num_scan_inputs=1)


def _unrolled(node: onnx.NodeProto, steps: int) -> Iterator[onnx.NodeProto]:
    (state, inputs, attenuation, slope), (result,) = node.input, node.output
    slices, states = ([f"{result}.{part}{step}" for step in range(steps)] for part in "xh")
    yield helper.make_node("Split", [inputs], slices, f"{result}.split", axis=0, num_outputs=steps)
    for previous, x, following in zip([state, *states], slices, states, strict=False):
        for operation in _step(previous, x, attenuation, slope, following):
            operation.doc_string = UNBOUNDED
            yield operation
    yield helper.make_node("Concat", states, [result], node.name, axis=0)


def write_out(model: onnx.ModelProto, unrolled: bool) -> None:
    """Replace the nodes that stand for recurrences by standard operators, in place."""
    graph = model.graph
    shapes = {value.name: value.type.tensor_type.shape for value in (*graph.value_info, *graph.output)}
    nodes: list[onnx.NodeProto] = []
    for node in graph.node:
        if node.domain != ONNX_DOMAIN:
            nodes.append(node)
        elif unrolled:
            nodes += _unrolled(node, shapes[node.output[0]].dim[0].dim_value)
        else:
            nodes += _as_scan(node)
    graph.ClearField("node")
    graph.node.extend(nodes)
    for opset in [opset for opset in model.opset_import if opset.domain == ONNX_DOMAIN]:
        model.opset_import.remove(opset)


def check_unrolling(size: int) -> None:
    """Warn, before any work, where TensorRT would take impractically long over the unrolled graph."""
    if size > 64:
        logger.warning(
            "TensorRT may not finish building SAC-Net unrolled at %d×%d. Use --scan scan.", size, size
        )
