"""Timing a pipeline through its public calls, beside a baseline in eager PyTorch."""
