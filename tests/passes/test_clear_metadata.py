from cosodrt.passes.clear_metadata import ClearMetadata
from cosodrt.passes.editing import rewrite
from cosodrt.passes.tensor_types import InferTypes
from tests.export.graphs import parse


def test_no_note_survives_on_a_graph_a_node_or_a_tensor():
    graph = "g (float[1] x) => (float[1] y) <float[1] w = {1}> { h = Add (x, w)  y = Relu (h) }"
    model = rewrite(parse(graph), InferTypes())
    for part in (model.graph, *model.graph.node, *model.graph.input, *model.graph.value_info, *model.graph.output):
        part.doc_string = "private"
        part.metadata_props.add(key="stack_trace", value="private")
    assert b"private" in rewrite(model).SerializeToString()
    assert b"private" not in rewrite(model, ClearMetadata()).SerializeToString()
