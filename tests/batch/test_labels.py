"""The labels load in pycocotools and supervision, and follow the rules on what a run may replace."""

import os
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
import supervision as sv
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO

from cosodrt import images, results
from cosodrt.batch.groups import find_groups
from cosodrt.batch.labels import encoding, yolo
from cosodrt.batch.threads import file_threads

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")  # pycocotools causes it.

RING, BLOCK = np.zeros((2, 48, 64), bool)
RING[:32, :32], RING[8:24, 8:24], BLOCK[32:, 48:] = True, False, True
BOTH = "--coco", "--yolo"


def save(path, marked=RING | BLOCK, turn=None, orientation=1, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    image, exif = Image.fromarray(marked).convert("RGB"), Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    (image if turn is None else image.transpose(turn)).save(path, exif=exif, **options)


@pytest.fixture
def predict(predict_colours):
    for name in ("a/1.jpg", "a/2.png", "b/1.jpg"):
        save(f"set/{name}")
    save("set/b/2.jpg", np.zeros_like(RING))
    return predict_colours


def contents(folder="out"):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def from_yolo(folder="out/yolo"):
    return sv.DetectionDataset.from_yolo(f"{folder}/images", f"{folder}/labels", f"{folder}/data.yaml")


@settings(max_examples=60)
@given(st.integers(0, 2**32 - 1), st.integers(1, 24), st.integers(1, 24), st.floats(0.1, 1))
def test_both_encodings_give_back_every_pixel(seed, height, width, density):
    saliency = (np.random.default_rng(seed).random((height, width)) <= density) * np.uint8(255)
    for found in results.objects(saliency):
        counts = encoding.run_lengths(found)
        encoded = coco_mask.frPyObjects({"size": [height, width], "counts": counts}, height, width)
        assert encoded == coco_mask.encode(np.asfortranarray(found.mask // 255))
        vertices = encoding.polygon(found) * (width, height)
        assert len(vertices) >= 3
        for to_pixels in (np.round, np.trunc):
            drawn = cv2.fillPoly(np.zeros_like(saliency), [to_pixels(vertices).astype(np.int32)], 255)
            np.testing.assert_array_equal(drawn, found.mask)


def test_each_object_is_an_annotation_and_an_image_without_one_stays_in(predict):
    assert "Wrote out/coco.json and out/yolo/data.yaml for 4 images" in predict("set", *BOTH).stderr
    coco = COCO("out/coco.json")
    info = coco.dataset["info"]
    assert "Model-labelled" in info["description"] and Path("out", info["image_root"]).samefile("set")
    assert coco.dataset["categories"] == [{"id": 1, "name": "a"}, {"id": 2, "name": "b"}]
    assert [image["file_name"] for image in coco.imgs.values()] == ["a/1.jpg", "a/2.png", "b/1.jpg", "b/2.jpg"]
    assert [[one["category_id"] for one in coco.imgToAnns[n]] for n in coco.imgs] == [[1, 1], [1, 1], [2, 2], []]
    ring, block = coco.imgToAnns[3]
    assert (block["bbox"], block["area"], block["score"], block["iscrowd"]) == ([48, 32, 16, 16], 256, 0.902, 0)
    assert np.array_equal(coco.annToMask(ring), RING) and np.array_equal(coco.annToMask(block), BLOCK)

    Path("out/yolo").rename("moved")
    described = yaml.safe_load(Path("moved/data.yaml").read_text())
    assert "Model-labelled" in described["description"] and described["train"] == described["val"] == "images"
    assert [list(found.class_id) for _, _, found in from_yolo("moved")] == [[0, 0], [0, 0], [1, 1], []]
    assert np.array_equal(Image.open("moved/images/a_1.jpg"), Image.open("set/a/1.jpg"))


def test_turned_photographs_and_odd_names_give_back_the_masks(predict_colours):
    groups = ["007", "null", 'a: "b" #c\\', "鸭 🦆", os.fsdecode(b"caf\xe9"), "line\nbreak"]
    for group in groups:
        save(f"set/{group}/a.b [1].JPEG", turn=Image.Transpose.ROTATE_90, orientation=6)
    save("set/007/a.b [1].png", turn=Image.Transpose.FLIP_LEFT_RIGHT, orientation=2)
    save(f"set/007/{'é' * 120}.jpg", progressive=True)
    save("set/007/moving.gif")
    assert "stored turned (7)" in predict_colours("set", *BOTH).stderr
    for dataset in (sv.DetectionDataset.from_coco("set", "out/coco.json"), from_yolo()):
        assert dataset.classes == [name.replace("\udce9", "\\xe9") for name in sorted(groups)] and len(dataset) == 9
        for path, found in dataset.annotations.items():
            np.testing.assert_array_equal(found.mask, [RING, BLOCK])
            np.testing.assert_array_equal(images.read_photo(path).pixels[..., 0] > 127, RING | BLOCK)
    for path in Path("out/yolo/images").iterdir():  # A reader that ignores EXIF sees the same.
        np.testing.assert_array_equal(np.asarray(Image.open(path))[..., 0] > 127, RING | BLOCK)


@given(st.lists(st.tuples(st.sampled_from(["", "a", "a_b", "A"]), st.sampled_from(["b_c.jpg", "c.png", ".c", "C"]))))
def test_no_two_photographs_share_a_label_file(photographs):
    stems = yolo.stems([(group, Path(name)) for group, name in photographs])
    assert len({stem.lower() for stem in stems if not stem.startswith(".")}) == len(photographs)


def test_resuming_gives_the_labels_of_a_whole_run_and_a_failed_group_keeps_its_number(predict):
    predict("set", *BOTH, "-o", "whole")
    Path("set/a/3.jpg").write_text("damaged")
    assert "leave out the groups that failed" in predict("set", *BOTH, status=1).stderr
    assert [list(found.class_id) for _, _, found in from_yolo()] == [[1, 1], []]
    Path("set/a/3.jpg").unlink()
    assert "Skipped 1 finished group" in predict("set", *BOTH, "--resume").stderr
    assert contents() == contents("whole")


def test_labels_are_never_stale_and_the_users_files_stay(predict):
    predict("set", *BOTH)
    Path("set/a/2.png").unlink()
    predict("set/b", "set/a", "--yolo")
    assert not Path("out/coco.json").exists() and from_yolo().classes == ["b", "a"]
    assert sorted(contents("out/yolo/labels")) == ["a_1.txt", "b_1.txt", "b_2.txt"]
    save("out/yolo/images/mine.jpg")
    predict("set", "--resume")
    assert sorted(contents()) == ["a/1.png", "b/1.png", "b/2.png", "yolo/images/mine.jpg"]


def test_labels_go_with_the_first_new_map_and_no_sooner(predict):
    predict("set/a", *BOTH)
    before = contents()
    Path("set/a/1.jpg").write_text("damaged")
    predict("set/a", *BOTH, status=1)
    assert contents() == before
    save("set/a/1.jpg")
    for number in range(3, 9):  # The first maps are written before the damaged file is reached.
        Path(f"set/a/{number}.jpg").symlink_to("1.jpg")
    Path("set/a/last.jpg").write_text("damaged")
    predict("set/a", *BOTH, status=1)
    assert not {"coco.json", "yolo/data.yaml"} & contents().keys()
    shutil.rmtree("set/a")
    save("set/a/1.jpg")
    predict("set/a")
    assert list(Path("out").iterdir()) == [Path("out/1.png")]


@pytest.mark.parametrize("option", BOTH)
def test_another_runs_labels_are_neither_replaced_nor_contradicted_unasked(predict, option):
    for name in ("c/1.jpg", "d/1.jpg"):
        save(f"other/{name}")
    predict("set", option)
    before = contents()
    assert "labels other inputs" in predict("other", option, status=1).stderr
    assert "labels other inputs" in predict("other/c", "set/a", status=1).stderr
    assert contents() == before
    for _ in range(2):
        predict("other")
    assert before.items() < contents().items()
    predict("other/c", "set/a", "--overwrite")
    assert sorted(path.name for path in Path("out").iterdir()) == ["a", "b", "c", "d"]


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [("coco.json", '"a"', '"duck"'), ("yolo/data.yaml", "val: images", "val: x"), ("yolo/labels/a_1.txt", "0 ", "1 ")],
)
def test_corrected_labels_are_not_lost_unasked(predict, name, old, new):
    predict("set", *BOTH)
    written, path = contents(), Path("out", name)
    path.write_text(path.read_text().replace(old, new))
    corrected = contents()
    for options in (BOTH, ()):
        assert f"{path} would be lost, and it has been edited" in predict("set", *options, status=1).stderr
    assert contents() == corrected
    predict("set", *BOTH, "--overwrite")
    assert contents() == written


@pytest.mark.parametrize("name", ["coco.json", "yolo/data.yaml", "yolo/labels/a_1.txt", "yolo/images/a_1.png"])
def test_the_users_own_data_set_is_not_replaced_unasked(predict, name):
    Path("out", name).parent.mkdir(parents=True)
    Path("out", name).write_text("mine")
    assert "cosodrt did not" in predict("set", *BOTH, status=1).stderr
    predict("set")
    assert contents()[name] == b"mine"
    predict("set", *BOTH, "--overwrite")
    assert b"mine" not in contents().values()


def test_the_copies_are_not_taken_for_photographs_and_as_inputs_they_are_never_removed(predict):
    predict("set", *BOTH, "-o", "set/out")
    assert [group.name for group in find_groups([Path("set")])] == ["a", "b"]
    assert [group.name for group in find_groups([Path("set/a"), Path("set/out/yolo/images")])] == ["a"]
    refused = predict("set/out/yolo/images", "--yolo", "--overwrite", "-o", "set/out", status=1)
    assert "would replace the input" in refused.stderr
    for _ in range(2):
        predict("set/out/yolo/images", "--yolo")


def test_what_cannot_be_labelled_is_refused_before_any_map(predict):
    os.mkfifo("pipe")
    assert "Save it as a file" in predict("pipe", "--coco", status=1).stderr
    Path("set/b").rename("set/YOLO")
    assert "where the labels go" in predict("set", "--yolo", status=1).stderr
    assert not Path("out").exists()


def test_only_a_few_images_are_worked_on_ahead_of_the_file():
    taken, threads = [], file_threads()
    squares = threads.map_lazily(lambda number: number**2, (taken.append(n) or n for n in range(10 * threads.count)))
    for number, square in enumerate(squares):
        assert square == number**2 and len(taken) <= number + 2 * threads.count + 1
