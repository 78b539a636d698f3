"""What `predict` may replace in its output folder, and what it leaves there."""

import json
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from cosodrt import images, sample
from cosodrt.batch.groups import find_groups
from cosodrt.batch.outputs import OutputOptions
from cosodrt.batch.planning import plan_tasks
from cosodrt.batch.running import run_task
from cosodrt.io.files import Drafts

EVERYTHING = ("--masks", "--overlays", "--cutouts", "--crops", "--boxes", "--sheets")


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
    """Two jobs whose photographs have the same names, as cameras give them."""
    monkeypatch.chdir(tmp_path)
    for group, names in {"a": ("cat", "gravel", "rocket"), "b": ("badge", "astronaut")}.items():
        Path("set", group).mkdir(parents=True)
        for number, name in enumerate(names, 1):
            Image.open(sample.IMAGES / f"{name}.jpg").reduce(4).save(f"set/{group}/{number}.jpg")


@pytest.fixture
def predict(cli, tiny, monkeypatch):
    """Runs `predict` into the folder `out`, and checks its exit status. It returns the messages."""
    monkeypatch.setattr("cosodrt.loading.load", lambda **_: tiny)

    def run(*arguments, status=0):
        done = cli("predict", *arguments, "-o", "out")
        assert done.returncode == status, done.stderr
        return done.stderr

    return run


def listing():
    return sorted(path.relative_to("out").as_posix() for path in Path("out").rglob("*"))


def contents():
    return {path: path.read_bytes() for path in Path("out").rglob("*") if path.is_file()}


def test_other_photographs_of_the_same_names_need_overwrite_and_then_leave_nothing_of_the_first_job(predict):
    predict("set/a", *EVERYTHING)
    Path("out/notes.txt").write_text("mine")
    shutil.copy("out/1.png", "out/best.png")
    before = contents()
    for options in ([], ["--resume"]):
        said = predict("set/b", *options, status=1)
        assert "out/1.png would be replaced" in said and "from other inputs" in said and "--overwrite" in said
    assert contents() == before
    predict("set/b", "--overwrite")
    assert listing() == ["1.png", "2.png", "best.png", "notes.txt"]
    assert Path("out/1.png").read_bytes() != before[Path("out/1.png")]


def test_a_mask_is_in_the_way_of_another_photographs_map(predict):
    predict("set/a", "--masks")
    for path in Path("out").glob("*.png"):
        path.unlink()
    assert "out/masks/1.png would be replaced" in predict("set/b", status=1)


def test_the_same_folder_replaces_its_results_and_leaves_nothing_stale(predict, monkeypatch, tmp_path):
    predict("set/a", *EVERYTHING)
    Path("set/a/3.jpg").unlink()
    shutil.copy("set/b/1.jpg", "set/a/1.jpg")
    Path("alias").symlink_to(tmp_path / "set/a")
    monkeypatch.setenv("COSODRT_CACHE", str(tmp_path / "another cache"))
    assert "stale files of an earlier run" in predict("alias", "--masks")
    assert listing() == ["1.png", "2.png", "masks", "masks/1.png", "masks/2.png"]


def test_a_link_that_now_leads_to_other_photographs_is_another_input(predict):
    Path("latest").symlink_to("set/a")
    predict("latest")
    Path("latest").unlink()
    Path("latest").symlink_to("set/b")
    assert "from other inputs" in predict("latest", status=1)


def test_an_emptied_group_loses_its_results_and_one_that_was_moved_away_keeps_them(predict):
    shutil.copytree("set/b", "elsewhere")
    shutil.copytree("set/b", "set/c")
    predict("set", "--boxes")
    predict("elsewhere", "set/a")
    shutil.rmtree("set/b")
    Path("set/b").mkdir()
    Path("set/c").rename("archived")
    predict("set")
    assert sorted(path.name for path in Path("out").iterdir()) == ["a", "c", "elsewhere"]


def test_parts_of_a_collection_share_a_folder(predict):
    predict("set/a/1.jpg", "set/a/2.jpg", "--masks")
    predict("set/a/3.jpg")
    predict("set/a/1.jpg")
    assert listing() == ["1.png", "2.png", "3.png", "masks", "masks/2.png"]


def test_boxes_are_replaced_by_a_run_that_covers_all_their_photographs(predict):
    predict("set/a/1.jpg", "set/a/2.jpg", "--boxes")
    predict("set/a", "--boxes")
    assert len(json.loads(Path("out/boxes.json").read_text())) == 3
    assert "boxes.json would be replaced" in predict("set/a/1.jpg", status=1)
    predict("set/a/1.jpg", "--overwrite")
    assert listing() == ["1.png", "2.png", "3.png"]


def test_a_run_that_fails_loses_nothing_and_one_that_skips_leaves_nothing_stale(predict):
    predict("set/a", "--masks", "--boxes")
    before = contents()
    Path("set/a/2.jpg").write_text("damaged")
    predict("set/a", "--overwrite", status=1)
    assert contents() == before
    predict("set/a", "--masks", "--skip-unreadable")
    assert listing() == ["1.png", "3.png", "masks", "masks/1.png", "masks/3.png"]


def test_earlier_results_that_are_now_inputs_are_not_removed(predict):
    predict("set/a", "--overlays", "--masks")
    predict("out/overlays", "--overwrite")
    assert listing() == ["1.png", "2.png", "3.png", "overlays", "overlays/1.png", "overlays/2.png", "overlays/3.png"]


def test_results_without_a_stamp_are_replaced_only_when_asked(predict):
    Path("out/masks").mkdir(parents=True)
    for name in ("1.png", "masks/1.png", "9.png"):
        Path("out", name).write_bytes(images.encode_png(np.zeros((4, 4), np.uint8)))
    Path("out/boxes.json").write_text(json.dumps([{"image": "1.jpg", "width": 4, "height": 4, "box": None}]))
    for options in ([], ["--resume"]):
        assert "does not record which inputs" in predict("set/b", *options, status=1)
    predict("set/b", "--boxes", "--overwrite")
    assert listing() == ["1.png", "2.png", "9.png", "boxes.json"]
    assert images.upright_size("out/1.png") == images.upright_size("set/b/1.jpg")


def test_resuming_never_replaces_the_users_own_file(predict):
    Path("out").mkdir()
    Image.new("L", (4, 4)).save("out/1.png")
    assert "cosodrt did not write it" in predict("set/b", "--resume", status=1)


def test_a_pipe_is_never_the_same_input(predict):
    os.mkfifo("pipe")
    threading.Thread(target=Path("pipe").write_bytes, args=[Path("set/a/1.jpg").read_bytes()], daemon=True).start()
    predict("pipe")
    assert "live source" in predict("pipe", status=1)


def test_runs_that_start_together_take_turns_and_the_later_one_is_refused(tiny):
    tasks = [plan_tasks(find_groups([Path("set", name)]), Path("out"), OutputOptions())[0] for name in "ab"]
    waiting = [threading.Event() for _ in tasks]

    def run(task, event):
        return run_task(tiny, task, lambda amount: amount or event.set())[0]

    with ThreadPoolExecutor(2) as pool:
        with Drafts.for_folder(Path("out")):
            reports = pool.map(run, tasks, waiting)
            assert all(event.wait(60) for event in waiting)
        finished, refused = sorted(reports, key=lambda report: report.error is not None)
    assert finished.error is None and "from other inputs" in refused.error
    assert listing() == [Path(image.map).name for image in finished.images]
