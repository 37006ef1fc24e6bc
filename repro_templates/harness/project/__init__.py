"""Runs a project's tests in a copy of its checkout. A test checks its own results, so it has no eager run."""
