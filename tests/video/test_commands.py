"""`cosodrt fit` and `cosodrt stream`."""

import json
import shutil
import signal
import subprocess
import sys

import pytest
from PIL import Image

from cosodrt import GroupState, results, sample
from tests.scenes import CAT_BOX


@pytest.fixture
def model(dino_bundle):
    return "--model", dino_bundle.folder, "--device", "cpu"


@pytest.fixture
def start(model, state_file):
    """Starts `cosodrt stream` as a process of its own."""

    def start(*arguments):
        command = [sys.executable, "-m", "cosodrt", "stream", "--state", state_file, *model, *arguments]
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    return start


def test_fit_then_stream(cli, model, clip, cup_mask, read_clip, tmp_path):
    shutil.copytree(sample.IMAGES, photos := tmp_path / "photos", ignore=shutil.ignore_patterns("[ac]*"))
    (photos / "broken.jpg").write_text("no image")
    (state := tmp_path / "cup.json").touch()
    fitted = cli("fit", photos, "-o", state, "--skip-unreadable", "--json", *model)
    assert "broken.jpg" in fitted.stderr
    assert json.loads(fitted.stdout)["images"] == GroupState.load(state).images == 3

    done = cli("stream", clip, "--state", state, "-o", tmp_path / "maps", "--overlay", tmp_path / "out.mp4", *model)
    assert done.returncode == 0
    lines = list(map(json.loads, done.stdout.splitlines()))
    assert [line["index"] for line in lines] == [0, 1, 2]
    assert lines[0]["box"] == pytest.approx(list(results.box(cup_mask)), abs=8)
    assert lines[2]["box"] is None
    assert lines[0]["presence"] > 0.5 > lines[2]["presence"]
    assert all(Image.open(line["map"]).size == (line["width"], line["height"]) for line in lines)
    assert len(read_clip(tmp_path / "out.mp4")) == 3


def test_two_pointed_out_objects_are_streamed_by_name(cli, model, clip, read_clip, tmp_path):
    photo, cup, cat = sample.IMAGES / "cat.jpg", tmp_path / "cup.json", tmp_path / "cät.json"
    assert cli("fit", photo, "--mask", sample.MASKS, "-o", cup, *model).returncode == 0
    assert cli("fit", photo, "--box", ",".join(map(str, CAT_BOX)), "-o", cat, *model).returncode == 0
    outputs = "-o", tmp_path / "maps", "--overlay", tmp_path / "out.mp4"
    done = cli("stream", clip, "--state", cup, "--state", cat, "--limit", 2, "--detail", "off", *outputs, *model)
    lines = list(map(json.loads, done.stdout.splitlines()))
    assert [(line["index"], line["name"]) for line in lines] == [(0, "cup"), (0, "cät"), (1, "cup"), (1, "cät")]
    assert lines[1]["objects"][0]["box"] == lines[1]["box"] == pytest.approx(CAT_BOX, abs=12)
    assert lines[3]["map"] == str(tmp_path / "maps/cät/000001.png")
    assert len(read_clip(tmp_path / "out.mp4")) == 2
    assert "Marked 2 frames." in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--mask", sample.MASKS / "gravel.png"), "gravel.png has 300×400 pixels; expected 400×300"),
        (("--mask", sample.IMAGES.parent), "no mask with the name of a photograph"),
        (("--point", "500,20"), "cat.jpg, which has 400×300 pixels"),
        (("--box", "1,2,3"), "expected LEFT,TOP,RIGHT,BOTTOM"),
        (("--box", "1,2,3,4", "--point", "1,2"), "box and point"),
    ],
)
def test_fit_refuses_a_bad_hint(cli, tiny_bundle, tmp_path, arguments, message):
    done = cli("fit", sample.IMAGES / "cat.jpg", "-o", tmp_path / "cup.json", "--model", tiny_bundle.folder, *arguments)
    assert done.returncode == 1 and message in done.stderr
    assert not (tmp_path / "cup.json").exists()


def test_fit_replaces_only_a_state(cli, tmp_path):
    shutil.copytree(sample.IMAGES, photos := tmp_path / "photos")
    (tmp_path / "notes.json").write_text("{}")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    assert "it is not a group state" in cli("fit", photos, "-o", tmp_path / "notes.json").stderr
    for out, said in (("cat.jpg", "names an image"), ("new.jpg", "names an image"), (".", "is a folder")):
        assert said in cli("fit", photos, "-o", photos / out, "--overwrite").stderr
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*.*")}


def test_fit_replaces_any_state_and_with_overwrite_another_file(cli, tiny_bundle, tmp_path):
    (out := tmp_path / "cup.json").write_text("notes")
    options = "-o", out, "--model", tiny_bundle.folder, "--device", "cpu"
    assert cli("fit", sample.IMAGES / "cat.jpg", *options, "--overwrite").returncode == 0
    assert cli("fit", sample.IMAGES, *options).returncode == 0
    assert GroupState.load(out).images == 5


def test_stream_goes_on_past_a_bad_frame_and_then_fails(
    cli, model, state_file, cups, encode_clip, packet_spans, tmp_path
):
    path = encode_clip(tmp_path / "bad.avi", [cups[2]] * 3, "mjpeg")
    with path.open("r+b") as file:
        file.seek(packet_spans(path)[1][0])
        file.write(bytes(1000))
    done = cli("stream", path, "--state", state_file, "-o", tmp_path / "out", "--overlay", tmp_path / "o.mp4", *model)
    assert done.returncode == 1 and "frame 1 could not be read" in done.stderr and "Marked 2 frames." in done.stderr
    assert [(line["index"], line["time"]) for line in map(json.loads, done.stdout.splitlines())] == [(0, 0), (2, 0.2)]
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["000000.png", "000002.png"]
    assert (tmp_path / "o.mp4").exists()
    assert cli("stream", path, "--state", state_file, "--limit", 1, *model).returncode == 0


def test_stream_replaces_only_the_results_of_the_same_recording(cli, model, clip, state_file, tmp_path):
    def stream(source, *options):
        return cli("stream", source, "--state", state_file, "-o", tmp_path / "out", *options, *model)

    assert stream(clip, "--limit", 2).returncode == stream(clip, "--limit", 1).returncode == 0
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["000000.png"]
    other = shutil.copy(clip, tmp_path / "other.mp4")
    for refused in (stream(other), stream(clip, "--live")):
        assert (refused.returncode, refused.stdout) == (1, "") and "--overwrite" in refused.stderr
    assert stream(other, "--limit", 1, "--overwrite").returncode == 0


def test_fit_takes_one_group(cli, tmp_path):
    done = cli("fit", sample.IMAGES, sample.MASKS, "-o", tmp_path / "state.json")
    assert done.returncode == 1
    assert "There are 2 groups" in done.stderr


def test_stream_refuses_to_write_over_its_source(cli, clip, state_file):
    done = cli("stream", clip, "--state", state_file, "--overlay", clip)
    assert (done.returncode, done.stdout) == (1, "")
    assert "would replace the input" in done.stderr


def test_the_state_names_the_model(cli, clip, state_file, tmp_path):
    (other := tmp_path / "state.json").write_text(state_file.read_text().replace("coeg-dino", "coegnet"))
    assert "coegnet needs --weights" in cli("stream", clip, "--state", other, "--device", "cpu").stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_whole_files(number, start, write_clip, read_clip, cups, tmp_path):
    long = write_clip(tmp_path / "long.mp4", [cups[0][:96, :96]] * 500)
    with start(long, "-o", tmp_path / "out", "--overlay", tmp_path / "out/out.mp4") as process:
        first = process.stdout.readline()
        process.send_signal(number)
        count, said = len([first, *process.stdout]), process.stderr.read()
    assert process.returncode == 128 + number, said
    assert f"Marked {count} frame" in said
    assert len(read_clip(tmp_path / "out/out.mp4")) == count < 500
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"out.mp4", *(f"{n:06d}.png" for n in range(count))}


@pytest.mark.usefixtures("gstreamer")
def test_what_gstreamer_prints_stays_out_of_the_results(start):
    noisy = "videotestsrc is-live=true ! video/x-raw,width=16,height=16,framerate=100/1 ! identity dump=true"
    lines, said = start(noisy, "--limit", "3").communicate(timeout=120)
    assert [line["width"] for line in map(json.loads, lines.splitlines())] == [16] * 3
    assert "00000000 (0x" in said
    assert "to keep up" in said
