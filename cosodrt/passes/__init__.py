"""Rewrites of ONNX graphs. They need no PyTorch, so export, calibration and the runtime share them."""
