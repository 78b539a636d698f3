"""The default model's bundle for a CPU, whose large products are in integers."""

from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import cosodrt
from cosodrt.errors import InputError, NumericalError
from cosodrt.export import integers
from cosodrt.loading import cached_bundle, named_precision
from cosodrt.models.recipe import Recipe
from tests.export.graphs import operators


@pytest.fixture(scope="module")
def quantised(tiny_bundle):
    return cached_bundle(Recipe.choose("coeg-dino", size=56), "int8")


def test_all_blocks_but_the_first_are_in_integers_and_the_head_is_unchanged(quantised, tiny_bundle):
    encoder = operators(onnx.load(quantised.path(quantised.network("encoder").file)))
    assert (encoder.count("DynamicQuantizeMatMul"), encoder.count("Gelu"), encoder.count("Erf")) == (44, 12, 0)
    assert quantised.network("head") == tiny_bundle.network("head")
    assert quantised.manifest.fingerprint == tiny_bundle.manifest.fingerprint


def test_a_name_runs_in_integers_and_a_bundle_keeps_its_precision(quantised, tiny_bundle, tiny):
    by_name = [cosodrt.load(size=56, device="cpu", precision=choice, build=False) for choice in (None, "int8", "fp32")]
    assert [pipeline.precision for pipeline in (*by_name, tiny)] == ["int8", "int8", "fp32", "fp32"]
    with pytest.raises(InputError, match="56x56 in fp32"):
        cosodrt.load(tiny_bundle.folder, device="cpu", precision="int8")


def test_an_image_does_not_depend_on_its_neighbours_or_on_the_threads(quantised, tiny, cups):
    state = tiny.fit(cups)  # A state passes from one precision to another.
    alone, together = (
        cosodrt.load(quantised.folder, device="cpu", max_batch=n, threads=t) for n, t in ((1, 1), (4, 2))
    )
    neighbours = [np.full_like(cups[0], 255), *cups[::-1]]
    expected, found = alone.predict(cups, state=state), together.predict(neighbours, state=state)[:0:-1]
    assert max(np.abs(one.astype(int) - other).max() for one, other in zip(expected, found, strict=True)) <= 1


def test_a_gpu_gets_fp16_and_refuses_the_integers_of_a_cpu(quantised, monkeypatch):
    model = Recipe.choose("coeg-dino").model
    assert named_precision(model, None, on_gpu=True) == "fp16"
    with pytest.raises(InputError, match=r"expected fp16 or fp32 for coeg-dino on a GPU.*calibrate"):
        named_precision(model, "int8", on_gpu=True)
    monkeypatch.setattr("cosodrt.loading.open_device", lambda _: SimpleNamespace(gpu=0))
    with pytest.raises(InputError, match=r"runs only on the CPU\. Use --device cpu"):
        cosodrt.load(quantised.folder, device="cpu")


def test_a_network_that_loses_too_much_is_rejected(tiny_bundle, tmp_path, monkeypatch):
    monkeypatch.setattr(integers, "CPU_INTEGER_TOLERANCE", 1e-3)
    with pytest.raises(NumericalError, match=r"encoder graph was rejected.*Use --precision fp32"):
        integers.with_integer_products(tiny_bundle, tmp_path / "bundle")
    assert not list(tmp_path.iterdir())
