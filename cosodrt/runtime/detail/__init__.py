"""The second look, which recovers what is lost when a large frame is shrunk to the networks' size."""
