"""A child that is forked after `load` can use the pipeline, and ends."""

import subprocess
import sys

import pytest

PROGRAM = """
import os, shutil, signal, sys
import cosodrt
from cosodrt import images, sample

bundle = shutil.copytree(sys.argv[1], sys.argv[2])
pipeline = cosodrt.load(bundle, backend=sys.argv[3], device="cpu", threads=3)
files = images.list_images(sample.IMAGES)
expected = pipeline.predict(files)
shutil.rmtree(bundle)
for work in ("exit", "drop", "predict"):
    if not (child := os.fork()):
        signal.alarm(30)
        if work == "drop":
            del pipeline
        elif work == "predict":
            assert all(abs(a.astype(int) - b).max() <= 1 for a, b in zip(pipeline.predict(files), expected))
        sys.exit(0)
    print(work, os.waitpid(child, 0)[1], flush=True)
assert all((a == b).all() for a, b in zip(pipeline.predict(files), expected))
"""


@pytest.mark.parametrize("backend", ["onnxruntime", "torch"])
def test_a_forked_child_works_and_ends(tiny_bundle, tmp_path, backend):
    command = [sys.executable, "-c", PROGRAM, tiny_bundle.folder, tmp_path / "bundle", backend]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout.splitlines()) == (0, ["exit 0", "drop 0", "predict 0"]), done.stderr
