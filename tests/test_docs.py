"""The manual's commands and examples work as written, and what it points at exists."""

import re
import shlex
import shutil
from pathlib import Path
from unittest import mock

import cv2
import pytest
import typer

from cosodrt import sample
from cosodrt.cli import app
from cosodrt.loading import cached_bundle
from cosodrt.models.recipe import Recipe
from cosodrt.models.registry import MODELS
from cosodrt.runtime.backends.registry import BACKENDS

CHECKOUT = Path(__file__).parents[1]
PAGES = {
    path.relative_to(CHECKOUT).as_posix(): path.read_text()
    for path in (CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/**/*.md")))
}
# These need a GPU, a camera, a server or minutes; other tests run them where they can.
ONLY_PARSED = re.compile(r"build-engine (?!.*--target)|stream (0|--model)|--ray|--port|^(doctor|bench)|DUTS")
# These examples need a server or the authors' weights, so only their imports from cosodrt are run.
ONLY_IMPORTED = re.compile(r"tritonclient|\.caffemodel")
QUICKER = {"train": ["--size", "56", "--epochs", "1"]}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page], re.S | re.M)


def commands(page):
    for block in blocks(page, "sh"):
        for line in re.findall(r"(?:^|bin/)cosodrt (.*)", block.replace("\\\n", " "), re.M):
            yield shlex.split(line.split(" > ")[0], comments=True)


def links(page):
    """Yield the file and the anchor of each link that stays within the project."""
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", PAGES[page]):
        yield ((CHECKOUT / page).parent / target if target else CHECKOUT / page).resolve(), anchor


@pytest.fixture
def clone(tmp_path, monkeypatch, cups):
    """A working folder with the package, as in a clone, and the files that the pages ask the reader to bring."""
    monkeypatch.chdir(tmp_path)
    Path("cosodrt").symlink_to(CHECKOUT / "cosodrt")
    for folder in ("ours", "theirs", "gt"):
        shutil.copytree(sample.MASKS, f"{folder}/cups")
    Path("classes.csv").write_text("group,class\ncups,tableware\n")
    clip = cv2.VideoWriter("clip.mp4", cv2.VideoWriter_fourcc(*"mp4v"), 10, (400, 300))
    clip.write(cups[2])
    clip.release()
    # A model given by name is the default one, which the suite has already made.
    monkeypatch.setattr("cosodrt.loading.cached_bundle", lambda _, *rest: cached_bundle(Recipe.choose(), *rest))
    with mock.patch.dict(MODELS), mock.patch.dict(BACKENDS):  # This forgets what an example registers.
        yield


@pytest.mark.parametrize("page", PAGES)
def test_commands_parse_and_links_lead_somewhere(page):
    root = typer.main.get_command(app)
    for name, *arguments in commands(page):
        assert root.commands[name].make_context(name, arguments).params
    for path, anchor in links(page):
        assert path.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_source_files_that_pages_name_exist():
    named = re.findall(r"(?<![\w/.-])(?:cosodrt|tools|tests|examples|\.ci)/[\w/.-]*[\w/]", "\n".join(PAGES.values()))
    assert named
    assert {name for name in named if not (CHECKOUT / name).exists()} == set()


def test_the_readme_lists_every_page():
    listed = {path for path, _ in links("README.md")}
    assert {page for page in PAGES if (CHECKOUT / page).resolve() not in listed} == {"README.md"}


@pytest.mark.usefixtures("clone")
@pytest.mark.parametrize("page", [page for page in PAGES if any(commands(page))])
def test_commands_run(page, cli, tiny_bundle, request):
    for command in commands(page):
        if "--standalone" in command:
            shutil.copy(request.getfixturevalue("tiny_file"), command[command.index("-o") + 1])
        elif command[0] == "export" and page != "docs/bundles.md":  # Exporting is slow, so only one page does it.
            shutil.copytree(tiny_bundle.folder, command[command.index("-o") + 1])
        elif not ONLY_PARSED.search(" ".join(command)):
            if command[0] == "stream":
                pytest.importorskip("av")
            run = cli(*command, *QUICKER.get(command[0], []))
            assert run.returncode == 0, (command, run.stdout, run.stderr)


@pytest.mark.usefixtures("clone")
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")])
def test_python_examples_run(page, request):
    if page == "docs/standalone.md":
        shutil.copy(request.getfixturevalue("tiny_file"), "model.onnx")
    names = {}  # An example may use what an earlier one on its page defined.
    for block in blocks(page, "python"):
        code = compile(block, page, "exec")
        if ONLY_IMPORTED.search(block):
            code = "\n".join(re.findall(r"^(?:from|import) cosodrt.*", block, re.M))
        elif "video.stream" in block:
            pytest.importorskip("av")
        exec(code, names)
