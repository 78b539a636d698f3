"""Every help page groups its entries, shows an example that works, and speaks of values rather than of types."""

import re
import shlex
import subprocess
import sys

import pytest
import typer

from cosodrt.cli import app

COMMANDS = typer.main.get_command(app).commands
PAGES = [pytest.param([], id="cosodrt"), *(pytest.param([name], id=name) for name in COMMANDS)]
RAW_TYPES = re.compile(r"\b(TEXT|INTEGER|FLOAT|RANGE|BOOLEAN|None|True|False)\b|--\S+ PATH\b|[<>{}]")


def panels(cli, page):
    """Return the text under each heading of a help page."""
    run = cli(*page, "--help")
    assert run.returncode == 0
    return dict(re.findall(r"^(\S.*):\n((?:  .*\n)+)", run.stdout, re.MULTILINE))


@pytest.mark.parametrize("page", PAGES)
def test_no_raw_type_is_printed(cli, page):
    text = cli(*page, "--help").stdout
    assert text.startswith("Usage: ")
    assert not RAW_TYPES.search(text)


@pytest.mark.parametrize("page", PAGES)
def test_the_example_parses(cli, page):
    program, name, *arguments = shlex.split(panels(cli, page)["Example"])
    assert program == "cosodrt" and page in ([], [name])
    assert COMMANDS[name].make_context(name, arguments).params


@pytest.mark.parametrize("name", COMMANDS)
def test_every_option_is_described_under_its_panel(cli, name):
    found = panels(cli, [name])
    options = [option for option in COMMANDS[name].params if option.param_type_name == "option"]
    assert len({option.rich_help_panel for option in options}) > 1
    for option in options:
        assert option.help.endswith(".")
        terms = re.findall(r"^  (-.*?)(?:  |$)", found[option.rich_help_panel or "Options"], re.MULTILINE)
        assert {*option.opts, *option.secondary_opts} <= set(re.split(r"[ ,]+", " ".join(terms)))


def test_choices_defaults_and_required_options_are_shown(cli):
    export = " ".join(cli("export", "--help").stdout.split())
    assert "export [MODEL] -o BUNDLE [OPTIONS]" in export
    assert re.search(r"--precision fp16\|fp32 [^.]+\. Default: fp16\.", export)
    assert "Default: --build." in " ".join(cli("predict", "--help").stdout.split())


def test_the_commands_are_grouped_and_their_summaries_are_whole(cli):
    found = panels(cli, [])
    assert len({command.rich_help_panel for command in COMMANDS.values()}) > 2
    for name, command in COMMANDS.items():
        summary = command.help.split(".")[0]
        assert f"{name} {summary}." in " ".join(found[command.rich_help_panel].split())


@pytest.mark.parametrize("page", [[], ["predict"]])
def test_help_imports_no_slow_library(page):
    command = [sys.executable, "-X", "importtime", "-m", "cosodrt", *page, "--help"]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = set(re.findall(r"\| +(\w+)", log))
    assert "typer" in imported
    assert not imported & {"numpy", "PIL", "rich", "torch"}
