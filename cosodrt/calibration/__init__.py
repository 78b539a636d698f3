"""Bundles to INT8 and FP8, as explicit Q/DQ. Needs no PyTorch and no GPU."""
