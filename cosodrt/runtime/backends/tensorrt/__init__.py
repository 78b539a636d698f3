"""The TensorRT back end. It also runs on TensorRT-RTX."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from cosodrt.engines import library
from cosodrt.runtime.backends.protocol import Backend, Networks, Request
from cosodrt.system.diagnosis import Finding, Machine, Probed

if TYPE_CHECKING:
    from cosodrt.runtime.protocols import Device


class TensorRT(Backend):
    name = "tensorrt"
    automatic = True
    runs_on_cpu = False

    def is_installed(self) -> bool:
        return library.is_installed()

    def has_gpu_libraries(self) -> bool:
        return self.is_installed()

    def load(self, request: Request, device: "Device") -> Networks:
        from cosodrt.runtime.backends.tensorrt.loading import engine_runners
        from cosodrt.runtime.devices.cuda.device import CudaDevice

        assert isinstance(device, CudaDevice)
        bundle = request.bundle(device)
        runners = engine_runners(bundle, device, request.max_batch, request.build, request.trust_engines)
        longest = max(runner.max_batch for runner in runners.values())
        return Networks(runners, bundle.manifest.size, bundle.manifest.precision, longest)

    def probe(self, on_gpu: bool) -> Probed:
        loaded = library.load()
        if on_gpu:
            try:
                loaded.trt.Builder(loaded.logger)
            except TypeError as error:
                raise RuntimeError(" ".join(loaded.logger.take()) or "its builder does not start") from error
        return Probed(version=loaded.name)

    def diagnose(self, machine: Machine) -> Iterator[Finding]:
        if machine.jetson:
            remedy = machine.return_to_jetpack(r"tensorrt.*")
        else:
            remedy = machine.reinstall(r"tensorrt.*", ".[rtx]" if machine.has_only_rtx else ".[tensorrt]")
        yield machine.library_finding("TensorRT", self.name, remedy, needed=bool(machine.jetson), for_gpu=True)
        yield from machine.clashes(r"tensorrt-cu\d+", remedy)
