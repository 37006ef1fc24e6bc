"""Runs the tests of a project: many in one plain run, and each that fails through the usual search."""
