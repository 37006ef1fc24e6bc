"""Runs a project's test suite, and investigates the tests that fail."""
