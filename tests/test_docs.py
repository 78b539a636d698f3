"""The manual's commands and examples work as written."""

import re
import shlex
import shutil
from pathlib import Path

import cv2
import pytest
import typer

from cosodrt import sample
from cosodrt.cli import app

CHECKOUT = Path(__file__).parents[1]
PAGES = {path.stem: path for path in (CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md")))}
# These need a GPU, a camera, a server or minutes; other tests run them where they can.
ONLY_PARSED = re.compile(r"build-engine (?!.*--target)|stream (0|--model)|--ray|--port|^(doctor|bench)|DUTS")
SMALLER = {"export": ["--size", "56"], "train": ["--size", "56", "--epochs", "1"]}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text(), re.S | re.M)


def commands(page):
    for block in blocks(page, "sh"):
        for line in re.findall(r"(?:^|bin/)cosodrt (.*)", block.replace("\\\n", " "), re.M):
            yield shlex.split(line.split(" > ")[0], comments=True)


@pytest.fixture
def desk(tmp_path, monkeypatch, tiny_bundle, dino_bundle, cups):
    """A folder with all that the pages take for granted."""
    monkeypatch.chdir(tmp_path)
    Path("cosodrt").symlink_to(CHECKOUT / "cosodrt")
    for folder in ("photos", "IMAGES"):
        shutil.copytree(sample.IMAGES, folder)
    for folder in ("masks", "MASKS"):
        shutil.copytree(sample.MASKS, folder)
    for folder in ("bundle", "BUNDLE"):
        shutil.copytree(tiny_bundle.folder, folder)
    clip = cv2.VideoWriter("clip.mp4", cv2.VideoWriter_fourcc(*"mp4v"), 10, (400, 300))
    clip.write(cups[2])
    clip.release()
    # A model given by name is the one that the suite has already made.
    monkeypatch.setattr("cosodrt.loading.cached_bundle", lambda *_: dino_bundle)
    return tmp_path


@pytest.mark.parametrize("page", PAGES)
def test_commands_parse_and_links_lead_somewhere(page):
    root = typer.main.get_command(app)
    for name, *arguments in commands(page):
        assert root.commands[name].make_context(name, arguments).params
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", PAGES[page].read_text()):
        path = PAGES[page].parent / target if target else PAGES[page]
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", [page for page in PAGES if any(commands(page))])
def test_commands_run(page, desk, cli, tiny_bundle):
    if page == "streaming":
        pytest.importorskip("av")
    if page == "evaluation":
        for folder in ("maps", "ours", "theirs", "gt"):
            shutil.copytree(sample.MASKS, f"{folder}/frog")
            shutil.copy(sample.MASKS / "cat.png", f"{folder}/frog/1.png")
        Path("classes.csv").write_text("group,class\nfrog,animal\n")
    for command in commands(page):
        if command[0] == "export" and page != "bundles":  # once is enough: it takes a while
            shutil.copytree(tiny_bundle.folder, command[command.index("-o") + 1], dirs_exist_ok=True)
        elif not ONLY_PARSED.search(" ".join(command)):
            run = cli(*command, *SMALLER.get(command[0], []))
            assert run.returncode == 0, (command, run.stdout, run.stderr)
    for block in blocks(page, "python") if page in ("README", "predict", "streaming", "evaluation") else ():
        exec(block, {})
