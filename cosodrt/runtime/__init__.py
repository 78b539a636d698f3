"""Runs bundles: encode, fit, decode. Never imports PyTorch."""
