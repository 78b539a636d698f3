import subprocess
import sys


def test_a_warm_start_on_the_cpu_imports_neither_onnx_nor_onnx_ir(slim_bundle, slim):
    """The `slim` fixture has put the widened graph into the cache."""
    script = "import sys, cosodrt; cosodrt.load(sys.argv[1], device='cpu'); print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", script, slim_bundle.folder], text=True).split()
    assert {"onnx", "onnx_ir", "onnxruntime"}.intersection(imported) == {"onnxruntime"}
