"""Files to files: which groups there are, what is written for each, and running them."""
