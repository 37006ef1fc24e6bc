"""Slash commands: a pure parser, and a pure handler for each."""
