import shutil
import sys

import pytest

import cosodrt
from cosodrt import errors
from cosodrt.bundle.manifest import parse_size
from cosodrt.models import registry
from cosodrt.models.recipe import Recipe
from cosodrt.runtime.devices.selection import gpu_count


@pytest.mark.parametrize(("text", "size"), [(224, (224, 224)), ("300x400", (300, 400)), (" 64 × 48", (64, 48))])
def test_sizes(text, size):
    assert parse_size(text) == parse_size(size) == size


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "coegnet-fat"}, "neither a model nor a bundle.*coegnet-slim"),
        ({"model": "egnet"}, "needs --weights"),
        ({"weights": "absent.pth"}, "absent.pth are not a file"),
        ({"backbone": "absent"}, "model.safetensors does not exist"),
        ({"device": "gpu"}, "expected auto, cpu, cuda or cuda:N"),
        ({"device": "cuda:99"}, "cuda:99 is not available.*--device cpu"),
        ({"backend": "trt"}, "expected one of auto, tensorrt"),
        ({"backend": "tensorrt", "device": "cpu"}, "only on a GPU"),
        ({"size": "16"}, "from 32 to 2048"),
        ({"size": "256x"}, "HEIGHTxWIDTH"),
        ({"precision": "fp8", "device": "cpu"}, "expected int8, fp16 or fp32.*cosodrt calibrate"),
        ({"model": "coegnet-slim", "precision": "int8"}, "expected fp16 or fp32 for coegnet-slim.*cosodrt calibrate"),
        ({"backend": "torch", "precision": "int8", "device": "cpu"}, "FP32 reference, not int8"),
        ({"ranking": True}, "no ranking step"),
        ({"max_batch": 0}, "expected 1 to 255"),
        ({"size": 99, "build": False}, "--no-build"),
    ],
)
def test_bad_options_get_a_clear_error(options, message):
    with pytest.raises(cosodrt.CosodrtError, match=message):
        cosodrt.load(**options)


@pytest.mark.parametrize("options", [{"device": "cuda"}, {"backend": "tensorrt"}])
def test_a_gpu_that_was_asked_for_is_not_swapped_for_the_cpu(options):
    if gpu_count():
        pytest.skip("needs a machine without a GPU")
    with pytest.raises(errors.DeviceError, match="no NVIDIA GPU"):
        cosodrt.load(**options)


@pytest.mark.parametrize(
    ("module", "message"),
    [
        ("pydensecrf.densecrf", r"--no-crf.*\[crf\]"),
        ("skimage.segmentation", "--no-ranking"),
        ("onnxruntime", r"\[cpu\]"),
    ],
)
def test_a_missing_extra_is_named_before_any_work(slim_bundle, monkeypatch, module, message):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(errors.MissingExtraError, match=message):
        cosodrt.load(slim_bundle.folder, device="cpu")


def test_a_bundles_size_and_weights_cannot_be_overridden(slim_bundle):
    with pytest.raises(errors.InputError, match="144x176 in fp16"):
        cosodrt.load(slim_bundle.folder, size=256)
    with pytest.raises(errors.WeightsError, match=r"exported from slim_head\.safetensors"):
        cosodrt.load(slim_bundle.folder, weights=registry.find("coeg-dino").head)


def test_a_name_finds_its_bundle_in_the_cache(dino_bundle):
    pipeline = cosodrt.load(device="cpu", precision="fp16", build=False)
    assert str(pipeline) == "coeg-dino at 256x256: back end onnxruntime, device cpu, precision fp16 widened to fp32"


def test_the_cache_follows_the_content_of_weights_and_not_their_name(tmp_path):
    head = registry.find("coegnet-slim").head
    copy = shutil.copy(head, tmp_path / "renamed.bin")
    assert Recipe.choose(weights=copy).cache_name("fp16") == Recipe.choose("coegnet-slim").cache_name("fp16")
    copy.write_bytes(head.read_bytes()[:-1] + b"\1")
    assert Recipe.choose(weights=copy).cache_name("fp16") != Recipe.choose("coegnet-slim").cache_name("fp16")
