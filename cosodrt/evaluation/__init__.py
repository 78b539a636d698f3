"""Metrics, parity with PyTorch, and benchmarks."""
