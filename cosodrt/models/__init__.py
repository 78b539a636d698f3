"""The models: their specs, their reference networks in PyTorch, and the readers of their weights."""
