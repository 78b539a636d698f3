import gc
import weakref

import numpy as np
import onnx_ir as ir

from cosodrt.passes.editing import add_weight, read, rewrite
from cosodrt.passes.widen import Widen
from tests.export.graphs import half_tensors_of, parse

HALF_GRAPH = "g (float[2] x) => (float16[2] y) <float16[2] w = {1, 2}> { h = Cast <to = 10> (x) y = Add (h, w) }"


def test_the_source_does_not_change_in_any_of_its_forms():
    proto = parse(HALF_GRAPH)
    serialised = proto.SerializeToString()
    model = read(serialised)
    for source in (serialised, proto, model):
        assert not half_tensors_of(rewrite(source, Widen()))
    assert proto.SerializeToString() == serialised
    assert half_tensors_of(rewrite(model)) == {"w", "h", "y"}


def test_weights_are_freed_without_the_garbage_collector():
    references = []

    class AddWeight(ir.passes.InPlacePass):
        def call(self, model):
            array = np.ones(2, np.float16)
            references.append(weakref.ref(array))
            model.graph[-1].replace_input_with(1, add_weight(model.graph, "new", array))
            return ir.passes.PassResult(model, True)

    gc.disable()
    try:
        assert "new" in half_tensors_of(rewrite(parse(HALF_GRAPH), AddWeight()))
        assert references[0]() is None
    finally:
        gc.enable()
