"""PyTorch to typed ONNX bundles."""
