"""Runs the tests of a project, in a copy of its checkout. A test judges itself, so none has an eager run."""
