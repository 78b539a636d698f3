import numpy as np
import pytest
import torch
from benchmarks.sacnet_builds import build
from onnx import helper, numpy_helper

from cosodrt.export.half import to_half
from cosodrt.export.rounding import emulate_half
from cosodrt.export.tracing import capture
from cosodrt.passes.conventions import RECURRENCE_DOMAIN
from cosodrt.passes.editing import rewrite
from cosodrt.passes.expand_recurrence import ExpandRecurrence
from tests.export.graphs import run
from tests.models.sacnet_golden import assert_same_maps, golden_input, golden_map, golden_network, grey_levels

# What the graph may use, from the operator table and importers of onnx-tensorrt 10.1, which precedes 10.3.
PARSED = {
    *("Add", "Cast", "Concat", "Constant", "ConstantOfShape", "Conv", "InstanceNormalization", "MatMul"),
    *("Identity", "MaxPool", "Mul", "Pad", "PRelu", "Relu", "Reshape", "Resize", "Scan", "Shape", "Slice"),
    *("Softmax", "Split", "Squeeze", "Sub", "Transpose", "Unsqueeze"),
}
ONLY_VALUES = {
    "antialias": 0,
    "coordinate_transformation_mode": b"align_corners",
    "dilations": [1, 1],
    "exclude_outside": 0,
    "keep_aspect_ratio_policy": b"stretch",
    "storage_order": 0,
}


@pytest.fixture(scope="module")
def captured(golden_checkpoint):
    """The authors' depth, traced once. ResNet-50 has the same operators, and the tests of training export it."""
    example = {"image": torch.zeros(2, 400, 400, 3, dtype=torch.uint8)}
    model = capture(golden_network(golden_checkpoint("sacnet_101")), example, ["logits"])
    return lambda: rewrite(model)


@pytest.mark.parametrize("unrolled", [False, True])
def test_both_precisions_give_the_golden_map(shared, captured, unrolled):
    model = rewrite(captured(), ExpandRecurrence(unrolled))
    image, expected = golden_input(shared), golden_map(shared, 101)
    assert_same_maps(run(model, image=image)[0], expected)
    assert_same_maps(run(emulate_half(to_half(model)), image=image)[0], expected, half=True)


def test_fp16_holds_on_white_and_black_with_sums_that_pass_its_range(captured):
    model = captured()
    weights = {weight.name: weight for weight in model.graph.initializer}
    recurrences = [node for node in model.graph.node if node.domain == RECURRENCE_DOMAIN]

    def change(name, function):
        weights[name].CopyFrom(numpy_helper.from_array(function(numpy_helper.to_array(weights[name])), name))

    for node in recurrences:  # With an attenuation and a slope of 1, the states are running sums.
        change(node.input[2], np.ones_like)
        change(node.input[3], np.ones_like)
    for node in model.graph.node:
        if node.op_type == "MatMul":
            change(node.input[1], lambda values: 8 * values)
    model.graph.output.append(next(v for v in model.graph.value_info if v.name == recurrences[1].output[0]))
    model = rewrite(model, ExpandRecurrence(unrolled=False))

    image = np.stack([np.full((400, 400, 3), level, np.uint8) for level in (255, 0)])
    expected, states = run(model, image=image)
    assert (np.abs(states).max(axis=(0, 2, 3, 4)) > np.finfo(np.float16).max).all()
    assert_same_maps(run(emulate_half(to_half(model)), image=image)[0], grey_levels(expected), half=True)


def test_tensorrt_builds_the_fp16_graph_from_what_its_oldest_release_parses(captured):
    pytest.importorskip("tensorrt_rtx")
    model = to_half(rewrite(captured(), ExpandRecurrence(unrolled=False)))
    scans = [node for node in model.graph.node if node.op_type == "Scan"]
    assert [[attribute.name for attribute in node.attribute] for node in scans] == [["body", "num_scan_inputs"]] * 2
    nodes = [*model.graph.node, *(inner for node in scans for inner in node.attribute[0].g.node)]
    assert {node.op_type for node in nodes} <= PARSED
    assert [(opset.domain, opset.version) for opset in model.opset_import] == [("", 19)]
    for attribute in (attribute for node in nodes for attribute in node.attribute):
        if attribute.name in ONLY_VALUES:
            assert helper.get_attribute_value(attribute) == ONLY_VALUES[attribute.name]
    assert build(model.SerializeToString()) > model.ByteSize() / 2
