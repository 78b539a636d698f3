"""Writing SAC-Net's recurrence, hₜ = PReLU(a·hₜ₋₁ + xₜ), in standard ONNX operators."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from cosodrt.passes.conventions import RECURRENCE_DOMAIN, UNBOUNDED
from cosodrt.passes.editing import FLOAT, add_node, inputs_of, set_dtype

_STEPS_PER_ITERATION = 10
"""The most steps in a Scan's body. TensorRT-RTX fuses the body into one kernel, so more steps mean fewer launches."""


def _rearrange(graph: ir.Graph, operator: str, source: ir.Value, name: str, *arguments: list[int]) -> ir.Value:
    """Append an operator such as Reshape or Slice, whose inputs after the first are constant lists of integers."""
    constants = [
        add_node(graph, "Constant", [], f"{name}.argument{index}", value=ir.Tensor(np.array(argument, np.int64)))
        for index, argument in enumerate(arguments)
    ]
    return add_node(graph, operator, [source, *constants], name)


def _steps(
    graph: ir.Graph, state: ir.Value, inputs: ir.Value, weights: Sequence[ir.Value], name: str, count: int
) -> tuple[ir.Value, ir.Value]:
    """Append `count` steps along the first axis of `inputs`. Return the last state, and all the states joined."""
    attenuation, slope = weights
    slices, states = [ir.Value(name=f"{name}.x{step}") for step in range(count)], []
    graph.append(ir.node("Split", [inputs], {"axis": 0, "num_outputs": count}, outputs=slices))
    for step, x in enumerate(slices):
        carried = add_node(graph, "Mul", [state, attenuation], f"{name}.h{step}.carried")
        total = add_node(graph, "Add", [carried, x], f"{name}.h{step}.sum")
        state = add_node(graph, "PRelu", [total, slope], f"{name}.h{step}")
        states.append(state)
    return state, add_node(graph, "Concat", states, name, axis=0)


def _scan_body(weights: Sequence[ir.Value], name: str, count: int) -> ir.Graph:
    """Return the body of a Scan that takes `count` steps in each iteration."""
    state, inputs = ir.Value(name=f"{name}.h"), ir.Value(name=f"{name}.x")
    body = ir.Graph([state, inputs], [], nodes=[], name=f"{name}.body")
    body.outputs.extend(_steps(body, state, inputs, weights, f"{name}.iteration", count))
    for value in (*body.inputs, *body.outputs):
        set_dtype(value, FLOAT)
    return body


def _expand(graph: ir.Graph, node: ir.Node, unrolled: bool) -> ir.Value:
    """Append the operators that compute what a recurrence node stands for, and return their result."""
    (zeros, inputs, *weights), (result,) = inputs_of(node), node.outputs
    assert result.shape is not None
    name = str(result.name)
    steps, lanes, branches, channels = (size for axis, size in enumerate(result.shape) if axis != 1)
    assert isinstance(steps, int) and isinstance(lanes, int) and isinstance(branches, int) and isinstance(channels, int)
    initial = _rearrange(graph, "Unsqueeze", zeros, f"{name}.initial", [0])
    iterations = math.ceil(steps / _STEPS_PER_ITERATION)
    if unrolled or iterations == 1:
        return _steps(graph, initial, inputs, weights, name, steps)[1]

    count = math.ceil(steps / iterations)
    padding = iterations * count - steps  # Steps on zeros fill up the first iteration, and leave the state at zero.
    padded = _rearrange(graph, "Pad", inputs, f"{name}.padded", [padding] + [0] * 9)
    blocks = _rearrange(graph, "Reshape", padded, f"{name}.blocks", [iterations, count, -1, lanes, 1, channels])
    final, scanned = ir.Value(name=f"{name}.final"), ir.Value(name=f"{name}.scanned")
    body = _scan_body(weights, name, count)
    graph.append(ir.node("Scan", [initial, blocks], {"body": body, "num_scan_inputs": 1}, outputs=[final, scanned]))
    joined = _rearrange(graph, "Reshape", scanned, f"{name}.joined", [padding + steps, -1, lanes, branches, channels])
    return _rearrange(graph, "Slice", joined, name, [padding], [padding + steps], [0])


class ExpandRecurrence(ir.passes.InPlacePass):
    """Replace each node of `RECURRENCE_DOMAIN` by a Scan, or by all of its steps in a row.

    Requires: such a node reads the initial state, the inputs, the attenuation and the slope. Its output has a declared
    shape, steps×N×lanes×branches×channels, in which only N may be dynamic.
    Guarantees: the model no longer uses that domain. The new nodes are marked `UNBOUNDED`, so they stay FP32.

    Args:
        unrolled: Whether to write out every step, with no Scan. A short recurrence is always written so.
    """

    def __init__(self, unrolled: bool) -> None:
        self._unrolled = unrolled

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        graph = model.graph
        original = set(graph)
        recurrences = [node for node in graph if node.domain == RECURRENCE_DOMAIN]
        for node in recurrences:
            (old,), new = node.outputs, _expand(graph, node, self._unrolled)
            new.type, new.shape = old.type, old.shape
            old.replace_all_uses_with(new, replace_graph_outputs=True)
            graph.remove(node, safe=True)
        for node in set(graph) - original:
            node.doc_string = UNBOUNDED
        graph.sort()
        common.RemoveUnusedOpsetsPass()(model)
        return ir.passes.PassResult(model, bool(recurrences))
