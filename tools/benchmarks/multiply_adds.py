"""Counts the multiply-adds of one pass over an image, from a bundle's ONNX graphs."""

import math
from pathlib import Path

import onnx_ir as ir

from cosodrt.bundle.folder import Bundle, open_bundle
from cosodrt.calibration.probes import cpu_session
from cosodrt.passes.editing import add_node, inputs_of, read

_PRODUCTS = ("Conv", "MatMul", "Gemm", "DynamicQuantizeMatMul")


def _count(bundle: Bundle, name: str) -> int:
    """Run a network on the first stored image, with the shapes around each convolution and product as its outputs."""
    network = bundle.network(name)
    model = read(bundle.path(network.file).read_bytes())
    graph, layers = model.graph, [node for node in model.graph if node.op_type in _PRODUCTS]
    graph.outputs.clear()
    for index, layer in enumerate(layers):
        for role, value in {"operand": inputs_of(layer)[layer.op_type == "Conv"], "result": layer.outputs[0]}.items():
            graph.outputs.append(shape := add_node(graph, "Shape", [value], f"{role}.{index}"))
            shape.dtype = ir.DataType.INT64
    sample = bundle.reference()
    feed = {key: sample[key][:1].astype(spec.dtype.replace("16", "32")) for key, spec in network.inputs.items()}
    shapes = iter(cpu_session(model).run(None, feed))
    total = 0
    for layer, operand, result in zip(layers, shapes, shapes, strict=True):
        summed = operand[1:] if layer.op_type == "Conv" else [operand[-1 - layer.attributes.get_int("transA", 0)]]
        total += math.prod(map(int, [*summed, *result]))
    return total


def multiply_adds(folder: Path) -> dict[str, int]:
    """Return the multiply-adds of each of a bundle's networks for one image. Attention's own products count too."""
    bundle = open_bundle(folder)
    return {name: _count(bundle, name) for name in bundle.manifest.networks}


def run(bundle: Path) -> None:
    counts = multiply_adds(bundle)
    for name, count in (counts | {"one pass": sum(counts.values())}).items():
        print(f"{name:10} {count / 1e9:6.2f} G")
