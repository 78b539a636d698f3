"""A whole back end in one file. It runs graphs with the reference evaluator of the onnx package."""

from cosodrt.runtime.backends.protocol import Backend, Networks
from cosodrt.runtime.protocols import Runner
from cosodrt.system import extras
from cosodrt.system.diagnosis import Probed


class EvaluatorRunner(Runner):
    max_batch = 2

    def __init__(self, bundle, network):
        from onnx.reference import ReferenceEvaluator

        self.signature, self._inputs = network.signature, network.inputs
        self._evaluator = ReferenceEvaluator(str(bundle.path(network.file)))

    def run(self, inputs):
        feed = {name: inputs[name].astype(spec.dtype) for name, spec in self._inputs.items()}
        names = list(self.signature.outputs)
        return {name: output.copy() for name, output in zip(names, self._evaluator.run(names, feed), strict=True)}


class Evaluator(Backend):
    name = "evaluator"

    def is_installed(self):
        return extras.installed("onnx")

    def has_gpu_libraries(self):
        return False

    def load(self, request, device):
        bundle = request.bundle(device)
        runners = {name: EvaluatorRunner(bundle, network) for name, network in bundle.manifest.networks.items()}
        return Networks(runners, bundle.manifest.size, bundle.manifest.precision)

    def probe(self, on_gpu):
        import onnx

        return Probed(version=onnx.__version__)

    def diagnose(self, machine):
        yield machine.library_finding("ONNX's evaluator", self.name, "pip install onnx")
