"""SAC-Net's recurrence in ONNX: a Scan of several steps a trip, or all of the steps with no loop."""

import logging
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from cosodrt.export.half import UNBOUNDED
from cosodrt.models.sacnet.recurrence import ONNX_DOMAIN

logger = logging.getLogger(__name__)

_STEPS_PER_TRIP = 10
"""At most. TensorRT-RTX fuses a trip through the Scan into one kernel, so this divides the launches."""
_SLOW_TO_UNROLL = 100
"""Steps, of which the finest level has a quarter of the image's size. See docs/sacnet.md."""


def _node(operator: str, inputs: Sequence[str], *outputs: str, **attributes: Any) -> onnx.NodeProto:
    return helper.make_node(operator, inputs, outputs, outputs[0], doc_string=UNBOUNDED, **attributes)


def _move(operator: str, source: str, result: str, *arguments: list[int]) -> list[onnx.NodeProto]:
    """A node whose other inputs are lists of integers, after the constants that hold them."""
    names = [f"{result}.argument{index}" for index in range(len(arguments))]
    values = [numpy_helper.from_array(np.array(argument, np.int64)) for argument in arguments]
    constants = [_node("Constant", [], name, value=value) for name, value in zip(names, values, strict=True)]
    return [*constants, _node(operator, [source, *names], result)]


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
    initial, padded, blocks, scanned, joined, state, x, emitted, final = (
        f"{result}.{part}" for part in ("initial", "padded", "blocks", "scanned", "joined", "h", "x", "trip", "final")
    )
    nodes = _move("Unsqueeze", zeros, initial, [0])
    trips = math.ceil(steps / _STEPS_PER_TRIP)
    if unrolled or trips == 1:
        return nodes + _steps(initial, inputs, weights, result, steps)[0]
    count = math.ceil(steps / trips)
    extra = trips * count - steps  # steps on zeros, in front, which fill the first trip
    trip, last = _steps(state, x, weights, emitted, count)
    ends = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in (state, x, last, emitted)]
    body = helper.make_graph(trip, f"{result}.body", ends[:2], ends[2:])
    return [
        *nodes,
        *_move("Pad", inputs, padded, [extra] + [0] * 9),
        *_move("Reshape", padded, blocks, [trips, count, -1, lanes, 1, channels]),
        _node("Scan", [initial, blocks], final, scanned, body=body, num_scan_inputs=1),
        *_move("Reshape", scanned, joined, [extra + steps, -1, lanes, branches, channels]),
        *_move("Slice", joined, result, [extra], [extra + steps], [0]),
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
