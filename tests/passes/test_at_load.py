import subprocess
import sys


def test_a_warm_start_on_the_cpu_imports_neither_onnx_nor_onnx_ir(slim_bundle, slim):
    """The `slim` fixture has put the widened graph into the cache."""
    script = (
        "import sys, cosodrt\n"
        "from cosodrt import images, sample\n"
        "cosodrt.load(sys.argv[1], device='cpu').predict(images.list_images(sample.IMAGES)[:2])\n"
        "print(sorted({'onnx', 'onnx_ir', 'onnxruntime'} & set(sys.modules)))"
    )
    done = subprocess.run([sys.executable, "-c", script, slim_bundle.folder], capture_output=True, text=True)
    assert done.stdout.strip() == "['onnxruntime']", done.stderr
