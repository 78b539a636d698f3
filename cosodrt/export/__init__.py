"""Making bundles of strongly typed ONNX graphs, from PyTorch networks or from a template."""
