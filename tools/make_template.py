"""Write the template of the default model, which lets its first run do without PyTorch.

    python tools/make_template.py

Run this after any change to the default model's networks, its head, its backbone or the tracing, and commit the result.
It exports the model in FP32, and takes out every weight that the backbone's and the head's files can give back.
"""

import argparse
import importlib.metadata
import tempfile
from pathlib import Path

import numpy as np
import onnx
from msgspec.structs import replace

from cosodrt.bundle.folder import Bundle, draft_bundle
from cosodrt.export.exporter import export
from cosodrt.export.template import template_weights
from cosodrt.io.tensor_files import Arrays
from cosodrt.models.recipe import Recipe

_LARGEST_CONSTANT = 16
"""A tensor with more numbers than this is a weight, and must not stay in a template."""


def exporter_versions() -> str:
    """Name the releases of the libraries that decide which nodes an exported graph has."""
    versions = {name: importlib.metadata.version(name).split("+")[0] for name in ("torch", "onnxscript", "onnx-ir")}
    return ", ".join(f"{name} {version}" for name, version in versions.items())


def _source(array: np.ndarray, weights: Arrays) -> str | None:
    """Find a weight by its values, because PyTorch's exporter keeps only some of the names."""
    for name, candidate in weights.items():
        if candidate.shape == array.shape and all(
            np.allclose(candidate[part], array[part], rtol=1e-5, atol=1e-7) for part in (slice(1), slice(None))
        ):
            return name
    return None


def emptied(path: Path, weights: Arrays) -> onnx.ModelProto:
    """Return an FP32 graph in which each weight has lost its values, and names its entry in `weights` instead."""
    model = onnx.load(path)
    model.doc_string = exporter_versions()
    for tensor in model.graph.initializer:
        if (array := onnx.numpy_helper.to_array(tensor)).size > _LARGEST_CONSTANT:
            if (source := _source(array, weights)) is None:
                raise ValueError(f"The template's `weights` function gives nothing that equals {tensor.name}. Add it.")
            tensor.ClearField("raw_data")
            tensor.doc_string = source
    return model


def write_template(bundle: Bundle, weights: Arrays, folder: Path) -> None:
    """Write the template of an FP32 bundle. It has no copy of the head, which the package holds already."""
    manifest, networks = bundle.manifest, {}
    with draft_bundle(folder) as draft:
        for name, network in manifest.networks.items():
            graph = emptied(bundle.path(network.file), weights).SerializeToString()
            networks[name] = replace(network, file=draft.add(network.file.name, graph))
        sources = {option: replace(source, copy=None) for option, source in manifest.sources.items()}
        reference = draft.add_reference(bundle.reference())
        draft.finish(replace(manifest, networks=networks, sources=sources, reference=reference))


def main() -> None:
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter).parse_args()
    recipe = Recipe.choose()
    assert recipe.model.template is not None
    with tempfile.TemporaryDirectory() as scratch:
        bundle = export(recipe, Path(scratch) / "bundle", "fp32")
        write_template(bundle, template_weights(recipe), recipe.model.template.folder)
    print(f"Wrote {recipe.model.template.folder}")


if __name__ == "__main__":
    main()
