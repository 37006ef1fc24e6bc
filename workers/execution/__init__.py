"""Runs trials on this machine: an environment, the sandbox and the harness put together."""
