"""Comparing a runner with the PyTorch outputs that its bundle stores. This needs no PyTorch."""

from collections.abc import Iterator, Mapping

import numpy as np

from cosodrt.bundle.contract import Role, Stage
from cosodrt.bundle.folder import Bundle
from cosodrt.errors import NumericalError
from cosodrt.runtime.protocols import Device, Runner
from cosodrt.runtime.stages import run_network

TOLERANCES = {"fp32": 1e-3, "fp16": 3e-2}
"""The relative error that a correct graph of each precision stays under."""
CPU_INTEGER_TOLERANCE = 0.15
"""The same for a network whose products are quantised as it runs on a CPU. DINOv2's last tokens err by about 0.05."""
_RUNS = 3


def relative_error(found: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Return ‖found − expected‖ / ‖expected‖ for each image of a batch, or infinity where a value is not finite."""
    found, expected = (array.reshape(len(array), -1).astype(np.float64) for array in (found, expected))
    with np.errstate(invalid="ignore"):
        errors = np.linalg.norm(found - expected, axis=1) / (np.linalg.norm(expected, axis=1) + 1e-12)
    return np.where(np.isfinite(errors), errors, np.inf)


def outputs_of(runner: Runner, device: Device, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Run a network from host arrays to host arrays."""
    with device.working():
        outputs = run_network(
            device, runner, {name: device.xp.asarray(inputs[name]) for name in runner.signature.inputs}
        )
        return {name: device.download(output) for name, output in outputs.items()}


def outputs_in_every_profile(
    runner: Runner, device: Device, sample: Mapping[str, np.ndarray]
) -> Iterator[tuple[np.ndarray, dict[str, np.ndarray]]]:
    """Run the sample in each way that the runner can. Each run gives its rows' images, by index, and its outputs.

    An engine has other kernels for each of its profiles, and replays them from a CUDA graph after the first run. So
    the sample is repeated to each profile's longest batch, which runs plainly, is recorded, and is replayed. A
    network of the group stage gives other outputs for another group, so it runs the sample itself each time.
    """
    images = np.arange(len(sample[runner.signature.image]))
    shuffle = np.random.default_rng(0)
    # Each run has its own order, so that a row that was not written, or was read from elsewhere, shows.
    orders = [shuffle.permutation(np.resize(images, length)) for length in runner.profile_batches for _ in range(_RUNS)]
    if runner.signature.stage is Stage.GROUP:
        orders = [images] * len(orders)
    for rows in (images, *orders):
        yield rows, outputs_of(runner, device, {name: sample[name][rows] for name in runner.signature.inputs})


def reference_errors(bundle: Bundle, runner: Runner, device: Device) -> dict[str, float]:
    """Return the worst relative error of each of the runner's outputs against the bundle's stored reference."""
    # A presence is one number that may be zero, for which a relative error means nothing.
    errors = {name: 0.0 for name, role in runner.signature.outputs.items() if role is not Role.PRESENCE}
    reference = bundle.reference()
    for rows, outputs in outputs_in_every_profile(runner, device, reference):
        for name in errors:
            errors[name] = max(errors[name], float(relative_error(outputs[name], reference[name][rows]).max()))
    return errors


def check_reference(bundle: Bundle, network: str, runner: Runner, device: Device, what: str) -> None:
    """Raise a NumericalError, which calls the runner `what`, if an output misses the network's tolerance."""
    tolerance = bundle.network(network).tolerance
    for name, error in reference_errors(bundle, runner, device).items():
        if not error <= tolerance:
            source = "the ONNX file" if runner.signature.stage is Stage.GROUP else "PyTorch"
            found = "is not finite" if np.isinf(error) else f"differs from {source}'s by {error:.2%}"
            remedy = "Check the weights" if bundle.manifest.precision == "fp32" else "Export with --precision fp32"
            if bundle.manifest.cpu_only:
                remedy = "Use --precision fp32"
            raise NumericalError(
                f"The {network} {what} was rejected: its '{name}' {found}, and {tolerance:.2%} is allowed. {remedy}."
            )
