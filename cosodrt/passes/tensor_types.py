"""Adding the types of a graph's tensors for the passes that need them, and removing them afterwards."""

import onnx_ir as ir
from onnx_ir.passes import common

from cosodrt.errors import InputError
from cosodrt.passes.editing import values_of

_FIRST_IR_WITH_SEPARATE_WEIGHTS = 4
_SEQUENCE_OPS = ("SequenceConstruct", "SequenceEmpty", "SequenceErase", "SequenceInsert", "SplitToSequence")


def _restore_sequence_types(graph: ir.Graph) -> None:
    """onnx_ir 1.0 records an inferred sequence of tensors as a single tensor."""
    for node in graph:
        if node.op_type in _SEQUENCE_OPS and isinstance(node.outputs[0].type, ir.TensorType):
            node.outputs[0].type = ir.SequenceType(node.outputs[0].type)


class InferTypes(ir.passes.InPlacePass):
    """Give every tensor its element type.

    Requires: operators that ONNX knows, or declared types for the outputs of the others. If not, it raises InputError.
    Guarantees: every tensor that the main graph reads has a type. Functions are inlined, no weight is listed as an
    input, and the outputs keep their declared shapes.
    """

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        graph = model.graph
        modified = common.RemoveInitializersFromInputsPass()(common.InlinePass()(model)).modified
        model.ir_version = max(model.ir_version, _FIRST_IR_WITH_SEPARATE_WEIGHTS)
        if any(value.type is None for value in values_of(graph)):
            declared = {output: output.shape for output in graph.outputs}
            modified |= common.ShapeInferencePass(check_type=False, data_prop=False)(model).modified
            _restore_sequence_types(graph)
            for output, shape in declared.items():
                output.shape = shape
        # When inference fails, onnx_ir only logs a warning.
        if untyped := next((value for value in values_of(graph) if value.type is None and value.uses()), None):
            raise InputError(
                f"The type of tensor '{untyped.name}' cannot be inferred; expected a valid graph of standard ONNX "
                "operators. Check the model with onnx.checker, or export with --precision fp32."
            )
        return ir.passes.PassResult(model, modified)


class ForgetTypes(ir.passes.InPlacePass):
    """Remove the declared types and shapes of the main graph's inner tensors. Every runtime infers them again.

    Requires: nothing.
    Guarantees: of the main graph's tensors, only the inputs and outputs have a declared type or shape.
    """

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        inner = [value for value in values_of(model.graph) if not (value.is_graph_input() or value.is_graph_output())]
        modified = any(value.type or value.shape is not None for value in inner)
        for value in inner:
            value.type = value.shape = None
        return ir.passes.PassResult(model, modified)
