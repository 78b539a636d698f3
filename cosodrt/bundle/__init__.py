"""The bundle: a folder of ONNX graphs with a manifest, which is all that the runtime needs."""
