"""What holds for the arguments of every command."""

from pathlib import Path

import pytest
import typer

from cosodrt.cli import app

COMMANDS = typer.main.get_command(app).commands


@pytest.fixture(autouse=True)
def _empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", COMMANDS)
def test_no_option_drops_a_value(cli, name):
    options = [option for option in COMMANDS[name].params if option.param_type_name == "option"]
    single = [option for option in options if not option.multiple and (option.secondary_opts or not option.is_flag)]
    assert single
    for option in single:
        if option.is_flag:
            run = cli(name, option.opts[0], option.secondary_opts[0])
            assert f"Got both {option.opts[0]} and {option.secondary_opts[0]}" in run.stderr
        else:
            run = cli(name, option.opts[0], "1", option.opts[-1], "2")
            assert f"{option.opts[0]} is given 2 times ('1', '2')" in run.stderr
        assert run.returncode == 2


def test_a_repeat_that_drops_nothing_is_accepted(cli):
    run = cli("predict", "-o", "out", "--out=out", "--masks", "--masks", "--", "--state", "--state")
    assert run.returncode == 1 and "--state does not exist" in run.stderr


@pytest.mark.parametrize("loop", ["loop", "loop/inside"])
@pytest.mark.parametrize(
    "command",
    [
        "predict . -o",
        "fit . -o",
        "stream clip.mp4 -o",
        "export -o",
        "calibrate bundle . -o",
        "verify bundle . --save-reference",
        "evaluate . . --curves",
        "serve bundle --repository",
        "predict -o out",
    ],
)
def test_a_loop_of_links_is_named(cli, command, loop):
    Path("loop").symlink_to("pool")
    Path("pool").symlink_to("loop")
    run = cli(*command.split(), loop)
    assert run.returncode == 1 and f"{loop} leads into a loop of symbolic links" in run.stderr
