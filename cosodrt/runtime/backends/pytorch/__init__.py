"""The PyTorch back end. It runs the original weights in FP32, and is the reference for all other back ends."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from cosodrt.errors import InputError
from cosodrt.runtime.backends.protocol import Backend, Networks, Request
from cosodrt.system import extras
from cosodrt.system.diagnosis import Finding, Machine, Probed

if TYPE_CHECKING:
    from cosodrt.runtime.protocols import Device


class PyTorch(Backend):
    name = "torch"
    runs_graphs = False

    def is_installed(self) -> bool:
        return extras.installed("torch")

    def has_gpu_libraries(self) -> bool:
        return extras.installed("cupy") and extras.require("torch", "export", "PyTorch").version.cuda is not None

    def load(self, request: Request, device: "Device") -> Networks:
        if request.precision not in (None, "fp32"):
            raise InputError(
                f"The torch back end is the FP32 reference, not {request.precision}. Leave --precision out."
            )
        assembly = request.assembly()
        from cosodrt.runtime.backends.pytorch.runner import keep_usable_in_children, torch_runners

        keep_usable_in_children()
        return Networks(torch_runners(assembly, device, device.gpu), assembly.size, "fp32")

    def probe(self, on_gpu: bool) -> Probed:
        import torch

        return Probed(version=str(torch.__version__))

    def diagnose(self, machine: Machine) -> Iterator[Finding]:
        if self.name in machine.probed:
            yield machine.library_finding("PyTorch", self.name, 'pip uninstall -y torch && pip install ".[export]"')
        else:
            yield Finding("PyTorch", "not installed; ready bundles run without it")
