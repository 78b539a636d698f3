"""A GPU, driven through CuPy."""
