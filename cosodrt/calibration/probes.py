"""Running a network on the CPU, and measuring the range and the work of its layers meanwhile."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from cosodrt.bundle.contract import Role
from cosodrt.bundle.manifest import Network
from cosodrt.calibration.layers import Layer
from cosodrt.passes.add_probes import AddProbes, probe_names
from cosodrt.passes.editing import rewrite
from cosodrt.passes.widen import Widen
from cosodrt.runtime.backends.onnx_runtime.runners import CpuRunner
from cosodrt.runtime.backends.onnx_runtime.sessions import CpuSession
from cosodrt.runtime.protocols import Array, Runner, Tensors


def cpu_session(model: ir.Model, *passes: ir.passes.InPlacePass) -> CpuSession:
    """Return a session for a copy of `model` after `passes`. It computes in FP32, and runs Q/DQ as written."""
    return CpuSession(rewrite(model, *passes, Widen()).SerializeToString())


def cpu_runner(model: ir.Model, network: Network, *passes: ir.passes.InPlacePass) -> CpuRunner:
    """Return a runner for that session. `network` is the model's entry in the manifest."""
    return CpuRunner(cpu_session(model, *passes), network)


class Probe(Runner):
    """A runner that measures a network's layers while the real pipeline uses it.

    The statistics are reduced inside the graph, so memory does not grow with the number of images or layers.

    Args:
        model: The network, which does not change.
        layers: The layers to measure.
        network: The model's entry in the manifest.
    """

    max_batch = 1

    def __init__(self, model: ir.Model, layers: Sequence[Layer], network: Network) -> None:
        self._names = {layer: probe_names(layer.output) for layer in layers}
        self._largest: Tensors = {name: np.float32(0) for names in self._names.values() for name in names}
        self._runner = cpu_runner(model, network, AddProbes({layer.output for layer in layers}))
        self.signature = network.signature
        outputs = {**self.signature.outputs, **dict.fromkeys(self._largest, Role.CONTEXT)}
        self._runner.signature = replace(self.signature, outputs=outputs)

    def run(self, inputs: Mapping[str, Array]) -> Tensors:
        """Run the network on one image, update the statistics, and return the network's own outputs."""
        results = self._runner.run(inputs)
        self._largest = {name: np.maximum(so_far, results.pop(name)) for name, so_far in self._largest.items()}
        return results

    def ranges(self) -> dict[Layer, np.ndarray]:
        """Return the largest magnitude that has reached each layer so far. A matrix product has one per channel."""
        return {layer: self._largest[name] for layer, (name, _) in self._names.items()}

    def work(self) -> dict[Layer, float]:
        """Return each layer's multiply-adds for one image."""
        return {layer: float(self._largest[size]) * layer.fan_in for layer, (_, size) in self._names.items()}
