import numpy as np
import onnx

from cosodrt.passes.resize_sizes import with_constant_sizes
from cosodrt.runtime.backends.onnx_runtime.runners import CpuRunner
from cosodrt.runtime.backends.onnx_runtime.sessions import CpuSession


def test_every_resize_gets_a_constant_size_and_no_output_changes(tiny_bundle):
    network, sample = tiny_bundle.network("head"), tiny_bundle.reference()
    original = tiny_bundle.path(network.file).read_bytes()
    rewritten = with_constant_sizes(original)
    graph = onnx.load_from_string(rewritten).graph
    sizes = {node.input[3] for node in graph.node if node.op_type == "Resize"}
    assert sizes and sizes <= {weight.name for weight in graph.initializer}
    before, after = (CpuRunner(CpuSession(model), network).run(sample)["logit"] for model in (original, rewritten))
    np.testing.assert_array_equal(after, before)
