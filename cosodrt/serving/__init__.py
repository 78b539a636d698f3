"""The pipeline on Triton, for requests, and on Ray, for large collections."""
