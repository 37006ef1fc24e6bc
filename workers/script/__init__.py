"""Decides what script is run, and records how it differs from the issue's script."""
