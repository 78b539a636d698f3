"""The versions and markers that the graphs of a bundle use."""

OPSET = 19
"""The first operator set with FP16 and FP8 Q/DQ. TensorRT 10.3 parses up to 20."""
IR_VERSION = 9
"""The version of the file format that goes with `OPSET`. JetPack 6's ONNX Runtime reads up to 10."""
RECURRENCE_DOMAIN = "cosodrt"
"""Tracing leaves each of SAC-Net's recurrences as one node of this domain, for `ExpandRecurrence` to replace."""
UNBOUNDED = "unbounded"
"""The `doc_string` that marks a node whose output may be too large for FP16."""
