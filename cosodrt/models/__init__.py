"""PyTorch references of the networks, and readers of their weights."""
