"""Rewrites of ONNX graphs, as passes on `onnx_ir`. Export, calibration, verification and the runtime share them.

Each pass has a file of its own, and its docstring states what it requires and what it guarantees. `editing.rewrite`
runs passes on a copy of a model. Nothing here imports PyTorch.

`onnx_ir` is slow to import, and a ready bundle runs without it. Code that must load without it may import only
`conventions` and `at_load`.
"""
