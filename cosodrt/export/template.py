"""Making a model's bundle without PyTorch, by filling the template that comes with the package.

A template is an FP32 bundle whose graphs have no weights. Each empty weight names, in its doc string, the array that
belongs there. `tools/make_template.py` writes it.
"""

import logging
from pathlib import Path
from typing import Literal

import onnx
from msgspec.structs import asdict

from cosodrt.bundle.folder import Bundle, draft_bundle, open_bundle
from cosodrt.bundle.manifest import Manifest
from cosodrt.errors import BundleError
from cosodrt.export.networks import check_networks, describe_network, in_precision, with_copy_of_head
from cosodrt.io.tensor_files import Arrays
from cosodrt.models.array_files import read_arrays
from cosodrt.models.integrity import check_head
from cosodrt.models.recipe import Recipe
from cosodrt.runtime.reference import TOLERANCES
from cosodrt.system import extras

logger = logging.getLogger(__name__)


def template_weights(recipe: Recipe) -> Arrays:
    """Return every array that the template may name, after checking both files against their published hashes."""
    model = recipe.model
    assert model.template is not None and model.backbone is not None
    check_head(model, recipe.weights)
    published = read_arrays(recipe.backbone_file(), model.backbone.used_tensors)
    weights = model.template.weights(published, read_arrays(recipe.weights), model.size)
    # A linear layer becomes a MatMul, which takes the transpose of its weight.
    return weights | {f"{name}.T": array.T for name, array in weights.items() if array.ndim == 2}


def _open(recipe: Recipe) -> Bundle:
    assert recipe.model.template is not None
    try:
        return open_bundle(recipe.model.template.folder)
    except BundleError as error:
        raise BundleError(
            f"The graphs that come with cosodrt, in {recipe.model.template.folder}, are missing or damaged. "
            "Install cosodrt again."
        ) from error


def _filled(path: Path, weights: Arrays) -> onnx.ModelProto:
    model = onnx.load(path)
    model.ClearField("doc_string")
    for tensor in model.graph.initializer:
        if tensor.doc_string:
            tensor.raw_data = weights[tensor.doc_string].astype("<f4", copy=False).tobytes()
            tensor.ClearField("doc_string")
    return model


def fill_template(recipe: Recipe, folder: Path, precision: Literal["fp16", "fp32"]) -> Bundle:
    """Write the bundle that exporting the recipe would give, and return it. If anything fails, nothing on disk changes.

    The graphs are checked against the stored PyTorch reference if ONNX Runtime is installed. Where it is not, as on a
    Jetson, they can only run as engines, and every engine is checked against that reference before its first use.

    Args:
        recipe: A recipe for which `fits_template` is true.
        folder: Where the bundle goes. A bundle that is there already is replaced.
        precision: The precision of the graphs.
    """
    with draft_bundle(folder) as draft:
        logger.info("Reading and checking the weights.")
        template, weights = _open(recipe), template_weights(recipe)
        reference, networks = template.reference(), {}
        for name, network in template.manifest.networks.items():
            model = in_precision(_filled(template.path(network.file), weights), network.signature, precision)
            file = draft.add(f"{name}.onnx", model.SerializeToString())
            networks[name] = describe_network(model, network.signature, file, reference, TOLERANCES[precision])
        del weights, model  # The check needs memory of its own.
        method = with_copy_of_head(recipe.method(template.manifest.size), recipe, draft)
        stored = draft.add_reference(reference)
        manifest = Manifest(**asdict(method), precision=precision, networks=networks, reference=stored)
        written = draft.finish(manifest)
        if extras.installed("onnxruntime"):
            check_networks(written)
    recipe.remember()
    return Bundle(folder, manifest)
