"""The FP16 policy: which parts of a graph may compute in FP16, and which must stay FP32."""

from collections.abc import Collection

import onnx
import onnx_ir as ir

from cosodrt.passes.conventions import UNBOUNDED
from cosodrt.passes.editing import FLOAT, bodies_of, rewrite
from cosodrt.passes.narrow import Narrow
from cosodrt.passes.tensor_types import ForgetTypes, InferTypes

_NORMALISING_OPS = frozenset({"InstanceNormalization", "LayerNormalization", "Softmax"})
FULL_PRECISION_OPS = _NORMALISING_OPS | {"ReduceL2", "Scan"}
"""These operators square, exponentiate or accumulate their inputs, so they stay FP32."""


def half_nodes(graph: ir.Graph) -> set[ir.Node]:
    """Return the nodes of an FP32 graph that may compute in FP16. The graph must have been through `InferTypes`.

    Three sets of nodes stay FP32:

    - the operators in `FULL_PRECISION_OPS`;
    - a node that has a body or is marked `UNBOUNDED`, and all that follows it up to the next normalisation, because
      their values may be too large for FP16;
    - nodes that depend only on weights and shapes, so that an FP32 node never reads a rounded constant.
    """
    variable, unbounded, chosen = set(graph.inputs), set[ir.Value](), set()
    for node in graph:
        has_body = bool(bodies_of(node))
        varies = has_body or (node.op_type not in ("Shape", "Size") and not variable.isdisjoint(node.inputs))
        may_overflow = has_body or node.doc_string == UNBOUNDED or not unbounded.isdisjoint(node.inputs)
        if varies:
            variable.update(node.outputs)
        if may_overflow and node.op_type not in _NORMALISING_OPS:
            unbounded.update(value for value in node.outputs if value.dtype == FLOAT)
        if varies and not may_overflow and node.op_type not in FULL_PRECISION_OPS:
            chosen.add(node)
    return chosen


def to_half(model: onnx.ModelProto, half_tensors: Collection[str] = ()) -> onnx.ModelProto:
    """Convert an FP32 model to FP16, except for the parts that `half_nodes` leaves out.

    Args:
        model: The FP32 model, which does not change.
        half_tensors: The names of the inputs and outputs that become FP16. The others keep their types.

    Returns:
        A strongly typed copy, in which every change of type is an explicit Cast.

    Raises:
        NumericalError: A weight is too large for FP16.
        InputError: The type of a tensor cannot be inferred.
    """
    return rewrite(model, InferTypes(), Narrow(half_nodes, half_tensors), ForgetTypes())
