"""What the rest of cosodrt asks of a back end, which is a library that can run a model's networks.

A back end's module must import neither its library nor NumPy until it is used, so that `cosodrt doctor` can report
on a library that crashes.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from cosodrt.system.diagnosis import Finding, Machine, Probed

if TYPE_CHECKING:
    from cosodrt.bundle.folder import Bundle
    from cosodrt.images import Size
    from cosodrt.runtime.assembly import Assembly
    from cosodrt.runtime.protocols import Device, Runner


class Request(Protocol):
    """A model that a user asked for. A back end takes it in the form that it can run."""

    precision: str | None
    max_batch: int | None
    threads: int | None
    build: bool
    trust_engines: bool
    """These five are the arguments of `cosodrt.load`."""

    def bundle(self, device: "Device", own_operators: bool = False) -> "Bundle":
        """Return the model as ONNX graphs. A model that was given by name is exported on first use.

        Only with `own_operators` may the graphs use those of ONNX Runtime, as the CPU's default INT8 does.
        """

    def assembly(self) -> "Assembly":
        """Return the model as PyTorch modules, with the original weights."""


@dataclass(frozen=True)
class Networks:
    """A model's networks, ready to run."""

    runners: "Mapping[str, Runner]"
    size: "Size"
    precision: str
    """The precision in which they run, in words for the user."""
    batch: int | None = None
    """How many images should run at once, unless the user says otherwise. With None, that goes by the device."""


class Backend(Protocol):
    """A class that inherits from this protocol gets the defaults below."""

    name: str
    """The value of `--backend` that selects it."""
    automatic: bool = False
    """Whether `--backend auto` may select it."""
    runs_on_cpu: bool = True
    runs_graphs: bool = True
    """Whether it runs a bundle's graphs. Otherwise it runs the original weights, and can verify nothing about them."""
    widens_fp16_on_cpu: bool = False
    """Whether it computes FP16 graphs in FP32 on a CPU. `verify` then emulates FP16's rounding."""

    def is_installed(self) -> bool:
        """Tell whether the library is there, without importing it."""

    def has_gpu_libraries(self) -> bool:
        """Tell whether the libraries with which it would use a GPU are installed."""

    def load(self, request: Request, device: "Device") -> Networks:
        """Make a runner for each of the model's networks."""

    def probe(self, on_gpu: bool) -> Probed:
        """Try the library for real. `cosodrt doctor` calls this in a process of its own, and reports any error."""

    def diagnose(self, machine: Machine) -> Iterable[Finding]:
        """Tell the user what the probe found, and how to mend a problem."""
