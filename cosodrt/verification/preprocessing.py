"""Everything between a frame and a network's first weights: the runtime's part, and each graph's.

A fault there and a wrong convolution both spoil the features. These checks tell them apart.
"""

from collections.abc import Mapping

import numpy as np

from cosodrt.bundle.folder import Bundle
from cosodrt.bundle.noise_probe import first_layer_key, noise, thinned
from cosodrt.runtime.backends.onnx_runtime.sessions import CpuSession
from cosodrt.runtime.backends.registry import BACKENDS
from cosodrt.runtime.frames import Frame, to_image
from cosodrt.runtime.pipeline import Pipeline
from cosodrt.runtime.protocols import Device, Runner
from cosodrt.runtime.reference import outputs_of, relative_error
from cosodrt.system import extras
from cosodrt.verification import oracles
from cosodrt.verification.checks import COLOUR_ORDER, FIRST_LAYER, RESIZE
from cosodrt.verification.findings import Findings

Sample = Mapping[str, np.ndarray]
"""Every network's inputs and PyTorch's outputs for a colourful photograph or two, as in a bundle's reference."""

_PROBE_SCALES = ((2.7, 1.3), (0.6, 1.9))
_NOISE_FLOOR = 1e-3  # This keeps the ratio of two tiny errors near 1.


def levels_apart(found: np.ndarray, expected: np.ndarray) -> np.ndarray:
    return np.maximum(found, expected) - np.minimum(found, expected)


def resize_error(device: Device, pixels: np.ndarray, expected: np.ndarray) -> int:
    """Return the largest error of the device's resize, in grey levels, with the frame given as RGB and as BGR."""
    errors = []
    with device.working():
        for bgr in (False, True):
            frame = Frame(0, pixels.shape[:2], np.ascontiguousarray(pixels[..., ::-1]) if bgr else pixels)
            to_image([frame], image := device.xp.empty((1, *expected.shape), np.uint8), device, bgr)
            found = device.download(image)
            errors.append(int(levels_apart(found, expected).max()))
    return max(errors)


def _colour_ratio(runner: Runner, device: Device, sample: Sample) -> float:
    """Return a ratio that is well above 1 if the network comes nearer to PyTorch when red and blue are exchanged.

    That holds wherever the swap is: before the normalisation, after it, or in the first layer's weights.
    """
    inputs = {name: sample[name][:1] for name in runner.signature.inputs}
    errors, key = [], runner.signature.image
    for image in (inputs[key], np.ascontiguousarray(inputs[key][..., ::-1])):
        outputs = outputs_of(runner, device, inputs | {key: image})
        errors.append(sum(relative_error(output, sample[name][:1])[0] for name, output in outputs.items()))
    return float((errors[0] + _NOISE_FLOOR) / (errors[1] + _NOISE_FLOOR)) if np.isfinite(errors).all() else 1.0


def _first_layer_error(bundle: Bundle, network: str, expected: np.ndarray) -> float:
    from cosodrt.passes.editing import rewrite
    from cosodrt.passes.front_end import KeepFrontEnd
    from cosodrt.passes.widen import Widen

    front = rewrite(bundle.path(bundle.network(network).file).read_bytes(), KeepFrontEnd(), Widen())
    session = CpuSession(front.SerializeToString())
    found = thinned(session.run(None, {bundle.network(network).signature.image: noise(bundle.manifest.size)[None]})[0])
    return float(relative_error(found, expected)[0]) if found.shape == expected.shape else np.inf


def check_preprocessing(bundle: Bundle, pipeline: Pipeline, sample: Sample, findings: Findings) -> None:
    """Run the checks that use frames of their own, because a user's images may lack colour or detail."""
    device, size = pipeline.stages.device, pipeline.size
    for rows, columns in _PROBE_SCALES:
        probe = noise((round(rows * size[0]), round(columns * size[1])))
        findings.add(RESIZE, resize_error(device, probe, oracles.downscale(probe, size)), "a frame of noise")
    for name, runner in pipeline.stages.runners.items():
        findings.add(COLOUR_ORDER, _colour_ratio(runner, device, sample), f"the {name} network")
    known = [name for name in pipeline.stages.runners if first_layer_key(name) in sample]
    if not known or not BACKENDS[pipeline.backend].runs_graphs:
        return
    if not (extras.installed("onnx_ir") and extras.installed("onnxruntime")):
        findings.notes.append("The first layer's input was not compared: that needs the 'cpu' extra.")
        return
    for name in known:
        findings.add(FIRST_LAYER, _first_layer_error(bundle, name, sample[first_layer_key(name)]), f"the {name} graph")
