"""ONNX to TensorRT engines, and their cache. Never imports PyTorch."""
