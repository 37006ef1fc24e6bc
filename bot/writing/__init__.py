"""Turns findings into words: comments, labels, and output for terminals. Nothing here does any I/O."""
