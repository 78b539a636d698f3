"""SAC-Net's recurrence in ONNX: a Scan of several steps a trip, or all of the steps with no loop."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from cosodrt.export.half import UNBOUNDED
from cosodrt.models.recurrence import ONNX_DOMAIN

logger = logging.getLogger(__name__)

_STEPS_PER_TRIP = 10
"""At most. TensorRT-RTX fuses a trip through the Scan into one kernel, so this divides the launches."""
_SLOW_TO_UNROLL = 100
"""Steps, of which the finest level has a quarter of the image's size. See docs/sacnet.md."""


def _node(operator: str, inputs: Sequence[str], *outputs: str, **attributes: Any) -> onnx.NodeProto:
    return helper.make_node(operator, inputs, outputs, outputs[0], doc_string=UNBOUNDED, **attributes)


def _reshape(source: str, result: str, *shape: int) -> list[onnx.NodeProto]:
    constant = _node(
        "Constant", [], f"{result}.shape", value=numpy_helper.from_array(np.array(shape, np.int64))
    )
    return [constant, _node("Reshape", [source, *constant.output], result)]


def _steps(
    state: str, inputs: str, weights: Sequence[str], result: str, count: int
) -> tuple[list[onnx.NodeProto], str]:
    """The nodes of `count` steps along the first axis of `inputs`, and the name of the last state."""
    attenuation, slope = weights
    slices, states = ([f"{result}.{part}{step}" for step in range(count)] for part in "xh")
    nodes = [_node("Split", [inputs], *slices, axis=0, num_outputs=count)]
    for x, following in zip(slices, states, strict=True):
        nodes += [
            _node("Mul", [state, attenuation], f"{following}.carried"),
            _node("Add", [f"{following}.carried", x], f"{following}.sum"),
            _node("PRelu", [f"{following}.sum", slope], following),
        ]
        state = following
    return [*nodes, _node("Concat", states, result, axis=0)], state


def _recurrence(node: onnx.NodeProto, shape: onnx.TensorShapeProto, unrolled: bool) -> list[onnx.NodeProto]:
    (zeros, inputs, *weights), (result,) = node.input, node.output
    steps, _, lanes, branches, channels = (dimension.dim_value for dimension in shape.dim)
    initial, blocks, scanned, state, x, emitted, final = (
        f"{result}.{part}" for part in ("initial", "blocks", "scanned", "h", "x", "emitted", "final")
    )
    nodes = _reshape(zeros, initial, 1, -1, lanes, branches, channels)
    if unrolled:
        return nodes + _steps(initial, inputs, weights, result, steps)[0]
    count = max(count for count in range(1, _STEPS_PER_TRIP + 1) if steps % count == 0)
    trip, last = _steps(state, x, weights, emitted, count)
    ends = [
        helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in (state, x, last, emitted)
    ]
    body = helper.make_graph(trip, f"{result}.trip", ends[:2], ends[2:])
    return [
        *nodes,
        *_reshape(inputs, blocks, steps // count, count, -1, lanes, 1, channels),
        _node("Scan", [initial, blocks], final, scanned, body=body, num_scan_inputs=1),
        *_reshape(scanned, result, steps, -1, lanes, branches, channels),
    ]


def write_out(model: onnx.ModelProto, unrolled: bool) -> None:
    """Replace the nodes that stand for recurrences by standard operators, in place."""
    graph = model.graph
    shapes = {value.name: value.type.tensor_type.shape for value in (*graph.value_info, *graph.output)}
    nodes: list[onnx.NodeProto] = []
    for node in graph.node:
        nodes += _recurrence(node, shapes[node.output[0]], unrolled) if node.domain == ONNX_DOMAIN else [node]
    graph.ClearField("node")
    graph.node.extend(nodes)
    for opset in [opset for opset in model.opset_import if opset.domain == ONNX_DOMAIN]:
        model.opset_import.remove(opset)


def check_unrolling(size: int) -> None:
    """Warn, before any work, where TensorRT would take impractically long over the unrolled graph."""
    if (steps := size // 4) >= _SLOW_TO_UNROLL:
        logger.warning(
            "At %d×%d, --scan unrolled writes out two chains of about %d steps. TensorRT takes about four "
            "times as long to build that as a Scan, and compiling such a chain for the GPU may not finish "
            "in a practical time. Use --scan scan, or a smaller --size.",
            size,
            size,
            steps,
        )
