"""Joining a bundle's networks and the steps between them into one ONNX file, which runs without cosodrt.

The networks keep the bundle's precision. The steps, and so the PCA, are always FP32.
"""

import logging
import re
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import torch
from msgspec.structs import replace

from cosodrt import __version__
from cosodrt.bundle.contract import IMAGE, MAP, PRESENCE, Role
from cosodrt.bundle.folder import Bundle
from cosodrt.bundle.manifest import Method, Refinement
from cosodrt.errors import InputError, NumericalError
from cosodrt.export.steps import Steps
from cosodrt.export.tracing import capture
from cosodrt.io.files import atomic_file
from cosodrt.io.ownership import check_model_file
from cosodrt.models.onnx_file import as_planes, sample_frames
from cosodrt.passes.at_load import widen
from cosodrt.passes.editing import read, rewrite
from cosodrt.passes.splice import FROM_NETWORKS, TO_NETWORKS, Splice
from cosodrt.passes.tensor_types import ForgetTypes
from cosodrt.runtime.backends.onnx_runtime.runners import onnx_runner
from cosodrt.runtime.backends.onnx_runtime.sessions import CpuSession
from cosodrt.runtime.devices.cpu import CpuDevice
from cosodrt.runtime.pipeline import Pipeline, predict_quietly
from cosodrt.runtime.stages import Stages
from cosodrt.runtime.state import GroupState

logger = logging.getLogger(__name__)
_PRODUCER = "cosodrt"
_OUR_START = re.compile(rb"\x08.\x12.%b\x1a" % _PRODUCER.encode(), re.DOTALL)
"""An ONNX file starts with the version of its format and the name of its producer."""
_LEVELS = 2
"""How far a map may be from that of `predict`, in levels of 255."""
_PRESENCE_ERROR = 0.02


def check_method(method: Method, state: GroupState | None) -> None:
    """Refuse a model that cannot be one graph, and a state that is not this model's."""
    if method.has_gate:
        raise InputError(
            f"{method.model} cannot be one graph: it refines its maps with superpixels and a CRF, for which ONNX has "
            "no operators. Expected coeg-dino, egnet or sacnet. Choose one of those, or leave --standalone out."
        )
    if state is not None:
        if method.grouping is None:
            raise InputError(f"{method.model} looks at single images, so it takes no state. Leave --state out.")
        state.check(method)


def _check_ours(path: Path) -> None:
    with path.open("rb") as file:
        if not _OUR_START.match(file.read(64)):
            raise InputError(f"{path} was not written by cosodrt.")


def check_output(path: Path, overwrite: bool) -> None:
    """Raise an InputError unless a standalone file may be written to `path`."""
    check_model_file(path, "a standalone file that cosodrt wrote", _check_ours, overwrite)


def _graph(bundle: Bundle, state: GroupState | None) -> onnx.ModelProto:
    manifest, reference = bundle.manifest, bundle.reference()
    names = {role: name for name, role in manifest.roles.items()}
    if state is not None:
        state.check_length(reference[names[Role.DESCRIPTORS]])
    axis, unwanted = (state.axis(CpuDevice()), state.unwanted_axes(CpuDevice())) if state else (None, [])
    steps = Steps(manifest, manifest.roles, axis, unwanted).eval()
    examples = {IMAGE: as_planes(reference[names[Role.IMAGE]])}
    examples |= {FROM_NETWORKS + names[role]: reference[names[role]] for role in steps.takes}
    outputs = [*(TO_NETWORKS + names[role] for role in steps.gives), MAP, *[PRESENCE] * manifest.has_head]
    host = capture(steps, {name: torch.from_numpy(one) for name, one in examples.items()}, outputs, literal=True)

    host.graph.name, host.producer_name, host.producer_version = manifest.model, _PRODUCER, __version__
    host.metadata_props.update(model=manifest.model, weights=manifest.fingerprint, precision=manifest.precision)
    for value in (*host.graph.inputs, *host.graph.outputs):
        value.shape = value.shape and ir.Shape(["batch", *value.shape[1:]])
    networks = {name: read(bundle.path(network.file).read_bytes()) for name, network in manifest.networks.items()}
    return rewrite(host, Splice(networks), ForgetTypes())


def _check(path: Path, bundle: Bundle, state: GroupState | None) -> None:
    """Compare the file with `predict` on a group and on a lone image.

    Both compute in FP32 here. The bundle's export has already checked each network with FP16's rounding.
    """
    onnx.checker.check_model(path, full_check=True)
    manifest, device = bundle.manifest, CpuDevice()
    frames = sample_frames(manifest.size, 3 if manifest.grouping else 2)
    runners = {name: onnx_runner(bundle, name, device) for name in manifest.networks}
    stages = Stages(replace(manifest, refinement=Refinement()), runners, device)
    pipeline = Pipeline(stages, "onnxruntime", manifest.precision, len(frames))
    session = CpuSession(path if manifest.precision == "fp32" else widen(path.read_bytes()))
    for group in (frames, frames[:1]):
        expected = predict_quietly(pipeline, list(group), state)
        maps, *presence = session.run(None, {IMAGE: as_planes(group)})
        levels = np.abs(255 * maps[:, 0] - [one.map for one in expected]).max()
        error = np.abs(presence[0] - [one.presence for one in expected]).max() if presence else 0
        if not (levels <= _LEVELS and error <= _PRESENCE_ERROR):
            raise NumericalError(
                f"The standalone graph was rejected: in a group of {len(group)}, its maps differ from predict's by "
                f"{levels:.1f} levels and its presence by {error:.3f}, where {_LEVELS} and {_PRESENCE_ERROR} are "
                "allowed. Export a bundle instead."
            )


def export(bundle: Bundle, path: Path, state: GroupState | None = None, overwrite: bool = False) -> list[str]:
    """Write a bundle's whole pipeline, without its CRF, as one checked file. If anything fails, nothing is written.

    Args:
        bundle: A model of single images, or one with a head.
        path: Where the file goes. A standalone file that is there already is replaced.
        state: An object to build in, so that each frame is marked on its own. Without one, the batch is the group.
        overwrite: Whether any other file may be replaced too.

    Returns:
        The names of the file's outputs.
    """
    check_method(bundle.manifest, state)
    check_output(path, overwrite)
    logger.info("Joining the networks and the steps between them into one graph.")
    model = _graph(bundle, state)
    with atomic_file(path) as draft:
        draft.write_bytes(model.SerializeToString())
        logger.info("Checking the graph against predict.")
        _check(draft, bundle, state)
        check_output(path, overwrite)
    return [value.name for value in model.graph.output]
