import json
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from PIL import Image

from cosodrt import images, results, sample
from cosodrt.batch import running
from cosodrt.io import ownership


@pytest.fixture
def predict(cli, dino_bundle):
    return lambda *arguments: cli("predict", "--model", dino_bundle.folder, "--device", "cpu", *arguments)


@pytest.fixture
def pair(tmp_path):
    folder = tmp_path / "groups/pair"
    folder.mkdir(parents=True)
    for name in ("cat.jpg", "gravel.jpg"):
        shutil.copy(sample.IMAGES / name, folder)
    return folder


def listing(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def test_writes_the_apis_maps_and_every_result(predict, dino, pair, tmp_path):
    out = tmp_path / "out"
    run = predict(pair, "-o", out, "--masks", "--overlays", "--cutouts", "--crops", "--boxes", "--sheets", "--json")
    assert run.returncode == 0 and "back end onnxruntime, device cpu, precision fp16" in run.stderr
    pictures = [
        f"{kind}{name}.png" for kind in ("", "masks/", "overlays/", "cutouts/", "crops/") for name in ("cat", "gravel")
    ]
    assert listing(out) == sorted([*pictures, "boxes.json", "sheets/001.png"])
    expected = dino.predict(images.list_images(pair))
    assert np.array_equal(Image.open(out / "cat.png"), expected[0])
    assert np.array_equal(Image.open(out / "crops/cat.png"), results.crop(pair / "cat.jpg", expected[0], 60))
    box = json.loads((out / "boxes.json").read_text())[0]
    assert (box["image"], box["width"], box["height"]) == ("cat.jpg", 400, 300)
    assert np.abs(np.subtract(box["box"], Image.open(sample.MASKS / "cat.png").getbbox())).max() < 8
    assert [image["presence"] for image in json.loads(run.stdout)["groups"][0]["images"]] == expected.presence


def test_a_bad_file_fails_its_group_alone_or_is_skipped(predict, pair, tmp_path):
    broken = shutil.copytree(pair, pair.with_name("a [bold]\x1b"))
    (broken / "cut.jpg").write_bytes((pair / "cat.jpg").read_bytes()[:2000])
    run = predict(pair.parent, "-o", tmp_path / "out")
    assert run.returncode == 1 and "a [bold]\\x1b/cut.jpg" in run.stderr and "1 of 2 groups failed" in run.stderr
    assert listing(tmp_path / "out") == ["pair/cat.png", "pair/gravel.png"]
    run = predict(broken, "-o", tmp_path / "skipped", "--skip-unreadable")
    assert listing(tmp_path / "skipped") == ["cat.png", "gravel.png"]
    assert run.returncode == 0 and "Skipped" in run.stderr
    assert np.array_equal(Image.open(tmp_path / "skipped/gravel.png"), Image.open(tmp_path / "out/pair/gravel.png"))


def test_names_empty_maps_and_gives_them_no_box(predict, pair, cups, tmp_path, monkeypatch):
    monkeypatch.setattr(running, "SHEET_IMAGES", 2)
    Image.fromarray(cups[2][180:, 205:]).save(pair / "cat.png")
    run = predict(pair, "-o", pair / "maps", "--boxes", "--crops", "--sheets")
    assert "are empty: cat.png." in run.stderr
    maps = ["cat.jpg.png", "cat.png.png", "gravel.png"]
    others = ["boxes.json", "crops/cat.jpg.png", "crops/gravel.png", "sheets/001.png", "sheets/002.png"]
    assert listing(pair / "maps") == sorted(maps + others)
    assert json.loads((pair / "maps/boxes.json").read_text())[1]["box"] is None


def test_a_data_sets_own_masks_are_not_replaced_unasked(predict, pair, tmp_path):
    truth = shutil.copytree(sample.MASKS, tmp_path / "data/masks") / "cat.png"
    assert predict(pair, "-o", tmp_path / "data", "--masks", "--resume").returncode == 1
    assert truth.read_bytes() == (sample.MASKS / "cat.png").read_bytes()
    assert predict(pair, "-o", tmp_path / "data", "--masks", "--overwrite").returncode == 0
    assert ownership.is_ours(truth)

    for corrected in (sample.MASKS / "cat.png").read_bytes(), b"a pointer to a file":  # though the group had finished
        truth.write_bytes(corrected)
        assert predict(pair, "-o", tmp_path / "data", "--masks", "--resume").returncode == 1
        assert truth.read_bytes() == corrected


def test_a_100_megapixel_photograph(predict, cups, tmp_path):
    Image.fromarray(cups[3]).resize((8700, 11600), Image.Resampling.NEAREST).save(tmp_path / "huge.jpg")
    run = predict(tmp_path / "huge.jpg", "-o", tmp_path / "out")
    assert "group of one" in run.stderr
    with Image.open(tmp_path / "out/huge.png") as found:
        assert found.size == (8700, 11600)
        truth = np.asarray(Image.open(sample.MASKS / "gravel.png"))
        assert ((np.asarray(found.reduce(29)) > 127) == truth).mean() > 0.97


def test_prior_maps_stand_in_for_the_prior(cli, slim_bundle, pair, tmp_path):
    run = cli("predict", pair, "-o", tmp_path / "out", "--model", slim_bundle.folder, "--prior-maps", sample.MASKS)
    assert run.returncode == 0
    agreement = (np.asarray(Image.open(tmp_path / "out/cat.png")) > 127) == np.asarray(
        Image.open(sample.MASKS / "cat.png")
    )
    assert agreement.mean() > 0.995


def test_ctrl_c_stops_and_leaves_whole_files(dino_bundle, pair, tmp_path):
    for number in range(200):
        pair.with_name(str(number)).symlink_to(pair)
    out = tmp_path / "out"
    command = [sys.executable, "-m", "cosodrt", "predict", pair.parent, "-o", out, "--model", dino_bundle.folder]
    with subprocess.Popen([*command, "--device", "cpu"], stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and not any(out.rglob("*.png")):
            time.sleep(0.02)
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == 130 and 0 < len(listing(out)) < 400
    assert all(np.asarray(Image.open(out / name)).any() for name in listing(out))
