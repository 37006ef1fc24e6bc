"""Faces people: reads issues, writes verdicts, and holds the GitHub key. Never runs a snippet."""
