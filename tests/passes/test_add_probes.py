import numpy as np

from cosodrt.passes.add_probes import AddProbes, probe_names
from cosodrt.passes.editing import rewrite
from tests.export.graphs import parse, run

GRAPH = """g (float[1, 1, 2, 2] x) => (float[1, 1, 2, 3] y)
    <float[1, 1, 1, 1] k = {2}, float[2, 3] w = {1, 2, 3, 4, 5, 6}> { h = Conv (x, k)  y = MatMul (h, w) }"""


def test_a_convolution_has_one_range_and_a_product_one_for_each_channel():
    x, model = np.float32([[[[1, -7], [-3, 2]]]]), rewrite(parse(GRAPH), AddProbes({"h", "y"}))
    results = dict(zip((value.name for value in model.graph.output), run(model, x=x), strict=True))
    assert [results[name].tolist() for name in probe_names("h")] == [7, 4]
    assert [results[name].tolist() for name in probe_names("y")] == [[6, 14], 6]
    np.testing.assert_array_equal(results["y"], run(parse(GRAPH), x=x)[0])
