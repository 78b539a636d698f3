import subprocess
import sys

import cosodrt
from tests.calibration.small import small_bundle, small_graph


def test_a_warm_start_on_the_cpu_imports_neither_onnx_nor_onnx_ir(tmp_path):
    bundle = small_bundle(tmp_path / "bundle", small_graph())
    cosodrt.load(bundle, device="cpu")  # This puts the widened graph into the cache.
    script = "import sys, cosodrt; cosodrt.load(sys.argv[1], device='cpu'); print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", script, bundle], text=True).split()
    assert {"onnx", "onnx_ir", "onnxruntime"}.intersection(imported) == {"onnxruntime"}
