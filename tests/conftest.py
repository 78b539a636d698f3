"""Fixtures for the whole suite."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared():
    """Labelled groups and golden maps, which cannot be redistributed."""
    folder = Path(__file__).parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("the labelled groups and golden maps are not beside this checkout")
    return folder


@pytest.fixture(scope="session")
def golden_checkpoint(shared, tmp_path_factory):
    """Draws a synthetic checkpoint in its authors' format, once per name."""
    spec = importlib.util.spec_from_file_location("make_checkpoint", shared / "golden/make_checkpoint.py")
    maker = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(maker)
    folder = tmp_path_factory.mktemp("golden")

    def draw(name):
        if not (folder / name).exists():
            maker.make_checkpoint(name, 0, folder / name)
        return folder / name

    yield draw
    for file in folder.iterdir():
        file.unlink()


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs the command line in this process; gives returncode, stdout and stderr."""
    import logging

    from cosodrt.cli import main

    logger = logging.getLogger("cosodrt")
    for attribute in ("handlers", "propagate"):
        monkeypatch.setattr(logger, attribute, getattr(logger, attribute))

    def run(*arguments):
        command = ["cosodrt", *map(str, arguments)]
        monkeypatch.setattr(sys, "argv", command)
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main()
        return subprocess.CompletedProcess(command, stop.value.code or 0, *capsys.readouterr())

    return run
