"""The process and its machine: optional libraries, cores, memory, forks and progress messages."""
