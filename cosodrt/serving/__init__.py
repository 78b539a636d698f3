"""The pipeline on Triton, for requests, and on Ray, for large collections."""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or ONNX Runtime reports to Microsoft; it reads this as it starts
