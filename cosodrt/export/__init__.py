"""Exporting PyTorch networks as bundles of strongly typed ONNX graphs."""
