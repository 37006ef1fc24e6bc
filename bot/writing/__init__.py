"""Findings to comment, labels and terminal output. Pure."""
