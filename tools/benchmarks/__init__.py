"""The parts of `tools/benchmark`, which measures the figures in the manual that `cosodrt bench` does not.

Each subcommand is a module with a function `run`, whose parameters are the subcommand's options in `cli`.
"""
