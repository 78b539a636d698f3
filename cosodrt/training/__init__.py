"""Training every model from images and masks. `cosodrt.training.session.train` is the way in."""
