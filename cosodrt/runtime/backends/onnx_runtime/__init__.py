"""The ONNX Runtime back end, on the CPU and on CUDA."""

import importlib.metadata
from collections.abc import Iterator
from typing import TYPE_CHECKING

from cosodrt.runtime.backends.protocol import Backend, Networks, Request
from cosodrt.system import extras
from cosodrt.system.diagnosis import Finding, Machine, Probed

if TYPE_CHECKING:
    from cosodrt.runtime.protocols import Device

CPU_PROVIDER, CUDA_PROVIDER = "CPUExecutionProvider", "CUDAExecutionProvider"
_GPU_PACKAGE = "onnxruntime-gpu"
_PACKAGES = r"onnxruntime(-gpu)?"


def distributions() -> list[str]:
    """Return those of ONNX Runtime's two packages that are installed. They overwrite each other."""
    names = ("onnxruntime", _GPU_PACKAGE)
    return [name for name in names if any(True for _ in importlib.metadata.distributions(name=name))]


class OnnxRuntime(Backend):
    name = "onnxruntime"
    automatic = True
    widens_fp16_on_cpu = True

    def is_installed(self) -> bool:
        return extras.installed("onnxruntime")

    def has_gpu_libraries(self) -> bool:
        return _GPU_PACKAGE in distributions()

    def load(self, request: Request, device: "Device") -> Networks:
        from cosodrt.runtime.backends.onnx_runtime.runners import onnx_runner

        bundle = request.bundle(device, own_operators=True)
        precision: str = bundle.manifest.precision
        if device.gpu is None and precision in ("fp16", "fp8"):
            precision += " widened to fp32" if precision == "fp16" else " simulated in fp32"
        runners = {name: onnx_runner(bundle, name, device, request.threads) for name in bundle.manifest.networks}
        return Networks(runners, bundle.manifest.size, precision)

    def probe(self, on_gpu: bool) -> Probed:
        """A provider that is listed may still not load, so each one that cosodrt uses has to run a model."""
        import numpy as np
        import onnxruntime as ort
        from onnxruntime.datasets import get_example

        def runs(provider: str) -> bool:
            session = ort.InferenceSession(get_example("sigmoid.onnx"), providers=[provider])
            (feed,) = session.get_inputs()
            session.run(None, {feed.name: np.zeros(feed.shape, np.float32)})
            return provider in session.get_providers()

        providers = [CPU_PROVIDER]
        if on_gpu and CUDA_PROVIDER in ort.get_available_providers():
            providers.insert(0, CUDA_PROVIDER)
            if hasattr(ort, "preload_dlls"):
                ort.preload_dlls()
        return Probed(version=ort.__version__, providers=tuple(filter(runs, providers)))

    def diagnose(self, machine: Machine) -> Iterator[Finding]:
        title, wants_cuda = "ONNX Runtime", machine.has_gpu and _GPU_PACKAGE in machine.packages
        remedy = machine.reinstall(_PACKAGES, ".[ort-gpu]" if wants_cuda else ".[cpu]")
        if (found := machine.probed.get(self.name)) is None or found.error:
            yield machine.library_finding(title, self.name, remedy, needed=not (machine.uses_gpu or machine.jetson))
        else:
            yield Finding(title, f"{found.version}; runs with {', '.join(found.providers)}")
            if wants_cuda and CUDA_PROVIDER not in found.providers:
                yield Finding(title, "its CUDA provider does not load", remedy)
        yield from machine.clashes(_PACKAGES, remedy)
