"""Runs trials on this machine, by putting together an environment, the sandbox and the harness."""
