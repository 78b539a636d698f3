"""`predict` with several states."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace
from PIL import Image

from cosodrt import images
from cosodrt.runtime.state import load_named

TWO = "--state", "red.state", "--state", "green.state"


@pytest.fixture(scope="module")
def states(tiny, cups):
    return tiny.fit(cups[:2]), tiny.fit(cups[2:3])


@pytest.fixture
def predict(predict_colours, states):
    """The photographs have a red object on the left, and all but the last a green one on the right."""
    for name in ("red", "green", "blue"):
        states[name == "green"].save(f"{name}.state")
    for name in ("a/1", "a/2", "b/1", "b/2"):
        pixels = np.zeros((20, 30, 3), np.uint8)
        pixels[:, :10, 0], pixels[:, 20:, 1] = 255, 255 * (name != "b/2")
        Path("set", name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(f"set/{name}.png")
    return predict_colours


def listing():
    return sorted(path.relative_to("out").as_posix() for path in Path("out").rglob("*"))


def test_each_object_has_its_own_folder_and_the_apis_maps(cli, tiny, tiny_bundle, groups, states, tmp_path):
    files = [tmp_path / "cup.state", tmp_path / "cat.v2.state"]
    for state, file in zip(states, files, strict=True):
        state.save(file)
    options = "--model", tiny_bundle.folder, "--device=cpu", *(f"--state={file}" for file in files)
    assert cli("predict", groups[0], "-o", tmp_path / "out", *options).returncode == 0
    expected = tiny.predict(images.list_images(groups[0]), state=load_named(files))
    assert list(expected) == ["cup", "cat.v2"]
    for name, maps in expected.items():
        for path, saliency in zip(images.list_images(tmp_path / "out" / name), maps, strict=True):
            np.testing.assert_array_equal(Image.open(path), saliency)


def test_the_report_the_boxes_and_the_labels_carry_each_name(predict):
    run = predict("set", *TWO, "--boxes", "--sheets", "--crops", "--coco", "--yolo", "--json")
    assert "b: For green, the maps of these images are empty: 2.png." in run.stderr
    reported = [(one["name"], one["map"], one["empty"]) for one in json.loads(run.stdout)["groups"][1]["images"]]
    assert reported == [
        (name, f"out/b/{name}/{n}.png", (name, n) == ("green", 2)) for n in (1, 2) for name in ("red", "green")
    ]
    boxes = json.loads(Path("out/b/green/boxes.json").read_text())
    assert [(one["name"], one["box"]) for one in boxes] == [("green", [20, 0, 30, 20]), ("green", None)]
    assert {"b/red/crops/2.png", "b/green/sheets/001.png"} < set(listing())
    coco = json.loads(Path("out/coco.json").read_text())
    assert [category["name"] for category in coco["categories"]] == ["red", "green"] and len(coco["images"]) == 4
    assert [(one["category_id"], one["bbox"][0]) for one in coco["annotations"]] == [(1, 0), (2, 20)] * 3 + [(1, 0)]
    assert [line[0] for line in Path("out/yolo/labels/b_1.txt").read_text().splitlines()] == ["0", "1"]


def test_one_state_keeps_the_plain_form_and_names_the_category(predict):
    run = predict("set/a", "--state", "red.state", "--boxes", "--coco", "--json")
    assert listing() == ["1.png", "2.png", "boxes.json", "coco.json"]
    assert (
        "name"
        not in json.loads(run.stdout)["groups"][0]["images"][0] | json.loads(Path("out/boxes.json").read_text())[0]
    )
    assert json.loads(Path("out/coco.json").read_text())["categories"] == [{"id": 1, "name": "red"}]


def test_resuming_skips_a_group_only_for_the_same_objects_and_whole_outputs(predict):
    def resume(*options):
        return json.loads(predict("set", *options, "--resume", "--json").stdout)["groups"]

    first = resume(*TWO)
    assert resume(*TWO) == [{**group, "skipped": True} for group in first]
    Path("out/b/green/1.png").unlink()
    assert [group["skipped"] for group in resume(*TWO)] == [True, False]
    shutil.copy("red.state", "green.state")
    for options in (TWO, TWO[2:] + TWO[:2], (*TWO[2:], "--state=blue.state")):
        assert not any(group["skipped"] for group in resume(*options))


def test_other_objects_results_are_stale_but_a_folder_that_was_another_runs_output_stays(predict):
    predict("set/a", "-o", "out/first try")
    kept = ["first try", "first try/1.png", "first try/2.png"]
    predict("set/a", "--masks", "--boxes")
    predict("set/a", *TWO, "--masks", "--coco")
    assert not {"1.png", "masks", "boxes.json"} & set(listing())
    predict("set/a", *TWO[:2], "--state=blue.state")
    assert listing() == sorted(kept + [name + file for name in ("red", "blue") for file in ("", "/1.png", "/2.png")])
    assert "from other inputs" in predict("set/b", *TWO, status=1).stderr
    predict("set/a")
    assert listing() == ["1.png", "2.png", *kept]


def test_an_emptied_group_and_a_skipped_image_lose_every_objects_results(predict):
    predict("set", *TWO)
    shutil.rmtree("set/b")
    Path("set/b").mkdir()
    Path("set/a/1.png").write_text("damaged")
    predict("set", *TWO, "--skip-unreadable", "--coco")
    assert listing() == ["a", "a/green", "a/green/2.png", "a/red", "a/red/2.png", "coco.json"]


@pytest.mark.parametrize("name", ["elsewhere/red.state", "RED.json", "masks.state", "yolo.state", "...state"])
def test_a_name_that_cannot_have_a_folder_of_its_own_is_refused(predict, states, name):
    states[1].save(name)
    assert f"'{Path(name).stem}'" in predict("set", *TWO, "--state", name, status=1).stderr
    assert not Path("out").exists()


def test_a_state_of_other_weights_is_refused_by_name(cli, tiny_bundle, groups, states, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    states[0].save("red.state")
    replace(states[1], fingerprint="0" * 64).save("green.state")
    run = cli("predict", groups[0], "-o", "out", *TWO, "--model", tiny_bundle.folder, "--device=cpu")
    assert run.returncode == 1 and "green" in run.stderr and "weights" in run.stderr and not Path("out").exists()
