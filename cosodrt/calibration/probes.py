"""The ranges and the work of a graph's layers."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper

from cosodrt.bundle.contract import Role
from cosodrt.bundle.manifest import Network
from cosodrt.calibration.layers import Layer
from cosodrt.calibration.qdq import rebuild
from cosodrt.passes.widen import widen
from cosodrt.runtime.backends.onnx_runtime.runners import CpuRunner
from cosodrt.runtime.backends.onnx_runtime.sessions import CpuSession
from cosodrt.runtime.protocols import Array, Runner, Tensors


def cpu_runner(model: onnx.ModelProto, network: Network) -> CpuRunner:
    """Runs a graph as the CPU back end would from a bundle."""
    return CpuRunner(CpuSession(widen(model.SerializeToString())), network)


def _chain(source: str, result: str, *steps: tuple[str, Sequence[str], dict[str, int]]) -> list[NodeProto]:
    """Operators in a row, each with its further inputs and its attributes."""
    names = [source, *(f"{result}.{step}" for step in range(1, len(steps))), result]
    return [
        helper.make_node(operator, [names[step], *others], [names[step + 1]], **attributes)  # type: ignore[arg-type]
        for step, (operator, others, attributes) in enumerate(steps)
    ]


def _integers(name: str, *values: int) -> TensorProto:
    return numpy_helper.from_array(np.array(values, np.int64), name)


class Probe(Runner):
    """A runner that watches its layers while the real pipeline runs it.

    The statistics are reduced inside the graph, so memory does not grow with the number of images or layers.
    """

    max_batch = 1

    def __init__(self, model: onnx.ModelProto, layers: Sequence[Layer], network: Network) -> None:
        self._names = {layer: (f"probe.{layer.index}.peak", f"probe.{layer.index}.size") for layer in layers}
        nodes, constants = list(model.graph.node), [_integers("probe.rows", 0)]
        for layer, (peak, size) in self._names.items():
            if layer.is_product:
                constants.append(_integers(f"{peak}.shape", -1, layer.fan_in))
                steps = [("Reshape", [f"{peak}.shape"], {}), ("ReduceMax", ["probe.rows"], {"keepdims": 0})]
            else:
                steps = [("ReduceMax", [], {"keepdims": 0})]
            nodes += _chain(layer.input, peak, ("Abs", [], {}), *steps)
            nodes += _chain(layer.node.output[0], size, ("Size", [], {}), ("Cast", [], {"to": TensorProto.FLOAT}))
        self._largest: Tensors = {name: np.float32(0) for names in self._names.values() for name in names}
        self._runner = cpu_runner(rebuild(model, nodes, constants, list(self._largest)), network)
        self.signature = network.signature
        outputs = {**self.signature.outputs, **dict.fromkeys(self._largest, Role.CONTEXT)}
        self._runner.signature = replace(self.signature, outputs=outputs)

    def run(self, inputs: Mapping[str, Array]) -> Tensors:
        results = self._runner.run(inputs)
        self._largest = {name: np.maximum(so_far, results.pop(name)) for name, so_far in self._largest.items()}
        return results

    def peaks(self) -> dict[Layer, np.ndarray]:
        """The largest magnitudes that reached each layer."""
        return {layer: self._largest[peak] for layer, (peak, _) in self._names.items()}

    def work(self) -> dict[Layer, float]:
        """Each layer's multiply-adds for one image."""
        return {layer: float(self._largest[size]) * layer.fan_in for layer, (_, size) in self._names.items()}
