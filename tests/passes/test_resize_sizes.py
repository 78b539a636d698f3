import numpy as np
import onnx

from cosodrt.passes.at_load import with_constant_sizes
from cosodrt.runtime.backends.onnx_runtime.runners import CpuRunner
from cosodrt.runtime.backends.onnx_runtime.sessions import CpuSession
from tests.export.graphs import parse


def test_every_resize_gets_a_constant_size_and_no_output_changes(tiny_bundle):
    network, sample = tiny_bundle.network("head"), tiny_bundle.reference()
    original = tiny_bundle.path(network.file).read_bytes()
    rewritten = with_constant_sizes(original)
    graph = onnx.load_from_string(rewritten).graph
    sizes = {node.input[3] for node in graph.node if node.op_type == "Resize"}
    assert sizes and sizes <= {weight.name for weight in graph.initializer}
    before, after = (CpuRunner(CpuSession(model), network).run(sample)["logit"] for model in (original, rewritten))
    np.testing.assert_array_equal(after, before)


def test_a_graph_too_old_to_name_axes_keeps_its_sizes():
    graph = """g (float[n, 1, 2, 2] x) => (float[n, 1, 4, 4] y) <int64[2] size = {4, 4}> {
        leading = Shape <end = 2> (x)  sizes = Concat <axis = 0> (leading, size)  y = Resize (x, , , sizes)
    }"""
    old, new = (with_constant_sizes(parse(graph, opset).SerializeToString()) for opset in (17, 18))
    assert [onnx.load_from_string(model).graph.node[-1].input[3] for model in (old, new)] == ["sizes", "size"]
