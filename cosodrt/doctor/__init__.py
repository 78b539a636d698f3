"""What this machine has, what is wrong with it, and the command that mends each problem."""
