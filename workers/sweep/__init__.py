"""Runs many scripts at once: the nightly sweep, a pull request's check and a backlog."""
