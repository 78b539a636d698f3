"""Every model learns, and what it learnt reaches the runtime."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import cosodrt
from cosodrt import images
from cosodrt.errors import WeightsError
from cosodrt.evaluation import metrics
from cosodrt.export.exporter import export
from cosodrt.models import coeg_dino, coegnet, registry
from cosodrt.models.coegnet.slim_head import SlimHead
from cosodrt.models.layers import caffe_input, imagenet_input
from cosodrt.models.recipe import Recipe
from cosodrt.models.resnet import ResNet
from cosodrt.models.vgg import VGG16, read_vgg16
from cosodrt.training import imagenet, pairs
from cosodrt.training.session import train
from cosodrt.training.settings import Settings

OPTIONS = {
    "coeg-dino": {"size": (56, 56), "epochs": 8, "batch": 4},
    "coegnet-slim": {"size": (48, 48), "epochs": 6, "batch": 4},
    "egnet": {"size": (32, 32), "epochs": 2, "batch": 2, "accumulate": 1, "rate": 2e-4},
    "sacnet": {"size": (32, 32), "epochs": 2, "batch": 2, "accumulate": 1},
}
# Before training, every model's S-measure on the held-out image is under 0.45. EGNet has no entry, because its many
# layers start from tiny weights and do not find the object in so few steps.
LEAST_S = {"coeg-dino": 0.7, "coegnet-slim": 0.8, "sacnet": 0.6}


@pytest.mark.parametrize("model", OPTIONS)
def test_the_model_learns_and_its_score_survives_export(model, data, tmp_path):
    weights, settings = tmp_path / "weights.safetensors", Settings(model=model, **OPTIONS[model])
    history = train(settings, *data, weights, device="cpu", precision="fp32")
    assert history[-1]["loss"] < 0.9 * history[0]["loss"]
    if model in LEAST_S:
        assert history[-1]["s"] > LEAST_S[model]

    bundle = export(Recipe.choose(model, weights, size=settings.size), tmp_path / "bundle", "fp32")
    frames = images.list_images(data[0])[1:4:2]
    pipeline = cosodrt.load(bundle.folder, device="cpu", crf=False)
    exported = pipeline.predict(frames)
    reference = cosodrt.load(model, weights=weights, size=settings.size, backend="torch", device="cpu", crf=False)
    expected = np.array(reference.predict(frames), int)
    assert np.ptp(expected) > 20
    assert np.abs(np.array(exported) - expected).max() <= 1

    # The score that training reports is the one that a user of the bundle gets on the held-out image.
    (held_out,) = pairs.hold_out(pairs.find_pairs(*data), settings.validation)[1]
    sample = held_out.read(settings.size)
    (saliency,) = pipeline.predict([sample[..., :3].copy()])
    assert history[-1]["s"] == pytest.approx(metrics.score(saliency, sample[..., 3]).s, abs=0.005)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("model", OPTIONS)
def test_the_loss_falls_on_a_gpu(model, precision, data, tmp_path):
    if not torch.cuda.is_available():
        pytest.skip("needs PyTorch's CUDA build")
    settings = Settings(model=model, **OPTIONS[model] | {"epochs": 12})
    history = train(settings, *data, tmp_path / "weights", device="cuda", precision=precision)
    assert history[-1]["loss"] < 0.9 * history[0]["loss"]


def test_tiny_images_get_true_gradients_on_a_cpu(data, tmp_path):
    settings = Settings(model="coegnet-slim", size=(32, 32), epochs=1, views=0, validation=0)
    train(settings, *data, tmp_path / "weights", device="cpu", precision="bf16")
    torch.manual_seed(settings.seed)
    before, after = SlimHead().state_dict(), load_file(tmp_path / "weights")
    moved = (after["context.1.0.weight"] - before["context.1.0.weight"]).abs().amax((0, 1)) > 1e-4
    assert moved.nonzero().tolist() == [[2, 2]]  # The rest of the kernel only ever meets padding.


def test_fine_tuning_starts_from_the_given_weights(data, tmp_path):
    start = registry.find("coeg-dino").head
    settings = Settings(model="coeg-dino", weights=start, size=(56, 56), epochs=1, views=0, validation=0)
    assert list(train(settings, *data, tmp_path / "tuned")[0]) == ["loss"]
    before, after = load_file(start), load_file(tmp_path / "tuned")
    assert torch.equal(after["centre"], before["centre"].float())
    assert 0 < (after["lift.weight"] - before["lift.weight"]).abs().max() < 1e-3


def test_a_wrong_backbone_is_refused(data, tmp_path):
    with pytest.raises(WeightsError, match=r"is not timm/resnet50\.tv_in1k"):
        train(Settings(model="sacnet", backbone=coeg_dino.DINOV2_S.download()), *data, tmp_path / "weights")
    assert not list(tmp_path.glob("weights*"))


@pytest.fixture
def image():
    return torch.randint(256, (1, 32, 32, 3), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)


@torch.no_grad()
def test_vgg16_gives_torchvisions_features_from_caffes_input(image):
    ours, file = VGG16(), coegnet.VGG16.download()
    imagenet.initialise_vgg16(ours, file)
    found, expected = ours(caffe_input()(image))[0], read_vgg16(file)(imagenet_input()(image))[0]
    torch.testing.assert_close(found[..., 3:-3, 3:-3], expected[..., 3:-3, 3:-3], atol=1e-3, rtol=1e-4)


@torch.no_grad()
@pytest.mark.parametrize("stem_bias", [False, True])
def test_resnet_gives_torchvisions_stem_from_caffes_input(image, stem_bias):
    ours = ResNet(50, pool_padding=0, dilated=False, stem_bias=stem_bias).eval()
    file = imagenet.PUBLISHED["resnet50"].download()
    imagenet.initialise_resnet(ours, file, 50)
    theirs = load_file(file)
    x = F.conv2d(imagenet_input()(image), theirs["conv1.weight"], stride=2, padding=3)
    expected = F.batch_norm(x, *(theirs[f"bn1.{n}"] for n in ("running_mean", "running_var", "weight", "bias")))
    found = ours(caffe_input()(image))[0]
    torch.testing.assert_close(found[..., 2:-2, 2:-2], expected.relu()[..., 2:-2, 2:-2], atol=1e-4, rtol=1e-4)
    assert torch.equal(ours.layer4[2].conv3.weight, theirs["layer4.2.conv3.weight"])
