"""Predicting from image files to result files: finding the groups, planning their outputs and running them."""
