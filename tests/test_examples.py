"""The GPU examples print the share of each sample image that the cup covers."""

import subprocess
import sys
from pathlib import Path

import pytest

from cosodrt.system import extras


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["cupy", "torch", "pycuda"])
def test_frames_on_the_gpu_give_the_cpus_maps(library, dino_bundle, dino, cups):
    if not extras.installed(library):
        pytest.skip(f"needs {library}")
    if library == "torch" and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs PyTorch's CUDA build")
    script = Path(__file__).parents[1] / f"examples/{library}_frames.py"
    printed = subprocess.check_output([sys.executable, script, dino_bundle.folder], text=True)
    shares = [float(line.split()[-1].rstrip("%")) / 100 for line in printed.splitlines()]
    assert shares == pytest.approx([(saliency > 127).mean() for saliency in dino.predict(cups)], abs=0.005)
