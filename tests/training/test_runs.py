"""Tests of the `train` command, of its bad input, and of runs that stop half way."""

import json
import math
import shutil
from dataclasses import replace

import pytest
import torch
from filelock import FileLock
from PIL import Image
from safetensors.torch import load_file, save_file

from cosodrt.errors import InputError, NumericalError, WeightsError
from cosodrt.models import registry
from cosodrt.training import loop, losses
from cosodrt.training.session import train
from cosodrt.training.settings import Settings

SMALL = Settings(model="coeg-dino", size=(42, 42), epochs=2, batch=4, views=1)
ARGUMENTS = ("--size", 42, "--epochs", 1)


@pytest.fixture
def output(tmp_path):
    return tmp_path / "head.safetensors"


def stop_at(monkeypatch, step):
    update = loop.Loop._update

    def interrupted(self, *arguments):
        if self.step == step:
            raise KeyboardInterrupt
        return update(self, *arguments)

    monkeypatch.setattr(loop.Loop, "_update", interrupted)


def test_the_command_prints_scores_and_leaves_only_the_weights(cli, data, output):
    result = cli("train", "coeg-dino", *data, "-o", output, *ARGUMENTS, "--device", "cpu", "--json")
    assert result.returncode == 0
    assert {"loss", "s", "max_f", "mae", "ber"} <= set(json.loads(result.stdout)["epochs"][0])
    assert "7 images, with 1 held out: device cpu" in result.stderr
    assert "facebook/dinov2-small" in result.stderr
    assert set(output.parent.iterdir()) == {*data, output}
    assert registry.model_for(output).name == "coeg-dino"


def test_a_stopped_run_resumes_to_the_same_weights(data, output, tmp_path, monkeypatch):
    expected = train(SMALL, *data, tmp_path / "unbroken", device="cpu")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop, "SAVE_SECONDS", 0)
        stop_at(patch, 3)
        train(SMALL, *data, output, device="cpu")
    with pytest.raises(InputError, match="differs in: seed"):
        train(replace(SMALL, seed=1), *data, output)
    stop_at(monkeypatch, 2)  # Only a run that began again would reach this step.
    assert train(SMALL, *data, output, device="cpu") == expected
    assert output.read_bytes() == (tmp_path / "unbroken").read_bytes()


def test_a_run_can_resume_in_fp16_with_loss_scaling(data, output, monkeypatch):
    settings = replace(SMALL, epochs=6, validation=0)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        stop_at(patch, 2)
        train(settings, *data, output, device="cpu", precision="fp32")
    before = load_file(output)["lift.weight"].clone()
    assert len(train(settings, *data, output, device="cpu", precision="fp16")) == 6
    assert not torch.equal(load_file(output)["lift.weight"], before)


def test_a_loss_that_is_not_finite_keeps_the_last_good_files(data, output, monkeypatch):
    good, real = {}, losses.region_loss

    def spoilt_after_an_epoch(*arguments):
        if output.exists():
            good.update({file: file.read_bytes() for file in (output, *output.parent.glob("*/state.pt"))})
        return real(*arguments) * (math.nan if good else 1)

    monkeypatch.setattr(losses, "region_loss", spoilt_after_an_epoch)
    with pytest.raises(NumericalError, match=r"(?s)step 3, in epoch 2.*\d\.jpg"):
        train(SMALL, *data, output, device="cpu")
    assert len(good) == 2
    assert all(file.read_bytes() == content for file, content in good.items())


def test_weights_that_the_last_step_ruined_are_not_written(data, output):
    output.write_bytes(b"earlier")
    with pytest.raises(NumericalError, match="step"):
        train(replace(SMALL, epochs=1, batch=8, rate=1e30, validation=0), *data, output, overwrite=True)
    assert output.read_bytes() == b"earlier"


def test_a_cache_serves_a_second_run_until_a_mask_changes(data, output, tmp_path):
    def files():
        train(replace(SMALL, epochs=1, validation=0), *data, output, cache=tmp_path / "cache", overwrite=True)
        return {(file, file.stat().st_mtime_ns) for file in (tmp_path / "cache").iterdir()}

    first = files()
    assert files() == first
    shutil.copy(data[1] / "0.png", data[1] / "1.png")
    assert len(files() - first) == len(first) == 3  # One file holds the samples, and two hold the views' features.


@pytest.mark.parametrize(
    ("spoil", "named"),
    [
        (lambda images, masks: (masks / "3.png").unlink(), "3.jpg: no mask"),
        (lambda images, masks: Image.new("L", (9, 7)).save(masks / "3.png"), "3.png is 9×7"),
        (lambda images, masks: (images / "3.jpg").write_text("text"), "3.jpg is not a readable image"),
        (lambda images, masks: [file.unlink() for file in images.iterdir()], "images has no images"),
        (lambda images, masks: shutil.rmtree(masks), "masks is not a folder"),
    ],
)
def test_bad_data_is_named_and_nothing_is_written(cli, data, output, spoil, named):
    spoil(*data)
    result = cli("train", "coeg-dino", *data, "-o", output, *ARGUMENTS)
    assert result.returncode == 1
    assert named in result.stderr
    assert not list(output.parent.glob("head*"))


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("coegnet", [], "train its prior"),
        ("egnet", ["--arch", "resnet101"], "resnet50 or vgg16"),
        ("egnet", ["--batch", 4], "--size"),
        ("sacnet", ["--views", 2], "trains its backbone"),
        ("coeg-dino", ["--boxes", "absent.json"], "Cannot read boxes from absent.json"),
        ("egnet", ["--boxes", "boxes.json"], "only coeg-dino"),
        ("coeg-dino", ["--token-stride", 7], "expected 8 to 32"),
        ("egnet", ["--token-stride", 17], "has no tokens"),
        ("coeg-dino", ["--epochs", 0], "--epochs is 0"),
        ("coeg-dino", ["--rate", "nan"], "--rate is nan"),
        ("coeg-dino", ["--validation", 1], "--validation is 1"),
        ("coeg-dino", ["--weights", "absent"], "absent are not a file"),
        ("coeg-dino", ["--weights", registry.find("coegnet-slim").head], "a coeg-dino head"),
        ("coeg-dino", ["--device", "cuda:99"], "--device cpu"),
        ("coeg-dino", ["--precision", "int8"], "expected auto"),
    ],
)
def test_bad_options_are_explained(cli, data, output, model, options, message):
    result = cli("train", model, *data, "-o", output, *options)
    assert result.returncode == 1
    assert message in result.stderr


def test_no_file_is_replaced_unasked(data, output):
    save_file({"mine": torch.ones(1)}, output)
    with pytest.raises(InputError, match="exists already"):
        train(SMALL, *data, output, device="cpu")
    for settings, target in [(replace(SMALL, weights=output), output), (SMALL, data[1] / "0.png")]:
        with pytest.raises(InputError, match="would replace the input"):
            train(settings, *data, target, overwrite=True)
    assert list(load_file(output)) == ["mine"]


def test_a_busy_or_damaged_run_is_left_alone(data, output):
    folder = output.with_name(f"{output.name}.training")
    folder.mkdir()
    (folder / "state.pt").write_text("damaged")
    with FileLock(folder / "lock"), pytest.raises(InputError, match="Another run"):
        train(SMALL, *data, output, device="cpu")
    with pytest.raises(WeightsError, match="Cannot resume"):
        train(SMALL, *data, output, device="cpu")
    assert (folder / "state.pt").read_text() == "damaged"
