"""Faults to plant in a bundle's graphs. The bundle's hashes stay valid."""

import numpy as np
import onnx
from msgspec.structs import replace
from onnx import helper, numpy_helper

from cosodrt.bundle.folder import Draft, draft_bundle, open_bundle
from cosodrt.runtime.backends.onnx_runtime.runners import onnx_runner
from cosodrt.runtime.devices.cpu import CpuDevice


def plant(bundle, folder, fault, network="encoder"):
    """A copy of the bundle in which `fault` has changed one graph."""
    faulty = bundle.network(network)
    model = onnx.load(bundle.path(faulty.file))
    fault(model.graph)
    with draft_bundle(folder) as draft:
        for file in set(bundle.manifest.files()) - {faulty.file}:
            draft.add(file.name, bundle.path(file).read_bytes())
        faulty = replace(faulty, file=draft.add(faulty.file.name, model.SerializeToString()))
        draft.finish(replace(bundle.manifest, networks={**bundle.manifest.networks, network: faulty}))
    return open_bundle(folder)


def with_own_outputs(bundle):
    """Overwrite the bundle's stored outputs with those of its own graphs, so that they agree with any fault."""
    stored, draft = bundle.reference(), Draft(bundle.folder)
    for name in bundle.manifest.networks:
        stored |= onnx_runner(bundle, name, CpuDevice()).run(stored)
    return draft.finish(replace(bundle.manifest, reference=draft.add_reference(stored)))


def nodes(graph, kind):
    return [node for node in graph.node if node.op_type == kind]


def _change(graph, name, function):
    (weight,) = (weight for weight in graph.initializer if weight.name == name)
    values = numpy_helper.to_array(weight)
    weight.CopyFrom(numpy_helper.from_array(np.ascontiguousarray(function(values), values.dtype), name))


def flipped_kernel(index):
    return lambda graph: _change(graph, nodes(graph, "Conv")[index].input[1], lambda kernel: kernel[..., ::-1, ::-1])


def _reverse_input(graph, reader, axis):
    graph.initializer.append(numpy_helper.from_array(np.array([2, 1, 0]), "bgr"))
    gather = helper.make_node("Gather", [reader.input[0], "bgr"], ["swapped"], axis=axis)
    reader.input[0] = "swapped"
    graph.node.insert(list(graph.node).index(reader), gather)


def swap_before_normalising(graph):
    _reverse_input(graph, nodes(graph, "Transpose")[0], 3)


def swap_after_normalising(graph):
    _reverse_input(graph, nodes(graph, "Conv")[0], 1)


def swap_in_the_weights(graph):
    _change(graph, nodes(graph, "Conv")[0].input[1], lambda kernel: kernel[:, ::-1])


def resize_convention(index, convention):
    def fault(graph):
        attributes = {attribute.name: attribute for attribute in nodes(graph, "Resize")[index].attribute}
        attributes["coordinate_transformation_mode"].s = convention.encode()

    return fault


def overflow(index):
    """Scales a convolution up and the next one down. Only FP16's range tells the graph from the original."""

    def fault(graph):
        first, second = nodes(graph, "Conv")[index : index + 2]
        for name, factor in ((first.input[1], 2048), (first.input[2], 2048), (second.input[1], 1 / 2048)):
            _change(graph, name, lambda values: values.astype(np.float32) * factor)  # noqa: B023

    return fault
