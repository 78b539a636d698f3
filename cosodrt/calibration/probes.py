"""Statistics of a graph's layers, gathered while the real pipeline runs it.

They are reduced inside the graph, so memory does not grow with the number of images or layers.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper

from cosodrt.calibration.layers import Layer
from cosodrt.calibration.qdq import Pairs, rebuild
from cosodrt.manifest import Network
from cosodrt.runtime.onnx_runner import CpuRunner, cpu_session
from cosodrt.runtime.protocols import Array, Tensors
from cosodrt.runtime.widen import widen

_TWIN = ".twin"


def cpu_runner(model: onnx.ModelProto, network: Network) -> CpuRunner:
    """Runs a graph as the CPU back end would from a bundle."""
    return CpuRunner(cpu_session(widen(model.SerializeToString())), network)


class Probe:
    """A runner that keeps a running total of each extra output of its graph."""

    max_batch = 1

    def __init__(self, model: onnx.ModelProto, network: Network, fold: Callable[[Array, Array], Array]) -> None:
        self._runner, self._fold = cpu_runner(model, network), fold
        self.inputs, self.outputs = self._runner.inputs, self._runner.outputs
        self._runner.outputs = tuple(value.name for value in model.graph.output)
        self.totals: Tensors = {}

    def run(self, inputs: Mapping[str, Array]) -> Tensors:
        results = self._runner.run(inputs)
        for name in results.keys() - self.outputs:
            self.totals[name] = self._fold(self.totals.get(name, 0), results.pop(name))
        return results


def _chain(source: str, result: str, *steps: tuple[str, Sequence[str], dict[str, int]]) -> list[NodeProto]:
    """Operators in a row, each with its further inputs and its attributes."""
    names = [source, *(f"{result}.{step}" for step in range(1, len(steps))), result]
    return [
        helper.make_node(operator, [names[step], *others], [names[step + 1]], **attributes)  # type: ignore[arg-type]
        for step, (operator, others, attributes) in enumerate(steps)
    ]


def _integers(name: str, *values: int) -> TensorProto:
    return numpy_helper.from_array(np.array(values, np.int64), name)


class Peaks(Probe):
    """The largest magnitudes that reach each layer."""

    def __init__(self, model: onnx.ModelProto, layers: Sequence[Layer], network: Network) -> None:
        self._names = {layer: f"probe.{layer.index}" for layer in layers}
        nodes, constants = list(model.graph.node), [_integers("probe.rows", 0)]
        for layer, name in self._names.items():
            if layer.is_product:
                constants.append(_integers(f"{name}.shape", -1, layer.fan_in))
                steps = [("Reshape", [f"{name}.shape"], {}), ("ReduceMax", ["probe.rows"], {"keepdims": 0})]
            else:
                steps = [("ReduceMax", [], {"keepdims": 0})]
            nodes += _chain(layer.input, name, ("Abs", [], {}), *steps)
        super().__init__(rebuild(model, nodes, constants, list(self._names.values())), network, np.maximum)

    def result(self) -> dict[Layer, np.ndarray]:
        return {layer: self.totals[name] for layer, name in self._names.items()}


class Effect(NamedTuple):
    error: float
    """The relative error of the layer's output when it alone is quantised."""
    work: float
    """Its multiply-adds, over the images that ran."""


class Effects(Probe):
    """Compares each layer with a quantised twin that reads the same exact input: one pass for all layers."""

    def __init__(self, pairs: Pairs, network: Network) -> None:
        self._layers = pairs.layers
        model = pairs.splice(pairs.layers, beside=_TWIN)
        nodes, names = list(model.graph.node), []
        squares = ("ReduceSumSquare", (), {"keepdims": 0})
        for layer in pairs.layers:
            exact, (noise, signal, size) = layer.node.output[0], self._names(layer)
            nodes += _chain(exact, noise, ("Sub", [exact + _TWIN], {}), squares)
            nodes += _chain(exact, signal, squares)
            nodes += _chain(exact, size, ("Size", [], {}), ("Cast", [], {"to": TensorProto.FLOAT}))
            names += [noise, signal, size]
        super().__init__(rebuild(model, nodes, [], names), network, np.add)

    @staticmethod
    def _names(layer: Layer) -> list[str]:
        return [f"probe.{layer.index}.{part}" for part in ("noise", "signal", "size")]

    def result(self) -> dict[Layer, Effect]:
        effects = {}
        for layer in self._layers:
            noise, signal, size = (float(self.totals[name]) for name in self._names(layer))
            effects[layer] = Effect((noise / (signal or 1)) ** 0.5, size * layer.fan_in)
        return effects
