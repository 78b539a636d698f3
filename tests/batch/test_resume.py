import copy
import json
import os
import shutil
import threading

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from PIL import Image

import cosodrt
from cosodrt import sample
from cosodrt.batch import resume
from cosodrt.batch.groups import Group, find_groups
from cosodrt.batch.outputs import OutputOptions
from cosodrt.batch.planning import plan_tasks
from cosodrt.runtime.stages import Stages


@pytest.fixture
def root(tmp_path):
    for group in "ab":
        (tmp_path / "in" / group).mkdir(parents=True)
        for name in ("cat", "gravel"):
            Image.open(sample.IMAGES / f"{name}.jpg").reduce(5).save(tmp_path / "in" / group / f"{name}.bmp")
    return tmp_path


def skipped(tiny, root, wanted=OutputOptions(), **options):  # noqa: B008
    tasks = plan_tasks(find_groups([root / "in"]), root / "out", wanted, **options)
    return [outcome.skipped for outcome in resume.run_here(tiny, tasks, resume=True)]


def files(folder):
    return {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}


def flip_a_byte(path, place=-1):
    """Neither the size nor the date shows it."""
    before, data = path.stat(), bytearray(path.read_bytes())
    data[place % len(data)] ^= 0x80
    path.write_bytes(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_a_plain_run_is_resumed_and_its_folder_holds_only_the_maps(cli, tiny_bundle, root):
    command = ["predict", root / "in", "-o", root / "out", "--model", tiny_bundle.folder, "--device=cpu", "--json"]
    first = json.loads(cli(*command).stdout)
    dates = {name: path.stat().st_mtime_ns for name, path in files(root / "out").items()}
    run = cli(*command, "--resume")
    assert run.returncode == 0 and "Skipped 2 finished groups of 2." in run.stderr and "Wrote" not in run.stderr
    assert json.loads(run.stdout) == {**first, "groups": [{**group, "skipped": True} for group in first["groups"]]}
    assert {name: path.stat().st_mtime_ns for name, path in files(root / "out").items()} == dates
    assert sorted(dates) == ["a/cat.png", "a/gravel.png", "b/cat.png", "b/gravel.png"]
    assert "Wrote 4 maps" in cli(*command).stderr


@pytest.mark.parametrize(
    "change",
    [
        lambda root: flip_a_byte(root / "in/a/cat.bmp"),
        lambda root: shutil.copy(sample.IMAGES / "rocket.jpg", root / "in/a"),
        lambda root: (root / "in/a/gravel.bmp").unlink(),
        lambda root: (root / "in/a/gravel.bmp").rename(root / "in/a/gravel.jpg"),
        lambda root: (root / "out/a/cat.png").unlink(),
        lambda root: os.truncate(root / "out/a/cat.png", 100),
    ],
)
def test_a_changed_group_is_done_again_alone(tiny, root, change):
    skipped(tiny, root)
    change(root)
    assert skipped(tiny, root) == [False, True]
    assert skipped(tiny, root) == [True, True]


@settings(max_examples=10, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(choice=st.integers(0, 1000), place=st.integers(0, 10**6))
def test_damage_to_any_byte_of_any_output_is_repaired(tiny, root, choice, place):
    everything = OutputOptions(("masks", "crops"), boxes=True, sheets=True)
    skipped(tiny, root, everything)
    written = sorted(files(root / "out/a").values())
    whole = (path := written[choice % len(written)]).read_bytes()
    flip_a_byte(path, place)
    # Damage to the stamp makes a file a stranger's, so only --overwrite repairs every byte.
    assert skipped(tiny, root, everything, overwrite=True) == [False, True] and path.read_bytes() == whole


def test_other_settings_are_other_work(tiny, tiny_bundle, dino, root):
    state = tiny.fit(sorted((root / "in/a").iterdir()))
    other_state = tiny.fit([root / "in/a/cat.bmp"])
    (closer := copy.copy(tiny)).detail = "high"
    for model, options in [
        (closer, {}),
        (dino, {}),
        (cosodrt.load(tiny_bundle.folder, device="cpu", crf=True), {}),
        (tiny, {"wanted": OutputOptions(("crops",))}),
        (tiny, {"state": state}),
    ]:
        skipped(tiny, root)
        assert not any(skipped(model, root, **options))
    assert not any(skipped(tiny, root, state=other_state))
    skipped(tiny, root, OutputOptions(("crops",)))
    assert not any(skipped(tiny, root, OutputOptions(("crops",), margin=1)))


def test_other_weights_and_other_priors_are_other_work(slim, root):
    shutil.rmtree(root / "in/b")
    shutil.copytree(sample.MASKS, root / "priors/a")
    assert [skipped(slim, root, prior_maps=root / "priors") for _ in range(2)] == [[False], [True]]
    shutil.copy(sample.MASKS / "gravel.png", root / "priors/a/cat.png")
    assert skipped(slim, root, prior_maps=root / "priors") == [False]

    retrained, method = copy.copy(slim), slim.stages.method
    sources = {**method.sources, "weights": replace(method.sources["weights"], sha256="0" * 64)}
    retrained.stages = Stages(replace(method, sources=sources), slim.stages.runners, slim.stages.device)
    assert skipped(retrained, root, prior_maps=root / "priors") == [False]


@pytest.mark.parametrize("skip_unreadable", [False, True])
def test_a_group_with_a_bad_image_is_never_finished(tiny, root, skip_unreadable):
    (root / "in/a/bad.jpg").write_bytes(b"bad")
    skipped(tiny, root, skip_unreadable=skip_unreadable)
    assert skipped(tiny, root, skip_unreadable=skip_unreadable) == [False, True]


def test_an_input_that_changes_during_the_run_is_not_taken_for_done(tiny, root):
    (task,) = plan_tasks(find_groups([root / "in/a"]), root / "out", OutputOptions())
    outcome = resume.run_or_skip(tiny, task, None, lambda _: shutil.copy(*sorted(task.group.images)))
    assert outcome.record and not resume.run_or_skip(tiny, task, outcome.record).skipped


def test_a_pipe_is_read_once(tiny, root):
    os.mkfifo(pipe := root / "in/pipe")
    threading.Thread(target=pipe.write_bytes, args=[(sample.IMAGES / "cat.jpg").read_bytes()], daemon=True).start()
    (task,) = plan_tasks([Group("", (pipe,))], root / "out", OutputOptions())
    outcome = resume.run_or_skip(tiny, task, None)
    assert len(outcome.report.images) == 1 and outcome.record is None


def test_a_damaged_or_unwritable_cache_costs_only_time(tiny, root, monkeypatch, caplog):
    monkeypatch.setenv("COSODRT_CACHE", str(root / "cache"))
    skipped(tiny, root)
    for record in files(root / "cache").values():
        os.truncate(record, 20)
    assert not any(skipped(tiny, root))
    monkeypatch.setenv("COSODRT_CACHE", str(root / "in/a/cat.bmp"))
    assert not any(skipped(tiny, root)) and "--resume will do them again" in caplog.text


def test_a_finished_group_is_not_skipped_while_another_runs_results_are_stale_beside_it(tiny, root):
    state = tiny.fit([root / "in/a/cat.bmp"])
    skipped(tiny, root, state=state)
    shutil.copy(sample.IMAGES / "rocket.jpg", root / "in/a")
    skipped(tiny, root, state=state)
    (root / "in/a/rocket.jpg").unlink()
    assert skipped(tiny, root, state=state) == [False, True]
    assert sorted(files(root / "out/a")) == ["cat.png", "gravel.png"]


@pytest.mark.parametrize("finished", [False, True])
def test_a_killed_runs_half_written_files_are_removed(tiny, root, finished):
    if finished:
        skipped(tiny, root)
    (root / "out/a").mkdir(parents=True, exist_ok=True)
    for name in (".cosodrt-folder.lock.partial", ".cosodrt-folder.7.partial"):
        (root / "out/a" / name).touch()
    assert skipped(tiny, root) == [finished, finished]
    assert sorted(files(root / "out/a")) == ["cat.png", "gravel.png"]
