"""Reads issues, writes verdicts and holds the GitHub key. This package never runs an issue's script."""
