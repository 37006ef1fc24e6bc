"""Shrinks a script while it stays the same bug."""
