"""Serving a model with the Triton Inference Server."""
