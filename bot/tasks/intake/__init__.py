"""Handling an event on an issue. All reads from GitHub come first; then one transaction stores the result."""
