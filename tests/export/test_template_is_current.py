"""The bundle from the default model's template equals a fresh export from PyTorch."""

import shutil

import msgspec
import numpy as np
import onnx
import pytest
from make_template import exporter_versions

from cosodrt.export.exporter import export
from cosodrt.export.networks import in_precision
from cosodrt.export.rounding import rounding_runner
from cosodrt.loading import cached_bundle
from cosodrt.models.coeg_dino import SPEC
from cosodrt.models.recipe import Recipe
from cosodrt.runtime.devices.cpu import CpuDevice
from cosodrt.runtime.reference import TOLERANCES, reference_errors, relative_error

STALE = "The default model's template differs from a fresh export. Run: python tools/make_template.py"


@pytest.fixture(scope="module")
def fresh(tmp_path_factory):
    yield (bundle := export(Recipe.choose(), tmp_path_factory.mktemp("fresh") / "bundle", "fp32"))
    shutil.rmtree(bundle.folder)


@pytest.fixture(scope="module")
def filled():
    try:
        return cached_bundle(Recipe.choose(), "fp32")
    except Exception as error:
        pytest.fail(f"{STALE} ({error!r})")


def described(bundle):
    """Return the manifest without the hashes of the graphs and the reference, which follow a processor's rounding."""
    fields = msgspec.to_builtins(bundle.manifest)
    for file in (fields["reference"], *(network["file"] for network in fields["networks"].values())):
        del file["sha256"]
    return fields


def graph_of(bundle, name):
    return onnx.load(bundle.path(bundle.network(name).file))


def weights_of(model):
    """Return the weights of the layers in the order in which they are read. Their names depend on the exporter."""
    tensors = {tensor.name: tensor for tensor in model.graph.initializer if np.prod(tensor.dims) > 16}
    names = dict.fromkeys(name for node in model.graph.node for name in node.input if name in tensors)
    return [onnx.numpy_helper.to_array(tensors[name]) for name in names]


def test_the_manifest_and_the_reference_are_the_same(filled, fresh):
    assert described(filled) == described(fresh), STALE
    found, expected = filled.reference(), fresh.reference()
    assert found.keys() == expected.keys(), STALE
    for name in expected:
        assert relative_error(found[name], expected[name]).max() < TOLERANCES["fp32"], f"{STALE} ({name})"


@pytest.mark.parametrize("name", ["encoder", "head"])
def test_the_graphs_give_the_same_results(filled, fresh, name):
    errors = reference_errors(fresh, rounding_runner(filled, name), CpuDevice())
    assert max(errors.values()) < TOLERANCES["fp32"], STALE


@pytest.mark.parametrize("name", ["encoder", "head"])
def test_the_graphs_have_the_same_weights_and_nodes(filled, dino_bundle, fresh, name):
    """Other releases of the exporter may write the same network with other nodes, so only the results bind them."""
    template = onnx.load(SPEC.template.folder / f"{name}.onnx")
    if template.doc_string != exporter_versions():
        pytest.skip(f"the template was exported with {template.doc_string}")
    exported = graph_of(fresh, name)
    for bundle in (filled, dino_bundle):
        expected = in_precision(exported, fresh.network(name).signature, bundle.manifest.precision)
        found = graph_of(bundle, name)
        for part in ("input", "output", "node"):
            is_same = getattr(found.graph, part) == getattr(expected.graph, part)  # pytest would print every node.
            assert is_same, f"{STALE} (the {part}s)"
        for ours, theirs in zip(weights_of(found), weights_of(expected), strict=True):
            assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), STALE
            limits = np.finfo(ours.dtype)
            assert np.array_equal(ours, theirs) or np.allclose(ours, theirs, 2 * limits.eps, 1e-7), STALE
