"""Where the steps between the networks run: on the CPU or on a GPU."""
